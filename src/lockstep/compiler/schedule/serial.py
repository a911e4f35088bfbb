"""Drafts the kernels of the primitives whose definition goes through a row in order."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, loop_indices
from lockstep.compiler.schedule import kernels
from lockstep.compiler.schedule.kernels import variables
from lockstep.compiler.schedule.operands import Drafts


def scan(step: prim.Scan, drafts: Drafts) -> kernels.Kernel:
    indices, position = loop_indices(step.output.shape), Index("r0", step.output.shape[step.axis])
    before, after = indices[: step.axis], indices[step.axis + 1 :]
    at = (*before, position, *after)
    drafts.layouts.fix_row_major(step.output)
    return kernels.ScanKernel(
        place=step.output[at],
        value=step.source[at],
        rows=variables(before + after),
        steps=(position,),
        operation=step.operation,
    )


def eliminate(step: prim.Eliminate, drafts: Drafts) -> kernels.Kernel:
    count, order, _ = step.matrices.shape
    row, column = Index("i1", order), Index("i2", order)
    at = (*loop_indices([count]), row, column)
    drafts.layouts.fix_row_major(step.output)
    return kernels.EliminationKernel(
        place=step.output[at[: step.output.rank]],
        value=step.matrices[at],
        batch=variables(at[:1]),
        row=row,
        column=column,
        inverts=step.inverts,
    )


def sort(step: prim.Sort) -> kernels.Kernel:
    rows = loop_indices(step.output.shape[:-1])
    rank, position = Index("rank", step.output.shape[-1]), Index("r0", step.keys.shape[-1])
    return kernels.SortKernel(
        place=step.output[*rows, rank],
        value=step.keys[*rows, position],
        rows=variables(rows),
        steps=(rank,),
        position=position,
    )


def compact(step: prim.Compact) -> kernels.Kernel:
    rank, chunk = Index("rank", step.output.shape[0]), Index("chunk", step.counts.shape[0])
    return kernels.CompactKernel(
        place=step.output[rank],
        value=step.holds,
        rows=(),
        steps=(rank,),
        position=Index("r0", step.length),
        chunk=chunk,
        start=ex.load(step.counts, (chunk - 1,), ex.less(0, chunk)),
    )


def suppress(step: prim.Suppress) -> kernels.Kernel:
    image, label = loop_indices(step.output.shape[:2])
    rank, position = Index("rank", step.output.shape[-1]), Index("r0", step.keys.shape[-1])
    coordinate = Index("coordinate", step.boxes.shape[-1])
    return kernels.SuppressKernel(
        place=step.output[image, label, rank],
        value=step.keys[image, label, position],
        rows=variables((image, label)),
        steps=(rank,),
        position=position,
        coordinate=coordinate,
        box=step.boxes[image, position, coordinate],
        overlap=step.overlap[()],
    )


def scatter(step: prim.Scatter, drafts: Drafts) -> kernels.Kernel:
    """The kernel of a scatter's updates, which follows a copy of the base.

    Its rows are the loops that surely hit different elements.
    """
    shape = step.output.shape
    is_total = step.is_injective and step.extents == shape and step.guard is ex.TRUE
    # Where all is replaced, one element's copy still tells that the two may share their memory.
    is_replaced = is_total and step.operation is None
    at = loop_indices([sizes.minimum(x, 1) for x in shape] if is_replaced else shape)
    copy = kernels.LoopKernel(step.output[at], step.base[at], variables(at), origins=step.origins)
    drafts.add(copy)
    del drafts.definitions[step.output]
    loops = variables(loop_indices(step.extents, "r"))
    rows = tuple(loop for loop in loops if step.is_injective or loop in step.at)
    indirect = [axis for axis, x in enumerate(step.at) if not (isinstance(x, int) or x in rows)]
    extents = [step.output.shape[axis] for axis in indirect]
    return kernels.ScatterKernel(
        place=ex.Load(step.output, step.at, step.guard),
        value=step.value,
        rows=rows,
        steps=tuple(loop for loop in loops if loop not in rows),
        operation=step.operation,
        slot=ex.scalar(sizes.flatten_index([step.at[axis] for axis in indirect], extents)),
        slots=Index("slot", sizes.product(extents)),
        elements=Index("element", step.output.size if step.operation else 0),
    )
