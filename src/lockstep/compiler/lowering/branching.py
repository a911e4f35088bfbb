"""A choice between two lowerings that is made while running."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size, Symbol
from lockstep.compiler.ir.traversal import cost_of
from lockstep.compiler.lowering.assumptions import Undecided
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.emitter import Scope
from lockstep.dtypes import DType
from lockstep.errors import InvalidArgument, InvalidGraph, UnsupportedModel

Branch = Callable[[], Sequence[Tensor]]

# What stops the lowering of a graph that may never run. Constant folding raises the first.
OBSTACLES = (InvalidArgument, InvalidGraph, UnsupportedModel, Undecided)
# In instructions for each element. It takes about as long as the memory that an arm moves.
_MOST_COST_OF_BOTH = 32


@dataclass(frozen=True)
class _Arm:
    """A lowered branch. It has no `outputs` if it ends in a failing condition."""

    scope: Scope
    outputs: Sequence[Tensor] | None


def single_element(b: Builder, x: Tensor, dtype: DType, what: str) -> Tensor:
    """A tensor that must have one element, as a scalar."""
    if x.dtype is not dtype:
        raise b.invalid(f"{what} must have the type {dtype}, but has {x.dtype}")
    return b.map(dtype, (), lambda: b.single_value(x, what)) if x.rank else x


def branch(b: Builder, condition: Tensor, if_true: Branch, if_false: Branch) -> Sequence[Tensor]:
    """The results of one of two lowerings, chosen by a scalar.

    One that cannot be lowered fails only when it is taken.
    """
    if condition.data is not None:
        return if_true() if condition.data else if_false()
    drawn = b.symbols_drawn
    fact = b.scope.known.get(condition, [None])[0]
    arms = _lower_arm(b, if_true, fact), _lower_arm(b, if_false, fact if fact is None else ~fact)
    finished = [arm for arm in arms if arm.outputs is not None]
    if len({tuple(x.rank for x in arm.outputs or ()) for arm in finished}) != 1:
        # What follows cannot serve both branches, so each gets a variant.
        b.return_symbols(drawn)
        return if_true() if b.guard(b.scalars(condition)[0]) else if_false()
    if b.scope.repeats and fact is None and _is_cheap_choice(*arms):
        return _selected(b, condition, *arms)
    binds: list[Symbol] = []
    choices = zip(*[arm.outputs or () for arm in finished], strict=True)
    results = tuple(_merge(b, values, finished, binds) for values in choices)
    graphs = [_graph_of(b, arm, results, binds) for arm in arms]
    b.emit(prim.If(results, frozenset(binds), condition, (graphs[0], graphs[1])))
    return results


def _is_cheap_choice(first: _Arm, second: _Arm) -> bool:
    """Whether both are a few maps that cannot fail, no larger than results of equal shapes."""
    if first.outputs is None or second.outputs is None:
        return False
    types = [(x.dtype, x.shape) for x in first.outputs]
    if types != [(x.dtype, x.shape) for x in second.outputs] or DType.OBJECT in dict(types):
        return False
    steps = [
        *prim.live_primitives(first.scope.primitives, first.outputs),
        *prim.live_primitives(second.scope.primitives, second.outputs),
    ]
    maps = [x for x in steps if isinstance(x, prim.Map) and not x.body.may_fault]
    volumes = {1, *(x.size for x in first.outputs)}
    return (
        len(maps) == len(steps)
        and all(x.output.size in volumes for x in maps)
        and sum(cost_of(x.body) for x in maps) <= _MOST_COST_OF_BOTH
    )


def _selected(b: Builder, condition: Tensor, first: _Arm, second: _Arm) -> list[Tensor]:
    """If-conversion: both arms are computed, so that a loop around them can run natively."""
    for arm in (first, second):
        b.scope.primitives += arm.scope.primitives

    def choose(one: Tensor, other: Tensor) -> Tensor:
        return b.map(one.dtype, one.shape, lambda *at: ex.select(condition[()], one[at], other[at]))

    return list(map(choose, first.outputs or (), second.outputs or ()))


def _lower_arm(b: Builder, lower: Branch, fact: Expr | None) -> _Arm:
    with b.nested(repeats=False) as scope:
        if fact is not None:
            scope.holding[fact] = True
        try:
            return _Arm(scope, lower())
        except OBSTACLES as obstacle:
            b.fail(obstacle)
            return _Arm(scope, None)


def _merge(b: Builder, values: Sequence[Tensor], arms: list[_Arm], binds: list[Symbol]) -> Tensor:
    """The tensor that stands for either value."""
    first, last = values[0], values[-1]
    if first.dtype is not last.dtype:
        raise b.invalid(f"one branch gives {first.dtype} where the other gives {last.dtype}")

    def extent(one: Size, other: Size) -> Size:
        # Drawn whether it is needed or not, so that later ones keep their names in each variant.
        symbol = b.symbol(role="x")
        if one == other and not any(arm.scope.binds(one) for arm in arms):
            return one
        binds.append(symbol)
        return symbol

    result = b.tensor(first.dtype, map(extent, first.shape, last.shape))
    if result.dtype is DType.OBJECT:
        b.containers[result] = b.containers[first].join(b.containers[last])
    return result


def _graph_of(b: Builder, arm: _Arm, results: Sequence[Tensor], binds: list[Symbol]) -> prim.Graph:
    if arm.outputs is not None:
        return arm.scope.graph((), arm.outputs)
    # These are never reached, but give both branches outputs of the same types.
    with b.nested(repeats=False) as scope:
        scope.primitives = arm.scope.primitives
        shapes = [[0 if size in binds else size for size in x.shape] for x in results]
        return scope.graph(
            (), [b.map(x.dtype, s, lambda *_: 0) for x, s in zip(results, shapes, strict=True)]
        )
