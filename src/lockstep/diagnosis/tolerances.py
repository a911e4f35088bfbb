"""How far results are apart, and how far they may be."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.dtypes import Array, DType

# The relative error that each precision may have.
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
_BY_TYPE = {DType.FLOAT64: 1e-6, DType.FLOAT32: 1e-4, DType.FLOAT16: 1e-2, DType.BFLOAT16: 5e-2}
_OF_SMALLER_FLOATS = 1e-1
# In a large tensor, one wrong element hardly moves the norm.
_WEIGHT_OF_WORST_ELEMENT = 0.1


@dataclass(frozen=True)
class Difference:
    name: str
    error: float
    tolerance: float

    @property
    def is_acceptable(self) -> bool:
        return self.error <= self.tolerance


def default_tolerance(dtype: DType, precision: str = "fp32") -> float:
    """The relative error allowed for a type. What is not a float must be equal."""
    if not dtype.is_float:
        return 0.0
    of_type = _BY_TYPE.get(dtype, _OF_SMALLER_FLOATS)
    return of_type if precision == "fp32" else max(of_type, TOLERANCES[precision])


def flatten(values: Mapping[str, Any]) -> dict[str, Array]:
    """The values as arrays: `name.0`, ... for a sequence, `name.keys` and `name.values` for a map.

    Such a name gets underscores at its end if another value has it.
    """
    arrays: dict[str, Array] = {}
    for owner, value in values.items():
        for name, array in _leaves(owner, value):
            while name != owner and (name in values or name in arrays):
                name += "_"
            arrays[name] = array
    return arrays


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from _leaves(f"{name}.{position}", item)
    elif isinstance(value, dict):
        keys = sorted(value)
        yield f"{name}.keys", np.array(keys)
        yield f"{name}.values", np.array([value[key] for key in keys])
    elif value is not None:
        yield name, np.asarray(value)


def relative_error(actual: Array, expected: Array) -> float:
    """The relative L2 error. Infinite if the shapes differ, or any string, NaN or infinity does."""
    return _relative_errors(actual, expected)[0]


def distance(actual: Array, expected: Array) -> float:
    """The relative L2 error, or a tenth of the worst element's over the largest, if that is more.

    It is infinite if the types differ, and 0 only for equal arrays.
    """
    if DType.of(actual.dtype) is not DType.of(expected.dtype):
        return math.inf
    overall, worst = _relative_errors(actual, expected)
    return max(overall, _WEIGHT_OF_WORST_ELEMENT * worst)


def _relative_errors(actual: Array, expected: Array) -> tuple[float, float]:
    """The relative errors in the L2 norm and in the maximum norm."""
    if actual.shape != expected.shape:
        return math.inf, math.inf
    if np.array_equal(actual, expected):
        return 0.0, 0.0
    if DType.STRING in (DType.of(actual.dtype), DType.of(expected.dtype)):
        return math.inf, math.inf
    ours, theirs = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not finite.all():
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return math.inf, math.inf
        ours, theirs = ours[finite], theirs[finite]
    # Dividing first keeps the squares of large doubles finite.
    scale = max(float(np.abs(theirs).max(initial=0)), 1e-30)
    with np.errstate(over="ignore"):
        gaps = np.abs(ours - theirs) / scale
        overall = float(np.linalg.norm(gaps)) / max(float(np.linalg.norm(theirs / scale)), 1)
    # Large integers that differ may be the same as doubles.
    least = 0.0 if DType.of(expected.dtype).is_float else 2.0**-64
    return max(overall, least), float(gaps.max(initial=0))


def differences(
    actual: Mapping[str, Any],
    expected: Mapping[str, Any],
    precision: str = "fp32",
    tolerance: float | None = None,
    measure: Callable[[Array, Array], float] = distance,
) -> list[Difference]:
    """The error of each array on either side. A `tolerance` replaces those of the element types."""
    ours, theirs, found = flatten(actual), flatten(expected), []
    for name, array in (ours | theirs).items():
        in_both = name in ours and name in theirs
        error = measure(ours[name], theirs[name]) if in_both else math.inf
        usual = default_tolerance(DType.of(array.dtype), precision)
        found.append(Difference(name, error, usual if tolerance is None else tolerance))
    return found
