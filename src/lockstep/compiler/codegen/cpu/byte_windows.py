"""Depthwise convolution of bytes, with several lines of the window in one dot product."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from lockstep.compiler.codegen.cpu.dot_products import EMITTERS
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.sliding import Window
from lockstep.compiler.codegen.cpu.windows import WindowKernel
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I8, I32, POINTER, Type, Value
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.cpu.tiles import LANE_BYTES, lanes_of
from lockstep.compiler.schedule.kernels import LoopKernel, volume
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

# The whole window is unrolled.
_MOST_TAPS = 49


def has_byte_products(kernel: LoopKernel, window: Window, target: CpuTarget) -> bool:
    is_wide = 2 * sizes.high(kernel.rows[-1].extent) > lanes_of(target, DType.INT32)
    is_short = sizes.high(volume(window.fold.over)) <= _MOST_TAPS
    return is_wide and is_short and target.has("avx2") and _weight_of(window) is not None


def _weight_of(window: Window) -> ex.Load | None:
    """The int8 that multiplies the uint8 pixel in a term of an int32 sum."""
    pixel = ex.cast(ex.Accumulator(DType.UINT8), DType.INT32)
    match window.term:
        case ex.Apply(name="mul", operands=(first, ex.Apply(name="cast", operands=(weight,)))) if (
            first is pixel and window.fold.operation == "add"
        ):
            return weight if isinstance(weight, ex.Load) and weight.dtype is DType.INT8 else None
    return None


class ByteWindowKernel(WindowKernel):
    """A window in dot products. A lane takes four lines as bytes with VNNI, or two as words."""

    def __init__(self, frame: Frame, kernel: LoopKernel, window: Window) -> None:
        super().__init__(frame, kernel, window)
        has_vnni = frame.target.has("avx512vnni") or frame.target.has("avxvnni")
        self._width, self._add = (
            (1, EMITTERS["vpdpbusd"].add) if has_vnni else (2, EMITTERS["vpmaddwd"].add)
        )

    def _fold_block(self, scope: Renderer, start: Value, first_channel: Value) -> list[Value]:
        function, uses = self._function, list(self._uses.values())
        shift = self._frame.scope.at([(self._channel, first_channel)]).size(self._shift)
        sums = [llvm.constant(I32.times(self._lanes), 0)] * self._block
        lines, together = (
            math.prod(sizes.high(x.extent) for x in self._lines),
            LANE_BYTES // self._width,
        )
        for first in range(0, lines, together):
            group = range(first, min(first + together, lines))
            weights = [self._weights(scope, group, x) for x in range(sizes.high(self._tap.extent))]
            for number, users in enumerate(uses):
                rows = (function.load(POINTER, self._table, x * len(uses) + number) for x in group)
                pixels = self._interleaved([self._read(scope, row, shift) for row in rows])
                for output, tap in users:
                    sums[output] = self._add(function, pixels, weights[tap], sums[output])
        return sums

    def _weights(self, scope: Renderer, lines: range, tap: int) -> Value:
        weight, function = _weight_of(self._window), self._function
        assert weight is not None
        points = list(itertools.product(*(range(sizes.high(x.extent)) for x in self._lines)))
        taps = [
            scope.at([*zip(self._lines, points[x], strict=True), (self._tap, tap)]) for x in lines
        ]
        codes = [x.vector(weight) for x in taps]
        if self._width == 1:
            return self._interleaved(codes)
        words = function.reinterpret(self._interleaved(codes, 1), Type("i16", 2 * self._lanes))
        return function.reinterpret(function.binary("ashr", words, 8), I32.times(self._lanes))

    def _interleaved(self, lines: Sequence[Value], first_byte: int = 0) -> Value:
        """Lanes that hold one byte of each line, and zeros elsewhere.

        A line is loaded into each 16 bytes of a register, which leaves one shuffle to place it.
        """
        function, count = self._function, LANE_BYTES * self._lanes
        name = "avx512.pshuf.b.512" if count == 64 else "avx2.pshuf.b"
        result = llvm.constant(I8.times(count), 0)
        for number, line in enumerate(lines):
            repeated = function.shuffle(line, line, [x % self._lanes for x in range(count)])
            place = first_byte + number * self._width
            picks = [x // LANE_BYTES if x % LANE_BYTES == place else -1 for x in range(count)]
            placed = function.call(
                repeated.type, f"llvm.x86.{name}", repeated, llvm.vector_of(I8, picks)
            )
            result = placed | result
        return function.reinterpret(result, I32.times(self._lanes))
