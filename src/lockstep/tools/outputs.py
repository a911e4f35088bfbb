"""Describes and compares the results of runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.diagnosis.tolerances import differences, flatten, relative_error
from lockstep.dtypes import Array, DType
from lockstep.program.signature import Signature


@dataclass(frozen=True)
class Summary:
    """An output's statistics, over its finite numbers. They are None if there are none."""

    name: str
    type: str
    shape: tuple[int, ...]
    minimum: float | None = None
    mean: float | None = None
    maximum: float | None = None
    not_finite: int = 0


def named_arrays(signature: Signature, outputs: Sequence[Any]) -> dict[str, Array]:
    return flatten({x.name: value for x, value in zip(signature.outputs, outputs, strict=True)})


def summarize(name: str, array: Array) -> Summary:
    dtype = DType.of(array.dtype)
    if dtype is DType.STRING:
        return Summary(name, dtype.label, array.shape)
    numbers = array.astype(dtype.computed.numpy, copy=False)
    finite = numbers[np.isfinite(numbers)]
    if not finite.size:
        return Summary(name, dtype.label, array.shape, not_finite=array.size)
    low, mean, high = float(finite.min()), float(finite.mean(dtype=np.float64)), float(finite.max())
    return Summary(name, dtype.label, array.shape, low, mean, high, array.size - finite.size)


# In the L2 norm alone.
compare = functools.partial(differences, measure=relative_error)
