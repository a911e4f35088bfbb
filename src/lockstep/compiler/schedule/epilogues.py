"""Moves a map into the contraction whose sums it reads one to one."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.traversal import replace
from lockstep.compiler.schedule.inversion import invert
from lockstep.compiler.schedule.kernels import Kernel, LoopKernel, substitute_in


def possible_epilogues(drafts: Sequence[Kernel]) -> dict[Tensor, int]:
    """The values that a contraction could store in place of its sums, with its position.

    Maps lead to such a value one to one, and nothing else needs the values on the way.
    """
    reads = [kernel.reads() for kernel in drafts]
    readers = Counter(load.tensor for loads in reads for load in loads)
    origin: dict[Tensor, int] = {}
    open_reads: Counter[int] = Counter()
    epilogues = {}
    for position, kernel in enumerate(drafts):
        if isinstance(kernel.value, ex.Accumulator):
            origin[kernel.output] = position
        elif isinstance(kernel, LoopKernel) and not isinstance(kernel.value, ex.Fold):
            derived = [load for load in reads[position] if load.tensor in origin]
            sources = [origin[x.tensor] for x in derived if invert(x, kernel.axes) is not None]
            if sources:
                origin[kernel.output] = max(sources)
                open_reads[max(sources)] -= sources.count(max(sources))
        if kernel.output in origin:
            if open_reads[origin[kernel.output]] == 0:
                epilogues[kernel.output] = origin[kernel.output]
            open_reads[origin[kernel.output]] += readers[kernel.output]
    return epilogues


def fuse_epilogues(
    kernels: Sequence[Kernel], stored: Collection[Tensor], ledger: Ledger
) -> list[Kernel]:
    """Fuses each contraction with the map that reads its sums one to one.

    The merged kernel takes the map's place, where everything that it reads is ready. A map that
    joins branches goes to the longest. The others can then run beside that one's start.
    """
    if not ledger.is_enabled("fuse_epilogue"):
        return list(kernels)
    reads: dict[Tensor, list[tuple[int, ex.Load]]] = defaultdict(list)
    depths: Counter[Tensor] = Counter()
    for position, kernel in enumerate(kernels):
        for load in kernel.reads():
            reads[load.tensor].append((position, load))
            depths[kernel.output] = max(depths[kernel.output], depths[load.tensor] + 1)
    result: list[Kernel | None] = list(kernels)
    for position, kernel in sorted(enumerate(kernels), key=lambda x: (-depths[x[1].output], -x[0])):
        if not isinstance(kernel.value, ex.Accumulator) or kernel.output in stored:
            continue
        match reads[kernel.output]:
            case [(later, load)] if isinstance(reader := result[later], LoopKernel):
                merged = None if reader.folds else _merged(kernel, reader, load)
                if merged is not None and ledger.allow("fuse_epilogue", merged.origins):
                    result[position], result[later] = None, merged
    return [kernel for kernel in result if kernel is not None]


def _merged(contraction: Kernel, reader: LoopKernel, load: ex.Load) -> Kernel | None:
    inverse = invert(load, reader.axes)
    if inverse is None:
        return None
    position = sizes.bind_indices(sizes.loop_indices(load.tensor.shape), contraction.target.at)
    reader = dataclasses.replace(reader, value=replace(reader.value, {load: contraction.value}))
    moved = {axis: sizes.substitute(at, position) for axis, at in inverse.items()}
    reader = substitute_in(reader, moved)
    origins = contraction.origins | reader.origins
    return dataclasses.replace(contraction, place=reader.place, value=reader.value, origins=origins)
