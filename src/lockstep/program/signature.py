"""What a model declares about its inputs and outputs, and the symbols that feeds bind."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.dtypes import DType

_ONNX_NAMES = {DType.FLOAT32: "float", DType.FLOAT64: "double"}


@dataclass(frozen=True)
class ValueType:
    """The declared type of an input or output.

    `kind` is tensor, seq, optional or map. A map's `dtype` is that of its keys. A dimension is a
    number, a name, or None. Without a `shape`, the rank is unknown.
    """

    kind: str
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    element: ValueType | None = None

    def __str__(self) -> str:
        """As onnxruntime spells it, such as `seq(tensor(float))`."""
        parts = [] if self.element is None else [str(self.element)]
        if self.dtype is not None:
            parts.insert(0, _ONNX_NAMES.get(self.dtype, self.dtype.label.replace("_", "")))
        return f"{self.kind}({','.join(parts)})"

    @property
    def stored(self) -> DType:
        """The type of the tensor that holds such a value."""
        return self.dtype if self.kind == "tensor" and self.dtype else DType.OBJECT

    @functools.cached_property
    def plain_numpy(self) -> object:
        """The NumPy type of the arrays that need no conversion, if there are any."""
        return None if self.stored.is_handle else self.stored.numpy

    @functools.cached_property
    def fixed_extents(self) -> tuple[tuple[int, int], ...]:
        """The axes that are declared with a number, and those numbers."""
        return tuple((axis, x) for axis, x in enumerate(self.shape or ()) if isinstance(x, int))


@dataclass(frozen=True)
class Port:
    """An input or output. An input that `has_default` is an initializer that may be fed."""

    name: str
    type: ValueType
    has_default: bool = False

    @property
    def is_required(self) -> bool:
        return not self.has_default and self.type.kind != "optional"


@dataclass(frozen=True)
class Metadata:
    """What a model says about itself, under onnxruntime's names."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    metadata: Metadata = field(default_factory=Metadata, compare=False)


def has_rows(declared: Sequence[object] | None, rank: int) -> bool:
    """Whether an input's first axis is open. Feeds that share a run agree in all other inputs."""
    return rank > 0 and not (declared and isinstance(declared[0], int))


def rank_symbol(position: int) -> str:
    return f"in{position}.rank"


def dimension_symbol(position: int, axis: int) -> str:
    return f"in{position}.{axis}"


def feed_shapes(signature: Signature, feeds: Sequence[Any]) -> list[tuple[int, ...] | None]:
    """Each feed's shape, or None if it is not fed. A container is a scalar: its handle."""
    ports = signature.inputs
    return [
        None if feed is None else feed.shape if ports[position].type.kind == "tensor" else ()
        for position, feed in enumerate(feeds)
    ]


def input_symbols(shapes: Sequence[tuple[int, ...] | None]) -> dict[str, int]:
    """The symbols that feeds of these shapes bind. An input that is not fed binds none."""
    symbols = {}
    for position, shape in enumerate(shapes):
        if shape is not None:
            symbols[rank_symbol(position)] = len(shape)
            symbols.update({dimension_symbol(position, axis): n for axis, n in enumerate(shape)})
    return symbols
