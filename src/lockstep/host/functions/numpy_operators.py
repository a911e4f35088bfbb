"""Calls the NumPy function of a user's operator, and holds it to what it has declared."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.host.calling import host_function
from lockstep.host.definitions import USER_ERRORS, live_definition
from lockstep.host.objects import as_strings

ANY_EXTENT = -1


@host_function
def call_numpy_operator(
    extents: Array,
    *arrays: Array,
    key: str,
    label: str,
    inputs: Sequence[int | None],
    attributes: Mapping[str, Any],
    tensor_attributes: Mapping[str, int],
    declared: Sequence[tuple[int, int]],
) -> tuple[Array, ...]:
    """Calls a user's function. `inputs` and `tensor_attributes` are positions in `arrays`.

    Each result is `declared` by a type's number and a rank. `extents` has their shapes in a row.
    """
    definition, views = live_definition(key), list(map(_read_only, arrays))
    arguments = [None if at is None else views[at] for at in inputs]
    keywords = {**attributes} | {name: views[at] for name, at in tensor_attributes.items()}
    try:
        returned = definition.function(*arguments, **keywords)
        outputs = list(map(np.array, returned if isinstance(returned, tuple) else [returned]))
    except USER_ERRORS as error:
        raise definition.failure(label, error) from error
    if len(outputs) != len(declared):
        problem = f"returned {len(outputs)} arrays, but `outputs` declares {len(declared)}"
        raise definition.failure(label, problem)
    remaining = iter(extents.tolist())
    for output, (number, rank) in zip(outputs, declared, strict=True):
        if problem := _mismatch(output, DType(number), list(itertools.islice(remaining, rank))):
            raise definition.failure(label, problem)
    return tuple(as_strings(x) if x.dtype.kind in "OSU" else x for x in outputs)


def _read_only(array: Array) -> Array:
    """It may be a weight, or the caller's own input."""
    view = array.view()
    view.flags.writeable = False
    return view


def _mismatch(output: Array, dtype: DType, shape: list[int]) -> str:
    has_type = output.dtype.kind in "OSU" if dtype is DType.STRING else output.dtype == dtype.numpy
    pairs = zip(shape, output.shape, strict=False)
    if has_type and len(shape) == output.ndim and all(x in (y, ANY_EXTENT) for x, y in pairs):
        return ""
    declared = [None if extent == ANY_EXTENT else extent for extent in shape]
    return (
        f"returned {output.dtype} of the shape {list(output.shape)}, but `outputs` declares "
        f"{dtype} of the shape {declared}"
    )
