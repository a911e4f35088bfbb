"""Sequences and optionals. A sequence is a list that is never changed; an empty optional is None.

Whatever goes into one is copied, because the memory of an argument is used again.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lockstep.dtypes import Array
from lockstep.host.calling import host_function


def _kept(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _position(sequence: list[Any], position: Array | None, *, spare: int = 0) -> int:
    """Counted from the front. Without a position, it is the last one allowed."""
    length = len(sequence)
    index = length + spare - 1 if position is None else int(position.item())
    if not -length <= index < length + spare:
        raise ValueError(f"position {index} is out of range for a sequence of length {length}.")
    return index + length if index < 0 else index


@host_function
def make_sequence(*values: Any) -> list[Any]:
    return [_kept(value) for value in values]


@host_function
def sequence_length(sequence: list[Any]) -> int:
    return len(optional_element(sequence))


@host_function
def sequence_insert(sequence: list[Any], value: Any, position: Array | None = None) -> list[Any]:
    index = _position(sequence, position, spare=1)
    return [*sequence[:index], _kept(value), *sequence[index:]]


@host_function
def sequence_erase(sequence: list[Any], position: Array | None = None) -> list[Any]:
    index = _position(sequence, position)
    return sequence[:index] + sequence[index + 1 :]


@host_function
def sequence_at(sequence: list[Any], position: Array) -> Any:
    return sequence[_position(sequence, position)]


@host_function
def split_to_sequence(x: Array, lengths: Array, *, axis: int, squeeze: bool) -> list[Array]:
    """Splits along an axis. A scalar is the length of all parts but the last."""
    extent = x.shape[axis]
    if lengths.ndim == 0 and lengths > 0:
        ends = [min(start + int(lengths), extent) for start in range(0, extent, int(lengths))]
    elif lengths.ndim == 1 and lengths.sum() == extent and (lengths >= 0).all():
        ends = lengths.cumsum().tolist()
    else:
        raise ValueError(f"an axis of length {extent} cannot be split by {lengths.tolist()}.")
    parts = np.split(x, ends, axis)[:-1]
    return [(part.squeeze(axis) if squeeze else part).copy() for part in parts]


@host_function
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: bool) -> Array:
    if not sequence:
        raise ValueError("the sequence is empty.")
    try:
        return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)
    except ValueError:
        shapes = [list(shape) for shape in dict.fromkeys(x.shape for x in sequence)]
        raise ValueError(f"the shapes {shapes} cannot be joined on axis {axis}.") from None


@host_function
def make_optional(value: Any = None) -> Any:
    return _kept(value)


@host_function
def optional_has_element(optional: Any) -> bool:
    return optional is not None


@host_function
def optional_element(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional is empty. Test it with OptionalHasElement first.")
    return optional


@host_function
def rank_of(value: Array) -> int:
    return value.ndim
