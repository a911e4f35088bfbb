"""Turns a chain of operators from one byte to another into a lookup table."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import traversal
from lockstep.compiler.ir.byte_tables import ENTRIES, entry_for
from lockstep.compiler.ir.evaluation import Grid
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import inline, is_tangled, postorder
from lockstep.compiler.rewrite.neighbourhood import Neighbourhood, whole
from lockstep.compiler.rewrite.quantized.codes import BYTES, decoding_of, rounding_in
from lockstep.dtypes import Array, DType

_LONGEST_CHAIN = 96


def tabulate(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """A table that changes nothing, as around a Reshape or a Split, leaves only a view."""
    if not isinstance(step, prim.Map) or rounding_in(step) is None:
        return None
    if _is_interior(graph, step.output):
        return None
    body, origins = in_codes(graph, step, through_codes=True)
    if (sources := codes_read(body)) is None or len(sources) != 1:
        return None
    (source,) = sources
    code = source if source.dtype is DType.UINT8 else ex.bitcast(source, DType.UINT8)
    values = values_for_all_codes(body, sources)
    if not np.array_equal(values, np.arange(ENTRIES)):
        code = Tensor(f"{step.output}.table", DType.UINT8, values.shape, values)[entry_for(code)]
    return [replace(step, body=code, origins=origins)]


def in_codes(
    graph: Neighbourhood, step: prim.Map, *, through_codes: bool = False
) -> tuple[Expr, frozenset[int]]:
    """The body in terms of the bytes before it, as far as maps lead, and those maps' nodes."""
    origins, budget = set(step.origins), _LONGEST_CHAIN
    expanded: dict[Tensor, Expr] = {}

    def expand(node: Expr) -> Expr:
        nonlocal budget
        if not isinstance(node, Load) or is_tangled(node) or node.guard is not ex.TRUE:
            return node
        tensor, producer = node.tensor, graph.producers.get(node.tensor)
        if tensor not in expanded:
            if not budget or not _is_exact_map(producer):
                return node
            if tensor.dtype is DType.UINT8 and not (through_codes and _is_interior(graph, tensor)):
                return node
            assert isinstance(producer, prim.Map)
            budget -= 1
            origins.update(producer.origins)
            decoding = decoding_of(graph, producer.body) if tensor.dtype.is_float else None
            body = producer.body if decoding is None else decoding.real
            expanded[tensor] = traversal.transform(body, expand)
        return inline(node, expanded[tensor])

    return traversal.transform(step.body, expand), frozenset(origins)


def _is_exact_map(step: prim.Primitive | None) -> bool:
    """A map whose store does not round."""
    return isinstance(step, prim.Map) and step.output.dtype is step.output.dtype.computed


def codes_read(body: Expr) -> list[Load] | None:
    """The loads of bytes, if the value depends on nothing else."""
    nodes = postorder([body], stop=lambda node: isinstance(node, Load))
    loads = [node for node in nodes if isinstance(node, Load)]
    are_codes = all(x.tensor.dtype in BYTES and x.guard is ex.TRUE for x in loads)
    is_pure = all(isinstance(x, Load | ex.Apply | ex.Const) for x in nodes)
    return loads if are_codes and is_pure else None


def values_for_all_codes(body: Expr, sources: list[Load]) -> Array:
    """With an axis for each source, along which its bits count from 0 to 255."""
    axes = tuple(Index(f"code{number}", ENTRIES) for number in range(len(sources)))
    bits = np.arange(ENTRIES, dtype=np.uint8)
    codes: dict[Expr, Expr] = {
        x: Tensor("codes", x.dtype, bits.shape, bits.view(x.dtype.numpy))[axis]
        for x, axis in zip(sources, axes, strict=True)
    }
    return np.ascontiguousarray(Grid(axes, {}, {}).full(traversal.replace(body, codes)))


def _is_interior(graph: Neighbourhood, codes: Tensor) -> bool:
    """Whether these codes are a function of one byte, and serve only later codes that are too."""
    roots = graph.analysis(_roots)
    if codes not in roots or rounding_in(graph.producers[codes]) is None:
        return False
    pending, seen = [codes], {codes}
    while pending:
        if (tensor := pending.pop()) in graph.outputs:
            return False
        for reader in graph.readers[tensor]:
            if not isinstance(reader, prim.Map) or roots.get(reader.output) is not roots[codes]:
                return False
            if rounding_in(reader) is None and reader.output not in seen:
                seen.add(reader.output)
                pending.append(reader.output)
    return True


def _roots(graph: Neighbourhood) -> dict[Tensor, Tensor]:
    """The earliest bytes that each tensor is a function of, element by element."""
    roots: dict[Tensor, Tensor] = {}
    for step in graph.producers.values():
        if isinstance(step, prim.Map) and _is_exact_map(step):
            sources = {roots.get(x, x) for x in step.inputs}
            if (
                len(sources) == 1
                and (root := sources.pop()).dtype in BYTES
                and _is_elementwise(step)
            ):
                roots[step.output] = root
    return roots


def _is_elementwise(step: prim.Map) -> bool:
    return all(
        isinstance(x, Load) and x.tensor.shape == step.output.shape and x is whole(x.tensor)
        for x in postorder([step.body])
        if not isinstance(x, ex.Apply | ex.Const)
    )
