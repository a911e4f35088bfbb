"""Turns a loop with a small body, such as a narrow RNN, into one persistent kernel.

Launching that body's kernels takes several times as long as their work. The entries of a batch must
be independent, as each gets a block, with all its values in shared memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.sizes import Index, Shape, Size, loop_indices
from lockstep.compiler.ir.traversal import (
    inline_all,
    is_view,
    loads_in,
    substitute,
    tensors_in,
    transform,
)
from lockstep.compiler.schedule.kernels import PersistentKernel, Phases
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType

# For one entry. The weights of so many terms stay in a multiprocessor's cache.
_MOST_TERMS, _MOST_VALUES, _MOST_PHASES = 1 << 15, 4096, 12


@dataclass(frozen=True, eq=False)
class PersistentLoop(prim.Compute):
    """The primitive for a `PersistentKernel`, whose fields it has."""

    state: Tensor
    step: Expr
    entry: Size
    unit: Index
    time: Index
    phases: Phases


def with_persistent_loops(graph: prim.Graph, ledger: Ledger) -> prim.Graph:
    maps = {x.output: x.body for x in graph.primitives if isinstance(x, prim.Map)}
    steps: list[prim.Primitive] = []
    for step in graph.primitives:
        parts = _as_one_kernel(step, maps) if isinstance(step, prim.Loop) else None
        steps += parts if parts and ledger.allow("persistent_loop", step.origins) else [step]
    return replace(graph, primitives=tuple(steps))


def draft_persistent(step: PersistentLoop, drafts: Drafts) -> PersistentKernel:
    drafts.kept.update(x for x in step.inputs if x.data is None)
    for tensor in (step.output, step.state, *(x for x in step.inputs if x.data is not None)):
        if tensor not in drafts.layouts:
            drafts.layouts.fix_row_major(tensor)
    position = Index("position", step.output.shape[1])
    return PersistentKernel(
        place=step.output[step.entry, position],
        value=step.step,
        state=step.state[step.entry, step.unit],
        entries=(step.entry,) if isinstance(step.entry, Index) else (),
        position=position,
        unit=step.unit,
        time=step.time,
        phases=step.phases,
    )


def _as_one_kernel(loop: prim.Loop, maps: Mapping[Tensor, Expr]) -> list[prim.Compute] | None:
    trips = loop.trips.data.item() if loop.trips.data is not None else None
    trips = ex.exact_size(maps[loop.trips]) if loop.trips in maps else trips
    if trips is None or loop.condition is not None or loop.varying or not loop.initial:
        return None
    values = _stored_values(loop.body)
    if values is None or not _is_suitable(loop, values):
        return None
    return _Conversion(loop, values, sizes.maximum(trips, 0)).primitives()


def _stored_values(body: prim.Graph) -> dict[Tensor, Expr] | None:
    """The body's tensors with their elements, except for the views, which those read through."""
    views: dict[Tensor, Expr] = {}
    values: dict[Tensor, Expr] = {}
    for step in body.primitives:
        match step:
            case prim.Map():
                element = step.body
            case prim.Reduce():
                element = ex.fold(step.operation, step.over, step.body)
            case prim.MatMul() if step.output.rank == 2:
                row, column = loop_indices(step.output.shape)
                (depth,) = over = loop_indices(step.left.shape[1:], "r")
                element = ex.fold("add", over, step.left[row, depth] * step.right[depth, column])
            case _:
                return None
        is_inlined = is_view(element) and step.output not in body.outputs
        (views if is_inlined else values)[step.output] = inline_all(element, views)
    return values


def _is_suitable(loop: prim.Loop, values: Mapping[Tensor, Expr]) -> bool:
    own = {*loop.body.inputs, *values}
    if not (0 < len(values) <= _MOST_PHASES and set(loop.body.outputs) <= set(values)):
        return False
    if len({x.shape[:1] for x in own}) != 1 or not all(map(_has_small_rows, own)):
        return False
    terms = sum(_width(x) * sizes.high(_terms_of(element)) for x, element in values.items())
    loads = [(x, load) for x, element in values.items() for load in loads_in(element)]
    # Data bounds the trips of a loop that walks along it, and so the time of its kernel.
    walks = any(loop.iteration in sizes.leaves_of(at) for _, load in loads for at in load.at)
    are_independent = all(
        load.at[0] == loop_indices(x.shape)[0] for x, load in loads if load.tensor in own
    )
    is_small = terms <= _MOST_TERMS and sum(map(_width, own)) <= _MOST_VALUES
    return walks and are_independent and is_small


def _has_small_rows(tensor: Tensor) -> bool:
    is_fixed = tensor.rank > 0 and all(isinstance(x, int) and x > 0 for x in tensor.shape[1:])
    return is_fixed and tensor.dtype is DType.FLOAT32 and tensor.shape[0] != 0


def _width(tensor: Tensor) -> int:
    return sizes.high(sizes.product(tensor.shape[1:]))


def _terms_of(element: Expr) -> Size:
    return sizes.product(x.extent for x in element.over) if isinstance(element, ex.Fold) else 1


def _side_by_side(tensors: Sequence[Tensor]) -> list[range]:
    ends = itertools.accumulate(map(_width, tensors), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _element_at(tensor: Tensor, entry: Size, unit: Size) -> Shape:
    return (entry, *sizes.unflatten_index(unit, tensor.shape[1:]))


def _unit_at(tensor: Tensor, at: Shape) -> Size:
    return sizes.flatten_index(at[1:], tensor.shape[1:])


def _may_overwrite(new: Tensor, old: Tensor, values: Mapping[Tensor, Expr]) -> bool:
    """Whether each element of `old` is dead once that of `new` is computed."""
    own, *later = list(values.values())[list(values).index(new) :]
    places = {x.at for x in loads_in(own) if x.tensor is old}
    return places <= {loop_indices(new.shape)} and old not in tensors_in(*later)


class _Conversion:
    """An entry's state has the body's values.

    A carried tensor shares the units of its next value, or else has its own and a phase to copy.
    """

    def __init__(self, loop: prim.Loop, values: Mapping[Tensor, Expr], trips: Size) -> None:
        self._loop, self._time = loop, Index("time", trips)
        successors = dict(zip(loop.body.inputs, loop.body.outputs, strict=False))
        in_place = {new: old for old, new in successors.items() if _may_overwrite(new, old, values)}
        self._values = dict(values) | {
            old: new[loop_indices(new.shape)]
            for old, new in successors.items()
            if in_place.get(new) is not old
        }
        phases = _side_by_side(list(self._values))
        self._units = dict(zip(self._values, phases, strict=True))
        self._units |= {old: self._units[new] for new, old in in_place.items()}
        self._phases = Phases(
            sets=tuple(phases),
            carried=tuple(self._units[x] for x in loop.body.inputs),
            recorded=tuple(self._units[x] for x in loop.body.outputs[len(successors) :]),
        )
        name, entries = loop.results[0].name, loop.body.inputs[0].shape[0]
        self._state = Tensor(f"{name}.state", DType.FLOAT32, (entries, phases[-1].stop))
        self._entry, self._unit = loop_indices([entries])[0], Index("unit", phases[-1].stop)
        self._recorded = sum(map(len, self._phases.recorded))
        width = sum(map(len, self._phases.carried)) + trips * self._recorded
        self._output = Tensor(f"{name}.results", DType.FLOAT32, (entries, width))

    def primitives(self) -> list[prim.Compute]:
        kernel = PersistentLoop(
            output=self._output,
            state=self._state,
            step=self._step(),
            entry=self._entry,
            unit=self._unit,
            time=self._time,
            phases=self._phases,
        )
        parts = [prim.Map(self._state, self._first_state()), kernel, *self._results()]
        return [replace(part, origins=self._loop.origins) for part in parts]

    def _first_state(self) -> Expr:
        (entry, unit), loop = loop_indices(self._state.shape), self._loop
        value: Expr = ex.const(0, DType.FLOAT32)
        for tensor, given in zip(loop.body.inputs, loop.initial, strict=True):
            own = unit - self._units[tensor].start
            is_own = ex.within(own, _width(tensor))
            value = ex.select(is_own, ex.load(given, _element_at(given, entry, own), is_own), value)
        return value

    def _step(self) -> Expr:
        *earlier, last = self._values
        value = self._placed(last)
        for tensor in reversed(earlier):
            is_own = ex.less(self._unit, self._units[tensor].stop)
            value = ex.select(is_own, self._placed(tensor), value)
        return value

    def _placed(self, tensor: Tensor) -> Expr:
        at = _element_at(tensor, self._entry, self._unit - self._units[tensor].start)
        leaves = {
            **sizes.bind_indices(loop_indices(tensor.shape), at),
            self._loop.iteration: self._time,
        }
        return transform(substitute(self._values[tensor], leaves), self._from_the_state)

    def _from_the_state(self, node: Expr) -> Expr:
        if not (isinstance(node, Load) and node.tensor in self._units):
            return node
        unit = self._units[node.tensor].start + _unit_at(node.tensor, node.at)
        return ex.load(self._state, (self._entry, unit), node.guard)

    def _results(self) -> list[prim.Map]:
        loop, results = self._loop, []
        for number, units in enumerate(_side_by_side(loop.body.outputs)):
            result, at = loop.results[number], loop_indices(loop.results[number].shape)
            time, own = (0, at) if number < len(loop.initial) else (at[0], at[1:])
            position = (
                units.start + time * self._recorded + _unit_at(loop.body.outputs[number], own)
            )
            results.append(prim.Map(result, self._output[own[0], position]))
        return results
