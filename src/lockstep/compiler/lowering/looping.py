"""Builds loops: for the Loop and Scan operators, and for any lowering that repeats a step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size, Symbol
from lockstep.compiler.lowering.branching import OBSTACLES
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.containers import Container
from lockstep.compiler.lowering.emitter import Scope
from lockstep.dtypes import DType
from lockstep.errors import UnsupportedModel


@dataclass(frozen=True)
class Step:
    """What one iteration gives. The loop ends after one whose scalar `proceed` is false."""

    carried: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()
    proceed: Tensor | None = None


_Item = TypeVar("_Item")
LowerStep = Callable[[Size, list[Tensor]], Step]
StackTypes = Sequence[tuple[DType, Sequence[Size]]]


class _RankChanged(UnsupportedModel):
    """A carried value leaves an iteration with another rank than it came with."""


@dataclass(frozen=True)
class _Carried:
    """What is true of a carried value in every iteration. An extent of None varies."""

    dtype: DType
    shape: tuple[Size | None, ...]
    container: Container | None


@dataclass(frozen=True)
class _Body:
    scope: Scope
    iteration: Symbol
    states: list[_Carried]
    inputs: list[Tensor]
    step: Step
    obstacle: Exception | None = None


def loop(
    b: Builder,
    trips: Size | Tensor,
    initial: Sequence[Tensor],
    lower_step: LowerStep,
    *,
    stack_types: StackTypes | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carried values, and the stacks, of at most `trips` iterations.

    `lower_step(iteration, carried)` is called until it is clear which extents vary. The loop runs
    natively if none does and the step neither reads back nor calls the host. Given the types and
    shapes of the stacked values, a step that cannot be lowered fails only if it runs.
    """
    limit = trips if isinstance(trips, Tensor) else b.map(DType.INT64, (), lambda: trips)
    if limit.data is not None and limit.data == 1:
        return _only_step(b, initial, lower_step)
    body = _stable_body(b, limit, initial, lower_step)
    if isinstance(body.obstacle, _RankChanged) and b.guard(b.scalars(limit)[0] > 0):
        return _with_first_step_apart(b, limit, initial, lower_step)
    if appended := _appended(b, initial, body):
        return _with_stacks_for_sequences(b, limit, initial, body, appended)
    return _finish(b, limit, initial, body, stack_types)


def step_slice(b: Builder, x: Tensor, axis: int, index: Size) -> Tensor:
    """`x` at an index that exists, without that axis."""
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return b.map(x.dtype, shape, lambda *at: x[(*at[:axis], index, *at[axis:])])


def _stable_body(
    b: Builder, limit: Tensor, initial: Sequence[Tensor], lower_step: LowerStep
) -> _Body:
    """Lowers the body until the shapes of its carried values reach a fixed point.

    Each attempt draws the same symbols, and knows less about those values.
    """
    states, drawn = [_state_of(b, value) for value in initial], b.symbols_drawn
    while True:
        b.return_symbols(drawn)
        body = _lower_body(b, limit, states, lower_step)
        pairs = zip(states, body.step.carried, strict=True)
        states = [_widen(b, state, value) for state, value in pairs]
        if states == body.states:
            return body


def _only_step(
    b: Builder, initial: Sequence[Tensor], lower_step: LowerStep
) -> tuple[list[Tensor], list[Tensor]]:
    """Inlines a loop of one iteration, as TensorFlow's models have for a batch of one."""
    step = lower_step(0, list(initial))

    def stack_of(value: Tensor) -> Tensor:
        return b.map(value.dtype, (1, *value.shape), lambda _, *at: value[at])

    return list(step.carried), list(map(stack_of, step.stacked))


def _appended(b: Builder, initial: Sequence[Tensor], body: _Body) -> dict[int, Tensor]:
    """The carried sequences that start empty, and only get one tensor of one shape in each step.

    It gives that tensor for the position of each.
    """
    empty = [i for i, x in enumerate(initial) if b.containers[x].items == ()]
    if not empty or body.obstacle is not None:
        return {}
    steps, outputs = body.scope.primitives, [*body.step.carried, *body.step.stacked]
    reads = Counter([*outputs, *(x for step in steps for x in step.inputs)])
    inserts = {
        step.results[0]: step.arguments
        for step in steps
        if isinstance(step, prim.Host) and step.function == "sequence_insert"
    }
    found = {}
    for position in empty:
        before, after = body.inputs[position], body.step.carried[position]
        match inserts.get(after):
            case (sequence, value) if sequence is before and reads[before] == reads[after] == 1:
                if not value.dtype.is_handle and not any(map(body.scope.binds, value.shape)):
                    found[position] = value
    return found


def _with_stacks_for_sequences(
    b: Builder, limit: Tensor, initial: Sequence[Tensor], body: _Body, appended: dict[int, Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Turns sequences that only grow into stacks, so that the loop may run natively."""

    def others(values: Sequence[_Item]) -> list[_Item]:
        return [value for position, value in enumerate(values) if position not in appended]

    stacked = [*body.step.stacked, *appended.values()]
    step = replace(body.step, carried=others(body.step.carried), stacked=stacked)
    body = replace(body, states=others(body.states), inputs=others(body.inputs), step=step)
    last, stacks = _emit(b, limit, others(initial), body)
    first, one = len(stacks) - len(appended), b.constant(1, DType.INT64)
    for position, stack in zip(appended, stacks[first:], strict=True):
        results = [(DType.OBJECT, ())]
        (sequence,) = b.host("split_to_sequence", [stack, one], results, axis=0, squeeze=True)
        b.containers[sequence] = Container.stacked(stack)
        last.insert(position, sequence)
    return last, stacks[:first]


def _with_first_step_apart(
    b: Builder, limit: Tensor, initial: Sequence[Tensor], lower_step: LowerStep
) -> tuple[list[Tensor], list[Tensor]]:
    """Peels the first iteration, for a placeholder or a scalar that changes its rank there."""
    first = lower_step(0, list(initial))
    proceeds = ex.TRUE if first.proceed is None else first.proceed[()]
    rest = b.map(DType.INT64, (), lambda: ex.select(proceeds, limit[()] - 1, 0))
    body = _stable_body(b, rest, first.carried, lambda i, carried: lower_step(i + 1, carried))
    stack_types = [(value.dtype, value.shape) for value in first.stacked]
    last, stacks = _finish(b, rest, first.carried, body, stack_types)
    return last, [_prepend(b, *pair) for pair in zip(first.stacked, stacks, strict=True)]


def _prepend(b: Builder, value: Tensor, stack: Tensor) -> Tensor:
    count, later = stack.shape[0], stack.shape[1:]
    same = ex.all_of(map(ex.equal, value.shape, later)) if value.rank == len(later) else ex.FALSE
    problem = "a scan output has the shape {} in the first iteration and {} later"
    b.require(same | ex.equal(count, 0), problem, value.shape, later)

    def element(step: Size, *at: Size) -> Expr:
        if same is ex.FALSE:
            return value[at]
        is_later = ex.less(0, step)
        return ex.select(is_later, ex.load(stack, (step - 1, *at), is_later), value[at])

    return b.map(value.dtype, (count + 1, *value.shape), element)


def _state_of(b: Builder, value: Tensor) -> _Carried:
    is_container = value.dtype is DType.OBJECT
    container = b.containers[value].without_elements() if is_container else None
    return _Carried(value.dtype, value.shape, container)


def _instance(b: Builder, state: _Carried, role: str) -> Tensor:
    # Each axis draws a symbol, so that names do not depend on which of the axes vary.
    symbols = [b.symbol(role=role) for _ in state.shape]
    pairs = zip(state.shape, symbols, strict=True)
    tensor = b.tensor(state.dtype, [symbol if size is None else size for size, symbol in pairs])
    if state.container is not None:
        b.containers[tensor] = state.container
    return tensor


def _varying(tensors: Sequence[Tensor], states: Sequence[_Carried]) -> frozenset[Symbol]:
    return frozenset(
        extent
        for tensor, state in zip(tensors, states, strict=True)
        for extent, fixed in zip(tensor.shape, state.shape, strict=True)
        if fixed is None and isinstance(extent, Symbol)
    )


def _lower_body(b: Builder, limit: Tensor, states: list[_Carried], lower_step: LowerStep) -> _Body:
    most = sizes.LARGEST_EXTENT if limit.data is None else int(limit.data)
    with b.nested(repeats=True) as scope:
        iteration = b.symbol(0, min(max(most - 1, 0), sizes.LARGEST_EXTENT), "i")
        inputs = [_instance(b, state, "c") for state in states]
        try:
            step = lower_step(iteration, inputs)
            pairs = enumerate(zip(inputs, step.carried, strict=True))
            carried = [_next_value(b, position, *pair) for position, pair in pairs]
        except OBSTACLES as obstacle:
            b.fail(obstacle)
            return _Body(scope, iteration, states, inputs, Step(inputs), obstacle)
    return _Body(scope, iteration, states, inputs, replace(step, carried=carried))


def _next_value(b: Builder, position: int, old: Tensor, new: Tensor) -> Tensor:
    """`new`, with the extents of `old` wherever they are likely to be the same numbers."""
    if new.dtype is not old.dtype:
        raise b.invalid(f"carried value {position} starts as {old.dtype} and becomes {new.dtype}")
    if new.rank != old.rank:
        raise _RankChanged(
            f"{b.label}: the rank of carried value {position} changes after the first iteration, "
            f"from {old.rank} to {new.rank}, which is not supported. Carry it in a sequence."
        )

    def extent(before: Size, after: Size) -> Size:
        if sizes.is_nonnegative(after - before) or b.varies(after - before):
            return after
        return before if b.guard(ex.equal(before, after)) else after

    shape = tuple(map(extent, old.shape, new.shape))
    return new if shape == new.shape else b.map(new.dtype, shape, lambda *at: new[at])


def _widen(b: Builder, state: _Carried, value: Tensor) -> _Carried:
    pairs = zip(state.shape, value.shape, strict=True)
    shape = tuple(before if before == after else None for before, after in pairs)
    container = state.container and state.container.join(b.containers[value])
    return _Carried(state.dtype, shape, container)


def _emit(
    b: Builder, limit: Tensor, initial: Sequence[Tensor], body: _Body
) -> tuple[list[Tensor], list[Tensor]]:
    states, step, proceed = body.states, body.step, body.step.proceed
    always = proceed is None or (proceed.data is not None and bool(proceed.data))
    conditions = [] if proceed is None or always else [proceed]
    last = [_instance(b, state, "x") for state in states]
    binds = set(_varying(last, states))

    def bound() -> Symbol:
        binds.add(symbol := b.symbol(role="s"))
        return symbol

    stacks = []
    if step.stacked:
        count = sizes.clamp(b.sizes(limit)[0], 0, sizes.LARGEST_EXTENT) if always else bound()
        for value in step.stacked:
            shape = [bound() if body.scope.binds(size) else size for size in value.shape]
            stacks.append(b.tensor(value.dtype, (count, *shape)))
    b.emit(
        prim.Loop(
            (*last, *stacks),
            frozenset(binds),
            limit,
            None if always else b.constant(True),
            tuple(initial),
            body.iteration,
            _varying(body.inputs, states),
            body.scope.graph(body.inputs, [*conditions, *step.carried, *step.stacked]),
        )
    )
    return last, stacks


def _finish(
    b: Builder,
    limit: Tensor,
    initial: Sequence[Tensor],
    body: _Body,
    stack_types: StackTypes | None,
) -> tuple[list[Tensor], list[Tensor]]:
    results = _emit(b, limit, initial, body)
    if body.obstacle is None:
        return results
    # The body ends in a failing condition, so there are results only if it never runs.
    if stack_types is None:
        raise body.obstacle
    stacks = [b.map(dtype, (0, *shape), lambda *_: 0) for dtype, shape in stack_types]
    return list(initial), stacks
