"""Takes whole quarter turns out of an angle.

Cody and Waite's method does that for a moderate one, and Payne and Hanek's for any. In the latter,
the angle's significand is multiplied by the three words of 1/(2 pi) that matter at its exponent.
Earlier words give whole turns, and later ones are too small to count.
"""

from __future__ import annotations

import functools
import math

from lockstep.compiler.codegen.elementary.floats import (
    as_bits,
    decompose,
    fma,
    is_single,
    layout_of,
)
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr
from lockstep.dtypes import DType, integer_type

_PRECISION = 1400
_WINDOW = 3
# Numbers whose sum is pi/2, closely enough for all angles up to a moderate one. The first three in
# float64 have 33 bits, so their products with a count of turns are exact.
_QUARTER_TURN = {
    DType.FLOAT32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    DType.FLOAT64: (
        1.5707963267341256,
        6.077100506303966e-11,
        2.0222662487111665e-21,
        8.4784276603689e-32,
    ),
}
_MODERATE = {DType.FLOAT32: 2.0**17, DType.FLOAT64: 2.0**20}


def _scaled_arccot(x: int) -> int:
    terms = enumerate(range(1, _PRECISION // 2, 2))
    return sum((-1) ** position * ((1 << _PRECISION) // (n * x**n)) for position, n in terms)


@functools.cache
def _turns_per_radian() -> int:
    """1/(2 pi) times 2**_PRECISION, from Machin's formula."""
    return (1 << 2 * _PRECISION) // (32 * _scaled_arccot(5) - 8 * _scaled_arccot(239))


def _window(start: Expr, last_start: int) -> list[Expr]:
    """Words of 1/(2 pi) from the bit `start` on, counted from one word before the point."""
    width = start.dtype.bits
    position, shift = start >> width.bit_length() - 1, start & width - 1
    last = last_start // width
    words: list[Expr] = [
        ex.const(_turns_per_radian() >> _PRECISION - width * n, start.dtype)
        for n in range(last + _WINDOW + 1)
    ]
    # Each bit of the position moves the table along, as in a barrel shifter.
    for bit in reversed(range(last.bit_length())):
        stays, moved = ex.equal(position & 1 << bit, 0), words[1 << bit :]
        words[: len(moved)] = [ex.select(stays, *pair) for pair in zip(words, moved, strict=False)]
    return [(words[n] << shift) | (words[n + 1] >> width - shift) for n in range(_WINDOW)]


def _high_word(left: Expr, right: Expr) -> Expr:
    """The upper half of the product of two unsigned words."""
    if left.dtype is DType.UINT32:
        return ex.cast(ex.cast(left, DType.UINT64) * ex.cast(right, DType.UINT64) >> 32, left.dtype)
    mask = (1 << 32) - 1
    first = (left >> 32) * (right & mask) + ((left & mask) * (right & mask) >> 32)
    second = (left & mask) * (right >> 32) + (first & mask)
    return (left >> 32) * (right >> 32) + (first >> 32) + (second >> 32)


def _fraction_of_turn(x: Expr) -> tuple[Expr, Expr]:
    """Two unsigned words after the point, for an angle whose magnitude is at least 1/2."""
    layout, width = layout_of(x), x.dtype.bits
    significand, exponent = (ex.cast(n, integer_type(width, signed=False)) for n in decompose(x))
    offset = width - layout.bias - layout.mantissa
    first, second, third = _window(exponent + offset, 2 * layout.bias + offset)
    low = significand * second + _high_word(significand, third)
    carry = ex.cast(low < significand * second, low.dtype)
    return significand * first + _high_word(significand, second) + carry, low


def quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """`(n, rest)` with `abs(x) = n * pi/2 + rest` modulo a turn, and `rest` within pi/4 of zero."""
    width = x.dtype.bits
    high, low = _fraction_of_turn(x)
    count = (high + (1 << width - 3)) >> width - 2
    # Both words are read as signed, so that a rest just below zero does not cancel.
    words = high - (count << width - 2) + (low >> width - 1), low
    coarse, fine = (ex.cast(ex.cast(n, integer_type(width, signed=True)), x.dtype) for n in words)
    turns = fma(fine, 2.0**-width, coarse)
    unit = math.tau * 2.0**-width
    # float32 holds pi less well than float64 does, so what it drops is added.
    dropped = unit - ex.const(unit, x.dtype).value
    rest = fma(turns, unit, turns * dropped) if is_single(x) else turns * unit
    is_large = (abs(x) > math.pi / 4) & (abs(x) < math.inf)
    unreduced = ex.select(abs(x) < math.inf, abs(x), math.nan)
    return ex.select(is_large, count, 0), ex.select(is_large, rest, unreduced)


def few_quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """Like `quarter_turns`, but the rest is NaN for an angle that is too large."""
    # Its last place is worth one, so adding it rounds to a whole number.
    anchor = 1.5 * 2.0 ** layout_of(x).mantissa
    rest = ex.select(abs(x) <= _MODERATE[x.dtype], abs(x), math.nan)
    anchored = fma(rest, 2 / math.pi, anchor)
    for part in _QUARTER_TURN[x.dtype]:
        rest = fma(anchored - anchor, -part, rest)
    return as_bits(anchored, signed=False), rest
