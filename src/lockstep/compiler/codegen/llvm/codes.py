"""Decodes words of quantized codes in registers, on both devices."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lockstep.compiler.codegen.llvm.builder import FLOAT, Function, Operand, Value
from lockstep.compiler.schedule.block_formats import WORD_BITS, BlockFormat

_MANTISSA_BITS, _HALF_WORD = 23, WORD_BITS // 2


class Decoder:
    """Decodes one block's words to levels, which have yet to be scaled. Each lane has its own word.

    `look_up` gives the codebook's entry for the lowest four bits of each lane, and `integer` the
    operand that stands for a number.
    """

    def __init__(
        self,
        function: Function,
        format: BlockFormat,
        zero_points: Value | None,
        look_up: Callable[[Value], Value],
        integer: Callable[[int], Operand] = int,
    ) -> None:
        self._function, self._format = function, format
        self._zero_points, self._look_up, self._integer = zero_points, look_up, integer

    def levels(self, word: Value) -> list[Value]:
        bits = self._format.bits
        if self._format.codebook is not None:
            return [self._look_up(word >> shift) for shift in range(0, WORD_BITS, bits)]
        halves = word, word >> _HALF_WORD
        return [self._level(x, shift) for x in halves for shift in range(0, _HALF_WORD, bits)]

    def _level(self, word: Value, shift: int) -> Value:
        """One code as a float, by leaving it in a mantissa in which its lowest bit is worth one.

        This is exact, and faster than a shift and a conversion.
        """
        function, base = self._function, 2.0 ** (_MANTISSA_BITS - shift)
        field = word & ((1 << self._format.bits) - 1 << shift)
        exponent = self._integer(int(np.float32(base).view(np.int32)))
        biased = function.convert("bitcast", field | exponent, FLOAT)
        origin = function.constant(biased.type, base + (self._format.zero_point or 0))
        return biased - (origin if self._zero_points is None else origin + self._zero_points)
