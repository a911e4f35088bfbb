"""The HTTP answers to inference requests, in the Open Inference Protocol."""

from __future__ import annotations

import functools
import json
from typing import Any, NamedTuple

from lockstep.dtypes import DType
from lockstep.scoring.model import TensorPort, Tensors
from lockstep.serving.protocol import (
    JSON_LENGTH_KEY,
    MOST_EFFORT_ON_THE_LOOP,
    MOST_REMEMBERED,
    Inference,
    describe,
)
from lockstep.serving.tensors import to_bytes, to_json

Headers = tuple[tuple[bytes, bytes], ...]


class _Envelope(NamedTuple):
    """All of an answer that comes before its raw tensors."""

    headers: Headers
    head: bytes


class ResponseWriter:
    """Writes answers. Those of raw numbers differ only in them, so the rest is kept by shape."""

    def __init__(self, name: str, version: str) -> None:
        self._start = _compact({"model_name": name, "model_version": version})[:-1]
        self._envelopes: dict[tuple[object, ...], _Envelope] = {}

    def recall(self, inference: Inference, results: Tensors) -> tuple[Headers, bytes] | None:
        """What `write` gives, if it has written a short answer of this form before."""
        if (envelope := self._envelopes.get(_form_of(inference, results))) is None:
            return None
        headers, head = envelope
        chunks = [head]
        for name in inference.outputs:
            chunks.append(results[name].tobytes())
        return headers, b"".join(chunks)

    def write(self, inference: Inference, results: Tensors) -> tuple[Headers, bytes]:
        entries, raw = [], []
        for name, is_raw in inference.outputs.items():
            array = results[name]
            start = _entry_start(name, array.dtype, array.shape)
            if is_raw:
                raw.append(to_bytes(array))
                entries.append(b'%b,"parameters":{"binary_data_size":%d}}' % (start, len(raw[-1])))
            else:
                entries.append(b'%b,"data":%b}' % (start, _compact(to_json(array))))
        identity = b"" if inference.id is None else b',"id":' + _compact(inference.id)
        head = b'%b%b,"outputs":[%b]}' % (self._start, identity, b",".join(entries))
        body = b"".join([head, *raw])
        headers = _headers(len(body), len(head) if raw else None)
        if len(body) <= MOST_EFFORT_ON_THE_LOOP and _is_raw_numbers(inference, results):
            if len(self._envelopes) >= MOST_REMEMBERED:
                self._envelopes.clear()
            self._envelopes[_form_of(inference, results)] = _Envelope(headers, head)
        return headers, body


def _form_of(inference: Inference, results: Tensors) -> tuple[object, ...]:
    form: tuple[object, ...] = (inference.id,)
    for name, is_raw in inference.outputs.items():
        array = results[name]
        form += (name, is_raw, array.dtype, array.shape)
    return form


def _is_raw_numbers(inference: Inference, results: Tensors) -> bool:
    """Whether the shapes decide all of the answer's JSON."""
    return inference.id is None and all(
        is_raw and DType.of(results[name].dtype) is not DType.STRING
        for name, is_raw in inference.outputs.items()
    )


def _headers(size: int, json_length: int | None) -> Headers:
    length = (b"content-length", b"%d" % size)
    if json_length is None:
        return length, (b"content-type", b"application/json")
    kind = (b"content-type", b"application/octet-stream")
    return length, kind, (JSON_LENGTH_KEY, b"%d" % json_length)


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


@functools.lru_cache(MOST_REMEMBERED)
def _entry_start(name: str, dtype: Any, shape: tuple[int, ...]) -> bytes:
    """A JSON object that is still open."""
    return _compact(describe(TensorPort(name, DType.of(dtype), shape)))[:-1]
