"""Float32 weights as the sum of two TF32 numbers, for the three products of the default mode."""

from __future__ import annotations

import numpy as np

from lockstep.compiler.ir.sizes import Size, high
from lockstep.dtypes import Array

# Below this, most of a tensor core's step would be padding.
_SHORTEST_SUM = 16
# Half of the last place of TF32, and the bits that it keeps, in those of a float32.
HALF_TF32_PLACE, TF32_BITS = 1 << 12, -(1 << 13)
_TINY, _NEGLIGIBLE_BESIDE = np.float32(2.0**-126), np.float32(2.0**-100)


def fills_tensor_cores(terms: Size) -> bool:
    return high(terms) >= _SHORTEST_SUM


def split_weights(values: Array) -> tuple[Array, Array]:
    """The high and the low halves of finite values.

    Both have the weight's sign, and the low one is not zero. So their products with an infinite
    input agree with each other, and do not add up to NaN.
    """
    values = np.ascontiguousarray(values, np.float32)
    upper = (values.view(np.int32) & np.int32(TF32_BITS)).view(np.float32)
    lower = values - upper
    bits = lower.view(np.int32)
    bits += np.int32(HALF_TF32_PLACE)
    bits &= np.int32(TF32_BITS)
    exact = np.nonzero(lower == 0)
    lower[exact] = np.copysign(_TINY, upper[exact]) * (np.abs(upper[exact]) > _NEGLIGIBLE_BESIDE)
    return upper, lower
