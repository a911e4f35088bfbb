"""The bodies of inference requests in the Open Inference Protocol (KServe v2)."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument
from lockstep.scoring.model import Model, TensorPort, Tensors
from lockstep.serving.tensors import DATATYPES, from_bytes
from lockstep.tools.inputs.conversion import MOST_AXES, from_json

# The length of the JSON at the start of a body, if raw tensors follow it.
JSON_LENGTH = "Inference-Header-Content-Length"
JSON_LENGTH_KEY = JSON_LENGTH.lower().encode()

# Effort is counted in bytes that are copied. About this many take as long as going to a thread.
MOST_EFFORT_ON_THE_LOOP = 1 << 20
MOST_REMEMBERED = 1024

_REQUIRED = object()
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "a boolean"}
_EFFORT_OF_A_BYTE_OF_TEXT, _EFFORT_OF_AN_ELEMENT = 128, 2048
_LONGEST_REMEMBERED_BYTES = 8192

_Result = TypeVar("_Result")


class Inference(NamedTuple):
    """A parsed request. `outputs` says of each wanted output whether it is wanted raw."""

    id: str | None
    feed: Tensors
    outputs: dict[str, bool]


def describe(port: TensorPort) -> dict[str, object]:
    if port.dtype not in DATATYPES:
        raise InvalidArgument(
            f"{port.name!r} has the type {port.dtype}, which the Open Inference Protocol lacks. "
            "Add a Cast to the model."
        )
    shape = [-1 if extent is None else extent for extent in port.shape]
    return {"name": port.name, "datatype": DATATYPES[port.dtype], "shape": shape}


class _Form(NamedTuple):
    """The JSON before raw numbers, and what it says: each tensor's name, type, shape and offset."""

    head: bytes
    tensors: list[tuple[str, Any, tuple[int, ...], int]]
    outputs: dict[str, bool]


class RequestReader:
    """Parses requests. Clients repeat the JSON before their raw tensors, so that is cached.

    `json_length` is the value of that header, if there is one.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._has_text = any(port.dtype is DType.STRING for port in model.inputs)
        self._forms: dict[tuple[bytes | None, int], _Form] = {}

    def effort(self, size: int, *, is_raw: bool) -> int:
        return size * (1 if is_raw and not self._has_text else _EFFORT_OF_A_BYTE_OF_TEXT)

    def recall(self, body: bytes, json_length: bytes | None) -> Inference | None:
        """What `read` gives, if it has read a short request of this form before."""
        if (form := self._forms.get((json_length, len(body)))) is None:
            return None
        head, tensors, outputs = form
        if not body.startswith(head):
            return None
        # The copy also aligns the tensors.
        raw, feed = body[len(head) :], {}
        for name, dtype, shape, offset in tensors:
            feed[name] = np.ndarray(shape, dtype, raw, offset)
        return Inference(None, feed, outputs)

    def read(self, body: bytes, json_length: bytes | None) -> Inference:
        length = len(body) if json_length is None else _read_length(json_length, len(body))
        head, raw = body[:length], body[length:]
        try:
            request = json.loads(head)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(
                f"The request is not JSON ({error}). If raw tensors follow, set {JSON_LENGTH}."
            ) from None
        inference = read_inference(self._model, request, memoryview(raw))
        is_short = length <= _LONGEST_REMEMBERED_BYTES and len(body) <= MOST_EFFORT_ON_THE_LOOP
        if raw and is_short and (form := _form_of(head, len(raw), inference)):
            if len(self._forms) >= MOST_REMEMBERED:
                self._forms.clear()
            self._forms[json_length, len(body)] = form
        return inference


def _form_of(head: bytes, raw_size: int, inference: Inference) -> _Form | None:
    """None unless the request has no id, and all of its tensors are raw numbers."""
    tensors, offset = [], 0
    for name, array in inference.feed.items():
        if array.dtype in (object, bool):
            return None
        tensors.append((name, array.dtype, array.shape, offset))
        offset += array.nbytes
    # With a tensor in the JSON, there are more bytes than came raw.
    is_plain = inference.id is None and offset == raw_size
    return _Form(head, tensors, inference.outputs) if is_plain else None


def read_inference(model: Model, request: Any, raw: memoryview) -> Inference:
    feed = _read_feed(model, _named_entries(request, "inputs"), raw)
    return Inference(_field(request, "id", str, None), feed, _read_outputs(model, request))


def _read_length(header: bytes, available: int) -> int:
    text = header.decode("latin-1")
    if not (text.isdecimal() and len(text) < 20 and 0 < int(text) <= available):
        raise InvalidArgument(
            f"{JSON_LENGTH} must be from 1 to the body's {available} bytes, not {text!r:.40}."
        )
    return int(text)


def _field(
    holder: Any, key: str, kind: type, default: Any = _REQUIRED, owner: str = "the request"
) -> Any:
    """A null counts as absent, since the serializers of other languages write it for that."""
    if not isinstance(holder, dict):
        raise InvalidArgument(f"Expected an object for {owner}, but got {holder!r:.40}.")
    value = holder.get(key)
    if value is None and default is not _REQUIRED:
        return default
    if type(value) is not kind:
        found = "is missing" if value is None else f"is {value!r:.40}"
        raise InvalidArgument(f"{key!r} of {owner} must be {_KINDS[kind]}, but {found}.")
    return value


def _named_entries(request: Any, key: str, default: Any = _REQUIRED) -> dict[str, Any]:
    entries = {}
    for entry in _field(request, key, list, default):
        name = _field(entry, "name", str, owner=f"each of the {key}")
        if name in entries:
            raise InvalidArgument(f"{name!r} is among the {key} twice.")
        entries[name] = entry
    return entries


def _parameter(entry: Any, key: str, kind: type, default: Any, owner: str) -> Any:
    parameters = _field(entry, "parameters", dict, {}, owner)
    # Passing over one of these would give another answer than the client expects.
    for extension in ("shared_memory_region", "classification"):
        if parameters.get(extension):
            raise InvalidArgument(f"This server lacks {extension!r}, which {owner} asks for.")
    return _field(parameters, key, kind, default, owner)


def _read_feed(model: Model, entries: dict[str, Any], raw: memoryview) -> Tensors:
    ports = {port.name: port for port in model.inputs_among(entries)}
    feed = {}
    for name, entry in entries.items():
        if name not in ports:
            raise InvalidArgument(f"The model has no input {name!r}. It has {list(ports)}.")
        owner, dtype = f"input {name!r}", ports[name].dtype
        if (datatype := _field(entry, "datatype", str, owner=owner)) != DATATYPES.get(dtype):
            raise InvalidArgument(
                f"Input {name!r} must be {DATATYPES.get(dtype, dtype)}, not {datatype!r:.40}."
            )
        size = _parameter(entry, "binary_data_size", int, None, owner)
        if size is None:
            elements = from_json(name, _field(entry, "data", list, owner=owner), dtype)
        elif entry.get("data"):
            raise InvalidArgument(f"Input {name!r} has both data and binary_data_size. Keep one.")
        elif 0 <= size <= len(raw):
            elements, raw = from_bytes(name, raw[:size], dtype), raw[size:]
        else:
            raise InvalidArgument(
                f"Input {name!r} has a binary_data_size of {size}, but {len(raw)} bytes are left."
            )
        feed[name] = _shaped(name, elements, _field(entry, "shape", list, owner=owner))
    if len(raw):
        raise InvalidArgument(f"The last {len(raw)} bytes of the request belong to no input.")
    return feed


def _shaped(name: str, elements: Array, shape: list[Any]) -> Array:
    if len(shape) > MOST_AXES or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise InvalidArgument(f"The shape of input {name!r} must list sizes, not {shape!r:.80}.")
    try:
        return elements.reshape(shape)
    except ValueError:
        raise InvalidArgument(
            f"Input {name!r} has {elements.size} elements, which cannot have the shape {shape} "
            f"of {math.prod(shape)}."
        ) from None


def _read_outputs(model: Model, request: Any) -> dict[str, bool]:
    names = [port.name for port in model.outputs]
    all_raw = _parameter(request, "binary_data_output", bool, False, "the request")
    entries = _named_entries(request, "outputs", []) or {name: {} for name in names}
    if unknown := [name for name in entries if name not in names]:
        raise InvalidArgument(f"The model has no output {unknown}. It has {names}.")
    return {
        name: _parameter(entry, "binary_data", bool, all_raw, f"output {name!r}")
        for name, entry in entries.items()
    }


def writing_effort(inference: Inference, results: Tensors) -> int:
    arrays = [(results[name], is_raw) for name, is_raw in inference.outputs.items()]
    return sum(
        x.nbytes if is_raw and x.dtype != object else x.size * _EFFORT_OF_AN_ELEMENT
        for x, is_raw in arrays
    )


async def by_effort(effort: int, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls a function, in a thread if it is long, so that it holds up no other request."""
    if effort <= MOST_EFFORT_ON_THE_LOOP:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)
