"""Lets a scatter update its base where that lies, instead of a copy of it.

A scatter is drafted as a copy and then the updates. If nothing reads the base after the copy, the
two can be one buffer. Inside the arena that is settled here, and the copy goes. The memory of a
segment's inputs and outputs is the runtime's to choose, so their copy stays, but may be skipped.

The copy that reshapes the result of a scatter, a scan or a sort goes in the same way.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.primitives import Graph, Scatter
from lockstep.compiler.schedule.kernels import LoopKernel, ScatterKernel, SerialKernel
from lockstep.compiler.schedule.parameters import Instance


def update_in_place(
    kernels: Sequence[Instance],
    tensor_of: Mapping[Tensor, Tensor],
    segment: Graph,
    unaligned: Collection[Tensor],
    ledger: Ledger,
) -> list[Instance]:
    """The kernels without the copies that are needless. `tensor_of` has each buffer's tensor."""
    inputs, outputs = set(segment.inputs), set(segment.outputs)
    scattered = {x.output for x in kernels if isinstance(x.template.kernel, ScatterKernel)}
    unfused = {x.output for x in kernels if isinstance(x.template.kernel, SerialKernel)}
    reused = {x.output: x.reuses for x in segment.primitives if isinstance(x, Scatter)}
    merged: dict[Tensor, Tensor] = {}
    used_later: set[Tensor] = set()

    def can_share(source: Tensor, target: Tensor) -> bool:
        base, result = tensor_of[source], tensor_of[target]
        if source in used_later or base in outputs or base.data is not None:
            return False
        # A caller can bind an input and an output to one buffer only if their sizes agree.
        may_fit = base.size == result.size or (base in inputs and base is reused.get(result))
        is_alike = may_fit and base.dtype is result.dtype and source.dtype is target.dtype
        return is_alike and target not in unaligned and (base not in inputs or result in outputs)

    kept = []
    for drafted in reversed(kernels):
        kernel = replace(drafted, buffers=tuple(merged.get(x, x) for x in drafted.buffers))
        source = _source_of_copy(drafted)
        if source is None and isinstance(drafted.template.kernel, LoopKernel):
            # Only on a segment's boundary do the past and the present surely have one layout.
            present = tensor_of[drafted.output]
            if (past := reused.get(present)) in inputs and present in outputs:
                source = next((x for x in drafted.buffers if tensor_of[x] is past), None)
        if (
            source is not None
            and (drafted.output in scattered or source in unfused)
            and can_share(source, kernel.output)
            and ledger.allow("update_in_place", kernel.origins)
        ):
            if tensor_of[source] not in inputs:
                merged[source] = kernel.output
                used_later.add(source)
                continue
            kernel = replace(kernel, copies=source)
        used_later.update(drafted.buffers)
        kept.append(kernel)
    return _with_early_copies(kept[::-1])


def _with_early_copies(kernels: list[Instance]) -> list[Instance]:
    """Moves skippable copies ahead of scatters, so that the GPU can run two of those at once."""
    for position in range(1, len(kernels)):
        scatter, copy = kernels[position - 1 : position + 1]
        is_between = copy.copies is not None and isinstance(scatter.template.kernel, ScatterKernel)
        if is_between and scatter.output not in copy.buffers and copy.copies not in scatter.buffers:
            kernels[position - 1 : position + 1] = copy, scatter
    return kernels


def _source_of_copy(instance: Instance) -> Tensor | None:
    """The buffer that a kernel reads, if all it does is put each element at the same offset."""
    kernel = instance.template.kernel
    value = kernel.value
    if not (isinstance(kernel, LoopKernel) and isinstance(value, ex.Load)):
        return None
    if value.at != kernel.target.at or value.guard is not ex.TRUE:
        return None
    return instance.buffers[instance.template.buffers.index(value.tensor)]
