"""Types narrower than the one they are computed in: rounding to them, and their stored bits.

All of it is plain scalar arithmetic, so that every back end gets it, and gets the same.
"""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.traversal import postorder
from lockstep.dtypes import DType, integer_type

# The layout of float32.
_MANTISSA, _BIAS = 23, 127
_MAGNITUDE, _INFINITY, _NAN = 0x7FFF_FFFF, 0x7F80_0000, 0x7FC0_0000


@dataclass(frozen=True)
class _Format:
    """A float with a sign. `largest`, `infinity` and `nan` are codes without that sign."""

    mantissa: int
    bias: int
    largest: int
    infinity: int | None = None
    nan: int | None = None
    nan_replaces_negative_zero: bool = False

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def smallest(self) -> float:
        return 2.0 ** (1 - self.bias - self.mantissa)

    @property
    def overflow(self) -> int:
        """The code of a value that is too large: infinity, else NaN, else the largest."""
        return self.infinity or self.nan or self.largest


_FORMATS = {
    DType.FLOAT16: _Format(10, 15, 0x7BFF, infinity=0x7C00, nan=0x7E00),
    DType.FLOAT8_E5M2: _Format(2, 15, 0x7B, infinity=0x7C, nan=0x7E),
    DType.FLOAT8_E4M3FN: _Format(3, 7, 0x7E, nan=0x7F),
    DType.FLOAT8_E5M2FNUZ: _Format(2, 16, 0x7F, nan=0x80, nan_replaces_negative_zero=True),
    DType.FLOAT8_E4M3FNUZ: _Format(3, 8, 0x7F, nan=0x80, nan_replaces_negative_zero=True),
    DType.FLOAT6_E2M3FN: _Format(3, 1, 0x1F),
    DType.FLOAT6_E3M2FN: _Format(2, 3, 0x1F),
    DType.FLOAT4_E2M1FN: _Format(1, 1, 0x7),
}

# For float8_e8m0fnu: what is added to a float32's bits before its mantissa is dropped, and the
# first subnormal that rounds to the second code.
_POWER_ROUNDING = {
    "down": (0, 0x80_0000),
    "nearest": (0x40_0000, 0x60_0000),
    "up": (0x7F_FFFF, 0x40_0001),
}
ROUND_MODES = tuple(_POWER_ROUNDING)


def is_narrow(dtype: DType) -> bool:
    return dtype is not dtype.computed and not dtype.is_handle


def storage_type(dtype: DType) -> DType:
    """The unsigned integer that holds the bits of one element."""
    return integer_type(8 * dtype.itemsize, signed=False)


def round_to(
    value: Expr, dtype: DType, *, saturate: bool = False, round_mode: str = "nearest"
) -> Expr:
    """A value of any computed type, converted as a Cast to `dtype` does, in `dtype.computed`.

    Floats round once, and integers wrap. `saturate` keeps the 8-bit floats finite, and
    `round_mode` applies to float8_e8m0fnu alone.
    """
    if not is_narrow(dtype):
        return ex.cast(value, dtype)
    if dtype.is_integer:
        return from_bits(to_bits(value, dtype), dtype)
    single = _as_float32(value, dtype)
    if dtype is DType.FLOAT16:
        return ex.apply("round_half", single)
    return _decode(_encode(single, dtype, saturate and dtype.bits == 8, round_mode), dtype)


def to_bits(value: Expr, dtype: DType) -> Expr:
    """The `storage_type` value that holds `value` as a narrow `dtype`, rounded as NumPy does."""
    if dtype.is_integer:
        if value.dtype.is_float:
            # ONNX leaves a float that does not fit undefined. ml_dtypes makes it zero.
            lowest, highest = dtype.limits
            fits = (value > lowest - 1) & (value < highest + 1)
            value = ex.cast(ex.select(fits, value, 0), DType.INT32)
        return ex.cast(value, DType.UINT8) & (1 << dtype.bits) - 1
    if dtype is DType.FLOAT8_E4M3FN and (source := saturated_from(value)) is not None:
        return ex.cast(_encode(source, dtype, True, "nearest"), DType.UINT8)
    code = _encode(_as_float32(value, dtype), dtype, False, "nearest")
    return ex.cast(code, storage_type(dtype))


def saturated_from(rounded: Expr) -> Expr | None:
    """The float32 of which this is the float8_e4m3fn, or its bits, rounded with saturation."""
    dtype = DType.FLOAT8_E4M3FN
    for node in reversed(postorder([rounded])):
        if isinstance(node, ex.Apply) and node.name == "abs" and node.dtype is DType.FLOAT32:
            code = _encode(node.operands[0], dtype, True, "nearest")
            is_match = rounded is _decode(code, dtype) or rounded is ex.cast(code, DType.UINT8)
            return node.operands[0] if is_match else None
    return None


def from_bits(bits: Expr, dtype: DType) -> Expr:
    """The value, in `dtype.computed`, of the unsigned integer that holds a narrow element."""
    if dtype.is_float:
        return _decode(ex.cast(bits, DType.UINT32), dtype)
    field = ex.cast(bits, dtype) & (1 << dtype.bits) - 1
    sign = 1 << dtype.bits - 1
    return (field ^ sign) - sign if dtype.is_signed else field


def _word(value: Expr) -> Expr:
    return ex.bitcast(value, DType.UINT32)


def _float(word: Expr) -> Expr:
    return ex.bitcast(word, DType.FLOAT32)


def _as_float32(value: Expr, target: DType) -> Expr:
    """A float32 that rounds to the narrow `target` as `value` itself would."""
    reaches_inexact_integers = target in (DType.BFLOAT16, DType.FLOAT8_E8M0FNU)
    if value.dtype.is_integer and value.dtype.bits >= 32 and reaches_inexact_integers:
        value = ex.cast(value, DType.FLOAT64)
    nearest = ex.cast(value, DType.FLOAT32)
    if value.dtype is not DType.FLOAT64:
        return nearest
    # Rounding to odd keeps an inexact value off the ties of the second rounding.
    rounded, exact = abs(ex.cast(nearest, DType.FLOAT64)), abs(value)
    word = _word(nearest)
    return _float(
        ex.select(rounded > exact, (word - 1) | 1, ex.select(rounded < exact, word | 1, word))
    )


def _drop_bits(word: Expr, count: int) -> Expr:
    """A shift to the right that rounds to the nearest, ties to even."""
    return (word + ((word >> count) & 1) + ((1 << count - 1) - 1)) >> count


def _encode(value: Expr, dtype: DType, saturate: bool, round_mode: str) -> Expr:
    """The code of a float32, as a uint32."""
    word = _word(value)
    if dtype is DType.BFLOAT16:
        quiet = ((word >> 16) & 0x8000) | _NAN >> 16
        return ex.select(ex.is_nan(value), quiet, _drop_bits(word, 16))
    if dtype is DType.FLOAT8_E8M0FNU:
        return _encode_power(value, saturate, round_mode)
    form, sign_bit = _FORMATS[dtype], 1 << dtype.bits - 1
    sign = (word >> 32 - dtype.bits) & sign_bit
    code = _encode_magnitude(abs(value), form)
    code = ex.select(
        code > form.largest, ex.const(form.largest if saturate else form.overflow, code.dtype), code
    )
    if form.nan is None:
        # Without a NaN of their own, these types turn it into the zero of the other sign.
        return ex.select(ex.is_nan(value), sign ^ sign_bit, sign | code)
    code = ex.select(ex.is_nan(value), form.nan, code)
    if form.nan_replaces_negative_zero:
        return ex.select(ex.equal(code, 0), 0, sign | code)
    return sign | code


def _encode_magnitude(magnitude: Expr, form: _Format) -> Expr:
    """The code of a magnitude, as if the exponent had no upper limit."""
    normal = _drop_bits(_word(magnitude), _MANTISSA - form.mantissa)
    normal -= (_BIAS - form.bias) << form.mantissa
    # In a sum with this number, the last place is worth one step between subnormals.
    anchor = ex.const(form.smallest * 2**_MANTISSA, DType.FLOAT32)
    subnormal = _word(magnitude + anchor) - _word(anchor)
    return ex.select(magnitude < form.smallest_normal, subnormal, normal)


def _encode_power(value: Expr, saturate: bool, round_mode: str) -> Expr:
    """The code in float8_e8m0fnu, an exponent alone: powers of two from -127 to 127, and NaN."""
    carry, first_above = _POWER_ROUNDING[round_mode]
    word = _word(value) & _MAGNITUDE
    code = ex.apply("min", (word + carry) >> _MANTISSA, 0xFE if saturate else 0xFF)
    code = ex.select(word < 1 << _MANTISSA, ex.cast(word >= first_above, DType.UINT32), code)
    return ex.select(~ex.is_nan(value) if saturate else value > 0, code, 0xFF)


def _decode(code: Expr, dtype: DType) -> Expr:
    """The float32 of a code held in a uint32."""
    if dtype is DType.BFLOAT16:
        return _float(code << 16)
    if dtype is DType.FLOAT8_E8M0FNU:
        power = ex.apply("max", code << _MANTISSA, 1 << _MANTISSA - 1)
        return _float(ex.select(ex.equal(code, 0xFF), _NAN, power))
    form, sign_bit = _FORMATS[dtype], 1 << dtype.bits - 1
    unsigned = code & sign_bit - 1
    normal = (unsigned << _MANTISSA - form.mantissa) + ((_BIAS - form.bias) << _MANTISSA)
    subnormal = ex.cast(ex.cast(unsigned, DType.INT32), DType.FLOAT32) * form.smallest
    word = ex.select(unsigned < 1 << form.mantissa, _word(subnormal), normal)
    if form.nan_replaces_negative_zero:
        word = ex.select(ex.equal(code, sign_bit), _NAN, word)
    elif form.nan is not None:
        word = ex.select(unsigned > form.largest, _NAN, word)
    if form.infinity is not None:
        word = ex.select(ex.equal(unsigned, form.infinity), _INFINITY, word)
    return _float(word | ((code & sign_bit) << 32 - dtype.bits))
