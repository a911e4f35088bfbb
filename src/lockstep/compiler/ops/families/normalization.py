"""Operators that rescale elements by statistics of their neighbours."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.compiler.frontend.tensors import element_type
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import normalization as normalizing
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.broadcasting import elementwise
from lockstep.compiler.ops.shared.reduction import collapsed, reduce_axes
from lockstep.compiler.ops.shared.requirements import (
    require_rank,
    require_shape,
)
from lockstep.compiler.ops.shared.windows import WIDEST_WHOLE_WINDOW
from lockstep.dtypes import DType


def _stashed(b: Builder, x: Tensor, stash_type: int) -> Tensor:
    """`x` in the type for statistics. One narrower than the computed type would gain nothing."""
    return views.converted(b, x, DType.FLOAT64) if stash_type == DType.FLOAT64.value else x


def _statistics_type(b: Builder, x: Tensor, stash_type: int) -> DType:
    """The type of the statistics. Exporters write 0 for those that need none of their own."""
    return element_type(stash_type, b.label) if stash_type else x.dtype.computed


@operator("LayerNormalization")
def layer_normalization(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes = range(b.axis(axis, x.rank), x.rank)
    values, *statistics = normalizing.standardize(b, _stashed(b, x, stash_type), axes, epsilon)
    stash = _statistics_type(b, x, stash_type)
    result = normalizing.scale_and_shift(b, values, scale, shift, scale.dtype)
    return [result, *[views.converted(b, statistic, stash) for statistic in statistics]]


@operator("RMSNormalization")
@operator("SimplifiedLayerNormalization")
@operator("SimplifiedLayerNormalization", domain="com.microsoft")
def rms_normalization(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes, x = range(b.axis(axis, x.rank), x.rank), _stashed(b, x, stash_type)
    values, factor = normalizing.divide_by_root_mean_square(b, x, axes, epsilon)
    result = normalizing.scale_and_shift(b, values, scale, None, scale.dtype)
    return [result, views.converted(b, factor, _statistics_type(b, x, stash_type))]


def _along_channels(b: Builder, parameter: Tensor, x: Tensor, name: str) -> Tensor:
    """A parameter with one value for each channel, shaped to broadcast against `x`."""
    channels = x.shape[1:2] or (1,)
    require_shape(b, parameter, channels, name)
    return views.reshape(b, parameter, channels + (1,) * (x.rank - 2))


def _affine_channels(b: Builder, x: Tensor, scale: Tensor, shift: Tensor, dtype: DType) -> Tensor:
    scale, shift = _along_channels(b, scale, x, "scale"), _along_channels(b, shift, x, "bias")
    return normalizing.scale_and_shift(b, x, scale, shift, dtype)


@operator("BatchNormalization")
def batch_normalization(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 1,
) -> list[Tensor]:
    require_rank(b, x, 1, "its input", or_more=True)
    wide = x.dtype.computed
    for name, parameter in (("bias", shift), ("mean", mean), ("variance", variance)):
        require_shape(b, parameter, scale.shape, name)
    running: list[Tensor] = []
    if training_mode or (b.opset < 14 and b.wants(1)):
        current = _batch_moments(b, x, scale.shape, bool(spatial))
        pairs = zip((mean, variance), current, strict=True)
        running = [_moving_average(b, old, new, momentum) for old, new in pairs]
        running += [views.converted(b, moment, x.dtype) for moment in current]
        mean, variance = current
    scale, shift, mean, variance = (
        views.converted(b, p, wide) for p in (scale, shift, mean, variance)
    )
    factor = elementwise(b, lambda s, v: s / ex.apply("sqrt", v + epsilon), scale, variance)
    offset = elementwise(b, lambda t, m, f: t - m * f, shift, mean, factor)
    if not spatial and scale.rank > 1:
        return [normalizing.scale_and_shift(b, x, factor, offset, x.dtype), *running]
    return [_affine_channels(b, x, factor, offset, x.dtype), *running]


def _batch_moments(b: Builder, x: Tensor, shape: Shape, spatial: bool) -> tuple[Tensor, Tensor]:
    axes = [0, *range(2, x.rank)] if spatial else [0]
    centered, mean = normalizing.center(b, x, axes)
    variance = normalizing.mean_square(b, centered, axes)
    b.require_equal(mean.size, sizes.product(shape), "the numbers of channels and of scales")
    return views.reshape(b, mean, shape), views.reshape(b, variance, shape)


def _moving_average(b: Builder, old: Tensor, new: Tensor, momentum: float) -> Tensor:
    return elementwise(
        b, lambda x, y: x * momentum + ex.cast(y, old.dtype) * (1 - momentum), old, new
    )


@operator("InstanceNormalization")
def instance_normalization(
    b: Builder, x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    require_rank(b, x, 2, "its input", or_more=True)
    values = normalizing.standardize(b, x, range(2, x.rank), epsilon).values
    return _affine_channels(b, values, scale, shift, x.dtype)


@operator("GroupNormalization")
def group_normalization(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    require_rank(b, x, 2, "its input", or_more=True)
    channels = x.shape[1]
    problem = "{} channels cannot be divided into {} groups"
    divides = ex.less(0, num_groups) & ex.equal(channels % max(num_groups, 1), 0)
    b.require(divides, problem, channels, num_groups)
    shape = views.replaced(x.shape, 1, num_groups, channels // num_groups)
    grouped = views.reshape(b, _stashed(b, x, stash_type), shape)
    values = normalizing.standardize(b, grouped, range(2, grouped.rank), epsilon).values
    # Before opset 21 the parameters had one value for each group.
    if b.opset < 21 and scale.shape == (num_groups,):
        return views.reshape(b, _affine_channels(b, values, scale, shift, x.dtype), x.shape)
    return _affine_channels(b, views.reshape(b, values, x.shape), scale, shift, x.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    b: Builder,
    x: Tensor,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Tensor:
    everywhere = across_channels or not axes
    chosen = range(x.rank) if everywhere else {b.axis(axis, x.rank) for axis in axes}
    centered, _ = normalizing.center(b, x, chosen)
    if not normalize_variance:
        return views.converted(b, centered, x.dtype)
    variance = normalizing.mean_square(b, centered, chosen)
    deviation = elementwise(b, lambda v: ex.apply("sqrt", v) + epsilon, variance)
    return b.map(x.dtype, x.shape, lambda *at: centered[at] / deviation[collapsed(at, chosen)])


@operator("LpNormalization")
def lp_normalization(b: Builder, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise b.invalid(f"p must be 1 or 2, but is {p}")
    axes, wide = [b.axis(axis, x.rank)], x.dtype.computed
    sums = reduce_axes(
        b, "add", wide, x.shape, axes, lambda at: abs(x[at]) if p == 1 else x[at] * x[at]
    )
    norms = sums if p == 1 else elementwise(b, lambda total: ex.apply("sqrt", total), sums)

    def body(*at: Size) -> Expr:
        norm = norms[collapsed(at, axes)]
        return ex.select(ex.equal(norm, 0), 0, x[at] / norm)

    return b.map(x.dtype, x.shape, body)


@operator("LRN")
def local_response_normalization(
    b: Builder, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require_rank(b, x, 2, "its input", or_more=True)
    if size < 1:
        raise b.invalid(f"size must be positive, but is {size}")

    width = sizes.minimum(size, x.shape[1]) if size > WIDEST_WHOLE_WINDOW else size

    def square(at: Shape, window: Shape) -> Expr:
        first = at[1] - (size - 1) // 2
        if width != size:
            first += sizes.clamp(-first, 0, size - width)
        channel = first + window[0]
        value = ex.load(x, views.replaced(at, 1, channel), ex.within(channel, x.shape[1]))
        return value * value

    sums = b.reduce("add", x.dtype.computed, x.shape, [width], square)
    return elementwise(b, lambda v, s: v * ex.apply("pow", bias + alpha / size * s, -beta), x, sums)
