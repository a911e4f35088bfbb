"""The statistics that normalizations share. All of them stay in the computed type."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared.broadcasting import read_broadcast, require_stretchable
from lockstep.compiler.ops.shared.reduction import collapsed, mean_over
from lockstep.dtypes import DType


class Normalized(NamedTuple):
    """A norm's result and statistics: `values` is `(x - mean) * inverse_deviation`."""

    values: Tensor
    mean: Tensor
    inverse_deviation: Tensor


def center(b: Builder, x: Tensor, axes: Collection[int]) -> tuple[Tensor, Tensor]:
    """`x` less its mean, and the mean."""
    wide = x.dtype.computed
    mean = mean_over(b, wide, x.shape, axes, lambda at: x[at])
    return b.map(wide, x.shape, lambda *at: x[at] - mean[collapsed(at, axes)]), mean


def mean_square(b: Builder, x: Tensor, axes: Collection[int]) -> Tensor:
    return mean_over(b, x.dtype.computed, x.shape, axes, lambda at: x[at] * x[at])


def divide_by_root_mean_square(
    b: Builder, x: Tensor, axes: Collection[int], epsilon: float
) -> tuple[Tensor, Tensor]:
    """The scaled `x`, and the factor that it was scaled by."""
    wide, squares = x.dtype.computed, mean_square(b, x, axes)
    factor = b.map(wide, squares.shape, lambda *at: 1 / ex.apply("sqrt", squares[at] + epsilon))
    return b.map(wide, x.shape, lambda *at: x[at] * factor[collapsed(at, axes)]), factor


def standardize(b: Builder, x: Tensor, axes: Collection[int], epsilon: float) -> Normalized:
    """`x` at zero mean and unit variance, in two passes, as one would cancel catastrophically."""
    centered, mean = center(b, x, axes)
    values, inverse_deviation = divide_by_root_mean_square(b, centered, axes, epsilon)
    return Normalized(values, mean, inverse_deviation)


def scale_and_shift(
    b: Builder, x: Tensor, scale: Tensor, shift: Tensor | None, dtype: DType
) -> Tensor:
    """`x * scale + shift` as a tensor of `dtype`, with both stretched to the shape of `x`."""
    for parameter in filter(None, (scale, shift)):
        require_stretchable(b, parameter, x.shape)

    def body(*at: Size) -> Expr:
        def read(tensor: Tensor) -> Expr:
            return ex.cast(read_broadcast(b, tensor, at, x.shape), dtype)

        return read(x) * read(scale) + read(shift) if shift else read(x) * read(scale)

    return b.map(dtype, x.shape, body)
