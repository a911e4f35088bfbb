"""If, Loop and Scan."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lockstep.compiler.frontend.model import Body
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.accumulating import accumulating_loop, accumulators
from lockstep.compiler.lowering.branching import branch, single_element
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.looping import Step, loop, step_slice
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.dtypes import DType
from lockstep.program.signature import Port


def require_arity(b: Builder, body: Body, inputs: int, outputs: int) -> None:
    """Checks a subgraph's numbers of inputs and outputs. Old files list its initializers too."""
    needed = sum(not port.has_default for port in body.inputs)
    if not needed <= inputs <= len(body.inputs) or len(body.outputs) < outputs:
        raise b.invalid(
            f"its graph has {needed} inputs and {len(body.outputs)} outputs, "
            f"but needs {inputs} and {outputs}"
        )


def _declared_types(ports: Sequence[Port]) -> list[tuple[DType, list[Size]]] | None:
    """All that is known of the values that a loop would have stacked, had it run."""
    if any(port.type.dtype is None for port in ports):
        return None
    return [
        (port.type.stored, [n if isinstance(n, int) else 0 for n in port.type.shape or ()])
        for port in ports
    ]


@operator("If")
def if_(b: Builder, condition: Tensor, *, then_branch: Body, else_branch: Body) -> Sequence[Tensor]:
    for body in (then_branch, else_branch):
        require_arity(b, body, 0, len(b.node.outputs))
    return branch(
        b,
        single_element(b, condition, DType.BOOL, "the condition"),
        lambda: b.lower_body(then_branch, []),
        lambda: b.lower_body(else_branch, []),
    )


@operator("Loop")
def loop_(
    b: Builder,
    most: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Tensor,
    body: Body,
) -> list[Tensor]:
    """As in onnxruntime, the body's condition counts even where the node was given none."""
    require_arity(b, body, 2 + len(initial), 1 + max(len(initial), len(b.node.outputs)))
    stacks_from = 1 + len(initial)

    def step(iteration: Size, carried: list[Tensor]) -> Step:
        number = b.map(DType.INT64, _single_shape(body.inputs[0]), lambda *_: iteration)
        going = b.map(DType.BOOL, _single_shape(body.inputs[1]), lambda *_: True)
        outputs = b.lower_body(body, [number, going, *carried])
        proceed = single_element(b, outputs[0], DType.BOOL, "the condition")
        return Step(outputs[1:stacks_from], outputs[stacks_from:], proceed)

    stack_types = _declared_types(body.outputs[stacks_from:])
    trips = _trip_limit(b, most, condition)
    axes = accumulators(b, body, initial)
    last, stacks = accumulating_loop(b, trips, initial, step, stack_types, axes)
    return last + stacks


def _single_shape(port: Port) -> tuple[int, ...]:
    return (1,) if port.type.shape else ()


def _trip_limit(b: Builder, most: Tensor | None, condition: Tensor | None) -> Tensor:
    """The most iterations: zero if the first condition is false, so only the body's remains."""
    limit = single_element(b, most or b.constant(sizes.INT64_MAX), DType.INT64, "the trip count")
    if condition is None:
        return limit
    enters = single_element(b, condition, DType.BOOL, "the condition")
    return b.map(DType.INT64, (), lambda: ex.select(enters[()], limit[()], 0))


@operator("Scan", since=9)
def scan(
    b: Builder,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    initial, scanned = _split_inputs(b, inputs, num_scan_inputs)
    require_arity(b, body, len(inputs), max(len(initial), len(b.node.outputs)))
    given_axes = _one_for_each(b, scan_input_axes, scanned, "scan_input_axes")
    axes = [b.axis(axis, x.rank) for axis, x in zip(given_axes, scanned, strict=True)]
    backwards = _one_for_each(b, scan_input_directions, scanned, "the input directions")
    length = _common_extent(b, scanned, axes, "the lengths of the scanned inputs")

    def step(iteration: Size, carried: list[Tensor]) -> Step:
        slices = [
            step_slice(b, x, axis, length - 1 - iteration if backward else iteration)
            for x, axis, backward in zip(scanned, axes, backwards, strict=True)
        ]
        outputs = b.lower_body(body, [*carried, *slices])
        return Step(outputs[: len(initial)], outputs[len(initial) :])

    stack_types = _declared_types(body.outputs[len(initial) :])
    last, stacks = loop(b, length, initial, step, stack_types=stack_types)
    places = _one_for_each(b, scan_output_axes, stacks, "scan_output_axes")
    prepends = _one_for_each(b, scan_output_directions, stacks, "scan_output_directions")
    return last + list(map(functools.partial(_arranged, b), stacks, places, prepends))


def _split_inputs(
    b: Builder, inputs: Sequence[Tensor], scanned: int
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if not 0 < scanned <= len(inputs):
        raise b.invalid(f"num_scan_inputs is {scanned}, but it has {len(inputs)} inputs")
    return inputs[:-scanned], inputs[-scanned:]


def _one_for_each(
    b: Builder, values: Sequence[int], tensors: Sequence[Tensor], what: str
) -> Sequence[int]:
    if values and len(values) != len(tensors):
        raise b.invalid(f"{what} must have {len(tensors)} entries, not {len(values)}")
    return values or [0] * len(tensors)


def _common_extent(b: Builder, tensors: Sequence[Tensor], axes: Sequence[int], what: str) -> Size:
    extents = [x.shape[b.axis(axis, x.rank)] for x, axis in zip(tensors, axes, strict=True)]
    for extent in extents[1:]:
        b.require_equal(extents[0], extent, what)
    return extents[0]


def _arranged(b: Builder, stack: Tensor, axis: int, prepend: int) -> Tensor:
    if prepend:
        stack = views.take_range(b, stack, 0, stack.shape[0] - 1, stack.shape[0], -1)
    order = list(range(1, stack.rank))
    order.insert(b.axis(axis, stack.rank), 0)
    return views.transpose(b, stack, order) if order[0] else stack


@operator("Scan", since=8)
def batched_scan(
    b: Builder,
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Tensor]:
    """A scan for each batch entry. Outputs past the entry's length are zero."""
    initial, scanned = _split_inputs(b, inputs, num_scan_inputs)
    batched = [*inputs, lengths] if lengths else inputs
    batch = _common_extent(b, batched, [0] * len(batched), "the batch sizes")
    longest = _common_extent(b, scanned, [1] * len(scanned), "the lengths of the scanned inputs")

    def step(entry: Size, _: list[Tensor]) -> Step:
        length = b.sizes(step_slice(b, lengths, 0, entry))[0] if lengths else longest
        problem = "a sequence length is {}, but the inputs have {} steps"
        b.require(ex.within(length, longest + 1), problem, length, longest)
        length = sizes.clamp(length, 0, longest)
        arguments = [step_slice(b, x, 0, entry) for x in initial] + [
            views.take_range(b, step_slice(b, x, 0, entry), 0, 0, length) for x in scanned
        ]
        results = scan(
            b,
            *arguments,
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        stacks = [_padded(b, stack, longest) for stack in results[len(initial) :]]
        return Step([], results[: len(initial)] + stacks)

    return loop(b, batch, [], step)[1]


def _padded(b: Builder, x: Tensor, length: Size) -> Tensor:
    def element(*at: Size) -> Expr:
        return ex.load(x, at, ex.less(at[0], x.shape[0]))

    return b.map(x.dtype, views.replaced(x.shape, 0, length), element)
