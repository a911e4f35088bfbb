"""Sequences and optionals, as handles to host objects.

Where lowering knows each element of a sequence, or has them as the rows of one tensor, reading
them needs no host step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lockstep.compiler.frontend.model import Body
from lockstep.compiler.frontend.tensors import element_type
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.containers import Container
from lockstep.compiler.lowering.looping import Step, loop, step_slice
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families import shaping
from lockstep.compiler.ops.families.control_flow import require_arity
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.indexing import take
from lockstep.dtypes import DType
from lockstep.program.signature import ValueType

_MOST_KNOWN_ITEMS = 256


def _call(
    b: Builder, function: str, arguments: Sequence[Tensor | None], result: Container, **options: Any
) -> Tensor:
    """The container that a host function returns."""
    (handle,) = b.host(function, [x for x in arguments if x], [(DType.OBJECT, ())], **options)
    b.containers[handle] = result
    return handle


def _sequence(b: Builder, handle: Tensor) -> Container:
    if handle.dtype is not DType.OBJECT or not b.containers[handle].is_sequence:
        raise ex.TypeMismatch("its input must be a sequence")
    return b.containers[handle]


def _make_sequence(b: Builder, items: Sequence[Tensor], dtype: DType) -> Tensor:
    if any(item.dtype is not dtype for item in items):
        raise ex.TypeMismatch("the elements of a sequence must have one type")
    return _call(b, "make_sequence", items, Container.of(items, dtype))


def _known_position(items: Sequence[Tensor] | None, position: Tensor | None) -> int | None:
    """The index of an element that lowering knows, by default the last."""
    if not items or (position and (position.data is None or position.data.size != 1)):
        return None
    index = -1 if position is None or position.data is None else int(position.data.item())
    return index % len(items) if -len(items) <= index < len(items) else None


def _element_shape(b: Builder, container: Container, element: Tensor) -> Sequence[int | None]:
    """Where the rank is not known, the handle of an `element` tells it while running."""
    if container.dtype is DType.OBJECT:
        return ()
    if container.shape is not None:
        return container.shape
    (rank,) = b.sizes(b.host("rank_of", [element], [(DType.INT64, ())])[0])
    guess = container.declared_rank
    return [None] * (
        guess if guess is not None and b.guard(ex.equal(rank, guess)) else b.fixed(rank)
    )


def _take(b: Builder, container: Container, function: str, *arguments: Tensor) -> Tensor:
    """The element that a host function picks."""
    (handle,) = b.host(function, arguments, [(DType.OBJECT, ())])
    shape = _element_shape(b, container, handle)
    return b.host(function, arguments, [(container.dtype, shape)])[0]


@operator("SequenceEmpty")
def sequence_empty(b: Builder, *, dtype: int = DType.FLOAT32.value) -> Tensor:
    return _make_sequence(b, [], element_type(dtype, b.label))


@operator("SequenceConstruct")
def sequence_construct(b: Builder, first: Tensor, *others: Tensor) -> Tensor:
    return _make_sequence(b, [first, *others], first.dtype)


@operator("SequenceLength")
def sequence_length(b: Builder, sequence: Tensor) -> Tensor:
    if (items := _sequence(b, sequence).items) is not None:
        return b.constant(len(items), DType.INT64)
    if stack := b.containers[sequence].stack:
        return b.map(DType.INT64, (), lambda: stack.shape[0])
    return b.host("sequence_length", [sequence], [(DType.INT64, ())])[0]


@operator("SequenceAt")
def sequence_at(b: Builder, sequence: Tensor, position: Tensor) -> Tensor:
    container = _sequence(b, sequence)
    if container.items and (index := _known_position(container.items, position)) is not None:
        return container.items[index]
    if container.stack and position.data is None and position.size == 1:
        (place,), length = b.sizes(position), container.stack.shape[0]
        problem = "position {} is out of range for a sequence of length {}"
        b.require(ex.at_most(-length, place) & ex.less(place, length), problem, place, length)
        return step_slice(b, container.stack, 0, place + length * sizes.if_negative(place))
    items = () if container.dtype.is_handle else container.items or ()
    if position.data is None and position.size == 1 and len({x.shape for x in items}) == 1:
        return take(b, _stacked(b, items, 0), views.reshape(b, position, ()), 0)
    return _take(b, container, "sequence_at", sequence, position)


def _stacked(b: Builder, items: Sequence[Tensor], axis: int) -> Tensor:
    pieces = [shaping.unsqueeze_by_attribute(b, item, axes=[axis]) for item in items]
    return shaping.concat(b, *pieces, axis=axis)


@operator("SequenceInsert")
def sequence_insert(
    b: Builder, sequence: Tensor, value: Tensor, position: Tensor | None = None
) -> Tensor:
    container = _sequence(b, sequence)
    if value.dtype is not container.dtype and not container.is_vacant:
        raise ex.TypeMismatch(f"a sequence of {container.dtype} cannot take {value.dtype}")
    if (items := container.items) is not None and len(items) < _MOST_KNOWN_ITEMS:
        index = _known_position(items, position) if position else len(items)
        if index is not None:
            return _make_sequence(b, [*items[:index], value, *items[index:]], value.dtype)
    result = container.join(Container.of([value], value.dtype))
    return _call(b, "sequence_insert", [sequence, value, position], result)


@operator("SequenceErase")
def sequence_erase(b: Builder, sequence: Tensor, position: Tensor | None = None) -> Tensor:
    container = _sequence(b, sequence)
    if (items := container.items) and (index := _known_position(items, position)) is not None:
        return _make_sequence(b, items[:index] + items[index + 1 :], container.dtype)
    return _call(b, "sequence_erase", [sequence, position], container.without_elements())


@operator("SplitToSequence")
def split_to_sequence(
    b: Builder, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensor:
    axis, squeeze = b.axis(axis, x.rank), split is None and not keepdims
    shape = [extent if isinstance(extent, int) else None for extent in x.shape]
    shape[axis : axis + 1] = [] if squeeze else [None if split else 1]
    stack = None if split else _stack_along(b, x, axis, squeeze=squeeze)
    split = split or b.constant(1, DType.INT64)
    if (lengths := _known_lengths(b, x.shape[axis], split)) is not None:
        parts = shaping.split_by_attribute(b, x, axis=axis, split=lengths)
        items = [step_slice(b, part, axis, 0) for part in parts] if squeeze else parts
        sequence = _make_sequence(b, items, x.dtype)
    else:
        result = Container(True, x.dtype, tuple(shape))
        sequence = _call(b, "split_to_sequence", [x, split], result, axis=axis, squeeze=squeeze)
    b.containers[sequence] = replace(b.containers[sequence], stack=stack)
    return sequence


def _stack_along(b: Builder, x: Tensor, axis: int, *, squeeze: bool) -> Tensor:
    moved = views.transpose(b, x, [axis, *range(axis), *range(axis + 1, x.rank)])
    return moved if squeeze else shaping.unsqueeze_by_attribute(b, moved, axes=[axis + 1])


def _joined(b: Builder, stack: Tensor, axis: int, new_axis: int) -> Tensor:
    b.require(ex.less(0, stack.shape[0]), "the sequence is empty")
    axis = b.axis(axis, stack.rank - 1 + new_axis)
    x = views.transpose(b, stack, [*range(1, axis + 1), 0, *range(axis + 1, stack.rank)])
    if new_axis:
        return x
    length = x.shape[axis] * x.shape[axis + 1]
    return views.reshape(b, x, (*x.shape[:axis], length, *x.shape[axis + 2 :]))


def _known_lengths(b: Builder, extent: Size, split: Tensor) -> Sequence[Size] | None:
    """The lengths of the parts, if it is known how many there are."""
    if split.rank == 1 and isinstance(count := split.shape[0], int):
        return b.sizes(split) if 0 < count <= _MOST_KNOWN_ITEMS else None
    if split.rank or split.data is None or not isinstance(extent, int):
        return None
    chunk = int(split.data)
    if not 0 < extent <= chunk * _MOST_KNOWN_ITEMS:
        return None
    return [min(chunk, extent - start) for start in range(0, extent, chunk)]


@operator("ConcatFromSequence")
def concat_from_sequence(b: Builder, sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    container = _sequence(b, sequence)
    if container.stack and container.stack.shape[0] != 0:
        return _joined(b, container.stack, axis, new_axis)
    if items := container.items:
        return _stacked(b, items, axis) if new_axis else shaping.concat(b, *items, axis=axis)
    options = {"axis": axis, "new_axis": bool(new_axis)}
    (first,) = b.host("sequence_at", [sequence, b.constant(0, DType.INT64)], [(DType.OBJECT, ())])
    shape = list(_element_shape(b, container, first))
    axis = b.axis(axis, len(shape) + new_axis)
    shape[axis : axis + 1 - new_axis] = [None]
    return b.host("concat_from_sequence", [sequence], [(container.dtype, shape)], **options)[0]


@operator("SequenceMap")
def sequence_map(b: Builder, first: Tensor, *others: Tensor, body: Body) -> list[Tensor]:
    inputs = [first, *others]
    require_arity(b, body, len(inputs), len(b.node.outputs))
    length = sequence_length(b, first)
    for other in (x for x in others if x.dtype is DType.OBJECT):
        lengths = b.sizes(length)[0], b.sizes(sequence_length(b, other))[0]
        b.require_equal(*lengths, "the lengths of the sequences")

    def step(iteration: Size, carried: list[Tensor]) -> Step:
        position = b.map(DType.INT64, (), lambda: iteration)
        arguments = [sequence_at(b, x, position) if x.dtype is DType.OBJECT else x for x in inputs]
        results = zip(carried, b.lower_body(body, arguments), strict=True)
        return Step([sequence_insert(b, sequence, value) for sequence, value in results])

    empty = [_make_sequence(b, [], port.type.dtype or DType.FLOAT32) for port in body.outputs]
    return loop(b, length, empty, step, stack_types=[])[0]


@operator("Optional")
def optional(b: Builder, value: Tensor | None = None, *, type: ValueType | None = None) -> Tensor:
    if value is not None and value.dtype is DType.OBJECT:
        return value
    if value is not None:
        result = Container.of([value], value.dtype, is_sequence=False)
    elif type is not None:
        result = replace(Container.declared(type), is_vacant=True)
    else:
        raise b.invalid("it needs an input or the attribute type")
    return _call(b, "make_optional", [value], result)


@operator("OptionalHasElement")
def optional_has_element(b: Builder, value: Tensor | None = None) -> Tensor:
    if value is None or value.dtype is not DType.OBJECT or b.containers[value].items is not None:
        return b.constant(value is not None)
    return b.host("optional_has_element", [value], [(DType.BOOL, ())])[0]


@operator("OptionalGetElement")
def optional_get_element(b: Builder, value: Tensor) -> Tensor:
    if value.dtype is not DType.OBJECT:
        return value
    container = b.containers[value]
    if container.items is not None:
        return value if container.is_sequence else container.items[0]
    if container.is_sequence:
        return _call(b, "optional_element", [value], container)
    return _take(b, container, "optional_element", value)
