"""Makes a model's feed from a file, from shapes, or from nothing but its signature."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument
from lockstep.program.shapes import Shape
from lockstep.program.signature import Port, Signature
from lockstep.tools.inputs.images import ImageSettings
from lockstep.tools.inputs.reading import read_feed
from lockstep.tools.shapes import complete_shapes

# Smaller than any vocabulary in use, so that every id is valid.
_TOKEN_IDS = 100
_SAMPLE_RATE = 16000


def make_feed(
    signature: Signature,
    file: Path | None = None,
    shapes: Mapping[str, Shape] | None = None,
    images: ImageSettings | None = None,
) -> dict[str, Array]:
    """A feed from a `file`, which alone must be complete, and from seeded data for the rest."""
    ports = {port.name: port for port in signature.inputs}
    if file is None and images is not None:
        raise InvalidArgument("--images describes the files of --inputs. Give those too.")
    feed = {} if file is None else read_feed(signature, file, images)
    if file is not None and shapes is None:
        return feed
    given = dict(shapes or {})
    if unknown := [name for name in given if name not in ports]:
        raise InvalidArgument(f"The model has no input {unknown}. It has {list(ports)}.")
    if twice := [name for name in given if name in feed]:
        raise InvalidArgument(f"{twice} is given both as a shape and in the file. Keep one.")
    given |= {name: array.shape for name, array in feed.items()}
    needed = [port for port in ports.values() if port.name in given or port.is_required]
    for port in needed:
        if port.type.kind != "tensor" and port.name not in feed:
            raise InvalidArgument(
                f"Input {port.name!r} is a {port.type}, and only tensors can be made up. "
                "Feed it through lockstep.InferenceSession."
            )
    complete = complete_shapes(needed, given)
    return {x.name: _seeded(x, complete) for x in needed if x.name not in feed} | feed


def _seeded(port: Port, shapes: Mapping[str, Shape]) -> Array:
    shape, dtype = shapes[port.name], port.type.stored
    random = np.random.default_rng(zlib.crc32(port.name.encode(errors="surrogateescape")))
    try:
        values = _plausible_values(port.name.lower(), dtype, shape, shapes, random)
        stored = object if dtype is DType.STRING else dtype.numpy
        return np.array(np.broadcast_to(values, shape), stored, order="C")
    except (MemoryError, OverflowError, ValueError) as error:
        raise InvalidArgument(
            f"Cannot make input {port.name!r} with the shape {list(shape)}: {error}"
        ) from None


def _plausible_values(
    name: str, dtype: DType, shape: Shape, shapes: Mapping[str, Shape], random: np.random.Generator
) -> Array | int | str:
    """Values that the model is likely to take, going by the input's name and type."""
    if dtype is DType.STRING:
        return "text"
    if "mask" in name:
        return 1
    if dtype.is_float:
        is_factor = re.search("scale|speed|temperature", name)
        return 1 if is_factor else random.standard_normal(shape, np.float32)
    if dtype is DType.BOOL or re.search("type|segment|speaker|^sid$", name):
        return 0
    if re.search("^sr$|rate", name):
        return _SAMPLE_RATE
    if "position" in name and shape:
        return np.arange(shape[-1])
    if "len" in name:
        return next((other[-1] for other in shapes.values() if len(other) > 1), 1)
    if dtype.bits <= 8:
        return random.integers(*dtype.limits, shape, endpoint=True)
    return random.integers(_TOKEN_IDS, size=shape) if len(shape) > 1 else 1
