"""A step on the host, prepared once for all its calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lockstep.dtypes import DType
from lockstep.host import HostFunction
from lockstep.program import steps

# Generated code that stands in for the host functions of these names.
NativeFunctions: TypeAlias = Mapping[str, Callable[..., Any]]


class HostCaller:
    """Calls a host function, and makes each of its tensors a dense array of the declared type.

    One may be an argument, or a view of it, unless its number is among those that are `copied`.
    """

    def __init__(
        self,
        step: steps.HostCall,
        labels: Sequence[str],
        natives: NativeFunctions,
        copied: Collection[int] = (),
    ) -> None:
        self.step = step
        label, native = labels[step.origin], natives.get(step.function)
        self._apply = HostFunction(step.function, step.attributes, label, native).apply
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
