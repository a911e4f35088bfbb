"""The formats that store a code for each element. `j` is the element's position in its block."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ops.families.gguf.blocks import Block, Format, bit_range
from lockstep.compiler.ops.shared.quantization import as_real
from lockstep.dtypes import DType

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALVED_POWERS = [2.0 ** (code - 128) for code in range(256)]
# Half of an unsigned float8_e4m3fn, whose NaN counts as zero.
_HALVED_FLOAT8 = [
    0.0
    if code == 127
    else (code % 8 + (8 if code & 120 else 0)) * 2.0 ** (max(code // 8 % 16, 1) - 11)
    for code in range(256)
]


def _four_bits(block: Block, offset: int, j: Size) -> Expr:
    return block.field(offset, 4, j, 16)


def _five_bits(block: Block, offset: int, j: Size) -> Expr:
    return _four_bits(block, offset + 4, j) | block.field(offset, 1, j) << 4


def _q2_k(block: Block, j: Size) -> Expr:
    scales = block.byte(j // 16)
    step, floor = block.half(80) * as_real(scales & 15), block.half(82) * as_real(scales >> 4)
    return step * as_real(block.field(16, 2, j, 32)) - floor


def _q3_k(block: Block, j: Size) -> Expr:
    scale = block.field(96, 4, j // 16, 8) | block.field(104, 2, j // 16, 4) << 4
    code = block.field(32, 2, j, 32) | block.field(0, 1, j, 32) << 2
    return block.half(108) * as_real(scale - 32) * as_real(code - 4)


def _with_six_bit_scales(block: Block, j: Size, code: Expr) -> Expr:
    """Eight scales and eight minima share twelve bytes. The last four of each are split."""
    column = j // 32 % 4

    def factor(which: int) -> Expr:
        byte = block.byte(4 + 4 * which + column)
        split = bit_range(block.byte(12 + column), 4 * which, 4) | (byte >> 6) << 4
        return block.half(2 * which) * as_real(ex.select(ex.less(j // 32, 4), byte & 63, split))

    return factor(0) * as_real(code) - factor(1)


def _q4_k(block: Block, j: Size) -> Expr:
    return _with_six_bit_scales(block, j, block.field(16, 4, j, 32))


def _q5_k(block: Block, j: Size) -> Expr:
    return _with_six_bit_scales(
        block, j, block.field(48, 4, j, 32) | block.field(16, 1, j, 32) << 4
    )


def _q6_k(block: Block, j: Size) -> Expr:
    code = block.field(0, 4, j, 64) | block.field(128, 2, j, 32) << 4
    return block.half(208) * as_real(block.signed_byte(192 + j // 16)) * as_real(code - 32)


def _q8_k(block: Block, j: Size) -> Expr:
    return ex.bitcast(block.word(0, 4), DType.FLOAT32) * as_real(block.signed_byte(4 + j))


def _iq4_xs(block: Block, j: Size) -> Expr:
    scale = block.field(4, 4, j // 32) | block.field(2, 2, j // 32) << 4
    return block.half() * as_real(scale - 32) * block.look_up(_NONLINEAR, _four_bits(block, 8, j))


def _tq1_0(block: Block, j: Size) -> Expr:
    """A byte is a fraction in base three. Runs of 32, 16 and 4 bytes give a digit at a time."""

    def digit(offset: int, run: int, first: int) -> Expr:
        power = block.look_up([3**n for n in range(5)], ex.scalar((j - first) // run))
        shifted = block.byte(offset + j % run) * ex.cast(power, DType.INT32)
        return (shifted & 255) * 3 >> 8

    later = ex.select(ex.less(j, 240), digit(32, 16, 160), digit(48, 4, 240))
    return block.half(52) * as_real(ex.select(ex.less(j, 160), digit(0, 32, 0), later) - 1)


def _mxfp4(block: Block, j: Size) -> Expr:
    scale = block.look_up(_HALVED_POWERS, block.byte(0))
    return scale * block.look_up(_DOUBLED_FLOAT4, _four_bits(block, 1, j))


def _nvfp4(block: Block, j: Size) -> Expr:
    scale = block.look_up(_HALVED_FLOAT8, block.byte(j // 16))
    return scale * block.look_up(_DOUBLED_FLOAT4, block.field(4, 4, j, 8))


FORMATS = {
    "q1_0": Format(128, 18, lambda x, j: x.half() * as_real(2 * x.field(2, 1, j) - 1)),
    "q2_0": Format(64, 18, lambda x, j: x.half() * as_real(x.field(2, 2, j) - 1)),
    "q4_0": Format(32, 18, lambda x, j: x.half() * as_real(_four_bits(x, 2, j) - 8)),
    "q4_1": Format(32, 20, lambda x, j: x.half() * as_real(_four_bits(x, 4, j)) + x.half(2)),
    "q5_0": Format(32, 22, lambda x, j: x.half() * as_real(_five_bits(x, 2, j) - 16)),
    "q5_1": Format(32, 24, lambda x, j: x.half() * as_real(_five_bits(x, 4, j)) + x.half(2)),
    "q8_0": Format(32, 34, lambda x, j: x.half() * as_real(x.signed_byte(2 + j))),
    "q8_1": Format(32, 36, lambda x, j: x.half() * as_real(x.signed_byte(4 + j))),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, _q4_k),
    "q5_k": Format(256, 176, _q5_k),
    "q6_k": Format(256, 210, _q6_k),
    "q8_k": Format(256, 292, _q8_k),
    "iq4_nl": Format(32, 18, lambda x, j: x.half() * x.look_up(_NONLINEAR, _four_bits(x, 2, j))),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq1_0": Format(256, 54, _tq1_0),
    "tq2_0": Format(256, 66, lambda x, j: x.half(64) * as_real(x.field(0, 2, j, 32) - 1)),
    "mxfp4": Format(32, 17, _mxfp4),
    "nvfp4": Format(64, 36, _nvfp4),
}
