"""The multi-scale deformable attention of Deformable DETR (Zhu et al., 2020)."""

from __future__ import annotations

import itertools

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering import contents
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.families.plugins.declaring import plugin
from lockstep.compiler.ops.families.sampling import linear_taps
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.dtypes import DType

_CORNERS = 4


@plugin("MultiscaleDeformableAttnPlugin_TRT")
def deformable_attention(
    b: Builder, values: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    """Each query's heads sum weighted bilinear samples from the images of several levels.

    `values` is `[batch, pixels, heads, depth]`, with one level's pixels after the other's.
    `locations` is `[batch, queries, heads, levels, points, 2]`, with x and y from 0 to 1.
    """
    require_rank(b, values, 4, "the values")
    require_rank(b, weights, 5, "the weights")
    (batch, pixels, heads, depth), (_, queries, _, levels, points) = values.shape, weights.shape
    require_shape(b, weights, (batch, queries, heads, levels, points), "the weights")
    require_shape(b, locations, (*weights.shape, 2), "the locations")
    wide = values.dtype.computed
    if not all(x.dtype.is_float and x.dtype.computed is wide for x in (values, locations, weights)):
        raise ex.TypeMismatch("values, locations and weights must be floats of one type")
    sources, shares = _corners(b, _levels(b, shapes, starts, levels, pixels), locations, weights)

    def term(at: Shape, over: Shape) -> Expr:
        image, _, head, channel = at
        source = ex.to_size(ex.cast(sources[*at[:3], *over], DType.INT64))
        pixel = ex.load(values, (image, source, head, channel), ex.within(source, pixels))
        return pixel * shares[*at[:3], *over]

    sums = b.reduce("add", wide, (batch, queries, heads, depth), sources.shape[3:], term)
    return views.converted(b, sums, values.dtype)


@plugin("MMCVMultiScaleDeformableAttention")
def mmcv_deformable_attention(
    b: Builder,
    values: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    *,
    im2col_step: int = 64,
) -> Tensor:
    """The same, with the heads side by side. `im2col_step` only cuts a batch into pieces."""
    result = deformable_attention(b, values, shapes, starts, locations, weights)
    return views.reshape(b, result, (*result.shape[:2], sizes.product(result.shape[2:])))


def _levels(b: Builder, shapes: Tensor, starts: Tensor, count: Size, pixels: Size) -> Tensor:
    """Each level's height, width and first pixel. One outside the values fails the run."""
    if shapes.dtype.is_float or starts.dtype.is_float:
        raise ex.TypeMismatch("the levels' shapes and starts must be integers")
    require_shape(b, shapes, (count, 2), "the levels' shapes")
    require_shape(b, starts, (count,), "the levels' starts")

    def entry(level: Size, column: Size) -> Expr:
        given = shapes[level, 0], shapes[level, 1], starts[level]
        height, width, start = numbers = [ex.cast(x, DType.INT64) for x in given]
        fits = ex.all_of((x >= 0) & ex.at_most(x, pixels) for x in numbers)
        fits &= ex.at_most(start + height * width, pixels)
        problem = "a level's shape and start reach outside the pixels of the values"
        return b.checked_value(contents.pick(numbers, column), ~fits, problem)

    return b.map(DType.INT64, (count, 3), entry)


def _corners(
    b: Builder, levels: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The four pixels around each location and their shares, once for all channels.

    A pixel outside its level is -1, and has no share even if the location is not finite.
    """
    wide = locations.dtype.computed

    def corners(*at: Size) -> list[tuple[Expr, Expr]]:
        height, width, start = (ex.to_size(levels[at[3], column]) for column in range(3))
        y = locations[*at, 1] * ex.scalar(height, wide) - 0.5
        x = locations[*at, 0] * ex.scalar(width, wide) - 0.5
        is_number, results = ~ex.is_nan(x + y), []
        for row, column in itertools.product(linear_taps(y), linear_taps(x)):
            inside = is_number & ex.within(row.index, height) & ex.within(column.index, width)
            source = ex.scalar(start + row.index * width + column.index)
            share = row.weight * column.weight * weights[at]
            results.append((ex.select(inside, source, -1), ex.select(inside, share, 0)))
        return results

    def table(dtype: DType, part: int) -> Tensor:
        return b.map(
            dtype,
            (*weights.shape, _CORNERS),
            lambda *at: contents.pick([x[part] for x in corners(*at[:-1])], at[-1]),
        )

    return table(DType.INT64, 0), table(wide, 1)
