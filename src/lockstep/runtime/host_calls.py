"""A step on the host, prepared once for all its calls."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from lockstep.dtypes import DType
from lockstep.host import HostFunction
from lockstep.program import steps


class HostCaller:
    """Calls a host function, and makes each of its tensors a dense array of the declared type.

    One may be an argument, or a view of it, unless its number is among those that are `copied`.
    """

    def __init__(
        self, step: steps.HostCall, labels: Sequence[str], copied: Collection[int] = ()
    ) -> None:
        self.step = step
        self._apply = HostFunction(step.function, step.attributes, labels[step.origin]).apply
        self._results = [
            (position, x.value, _array_type(x.dtype), np.array if x.value in copied else np.asarray)
            for position, x in enumerate(step.results)
        ]

    def call(self, arguments: Iterable[Any], contents: dict[int, Any]) -> None:
        """The results go into `contents`, under their numbers."""
        given = self._apply(arguments)
        for position, number, dtype, convert in self._results:
            result = given[position]
            contents[number] = result if dtype is None else convert(result, dtype, order="C")


def _array_type(dtype: DType) -> np.dtype[Any] | None:
    """None for a container."""
    if dtype.is_handle:
        return np.dtype(object) if dtype is DType.STRING else None
    return dtype.numpy
