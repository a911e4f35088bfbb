"""Decodes words of codes to pairs of float16, which is how tensor cores take their operands."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.llvm.builder import HALF, Value
from lockstep.compiler.schedule.block_formats import BlockFormat

PAIR = HALF.times(2)
_MANTISSA_BITS = 10


def paired_positions(format: BlockFormat, count: int) -> list[tuple[int, int]]:
    """Where the pairs of so many codes lie along the depth. Each half of a word gives one."""
    apart = format.codes_in_a_word // 2
    return [(first, first + apart) for first in range(count) if first // apart % 2 == 0]


def paired_levels(
    frame: Frame, format: BlockFormat, words: Value, zero_point: Value | None
) -> Iterator[Value]:
    """They are exact, and have yet to be scaled. `Decoder` explains how a code is read."""
    function, mask, fields = frame.function, (1 << format.bits) - 1, []
    for shift in range(0, 8, format.bits):
        base = math.ldexp(1, _MANTISSA_BITS - shift)
        origin = function.constant(PAIR, base + (format.zero_point or 0))
        if zero_point is not None:
            origin += function.splat(zero_point, 2)
        exponents = frame.in_a_register(_twice(int(np.float16(base).view(np.uint16))))
        fields.append((_twice(mask << shift), exponents, origin))
    for word in function.scalars(words):
        for part in (word, word >> 8):
            for field, exponents, origin in fields:
                yield function.reinterpret(part & field | exponents, PAIR) - origin


def _twice(half_word: int) -> int:
    return half_word << 16 | half_word
