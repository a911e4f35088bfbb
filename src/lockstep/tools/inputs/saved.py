"""What a file holds, and how that becomes a feed once the model is known."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument
from lockstep.program.signature import Port, Signature
from lockstep.tools.inputs.conversion import convert, from_json


@dataclass(frozen=True)
class Saved:
    """The inputs that were read from a file.

    `values` are arrays, or JSON's nested lists. `unnamed` is the key that the format made up. Those
    of a format that `is_ordered` are in the order of the model's inputs.
    """

    values: dict[str, Any] = field(default_factory=dict)
    unnamed: str | None = None
    is_ordered: bool = False

    def feed_for(self, signature: Signature) -> dict[str, Array]:
        """The feed for a model. Values that belong to no input keep their names."""
        ports = {port.name: port for port in signature.inputs}
        named = self._named(ports, [name for name, port in ports.items() if port.is_required])
        return {
            name: _fitted(ports[name], value) if name in ports else _plain(name, value)
            for name, value in named.items()
        }

    def _named(self, ports: dict[str, Port], required: list[str]) -> dict[str, Any]:
        if self.is_ordered and not self.values.keys() & ports.keys():
            if len(self.values) != len(required):
                raise InvalidArgument(
                    f"It has {len(self.values)} tensors without the names of inputs, and the "
                    f"model takes {len(required)}: {required}."
                )
            return dict(zip(required, self.values.values(), strict=True))
        if self.unnamed is None or self.unnamed in ports:
            return self.values
        if len(required) != 1 or "arr_1" in self.values:
            raise InvalidArgument(
                f"It does not say which of the model's inputs {required} its data is for. Name "
                "each array, as in `numpy.savez(file, name=array)` or in a JSON object."
            )
        if required[0] in self.values:
            return self.values
        return {required[0] if x == self.unnamed else x: value for x, value in self.values.items()}


def _fitted(port: Port, value: Any) -> Array:
    declared = port.type.element if port.type.kind == "optional" else port.type
    if declared is None or declared.kind != "tensor":
        raise InvalidArgument(
            f"Input {port.name!r} is a {port.type}, and only tensors are read from files. Feed it "
            "through lockstep.InferenceSession."
        )
    dtype = declared.stored
    if not isinstance(value, np.ndarray):
        return from_json(port.name, value, dtype)
    if value.dtype == np.uint8 and dtype.is_float:
        raise InvalidArgument(
            f"Input {port.name!r} takes {dtype}, and bytes are often pixels that have yet to be "
            f"scaled. Save them as the model expects them, with `.astype('{dtype}')`."
        )
    return convert(port.name, _with_narrow_type(value, dtype), dtype)


def _with_narrow_type(array: Array, dtype: DType) -> Array:
    """The array in its real type, as NumPy saves bfloat16 and its like as raw bytes."""
    is_raw = array.dtype.kind == "V" and array.dtype.names is None
    fits = is_raw and array.itemsize == dtype.itemsize and dtype.computed is not dtype
    return array.view(dtype.numpy) if fits else array


def _plain(name: str, value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return value
    kinds = set(map(type, np.array(value, object).reshape(-1)))
    if kinds == {str}:
        return np.array(value, str)
    dtype = DType.FLOAT64 if float in kinds else DType.BOOL if kinds == {bool} else DType.INT64
    try:
        return from_json(name, value, dtype)
    except InvalidArgument:
        raise InvalidArgument(f"{name!r} is no input of the model, and no array either.") from None
