"""Loops that collect their results with a Concat onto a carried tensor, as `torch.cat` exports.

Each iteration would copy all that came before it. So the body gets an empty tensor instead, what
it appends is stacked, and the stack is joined on once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from lockstep.compiler.frontend.model import Body
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.looping import LowerStep, StackTypes, Step, loop

# A body's inputs begin with the iteration and the condition, and its outputs with the condition.
_FIRST_CARRIED_INPUT, _FIRST_CARRIED_OUTPUT = 2, 1


class _Irregular(Exception):
    """The number of iterations, or the length that each appends, is not known at the start."""


def accumulators(b: Builder, body: Body, initial: Sequence[Tensor]) -> dict[int, int]:
    """The positions of the carried tensors that a Loop only appends to, each with its axis."""
    reads = Counter(port.name for port in body.outputs)
    for node in body.nodes:
        reads.update([*node.inputs, *(name for inner in node.bodies for name in inner.captured)])
    joins = {
        (*node.inputs[:1], *node.outputs): node.attributes.get("axis")
        for node in body.nodes
        if (node.domain, node.op_type) == ("", "Concat") and b.is_standard(node)
    }
    found = {}
    for position, x in enumerate(initial):
        before = body.inputs[_FIRST_CARRIED_INPUT + position].name
        after = body.outputs[_FIRST_CARRIED_OUTPUT + position].name
        axis, is_private = joins.get((before, after)), reads[before] == reads[after] == 1
        if is_private and axis is not None and -x.rank <= axis < x.rank and not x.dtype.is_handle:
            found[position] = axis % x.rank
    return found


def accumulating_loop(
    b: Builder,
    trips: Tensor,
    initial: Sequence[Tensor],
    lower_step: LowerStep,
    stack_types: StackTypes | None,
    axes: Mapping[int, int],
) -> tuple[list[Tensor], list[Tensor]]:
    """Like `loop`, where the carried tensors at the positions in `axes` are `accumulators`."""

    def others(values: Sequence[Tensor]) -> list[Tensor]:
        return [value for position, value in enumerate(values) if position not in axes]

    def stacking_step(iteration: Size, carried: list[Tensor]) -> Step:
        for position, axis in axes.items():
            carried = [
                *carried[:position],
                _emptied(b, initial[position], axis),
                *carried[position:],
            ]
        step = lower_step(iteration, carried)
        goes_on = step.proceed is None or (
            step.proceed.data is not None and bool(step.proceed.data)
        )
        if not goes_on or any(b.varies(step.carried[i].shape[axis]) for i, axis in axes.items()):
            raise _Irregular
        pieces = [step.carried[position] for position in axes]
        return Step(others(step.carried), [*pieces, *step.stacked])

    if axes:
        drawn, piece_types = b.symbols_drawn, [(initial[i].dtype, initial[i].shape) for i in axes]
        all_types = None if stack_types is None else [*piece_types, *stack_types]
        try:
            last, stacks = loop(b, trips, others(initial), stacking_step, stack_types=all_types)
        except _Irregular:
            b.return_symbols(drawn)
        else:
            for (position, axis), stack in zip(axes.items(), stacks, strict=False):
                last.insert(position, _joined(b, initial[position], stack, axis))
            return last, stacks[len(axes) :]
    return loop(b, trips, initial, lower_step, stack_types=stack_types)


def _emptied(b: Builder, x: Tensor, axis: int) -> Tensor:
    return b.map(x.dtype, (*x.shape[:axis], 0, *x.shape[axis + 1 :]), lambda *_: 0)


def _joined(b: Builder, first: Tensor, stack: Tensor, axis: int) -> Tensor:
    """As in a Concat, the other extents of a `first` that is known to be empty do not count."""
    count, piece, start = stack.shape[0], stack.shape[1:], first.shape[axis]
    pairs = [pair for i, pair in enumerate(zip(first.shape, piece, strict=True)) if i != axis]
    if start != 0:
        agree = ex.equal(count, 0) | ex.all_of(ex.equal(*pair) for pair in pairs)
        problem = f"the shapes {{}} and {{}} that it joins must agree except on axis {axis}"
        b.require(agree, problem, first.shape, piece)
    has_run = sizes.minimum(count, 1)
    shape = [
        own if start != 0 or own == later else sizes.maximum(own + has_run * (later - own), 0)
        for own, later in pairs
    ]
    shape.insert(axis, start + count * piece[axis])

    def element(*at: Size) -> Expr:
        is_later, offset = ex.at_most(start, at[axis]), at[axis] - start
        place = *at[:axis], sizes.modulo(offset, piece[axis]), *at[axis + 1 :]
        later = ex.load(stack, (sizes.floor_divide(offset, piece[axis]), *place), is_later)
        return ex.select(is_later, later, ex.load(first, at, ~is_later))

    return first if 0 in (count, piece[axis]) else b.map(first.dtype, shape, element)
