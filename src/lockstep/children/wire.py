"""Messages between processes: JSON, followed by the raw bytes of the arrays in it."""

from __future__ import annotations

import json
from typing import IO, Any

import numpy as np

_LENGTH_BYTES = 8


def send(stream: IO[bytes], message: dict[str, Any]) -> None:
    buffers: list[Any] = []
    header = json.dumps(_encode(message, buffers)).encode()
    for part in (len(header).to_bytes(_LENGTH_BYTES, "little"), header, *buffers):
        stream.write(part)
    stream.flush()


def receive(stream: IO[bytes]) -> dict[str, Any]:
    """Reads one message. Raises EOFError once the other side is gone."""
    length = int.from_bytes(_read(stream, _LENGTH_BYTES), "little")
    message: dict[str, Any] = _decode(json.loads(_read(stream, length)), stream)
    return message


def _encode(value: Any, buffers: list[Any]) -> Any:
    if isinstance(value, dict):
        return {"pairs": [_encode(pair, buffers) for pair in value.items()]}
    if isinstance(value, (list, tuple)):
        return [_encode(item, buffers) for item in value]
    if isinstance(value, bytes):
        buffers.append(value)
        return {"bytes": len(value)}
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "OSU":
        return {"texts": _encode(value.ravel().tolist(), buffers), "shape": value.shape}
    native = value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
    buffers.append(np.ascontiguousarray(native).reshape(-1).view(np.uint8).data)
    return {"bytes": value.nbytes, "type": value.dtype.name, "shape": value.shape}


def _decode(value: Any, stream: IO[bytes]) -> Any:
    if isinstance(value, list):
        return [_decode(item, stream) for item in value]
    if not isinstance(value, dict):
        return value
    if "pairs" in value:
        return dict(_decode(value["pairs"], stream))
    if "texts" in value:
        return np.array(_decode(value["texts"], stream), object).reshape(value["shape"])
    content = _read(stream, value["bytes"])
    if "type" not in value:
        return content
    return np.frombuffer(content, np.uint8).view(_type(value["type"])).reshape(value["shape"])


def _type(name: str) -> Any:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        return getattr(ml_dtypes, name)


def _read(stream: IO[bytes], count: int) -> bytes:
    content = stream.read(count)
    if len(content) < count:
        raise EOFError
    return content
