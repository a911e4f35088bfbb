"""Takes one segment from primitives to kernels over planned memory."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.addressing import Buffers, merge_loops
from lockstep.compiler.schedule.arena import assign_bins
from lockstep.compiler.schedule.drafting import draft
from lockstep.compiler.schedule.epilogues import fuse_epilogues
from lockstep.compiler.schedule.fusion import fuse
from lockstep.compiler.schedule.layouts import Layouts, order_loops
from lockstep.compiler.schedule.operands import Drafts
from lockstep.compiler.schedule.overlap import group_kernels
from lockstep.compiler.schedule.parameters import Instance, parameterize
from lockstep.compiler.schedule.score_operands import store_score_operands
from lockstep.compiler.schedule.storage import narrowed_tensors
from lockstep.compiler.schedule.verify import verify_kernels
from lockstep.dtypes import Array
from lockstep.errors import UnsupportedModel
from lockstep.program.target import CudaTarget, Target


@dataclass(frozen=True)
class Schedule:
    """Each buffer of a kernel is in `boundary`, in `constants`, or in one of the arena's `bins`.

    The kernels of one of the `groups` may run at once.
    """

    conditions: list[prim.Condition]
    groups: list[list[Instance]]
    boundary: dict[Tensor, Tensor]
    constants: dict[Tensor, Array]
    bins: list[dict[Tensor, Size]]

    @property
    def kernels(self) -> list[Instance]:
        return [kernel for group in self.groups for kernel in group]

    def nbytes(self) -> dict[Tensor, Size]:
        """Of every buffer."""
        stored = self.boundary | self.constants
        counts = {buffer: x.size * buffer.dtype.itemsize for buffer, x in stored.items()}
        return counts | {buffer: size for members in self.bins for buffer, size in members.items()}


def schedule_segment(segment: prim.Graph, target: Target, ledger: Ledger) -> Schedule:
    """If that fails, the rule to blame is left out of this segment, or else all rules are."""
    start = len(ledger.applied)
    try:
        return _schedule(segment, target, ledger)
    except (UnsupportedModel, MemoryError):
        raise
    except Exception as error:
        tried, options = ledger.applied[start:], ledger.options
        # The last rule may have failed before it was counted.
        rules = dict.fromkeys(["fuse_epilogue", *(decision.rule for decision in reversed(tried))])
        ways = {x: replace(options, disabled=(*options.disabled, x)) for x in rules}
        for name, fewer in (ways | {"fusion": replace(options, optimize=False)}).items():
            del ledger.applied[start:]
            with contextlib.suppress(Exception):
                schedule = _schedule(segment, target, replace(ledger, options=fewer))
                origins = frozenset().union(*(x.origins for x in tried if x.rule == name))
                ledger.report_undone(name, origins, error)
                return schedule
        raise


def _schedule(segment: prim.Graph, target: Target, ledger: Ledger) -> Schedule:
    boundary, precision = {*segment.inputs, *segment.outputs}, ledger.options.precision
    drafts = Drafts(target, ledger, Layouts(boundary))
    for step in segment.primitives:
        if isinstance(step, prim.Compute):
            draft(step, drafts)
    stored = boundary | drafts.operands
    kernels = fuse_epilogues(fuse(drafts.kernels, stored, boundary, ledger), stored, ledger)
    if isinstance(target, CudaTarget):
        kernels = store_score_operands(kernels, drafts)
    verify_kernels(kernels, segment)
    kernels = [order_loops(kernel, drafts.layouts) for kernel in kernels]
    buffers = Buffers(drafts.layouts, narrowed_tensors(kernels, drafts, boundary), precision)
    kernels = [merge_loops(buffers.flatten(kernel)) for kernel in kernels]
    tensors = buffers.buffer_of
    if isinstance(target, CudaTarget) and target.overlaps_kernels:
        counts = {buffer: x.data.size for x, buffer in tensors.items() if x.data is not None}
        groups = group_kernels([parameterize(kernel, counts) for kernel in kernels], ledger)
    else:
        groups = [[parameterize(kernel, {})] for kernel in kernels]

    nbytes = {
        buffer: tensor.size * buffer.dtype.itemsize
        for tensor, buffer in tensors.items()
        if tensor.data is None and tensor not in boundary
    }
    return Schedule(
        [step for step in segment.primitives if isinstance(step, prim.Condition)],
        groups,
        {buffer: tensor for tensor, buffer in tensors.items() if tensor in boundary},
        {buffer: buffers.contents(x) for x, buffer in tensors.items() if x.data is not None},
        [{buffer: nbytes[buffer] for buffer in members} for members in assign_bins(groups, nbytes)],
    )
