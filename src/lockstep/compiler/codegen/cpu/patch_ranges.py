"""The test of a patch's dynamic range, which keeps Winograd's rounding errors inside each window.

Those errors grow with the patch's Euclidean norm. A patch is even if that is small against the sum
of the magnitudes in every one of its windows. With a window of zeros, only a patch of zeros is.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import FLOAT, I64, POINTER, Function, Operand, Value
from lockstep.compiler.schedule.minimal_filtering import Tiling

# A window must add up to so many times the norm. In trained networks nearly all do.
_LEAST_WINDOW = 2
# A smaller sum of squares may have lost its terms to underflow.
_LEAST_SQUARES = 2.0**-100
_MOST_CHAINS = 2


class PatchRange:
    """Measures a patch. `importance` has a factor for each channel, as filters weigh them."""

    def __init__(
        self,
        function: Function,
        tilings: Sequence[Tiling],
        channels: int,
        lanes: int,
        importance: Value,
    ) -> None:
        self._function, self._tilings = function, tilings
        self._channels, self._importance = channels, importance
        self._vector = FLOAT.times(lanes * math.gcd(channels // lanes, _MOST_CHAINS))
        self._pixels = math.prod(tiling.side for tiling in tilings)
        # It has a lane for each output in a line of the tile, and may reach past the last pixel.
        self._line = FLOAT.times(1 << (tilings[-1].tile - 1).bit_length())
        self._magnitudes = function.stack(FLOAT, self._pixels + self._line.lanes)
        function.store(llvm.constant(self._line, 0), self._magnitudes, self._pixels)
        self._squares = function.variable(llvm.constant(self._vector, 0))
        self._magnitude = function.variable(llvm.constant(FLOAT, 0))

    def measure(self, pixels: Value) -> None:
        """Notes the magnitude of each pixel in a table of pointers, and the patch's own."""
        function, zero = self._function, llvm.constant(self._vector, 0)
        self._squares.set(zero)
        self._magnitude.set(llvm.constant(FLOAT, 0))
        with function.loop(0, self._pixels) as pixel:
            values = function.load(POINTER, pixels, pixel)
            magnitudes, squares = function.variable(zero), function.variable(zero)
            with function.loop(0, self._channels, self._vector.lanes) as channel:
                value = function.load(self._vector, values, channel)
                value *= function.load(self._vector, self._importance, channel)
                magnitudes.set(magnitudes.get() + abs(value))
                squares.set(function.multiply_add(value, value, squares.get()))
            magnitude = function.reduce_lanes(magnitudes.get(), operator.add)
            function.store(magnitude, self._magnitudes, pixel)
            self._magnitude.set(self._magnitude.get() + magnitude)
            self._squares.set(self._squares.get() + squares.get())

    def is_uneven(self, lines: Operand, length: Value) -> Value:
        """Whether the measured patch is uneven, for a tile of `lines` by `length` outputs."""
        function, lanes = self._function, self._line.lanes
        squares = function.reduce_lanes(self._squares.get(), operator.add)
        least = function.intrinsic("sqrt", squares) * llvm.constant(FLOAT, _LEAST_WINDOW)
        exists = function.splat(length, lanes) > llvm.vector_of(I64, range(lanes))
        is_weak = exists & (self._weakest_windows(lines) < function.splat(least, lanes))
        has_underflowed = squares < llvm.constant(FLOAT, _LEAST_SQUARES)
        return function.any_lane(is_weak) | (has_underflowed & (self._magnitude.get() > 0))

    def _weakest_windows(self, lines: Operand) -> Value:
        """For each column of the tile, the least sum of magnitudes in a window."""
        function, side = self._function, self._tilings[-1].side
        windows = [1, *(tiling.window for tiling in self._tilings)][-2:]
        weakest = function.variable(llvm.constant(self._line, math.inf))
        with function.loop(0, lines) as line:
            corner = function.offset(self._magnitudes, FLOAT, line * side)
            first, *others = (
                function.load(self._line, corner, down * side + across)
                for down, across in itertools.product(*map(range, windows))
            )
            weakest.set(function.minimum(sum(others, first), weakest.get()))
        return weakest.get()
