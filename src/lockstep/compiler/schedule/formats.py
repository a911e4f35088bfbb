"""Formats: how a tensor's elements lie in memory, where that is the scheduler's choice."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow
from lockstep.compiler.ir.expressions import Expr, Load
from lockstep.dtypes import Array, DType, integer_type

# Half of the last place of TF32, and the bits that it keeps, in those of a float32.
HALF_TF32_PLACE, TF32_BITS = 1 << 12, -(1 << 13)
_TINY, _NEGLIGIBLE_BESIDE = np.float32(2.0**-126), np.float32(2.0**-100)
_NEGLIGIBLE_SHARE = np.float32(2.0**-40)


@dataclass(frozen=True)
class Contents:
    """What is known of an operand: its type, an integer's bounds, and a constant's elements."""

    dtype: DType
    limits: tuple[int, int] | None = None
    values: Array | None = None


@dataclass(frozen=True, eq=False)
class Format:
    """Elements spread over one buffer for each of the `planes`.

    `pack` turns a constant into planes, which are converted to their types as they are copied.
    `encode` gives what a kernel stores, and `decode` the value, from a load of each plane.
    `holds` says whether a product may put an operand into this format without rounding it.
    """

    name: str
    planes: tuple[DType, ...]
    pack: Callable[[Array], Sequence[Array]] = lambda values: [values]
    encode: Callable[[Expr], Expr] = lambda value: value
    decode: Callable[..., Expr] = lambda load: load
    holds: Callable[[Contents], bool] = lambda contents: False

    @property
    def itemsize(self) -> int:
        return sum(dtype.itemsize for dtype in self.planes)


@dataclass(frozen=True)
class Operand:
    """An element of a product's operand, as one load from each plane of its format.

    What else the format's `decode` takes follows those `loads`.
    """

    format: Format
    loads: tuple[Expr, ...]

    @staticmethod
    def of(read: Expr) -> Operand:
        """In the type that its tensor has."""
        return Operand(plain(read.tensor.dtype if isinstance(read, Load) else read.dtype), (read,))

    @property
    def element(self) -> Expr:
        return self.format.decode(*self.loads)

    @property
    def planes(self) -> list[Load]:
        count = len(self.format.planes)
        loads = [load for load in self.loads[:count] if isinstance(load, Load)]
        assert len(loads) == count, "an operand is not in memory"
        return loads

    @property
    def load(self) -> Load:
        return self.planes[0]


@functools.cache
def plain(dtype: DType) -> Format:
    """A type that devices load and store directly."""
    return Format(str(dtype), planes=(dtype,), holds=lambda x: dtype in (x.dtype, x.dtype.computed))


@functools.cache
def usual_format(dtype: DType) -> Format:
    """That of any tensor of this type. Devices load no narrow type but float16 directly."""
    bits = integer_type(8 * dtype.itemsize, signed=dtype.is_handle)
    if dtype.is_handle or dtype in (dtype.computed, DType.FLOAT16):
        return plain(bits if dtype.is_handle else dtype)
    return Format(
        f"{dtype} bits",
        planes=(bits,),
        pack=lambda values: [values.astype(dtype.numpy, copy=False).view(bits.numpy)],
        encode=lambda value: narrow.to_bits(value, dtype),
        decode=lambda load: ex.select(load.guard, narrow.from_bits(load, dtype), 0),
    )


def integers(dtype: DType, limits: tuple[int, int] | None = None) -> Format:
    """int32 values within the `limits`, stored in a smaller type."""
    low, high = limits or dtype.limits
    return Format(
        f"{dtype} from {low} to {high}",
        planes=(dtype,),
        pack=lambda values: [values.astype(dtype.numpy)],
        encode=lambda value: ex.cast(value, dtype),
        decode=lambda load: ex.cast(load, DType.INT32),
        holds=lambda x: x.limits is not None and low <= x.limits[0] and x.limits[1] <= high,
    )


def _nudged(value: Expr) -> Expr:
    """A NaN with every bit set would overflow, so it is replaced."""
    bits = ex.bitcast(ex.select(ex.is_nan(value), np.nan, value), DType.INT32)
    return ex.bitcast(bits + HALF_TF32_PLACE, DType.FLOAT32)


def _nudged_values(values: Array) -> list[Array]:
    bits = np.where(np.isnan(values), np.nan, values).astype(np.float32).view(np.int32)
    return [np.asarray(bits + np.int32(HALF_TF32_PLACE)).view(np.float32)]


def _without_nudge(load: Load) -> Expr:
    exact = ex.bitcast(ex.bitcast(load, DType.INT32) - HALF_TF32_PLACE, DType.FLOAT32)
    return ex.select(load.guard, exact, 0)


def _halves(values: Array) -> list[Array]:
    """Both have the weight's sign, and the low one is not zero.

    So their products with an infinite input agree with each other, and do not add up to NaN.
    Where nothing is left for the low half, it is a negligible share of the high one. Its products
    then cancel wherever those of the weights do, and leave no trace in a sum of zero.
    """
    values = np.ascontiguousarray(values, np.float32)
    upper = (values.view(np.int32) & np.int32(TF32_BITS)).view(np.float32)
    lower = values - upper
    bits = lower.view(np.int32)
    bits += np.int32(HALF_TF32_PLACE)
    bits &= np.int32(TF32_BITS)
    exact = np.nonzero(lower == 0)
    size = np.abs(upper[exact])
    trace = np.maximum(size, _TINY / _NEGLIGIBLE_SHARE) * _NEGLIGIBLE_SHARE
    lower[exact] = np.copysign(trace * (size > _NEGLIGIBLE_BESIDE), upper[exact])
    return [upper, lower]


def _are_finite_weights(x: Contents) -> bool:
    return x.dtype is DType.FLOAT32 and x.values is not None and bool(np.isfinite(x.values).all())


FLOAT32, FLOAT16, BFLOAT16 = map(plain, (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16))
BFLOAT16_BITS = usual_format(DType.BFLOAT16)
E4M3 = replace(usual_format(DType.FLOAT8_E4M3FN), holds=lambda x: x.dtype is DType.FLOAT8_E4M3FN)
UINT8, INT8, INT16 = map(integers, (DType.UINT8, DType.INT8, DType.INT16))
# Floats that are whole numbers in a byte. Each operand brings the expression that extracts them.
IN_BYTES = {
    dtype: Format(f"floats in {dtype}", planes=(dtype,), decode=lambda load, element: element)
    for dtype in (DType.INT8, DType.UINT8)
}
# Half a place of TF32 further from zero. Tensor cores cut off the low bits, which then rounds to
# the nearest. Any other reader takes the nudge back, and loses nothing.
TF32 = Format(
    "tf32", planes=(DType.FLOAT32,), pack=_nudged_values, encode=_nudged, decode=_without_nudge
)
# The sum of a high and a low TF32 number.
TF32_PAIR = Format(
    "tf32 pair",
    planes=(DType.FLOAT32, DType.FLOAT32),
    pack=_halves,
    decode=Expr.__add__,
    holds=_are_finite_weights,
)
# What each precision makes of the float32 tensors that it rounds.
ROUNDED = {"fp32": FLOAT32, "tf32": TF32, "fp16": FLOAT16, "bf16": BFLOAT16}
