"""The formats in which four or eight elements share one index into a fixed codebook.

`j` is the element's position in its block. The codebooks are GGML's: see `codebooks.LICENSE`.
"""

from __future__ import annotations

import functools
import json
from importlib import resources

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ops.families.gguf.blocks import Block, Format, bit_range
from lockstep.compiler.ops.shared.quantization import as_real
from lockstep.dtypes import Array, DType


@functools.cache
def _codebook(name: str) -> Array:
    """In the file, each entry is a word with one digit for each element, which picks a level."""
    book = json.loads(resources.files(__package__).joinpath("codebooks.json").read_text())[name]
    entries = [entry for line in book["entries"] for entry in line.split()]
    return np.array([[book["levels"][int(digit)] for digit in entry] for entry in entries])


def _entry(block: Block, name: str, index: Expr, j: Size) -> Expr:
    width = _codebook(name).shape[1]
    return block.look_up(_codebook(name), index * width + j % width)


def _signed(value: Expr, negative: Expr) -> Expr:
    return ex.select(ex.equal(negative, 0), value, -value)


def _sign_with_parity(seven: Expr, j: Size) -> Expr:
    """Seven signs are stored. The eighth makes the number of negative ones even."""
    parity = seven
    for distance in (4, 2, 1):
        parity ^= parity >> distance
    return bit_range(seven | parity << 7, j % 8, 1)


def _odd_scale(unit: Expr, code: Expr) -> Expr:
    return unit * as_real(2 * code + 1)


def _with_shared_word(unit: Expr, word: Expr, entry: Expr, j: Size) -> Expr:
    """One word holds the signs and the scale of 32 elements."""
    sign = _sign_with_parity(bit_range(word, j // 8 % 4 * 7, 7), j)
    return _odd_scale(unit, bit_range(word, 28, 4)) * _signed(entry, sign)


def _iq2_xxs(block: Block, j: Size) -> Expr:
    group = 2 + j // 32 * 8
    entry = _entry(block, "iq2_xxs", block.byte(group + j // 8 % 4), j)
    return _with_shared_word(block.half() / 8, block.word(group + 4, 4), entry, j)


def _iq3_xxs(block: Block, j: Size) -> Expr:
    entry = _entry(block, "iq3_xxs", block.byte(2 + j // 4), j)
    return _with_shared_word(block.half() / 4, block.word(66 + j // 32 * 4, 4), entry, j)


def _iq2_xs(block: Block, j: Size) -> Expr:
    word = block.word(2 + j // 8 * 2)
    scale = _odd_scale(block.half() / 8, block.field(66, 4, j // 16))
    return scale * _signed(_entry(block, "iq2_xs", word & 511, j), _sign_with_parity(word >> 9, j))


def _iq2_s(block: Block, j: Size) -> Expr:
    index = block.byte(2 + j // 8) | block.field(66, 2, j // 8) << 8
    scale = _odd_scale(block.half() / 8, block.field(74, 4, j // 16))
    return scale * _signed(_entry(block, "iq2_s", index, j), block.field(34, 1, j))


def _iq3_s(block: Block, j: Size) -> Expr:
    index = block.byte(2 + j // 4) | block.field(66, 1, j // 4) << 8
    scale = _odd_scale(block.half(), block.field(106, 4, j // 32))
    return scale * _signed(_entry(block, "iq3_s", index, j), block.field(74, 1, j))


def _shifted_ternary(block: Block, index: Expr, downwards: Expr, j: Size) -> Expr:
    """In eighths."""
    return 8 * _entry(block, "iq1", index, j) + _signed(as_real(1), downwards)


def _iq1_s(block: Block, j: Size) -> Expr:
    word = block.word(34 + j // 32 * 2)
    index = block.byte(2 + j // 8) | bit_range(word, j // 8 % 4 * 3, 3) << 8
    scale = _odd_scale(block.half() / 8, bit_range(word, 12, 3))
    return scale * _shifted_ternary(block, index, word >> 15, j)


def _iq1_m(block: Block, j: Size) -> Expr:
    """The block's float16 scale is spread over the top bits of the four words of small scales."""
    pieces = [(block.word(48 + 2 * n) >> 12) << 4 * n for n in range(4)]
    unit = narrow.from_bits(functools.reduce(Expr.__or__, pieces), DType.FLOAT16)
    scale = _odd_scale(unit / 8, bit_range(block.word(48 + j // 64 * 2), j // 16 % 4 * 3, 3))
    high = block.field(32, 4, j // 8)
    return scale * _shifted_ternary(block, block.byte(j // 8) | (high & 7) << 8, high & 8, j)


FORMATS = {
    "iq1_s": Format(256, 50, _iq1_s),
    "iq1_m": Format(256, 56, _iq1_m),
    "iq2_xxs": Format(256, 66, _iq2_xxs),
    "iq2_xs": Format(256, 74, _iq2_xs),
    "iq2_s": Format(256, 82, _iq2_s),
    "iq3_xxs": Format(256, 98, _iq3_xxs),
    "iq3_s": Format(256, 110, _iq3_s),
}
