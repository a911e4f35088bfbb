"""Tensors that a kernel reads so often that they are first laid out for its lanes."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.sizes import Index, loop_indices
from lockstep.compiler.ir.traversal import inline_all, loads_in, replace
from lockstep.compiler.schedule.kernels import estimate, variables
from lockstep.compiler.schedule.operands import Drafts
from lockstep.program.target import CudaTarget

_FEWEST_CHANNELS = 16
_FEWEST_CHANNELS_ON_THE_CPU = {prim.Map: 8, prim.Reduce: 4}
# A copy with the channels last pays off once each pixel is read about so often.
_READS_FOR_A_COPY = 0.4


def with_rearranged_reads(step: prim.Map | prim.Reduce, drafts: Drafts) -> Expr:
    """The step's body, which may read a copy of an input in another layout."""
    if isinstance(step, prim.Reduce) and (columns := _shared_columns(step)) is not None:
        loops = variables((*step.over, loop_indices(step.output.shape)[-1]))
        if drafts.ledger.allow("pairs_across_lanes", step.origins):
            return replace(step.body, {columns: drafts.laid_out(columns, loops, step.origins)})
    return _with_channels_last(step, drafts)


def _shared_columns(step: prim.Reduce) -> Load | None:
    """In a sum over all pairs of a row and a column, as of distances, the load of the columns."""
    if step.output.rank != 2 or len(step.extents) != 1:
        return None
    (row, column), (feature,) = loop_indices(step.output.shape), step.over
    loads = {x.at: x for x in loads_in(step.body) if x.tensor.data is None and x.guard is ex.TRUE}
    is_large = min(map(estimate, step.output.shape)) >= _FEWEST_CHANNELS
    return loads.get((feature, column)) if is_large and (row, feature) in loads else None


def _with_channels_last(step: prim.Map | prim.Reduce, drafts: Drafts) -> Expr:
    """The body, in which each sample of a much-read image is one run of memory."""
    sampled = [x for x in loads_in(step.body) if x.tensor.data is None and _is_sampled(x)]
    if not sampled or any(x.tensor is not sampled[0].tensor for x in sampled):
        return step.body
    on_gpu = isinstance(drafts.target, CudaTarget)
    if on_gpu and _copies_columns(step, drafts):
        return step.body
    image, channel = sampled[0].tensor, sampled[0].at[1]
    points = step.output.size * sizes.product(getattr(step, "extents", ()))
    is_much_read = len(sampled) * estimate(points) >= _READS_FOR_A_COPY * estimate(image.size)
    fewest = _FEWEST_CHANNELS if on_gpu else _FEWEST_CHANNELS_ON_THE_CPU[type(step)]
    if not (is_much_read and isinstance(channel, Index) and estimate(channel.extent) >= fewest):
        return step.body
    if not drafts.ledger.allow("sample_channels_last", step.origins):
        return step.body
    return inline_channels_last(step.body, image, drafts, step.origins)


def _copies_columns(step: prim.Map | prim.Reduce, drafts: Drafts) -> bool:
    """Whether it only picks within lines, for a result whose lines are bound to be contiguous."""
    if not (isinstance(step, prim.Map) and isinstance(step.body, Load)):
        return False
    are_lines_kept = all(isinstance(x, Index | int) for x in step.body.at[:-1])
    return are_lines_kept and step.output in drafts.layouts


def inline_channels_last(
    body: Expr, image: Tensor, drafts: Drafts, origins: frozenset[int]
) -> Expr:
    """`body`, reading the image where its second axis is contiguous: in place, or in a copy."""
    at = loop_indices(image.shape)
    pixel = drafts.laid_out(image[at], variables((at[0], *at[2:], at[1])), origins)
    return inline_all(body, {image: pixel})


def _is_sampled(load: ex.Load) -> bool:
    """Whether data picks its last index, and the second axis has no part in that."""
    if load.tensor.rank < 3:
        return False
    picks = [x.value for x in sizes.leaves_of(load.at[-1]) if isinstance(x, sizes.Computed)]
    is_shared = all(load.at[1] not in x.indices for x in load.computed)
    return is_shared and any(x.tensor.data is None for x in loads_in(*picks))
