"""Strings and containers, behind the integer handles that tensors hold for them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.dtypes import Array, DType


class NoValue:
    """The feed of an optional input that holds nothing. A feed of None is an input not fed."""


def as_content(value: Any, dtype: DType) -> Any:
    """A feed or a result in the form that host functions take. Strings are arrays of `str`."""
    if dtype is DType.OBJECT:
        return None if value is NoValue else value
    if dtype is not DType.STRING:
        return np.asarray(value, dtype.numpy, order="C")
    texts = np.asarray(value, object)
    if {str}.issuperset(map(type, items := texts.ravel().tolist())):
        return texts
    items = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else str(x) for x in items]
    return np.array(items, object).reshape(texts.shape)


class ObjectTable:
    """The host objects of one run.

    Equal strings have equal handles, so generated code can move and compare them. The handle 0 is
    the empty string. `strings` are the model's own, in the order of their handles. Those of the
    run follow them.
    """

    def __init__(self, strings: Sequence[str] = ("",)) -> None:
        self._fixed = strings
        self._fixed_handles = {text: handle for handle, text in enumerate(strings)}
        self._handles: dict[str, int] = {}
        self._texts: list[str] = []
        self._containers: list[Any] = []

    def fresh(self) -> ObjectTable:
        """A table for another run, in a time that does not grow with the model's strings."""
        table = object.__new__(ObjectTable)
        table._fixed, table._fixed_handles = self._fixed, self._fixed_handles
        table._handles, table._texts, table._containers = {}, [], []
        return table

    @property
    def strings(self) -> tuple[str, ...]:
        return *self._fixed, *self._handles

    def encode(self, value: Any, dtype: DType) -> Array:
        """The tensor that stands for a host value."""
        return self.handles_of(as_content(value, dtype), dtype)

    def handles_of(self, content: Any, dtype: DType) -> Array:
        """Like `encode`, for what has passed `as_content`."""
        if dtype is DType.OBJECT:
            self._containers.append(content)
            return np.array(len(self._containers) - 1, np.int64)
        if dtype is not DType.STRING:
            return np.asarray(content)
        # No Python code runs for each string. A new one is numbered by how many came before it.
        texts, known = content.ravel(), self._handles
        found = map(self._fixed_handles.get, texts.tolist(), itertools.repeat(-1))
        handles = np.fromiter(found, np.int64, texts.size)
        if others := texts[is_other := handles < 0].tolist():
            numbers = map(known.setdefault, others, iter(known.__len__, None))
            handles[is_other] = np.fromiter(numbers, np.int64, len(others)) + len(self._fixed)
        return handles.reshape(content.shape)

    def decode(self, tensor: Array, dtype: DType) -> Any:
        """The host value that a tensor stands for."""
        if dtype is DType.OBJECT:
            return self._containers[tensor.item()]
        if dtype is not DType.STRING:
            return tensor
        fixed, own, count = self._fixed, self._texts, len(self._fixed)
        own += list(itertools.islice(reversed(self._handles), len(self._handles) - len(own)))[::-1]
        texts = [fixed[x] if x < count else own[x - count] for x in tensor.ravel().tolist()]
        return np.array(texts, object).reshape(tensor.shape)
