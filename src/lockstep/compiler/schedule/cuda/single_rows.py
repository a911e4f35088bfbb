"""For a single token, a decoder's large kernels do the work of the small ones before them.

A product takes in its norm and its gate, and attention the query's rotation and the cache's new
rows. All are so short that each launch's latency counts. Those guests still run for more tokens.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Leaf, Size
from lockstep.compiler.ir.traversal import inline, loads_in, postorder, substitute, tensors_in
from lockstep.compiler.schedule.cuda.matvec import stages_a_row
from lockstep.compiler.schedule.formats import FLOAT16, Operand
from lockstep.compiler.schedule.kernels import (
    AttentionKernel,
    Kernel,
    LoopKernel,
    MatVecKernel,
    ScatterKernel,
    has_many_rows,
    is_decoding,
    volume,
)
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType


def fuse_single_rows(
    kernels: Sequence[Kernel], boundary: Collection[Tensor], drafts: Drafts
) -> list[Kernel]:
    readers: dict[Tensor, list[int]] = defaultdict(list)
    writers: dict[Tensor, list[int]] = defaultdict(list)
    for position, kernel in enumerate(kernels):
        writers[kernel.output].append(position)
        for tensor in dict.fromkeys(load.tensor for load in kernel.reads()):
            readers[tensor].append(position)
    fused = [
        replace(x, is_staged=stages_a_row(x, drafts.target)) if isinstance(x, MatVecKernel) else x
        for x in kernels
    ]
    for output, (*earlier, position) in writers.items():
        guest, later = fused[position], [fused[x] for x in readers[output]]
        # Only a cache is stored for a single token too.
        if (earlier or output in boundary) and not isinstance(guest, ScatterKernel):
            continue
        rule, hosts = _hosts_of(guest, later)
        if hosts and drafts.ledger.allow(rule, guest.origins):
            fused[position] = replace(guest, chosen=_is_for_more(hosts[0]))
            for place, host in zip(readers[output], hosts, strict=True):
                fused[place] = replace(host, origins=host.origins | guest.origins)
    return fused


def _is_for_more(host: Kernel) -> Size:
    """1 where the host's guests run by themselves, otherwise 0."""
    if isinstance(host, AttentionKernel):
        return 1 - is_decoding(host)
    assert isinstance(host, MatVecKernel)
    return has_many_rows(host, 1)


def _hosts_of(guest: Kernel, readers: Sequence[Kernel]) -> tuple[str, list[Kernel]]:
    """A rule, and the readers of a kernel's result once they do its work, if they can."""
    products = [x for x in readers if isinstance(x, MatVecKernel) and x.is_staged]
    hosts = [*products, *(x for x in readers if isinstance(x, AttentionKernel))]
    factors = {_is_for_more(x) for x in hosts}
    if len(hosts) < len(readers) or len(factors) != 1 or 1 in factors:
        return "", []
    if any(x.may_fault for x in (guest.place, guest.value)):
        return "", []
    match guest, hosts:
        case LoopKernel(), [AttentionKernel() as host] if _is_query_of(guest, host):
            rotated = ex.apply("round_half", inline(host.query.load, guest.value))
            return "fuse_query", [replace(host, rotated=rotated)]
        case ScatterKernel(operation=None), [AttentionKernel() as host]:
            return "fuse_cache_write", _with_cache_write(host, guest)
        case LoopKernel(), _ if products == hosts and all(_is_norm_of(guest, x) for x in products):
            return "fuse_norm", [
                replace(x, norm=inline(x.left.load, guest.value)) for x in products
            ]
        case MatVecKernel(), [MatVecKernel() as product] if _is_gate_of(guest, product):
            return "fuse_gate", [_with_gate(product, guest)]
    return "", []


def _is_read_only_as(operand: Operand, host: Kernel, tensor: Tensor) -> bool:
    """Whether the host's one use of a tensor is as this plain float16 operand."""
    if operand.format is not FLOAT16 or not isinstance(load := operand.loads[0], ex.Load):
        return False
    uses = [x for x in host.expressions() if tensor in tensors_in(x)]
    return uses == [load] and load.tensor is tensor and load.guard is ex.TRUE and not load.computed


def _is_query_of(guest: LoopKernel, attention: AttentionKernel) -> bool:
    return not guest.folds and _is_read_only_as(attention.query, attention, guest.output)


def _with_cache_write(attention: AttentionKernel, write: ScatterKernel) -> list[Kernel]:
    """It is empty unless the scatter writes one whole row of each head for each query."""
    is_key = _is_read_only_as(attention.key, attention, write.output)
    if not (is_key or _is_read_only_as(attention.values, attention, write.output)):
        return []
    read, along = (
        (attention.key, attention.depth) if is_key else (attention.values, attention.column)
    )
    axes = zip(write.target.at, read.load.at, strict=True)
    pairs = [
        (own, other)
        for own, other in axes
        if other is not attention.position and (own, other) != (0, 0)
    ]
    renamed: dict[Leaf, Size] = {
        own: other
        for own, other in pairs
        if own in write.axes and other in (*attention.batch, along) and own.extent == other.extent
    }
    tokens = tuple(axis for axis in write.axes if axis not in renamed)
    is_whole = len(set(renamed.values())) == len(pairs) and along in renamed.values()
    if not is_whole or volume(tokens) != attention.row.extent:
        return []
    renamed |= dict.fromkeys(tokens, 0)
    place, value = (substitute(x, renamed) for x in (write.place, write.value))
    if not isinstance(place, ex.Load) or any(isinstance(x, ex.Fold) for x in postorder([value])):
        return []
    if is_key:
        return [replace(attention, new_key=value, new_key_place=place)]
    return [replace(attention, new_value=value, new_value_place=place)]


def _is_norm_of(norm: LoopKernel, product: MatVecKernel) -> bool:
    """Whether it sums over the product's whole row, and over nothing else, to give that row."""
    if not _is_read_only_as(product.left, product, norm.output):
        return False
    left, extents = product.left.load, [product.depth.extent]
    are_sums = all(
        fold.operation == "add"
        and fold.dtype is DType.FLOAT32
        and [axis.extent for axis in fold.over] == extents
        for fold in norm.folds
    )
    at = zip(sizes.loop_indices(norm.output.shape), left.at, strict=True)
    along = [axis for axis, index in at if product.depth in sizes.indices_of(index)]
    return bool(norm.folds) and are_sums and along == list(norm.inner)


def _is_gate_of(gate: MatVecKernel, product: MatVecKernel) -> bool:
    """Whether both multiply one row alike, and each result needs the gate's of the same column."""
    if gate.gate is not None or product.gate is not None:
        return False
    is_alike = all(
        getattr(gate, name) == getattr(product, name)
        for name in ("batch", "rows", "column", "depth", "left", "norm")
    )
    return (
        is_alike
        and gate.is_staged
        and gate.streamed.format is product.streamed.format
        and gate.output.dtype in (DType.FLOAT32, DType.FLOAT16)
        and [x for x in product.reads() if x.tensor is gate.output] == [gate.place]
        and gate.place in loads_in(product.value)
    )


def _with_gate(product: MatVecKernel, gate: MatVecKernel) -> MatVecKernel:
    is_half = gate.output.dtype is DType.FLOAT16
    value = ex.apply("round_half", gate.value) if is_half else gate.value
    return replace(product, gate=gate.place, gate_value=value, gate_weights=gate.streamed)
