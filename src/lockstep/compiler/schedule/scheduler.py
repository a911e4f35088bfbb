"""The scheduler: from a graph of primitives to kernels over planned memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection
from dataclasses import replace

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.schedule import segments
from lockstep.compiler.schedule.addressing import Buffers, merge_loops, split_repeats
from lockstep.compiler.schedule.arena import assign_bins
from lockstep.compiler.schedule.context import Context
from lockstep.compiler.schedule.cpu.conversions import with_float_codes
from lockstep.compiler.schedule.cpu.planes import with_plane_rank
from lockstep.compiler.schedule.cuda.block_products import unpack_in_panels
from lockstep.compiler.schedule.cuda.conversions import with_conversions
from lockstep.compiler.schedule.cuda.overlap import group_kernels
from lockstep.compiler.schedule.cuda.persistent_loops import with_persistent_loops
from lockstep.compiler.schedule.cuda.products import kept_wide
from lockstep.compiler.schedule.cuda.score_operands import store_score_operands
from lockstep.compiler.schedule.cuda.sibling_copies import fuse_sibling_copies
from lockstep.compiler.schedule.cuda.side_codes import with_side_codes
from lockstep.compiler.schedule.cuda.single_rows import fuse_single_rows
from lockstep.compiler.schedule.cuda.specialization import with_specialized_warps
from lockstep.compiler.schedule.cuda.storage import rounded_tensors
from lockstep.compiler.schedule.drafting import draft
from lockstep.compiler.schedule.epilogues import fuse_epilogues
from lockstep.compiler.schedule.formats import ROUNDED
from lockstep.compiler.schedule.fusion import fuse
from lockstep.compiler.schedule.in_place import update_in_place
from lockstep.compiler.schedule.layouts import Layouts, order_loops
from lockstep.compiler.schedule.operands import Drafts
from lockstep.compiler.schedule.parameters import parameterize
from lockstep.compiler.schedule.segments import Cut, Floating
from lockstep.compiler.schedule.staged_stores import thin_sums, with_staged_store
from lockstep.compiler.schedule.steps import HostStep, Schedule, Segment
from lockstep.compiler.schedule.verify import verify_kernels
from lockstep.errors import UnsupportedModel
from lockstep.program.target import CudaTarget


def schedule_graph(
    graph: prim.Graph, context: Context, outer: Floating, stacked: Collection[Tensor] = ()
) -> Schedule:
    """Schedules a graph. `stacked` outputs go into a loop's stack, at any alignment."""
    if isinstance(context.target, CudaTarget):
        graph = with_persistent_loops(graph, context.ledger)
    graph = segments.with_own_views(graph, outer)
    parts = segments.split_at_barriers(graph, outer)
    made = [part.barrier.outputs if isinstance(part, Cut) else part.outputs for part in parts]
    last_use = {
        x: i for i, part in enumerate(parts) for x in (*made[i], *segments.tensors_read(part))
    }
    released: list[list[Tensor]] = [[] for _ in parts]
    for tensor in dict.fromkeys(itertools.chain(*made)):
        if tensor not in graph.outputs:
            released[last_use[tensor]].append(tensor)
    steps = [
        _host_step(x, context) if isinstance(x, Cut) else _segment_or_simpler(x, context, stacked)
        for x in parts
    ]
    # A barrier may hand on what it reads as one of its own results.
    lent = [x for x in parts if isinstance(x, Cut) and not isinstance(x.barrier, prim.ReadBack)]
    held = {*graph.outputs, *(x for cut in lent for x in segments.tensors_read(cut))}
    owned = {x for part in parts if not isinstance(part, Cut) for x in part.outputs}
    for position, step in enumerate(steps):
        if isinstance(step, Segment):
            spent = frozenset(x for x in step.graph.inputs if last_use[x] == position) - held
            steps[position] = replace(step, spent=spent, disposable=spent & owned)
    return Schedule(steps=tuple(steps), released=tuple(map(tuple, released)), outputs=graph.outputs)


def _host_step(cut: Cut, context: Context) -> HostStep:
    step = cut.barrier
    if isinstance(step, prim.Loop):
        body = segments.with_own_outputs(step.body)
        stacked = body.outputs[len(body.outputs) - len(step.results) + len(step.initial) :]
        blocks = [
            schedule_graph(body, context, cut.floating, stacked),
            schedule_graph(segments.empty_stacks(step), context, {}),
        ]
    else:
        blocks = [schedule_graph(x, context, cut.floating) for x in prim.subgraphs(step)]
    return HostStep(step, tuple(blocks))


def _segment_or_simpler(
    graph: prim.Graph, context: Context, stacked: Collection[Tensor]
) -> Segment:
    """Schedules a segment. If that fails, it leaves out the rule to blame, or else all rules."""
    ledger, start = context.ledger, len(context.ledger.applied)
    try:
        return _segment(graph, context, stacked)
    except (UnsupportedModel, MemoryError):
        raise
    except Exception as error:
        tried = ledger.applied[start:]
        # The last rule may have failed before it was counted.
        rules = dict.fromkeys(["fuse_epilogue", *(decision.rule for decision in reversed(tried))])
        ways = {x: replace(ledger, disabled=(*ledger.disabled, x)) for x in rules}
        for name, stricter in (ways | {"fusion": replace(ledger, limit=0)}).items():
            del ledger.applied[start:]
            with contextlib.suppress(Exception):
                segment = _segment(graph, replace(context, ledger=stricter), stacked)
                origins = frozenset().union(*(x.origins for x in tried if x.rule == name))
                ledger.report_undone(name, origins, error)
                return segment
        raise


def _segment(segment: prim.Graph, context: Context, stacked: Collection[Tensor]) -> Segment:
    target, ledger = context.target, context.ledger
    boundary = {*segment.inputs, *segment.outputs}
    drafts = Drafts(context, Layouts(boundary), segment.primitives)
    for step in segment.primitives:
        if isinstance(step, prim.Compute):
            draft(step, drafts)
    stored = boundary | drafts.operands | drafts.kept
    kernels = fuse(drafts.kernels, stored, boundary, ledger)
    unfused = set() if isinstance(target, CudaTarget) else thin_sums(kernels)
    kernels = fuse_epilogues(kernels, stored | unfused, ledger)
    if isinstance(target, CudaTarget):
        kernels = store_score_operands([kept_wide(x, context) for x in kernels], drafts)
        kernels = unpack_in_panels(fuse_single_rows(kernels, boundary, drafts), drafts)
        kernels = [with_specialized_warps(kernel, context) for kernel in kernels]
    verify_kernels(kernels, segment)
    kernels = [order_loops(kernel, drafts.layouts) for kernel in kernels]
    kernels = [x for kernel in kernels for x in with_staged_store(kernel, drafts)]
    if isinstance(target, CudaTarget):
        kernels = with_side_codes(kernels, ledger)
    else:
        kernels = [with_float_codes(kernel, ledger) for kernel in kernels]
    rounded = rounded_tensors(kernels, drafts, boundary)
    buffers = Buffers(drafts.layouts, dict.fromkeys(rounded, ROUNDED[context.precision]))
    kernels = [merge_loops(split_repeats(buffers.flatten(kernel))) for kernel in kernels]
    tensors = buffers.buffer_of
    if isinstance(target, CudaTarget):
        kernels = fuse_sibling_copies([with_conversions(x, context) for x in kernels], ledger)
    else:
        lengths = {buffer: tensor.size for tensor, buffer in tensors.items()}
        kernels = [with_plane_rank(kernel, lengths) for kernel in kernels]
    overlaps = isinstance(target, CudaTarget) and target.overlaps_kernels
    counts = {y: x.data.size for x, y in tensors.items() if overlaps and x.data is not None}
    unaligned = {tensors[x] for x in stacked if x in tensors}
    instances = [
        parameterize(x, context.precision_of(x.origins), counts, unaligned) for x in kernels
    ]
    tensor_of = {buffer: tensor for tensor, buffer in tensors.items()}
    instances = update_in_place(instances, tensor_of, segment, unaligned, ledger)
    instances = [instance for instance in instances if instance.chosen != 0]
    groups = group_kernels(instances, ledger) if overlaps else [[x] for x in instances]
    nbytes = {
        buffer: tensor.size * buffer.dtype.itemsize
        for tensor, buffer in tensors.items()
        if tensor.data is None and tensor not in boundary
    }
    return Segment(
        graph=segment,
        groups=groups,
        boundary={buffer: tensor for tensor, buffer in tensors.items() if tensor in boundary},
        constants={
            buffer: buffers.contents(x) for x, buffer in tensors.items() if x.data is not None
        },
        bins=[{x: nbytes[x] for x in members} for members in assign_bins(groups, nbytes)],
    )
