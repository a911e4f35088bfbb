"""Turns stored tensors into arrays that are views of the model's bytes."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import numpy_helper

from lockstep.compiler.frontend.lookalikes import HEAD_BYTES, PLACEHOLDERS, known_format
from lockstep.compiler.frontend.names import printable, text_of
from lockstep.dtypes import Array, DType
from lockstep.errors import Fail, InvalidGraph, UnsupportedModel
from lockstep.store.source import OWN_BYTES, Initializer, Source

_ELEMENT_TYPES = {x.value: x for x in DType if x is not DType.OBJECT}
# The location of a tensor that the session's options replace. No file has this name.
_OVERRIDDEN = "\0the options"


def element_type(number: int, owner: str) -> DType:
    if number in _ELEMENT_TYPES:
        return _ELEMENT_TYPES[number]
    known = number in onnx.TensorProto.DataType.values()
    name = onnx.TensorProto.DataType.Name(number).lower() if known else f"number {number}"
    raise UnsupportedModel(f"{owner} has the element type {name}, which is not supported.")


class TensorReader:
    """Reads a model's tensors. `data` has the external data that was needed, by location."""

    def __init__(self, source: Source) -> None:
        self._source, self.own_bytes = source, source.read()
        self.data: dict[str, Array] = {}

    def override(self, graphs: Iterable[onnx.GraphProto]) -> None:
        """Points the initializers that the options replace at their replacements.

        As in onnxruntime, a name that the model lacks is an error only for external data, since
        one set of options may serve several models.
        """
        given = self._source.overrides.initializers
        missing = {name for name, x in given.items() if x.is_external}
        for proto in (x for graph in graphs for x in graph.initializer) if given else ():
            if (name := text_of(proto.name)) in given:
                _require_fit(proto, given[name])
                missing.discard(name)
                proto.data_location = proto.EXTERNAL
                del proto.external_data[:]
                proto.external_data.add(key="location", value=_OVERRIDDEN)
        if missing:
            raise Fail(
                f"The model has no initializers {sorted(missing)}, which add_external_initializers "
                "was given. Check the names."
            )

    def dense(self, proto: onnx.TensorProto) -> Array:
        owner = f"Tensor {printable(proto.name)}"
        dtype = element_type(proto.data_type, owner)
        try:
            if min(proto.dims, default=0) < 0:
                raise ValueError("an extent is negative")
            given = self._source.overrides.initializers.get(text_of(proto.name))
            if given is not None and _location(proto) == _OVERRIDDEN:
                return np.frombuffer(given.content, dtype.numpy).reshape(given.shape)
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(proto, dtype, owner)
            return numpy_helper.to_array(proto)
        except ValueError as error:
            message = f"{owner} does not hold the data for its shape {list(proto.dims)}: {error}"
            raise InvalidGraph(message) from error

    def sparse(self, proto: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(proto.values), self.dense(proto.indices)
        try:
            result = np.full(tuple(proto.dims), "" if values.dtype == object else 0, values.dtype)
            shapes = values.shape, (*values.shape, result.ndim)
            if indices.shape not in shapes or (indices < 0).any():
                raise ValueError("it needs one position of 0 or more for each value")
            if indices.ndim == 1:
                np.put(result, indices, values)
            else:
                result[tuple(indices.T)] = values
        except (IndexError, MemoryError, TypeError, ValueError) as error:
            raise InvalidGraph(f"Sparse tensor {printable(proto.values.name)}: {error}") from error
        return result

    def _external(self, proto: onnx.TensorProto, dtype: DType, owner: str) -> Array:
        entries = {entry.key: text_of(entry.value) for entry in proto.external_data}
        location = entries.get("location", "")
        content = self.own_bytes if location == OWN_BYTES else self._file(location, owner)
        if dtype is DType.STRING:
            raise ValueError("strings cannot be external data")
        bits = dtype.bits if dtype.bits > 1 else 8
        start, length = int(entries.get("offset", 0)), (math.prod(proto.dims) * bits + 7) // 8
        raw = np.asarray(content[start : start + length])
        if start < 0 or len(raw) < length:
            file = self._source.place_of(location)
            raise InvalidGraph(
                f"{owner} needs bytes {start} to {start + length} of {printable(file)}, which "
                f"has {len(content)}. Download or export that file again."
            )
        if bits < 8:
            packed = onnx.TensorProto(
                dims=proto.dims, data_type=proto.data_type, raw_data=bytes(raw)
            )
            return numpy_helper.to_array(packed)
        return raw.view(dtype.numpy).reshape(tuple(proto.dims))

    def _file(self, location: str, owner: str) -> Array:
        if location not in self.data:
            content = self._source.read(location, owner)
            # A small tensor would fit inside the pointer's text, and take it for its weights.
            if placeholder := known_format(bytes(content[:HEAD_BYTES]), PLACEHOLDERS):
                place = printable(self._source.place_of(location))
                raise InvalidGraph(f"{owner} is stored in {place}, which is {placeholder}.")
            self.data[location] = content
        return self.data[location]


def _location(proto: onnx.TensorProto) -> str | None:
    """The file that holds a tensor's data, or None if it holds its own."""
    entries = {x.key: text_of(x.value) for x in proto.external_data}
    return entries.get("location", "") if proto.data_location == proto.EXTERNAL else None


def _require_fit(proto: onnx.TensorProto, given: Initializer) -> None:
    owner = f"The initializer {printable(proto.name)}"
    dtype = element_type(proto.data_type, owner)
    if (dtype, tuple(proto.dims)) != (given.dtype, given.shape):
        raise Fail(
            f"{owner} is {dtype} of the shape {list(proto.dims)}, but the options replace it with "
            f"{given.dtype} of the shape {list(given.shape)}. Give the same type and shape."
        )
    if given.is_external and _location(proto) in (None, OWN_BYTES):
        raise Fail(f"{owner} is not external data. Replace it with add_initializer.")
