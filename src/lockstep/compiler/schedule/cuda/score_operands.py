"""Stores the masks and biases of the GPU's attention in the form that it reads fastest."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import (
    cost_of,
    guarded,
    loads_in,
    postorder,
    replace,
    substitute,
)
from lockstep.compiler.schedule.kernels import (
    AttentionKernel,
    Axes,
    Kernel,
    LoopKernel,
    estimate,
    volume,
)
from lockstep.compiler.schedule.operands import Drafts
from lockstep.program.abi import VECTOR_BYTES

# No block of keys is longer, so none reaches past the end of a padded row.
MOST_KEYS_AT_ONCE = 128


def store_score_operands(kernels: Sequence[Kernel], drafts: Drafts) -> list[Kernel]:
    """All layers that read one mask share its copy."""
    attentions = [kernel for kernel in kernels if isinstance(kernel, AttentionKernel)]
    readers = Counter(part for kernel in attentions for part in values_of_a_key(kernel))
    copies: dict[Expr, Expr] = {}
    result: list[Kernel] = []
    for kernel in kernels:
        if isinstance(kernel, AttentionKernel):
            padded = Index("padded", sizes.round_up(kernel.position.extent, MOST_KEYS_AT_ONCE))
            wanted: dict[Expr, Index] = {
                x: padded for x in loads_in(kernel.score) if _is_worth_padding(x, kernel)
            }
            # Each block of queries would work these out again.
            wanted |= {
                x: kernel.position for x in values_of_a_key(kernel) if readers[x] > 1 and cost_of(x)
            }
            for value, last in wanted.items():
                if value not in copies and drafts.ledger.allow("store_mask", kernel.origins):
                    result.append(_copy(value, kernel, last, drafts, len(result)))
                    copies[value] = result[-1].place
            score = replace(kernel.score, {x: copies[x] for x in wanted if x in copies})
            kernel = dataclasses.replace(kernel, score=score, padded=padded)
        result.append(kernel)
    return result


def values_of_a_key(kernel: AttentionKernel) -> list[Expr]:
    """The largest parts of a score that come from memory, and are the same for every query."""

    def is_part(node: Expr) -> bool:
        if node.indices.difference(kernel.batch) != {kernel.position}:
            return False
        inside = postorder([node])
        has_loads = any(isinstance(x, Load) and kernel.position in x.indices for x in inside)
        return has_loads and not any(isinstance(x, ex.Accumulator | ex.Checked) for x in inside)

    return list(filter(is_part, postorder([kernel.score], stop=is_part)))


def _axes_of(value: Expr, kernel: AttentionKernel) -> Axes:
    return tuple(x for x in (*kernel.batch, kernel.row, kernel.position) if x in value.indices)


def _is_worth_padding(load: Load, kernel: AttentionKernel) -> bool:
    """It is no larger than what it copies, and several heads read it."""
    dtype, axes = load.tensor.dtype, _axes_of(load, kernel)
    if axes[-2:] != (kernel.row, kernel.position) or len(loads_in(load)) > 1 or load.computed:
        return False
    is_aligned = sizes.modulo(kernel.position.extent * dtype.itemsize, VECTOR_BYTES) == 0
    is_shared = not load.indices.issuperset(kernel.batch)
    return is_shared and not is_aligned and estimate(volume(axes)) <= estimate(load.tensor.size)


def _copy(value: Expr, kernel: AttentionKernel, last: Index, drafts: Drafts, number: int) -> Kernel:
    axes = (*_axes_of(value, kernel)[:-1], last)
    dtype = value.tensor.dtype if isinstance(value, Load) else value.dtype
    copy = Tensor(f"mask.{number}", dtype, tuple(axis.extent for axis in axes))
    drafts.layouts.fix_row_major(copy)
    moved = substitute(value, sizes.bind_indices((kernel.position,), (last,)))
    element = guarded(moved, ex.less(last, kernel.position.extent))
    return LoopKernel(copy[axes], element, axes, origins=kernel.origins)
