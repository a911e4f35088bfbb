"""Cuts a graph at its barriers into segments, each of which becomes one native call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.traversal import cost_of, is_view

Floating = Mapping[Tensor, prim.Map]


@dataclass(frozen=True)
class Cut:
    """A barrier, and the maps that its subgraphs may repeat instead of reading their results."""

    barrier: prim.Barrier
    floating: Floating


def split_at_barriers(graph: prim.Graph, outer: Floating) -> list[prim.Graph | Cut]:
    """A graph's segments and barriers. Each segment repeats the views that it needs."""
    floating = dict(outer)
    parts: list[list[prim.Primitive] | Cut] = []
    current: list[prim.Primitive] = []
    placed: set[Tensor] = set()

    def pull(tensors: Iterable[Tensor]) -> None:
        pending = list(tensors)[::-1]
        while pending:
            tensor = pending[-1]
            if tensor not in floating or tensor in placed:
                pending.pop()
            elif missing := [
                x for x in floating[tensor].inputs if x in floating and x not in placed
            ]:
                pending += missing
            else:
                current.append(floating[tensor])
                placed.add(tensor)

    for step in graph.primitives:
        if isinstance(step, prim.Barrier):
            pull(step.operands)
            parts += [current, Cut(step, floating)]
            current, placed = [], set()
        elif isinstance(step, prim.Map) and _floats(step):
            floating[step.output] = step
        else:
            pull(step.inputs)
            current.append(step)
    pull(graph.outputs)
    return _with_boundaries([*parts, current], graph.outputs)


def _floats(step: prim.Map) -> bool:
    return is_view(step.body) or (not step.inputs and cost_of(step.body) <= 8)


def tensors_read(part: prim.Graph | Cut) -> list[Tensor]:
    """The stored tensors that a part needs, which for a subgraph are those behind its views."""
    if isinstance(part, prim.Graph):
        return list(part.inputs)
    read = dict.fromkeys(part.barrier.operands)
    pending = [x for graph in prim.subgraphs(part.barrier) for x in graph.captured()]
    seen: set[Tensor] = set()
    while pending:
        tensor = pending.pop()
        if tensor not in part.floating:
            read[tensor] = None
        elif tensor not in seen:
            seen.add(tensor)
            pending += part.floating[tensor].inputs
    return list(read)


def _with_boundaries(
    parts: list[list[prim.Primitive] | Cut], outputs: Iterable[Tensor]
) -> list[prim.Graph | Cut]:
    needed = set(outputs)
    result: list[prim.Graph | Cut] = []
    for part in reversed(parts):
        if isinstance(part, Cut):
            result.append(part)
        elif part:
            results = tuple(x for step in part for x in step.outputs if x in needed)
            needed.difference_update(results)
            captured = prim.Graph((), tuple(part), results).captured()
            result.append(
                prim.Graph(tuple(x for x in captured if x.data is None), tuple(part), results)
            )
        else:
            continue
        needed.update(tensors_read(result[-1]))
    return result[::-1]


def with_own_views(graph: prim.Graph, outer: Floating) -> prim.Graph:
    """Renames the `outer` views that a subgraph stores, as the graph around may store them too."""
    copies: dict[Tensor, prim.Map] = {}

    def own(member: Any) -> Any:
        if isinstance(member, tuple):
            return tuple(map(own, member))
        if not (isinstance(member, Tensor) and member in outer):
            return member
        if member not in copies:
            copies[member] = _copy_of(member, f"{member}.inner", outer[member].origins)
        return copies[member].output

    steps = [
        replace(step, **{x.name: own(getattr(step, x.name)) for x in fields(step)})
        if isinstance(step, prim.Barrier) and not outer.keys().isdisjoint(step.operands)
        else step
        for step in graph.primitives
    ]
    outputs = own(graph.outputs)
    return replace(graph, primitives=(*copies.values(), *steps), outputs=outputs)


def _copy_of(tensor: Tensor, name: str, origins: frozenset[int] = frozenset()) -> prim.Map:
    element = tensor[sizes.loop_indices(tensor.shape)]
    return prim.Map(Tensor(name, tensor.dtype, tensor.shape), element, origins=origins)


def with_own_outputs(body: prim.Graph) -> prim.Graph:
    """Gives each output a buffer of its own, which the next iteration cannot overwrite."""
    copies, outputs = [], []
    computed = {step.output for step in body.primitives if isinstance(step, prim.Compute)}
    for position, tensor in enumerate(body.outputs):
        if tensor not in computed or tensor in outputs:
            copies.append(_copy_of(tensor, f"{tensor}.output{position}"))
            tensor = copies[-1].output
        outputs.append(tensor)
    return replace(body, primitives=(*body.primitives, *copies), outputs=tuple(outputs))


def empty_stacks(loop: prim.Loop) -> prim.Graph:
    """What a loop stacks if it never runs."""
    maps = []
    for stack in loop.results[len(loop.initial) :]:
        shape = (0, *[0 if extent in loop.binds else extent for extent in stack.shape[1:]])
        maps.append(
            prim.Map(Tensor(f"{stack}.empty", stack.dtype, shape), ex.const(0, stack.dtype))
        )
    return prim.Graph((), tuple(maps), tuple(step.output for step in maps))
