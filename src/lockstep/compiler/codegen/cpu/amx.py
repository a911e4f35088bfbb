"""The microkernel for AMX, Intel's matrix unit: up to 32 by 32 sums, in four registers."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator

from lockstep.compiler.codegen.built import PLACEHOLDER, Source, named_source
from lockstep.compiler.codegen.cpu.prefetching import CACHE_LINE
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I8, I64, POINTER, VOID, Function, Operand, Value
from lockstep.compiler.schedule.cpu.tiles import AMX_SIDE, LANE_BYTES

TILE_ROWS = 2 * AMX_SIDE
# Of a row in a register. One step takes so much of each row and each column.
ROW_BYTES = AMX_SIDE * LANE_BYTES
# Memory serves several streams faster than one.
STREAMS = 4

_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)
_REGISTER_COUNT, _CONFIGURED_REGISTERS = 8, 16


class Registers:
    """Emits AMX's instructions, on tile registers by their numbers. Strides are in bytes."""

    def __init__(self, function: Function) -> None:
        self._function = function

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        """Configures the tiles anew, then releases them, which makes thread switches cheaper."""
        function, unused = self._function, [0] * (_CONFIGURED_REGISTERS - _REGISTER_COUNT)
        palette = [1] + [0] * 15
        widths = [ROW_BYTES, 0] * _REGISTER_COUNT + 2 * unused
        heights = [AMX_SIDE] * _REGISTER_COUNT + unused
        configuration = llvm.vector_of(I8, palette + widths + heights)
        place = function.stack(configuration.type)
        function.store(configuration, place)
        self._emit("ldtilecfg", [], place)
        yield
        self._emit("tilerelease", [])

    def clear(self, register: int) -> None:
        self._emit("tilezero", [register])

    def load(self, register: int, address: Value, stride: Operand) -> None:
        """The left operand passes by, and should not push the panel out of the first cache."""
        name = "tileloaddt164" if register in _LEFT else "tileloadd64"
        self._emit(name, [register], address, stride)

    def store(self, register: int, address: Value, stride: Operand) -> None:
        self._emit("tilestored64", [register], address, stride)

    def multiply(self, instruction: str, sums: int, left: int, right: int) -> None:
        self._emit(instruction, [sums, left, right])

    def _emit(self, name: str, registers: list[int], *arguments: Operand) -> None:
        numbers = [llvm.constant(I8, register) for register in registers]
        self._function.call(VOID, f"llvm.x86.{name}", *numbers, *arguments)


@functools.cache
def microkernel(instruction: str, width: int) -> Source:
    """A function `(height, rows, stride, steps, panel, sums, prefetch, advance)`.

    The rows are `stride` bytes apart, and those past `height` may hold anything. From `prefetch`
    on, each step fetches `advance` bytes for each stream. The registers must be configured.
    """
    module = llvm.Module()
    parameters = [I64, POINTER, I64, I64, POINTER, POINTER, POINTER, I64]
    function = module.function(PLACEHOLDER, VOID, parameters)
    with function.when(function.arguments[0] <= AMX_SIDE):
        _emit_tile(function, instruction, AMX_SIDE, width)
        function.finish()
    _emit_tile(function, instruction, TILE_ROWS, width)
    return named_source("host", "microkernel", str(module))


def _emit_tile(function: Function, instruction: str, height: int, width: int) -> None:
    _, rows, stride, steps, panel, output, _, _ = function.arguments
    registers, panel_stride = Registers(function), width * LANE_BYTES
    squares = list(itertools.product(range(height // AMX_SIDE), range(width // AMX_SIDE)))
    for down, across in squares:
        registers.clear(_SUMS[down][across])
    with function.loop(0, steps) as step:
        left = rows + step * ROW_BYTES
        right = panel + step * (width * ROW_BYTES)
        # Registers are not renamed, so each is loaded as late as it can be.
        for number, (down, across) in enumerate(squares):
            if across == 0:
                start = left + stride * (down * AMX_SIDE)
                registers.load(_LEFT[down], start, stride)
            if down == 0:
                start = right + across * ROW_BYTES
                registers.load(_RIGHT[across], start, panel_stride)
            registers.multiply(instruction, _SUMS[down][across], _LEFT[down], _RIGHT[across])
            for stream in range(number, STREAMS, len(squares)):
                _emit_prefetch(function, step, stream)
    for down, across in squares:
        start = output + (down * AMX_SIDE * panel_stride + across * ROW_BYTES)
        registers.store(_SUMS[down][across], start, panel_stride)


def _emit_prefetch(function: Function, step: Value, stream: int) -> None:
    _, _, _, steps, _, _, prefetch, advance = function.arguments
    passed = steps * stream + step
    start = prefetch + passed * advance
    with function.loop(0, advance, CACHE_LINE) as line:
        function.prefetch(start + line)
