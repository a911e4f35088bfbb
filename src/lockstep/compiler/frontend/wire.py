"""Walks a model's bytes, to reach parts of it without protobuf's copies of the weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx

from lockstep.dtypes import DType
from lockstep.store.source import OWN_BYTES

_VARINT, _BYTES = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_LONGEST_VARINT = 10
_FEWEST_BYTES_LEFT_IN_PLACE = 1 << 14
_PLAIN_TYPES = {x.value: x for x in DType if x.bits >= 8 and not x.is_handle}


class Field(NamedTuple):
    """A field of a message. `payload` is where its value starts, after the tag and any length."""

    number: int
    is_bytes: bool
    start: int
    payload: int
    end: int


def _fields(content: memoryview, at: int, end: int) -> Iterator[Field]:
    """A message's fields. What is cut off is a ValueError, as are groups, which ONNX lacks."""
    while at < end:
        start = at
        tag, payload = _varint(content, at, end)
        number, kind = divmod(tag, 8)
        if kind == _BYTES:
            length, payload = _varint(content, payload, end)
            at = payload + length
        elif kind == _VARINT:
            at = _varint(content, payload, end)[1]
        else:
            at = payload + _FIXED_WIDTHS.get(kind, end)
        if at > end:
            raise ValueError("a field does not end within its message")
        yield Field(number, kind == _BYTES, start, payload, at)


def _varint(content: memoryview, start: int, end: int) -> tuple[int, int]:
    value = 0
    for at in range(start, min(start + _LONGEST_VARINT, end)):
        value |= (content[at] & 0x7F) << 7 * (at - start)
        if content[at] < 0x80:
            return value, at + 1
    raise ValueError("a number does not end")


def parse_in_place(content: memoryview) -> onnx.ModelProto:
    """A model whose large initializers are external data in `OWN_BYTES`."""
    model = onnx.ModelProto()
    for graph in _merge_except(model, content, 0, len(content), model.GRAPH_FIELD_NUMBER):
        model.graph.SetInParent()
        number = model.graph.INITIALIZER_FIELD_NUMBER
        for stored in _merge_except(model.graph, content, graph.payload, graph.end, number):
            _parse_tensor(model.graph.initializer.add(), content, stored)
    return model


def _merge_except(
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto,
    content: memoryview,
    start: int,
    end: int,
    number: int,
) -> list[Field]:
    """Parses all of a message but the fields of one number, which it returns."""
    left_out = [x for x in _fields(content, start, end) if x.number == number and x.is_bytes]
    starts, ends = [start, *(x.end for x in left_out)], [*(x.start for x in left_out), end]
    message.MergeFromString(b"".join(content[a:b] for a, b in zip(starts, ends, strict=True)))
    return left_out


def _parse_tensor(tensor: onnx.TensorProto, content: memoryview, stored: Field) -> None:
    """Points a large tensor at its bytes. Anything unusual stays raw, and gets the usual checks."""
    raw = _merge_except(tensor, content, stored.payload, stored.end, tensor.RAW_DATA_FIELD_NUMBER)
    if not raw:
        return
    data = raw[-1]
    nbytes, dtype = data.end - data.payload, _PLAIN_TYPES.get(tensor.data_type)
    is_exact = dtype is not None and nbytes == math.prod(tensor.dims) * dtype.itemsize
    is_stored_here = tensor.data_location != tensor.EXTERNAL and not tensor.external_data
    if is_exact and is_stored_here and nbytes >= _FEWEST_BYTES_LEFT_IN_PLACE:
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=OWN_BYTES)
        tensor.external_data.add(key="offset", value=str(data.payload))
    else:
        tensor.raw_data = bytes(content[data.payload : data.end])
