"""Strings and containers, behind the integer handles that tensors hold for them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.host.packed_texts import TextIndex, pack_texts

# A dictionary is faster for fewer strings, as each call of NumPy has a cost.
_FEWEST_FOR_AN_INDEX = 512
# With more at once, temporary arrays would come from the system, at a page fault for each page.
_MOST_AT_ONCE = 16384


class NoValue:
    """The feed of an optional input that holds nothing. A feed of None is an input not fed."""


def holds_only_str(texts: Array) -> bool:
    if texts.size > _MOST_AT_ONCE:
        return all(map(holds_only_str, _pieces(texts)))
    return operator.countOf(map(type, texts.ravel().tolist()), str) == texts.size


def _pieces(texts: Array) -> list[Array]:
    return np.array_split(texts.ravel(), -(-texts.size // _MOST_AT_ONCE))


def as_strings(value: Any) -> Array:
    """An array of `str`, which is the form in which host functions take and give strings."""
    texts = np.asarray(value, object)
    if holds_only_str(texts):
        return texts
    items = texts.ravel().tolist()
    items = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else str(x) for x in items]
    return np.array(items, object).reshape(texts.shape)


def as_content(value: Any, dtype: DType) -> Any:
    """A feed or a result in the form that host functions take."""
    if dtype is DType.OBJECT:
        return None if value is NoValue else value
    return as_strings(value) if dtype.is_handle else np.asarray(value, dtype.numpy, order="C")


class _ModelStrings:
    """A model's own strings, in the order of their handles, with what finds them."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts, self.handles = texts, {text: handle for handle, text in enumerate(texts)}

    @functools.cached_property
    def array(self) -> Array:
        return np.array(self.texts, object)

    @functools.cached_property
    def index(self) -> TextIndex:
        return TextIndex(self.texts)


class ObjectTable:
    """The host objects of one run.

    Equal strings have equal handles, so generated code can move and compare them. The handle 0 is
    the empty string. `strings` are the model's own, in the order of their handles. Those of the
    run follow them.
    """

    __slots__ = ("_containers", "_fixed", "_handles", "_texts")

    def __init__(self, strings: Sequence[str] = ("",)) -> None:
        self._fixed = _ModelStrings(strings)
        self._handles: dict[str, int] = {}
        self._texts: list[str] = []
        self._containers: list[Any] = []

    def fresh(self) -> ObjectTable:
        """A table for another run, in a time that does not grow with the model's strings."""
        table = object.__new__(ObjectTable)
        table._fixed, table._handles, table._texts, table._containers = self._fixed, {}, [], []
        return table

    @property
    def strings(self) -> tuple[str, ...]:
        return *self._fixed.texts, *self._handles

    def encode(self, value: Any, dtype: DType) -> Array:
        """The tensor that stands for a host value."""
        return self.handles_of(as_content(value, dtype), dtype)

    def handles_of(self, content: Any, dtype: DType) -> Array:
        """Like `encode`, for what has passed `as_content`."""
        if not dtype.is_handle:
            return np.asarray(content)
        if dtype is DType.OBJECT:
            self._containers.append(content)
            return np.array(len(self._containers) - 1, np.int64)
        if content.size <= _MOST_AT_ONCE:
            return self._handles_of_texts(content)
        pieces = [self._handles_of_texts(piece) for piece in _pieces(content)]
        return np.concatenate(pieces).reshape(content.shape)

    def _handles_of_texts(self, texts: Array) -> Array:
        items = texts.ravel().tolist()
        is_worth_it = len(items) >= _FEWEST_FOR_AN_INDEX and len(self._fixed.texts) > 1
        if is_worth_it and (packed := pack_texts(items)):
            handles, missed = self._fixed.index.find(packed)
            handles[missed] = self._one_by_one(texts.take(missed).tolist())
        else:
            handles = self._one_by_one(items)
        return handles if texts.ndim == 1 else handles.reshape(texts.shape)

    def _one_by_one(self, texts: list[str]) -> Array:
        """A new string is numbered by how many came before it."""
        fixed, own, count = self._fixed.handles, self._handles, len(self._fixed.texts)
        handles = [fixed[x] if x in fixed else count + own.setdefault(x, len(own)) for x in texts]
        return np.array(handles, np.int64)

    def decode(self, tensor: Array, dtype: DType) -> Any:
        """The host value that a tensor stands for."""
        if not dtype.is_handle:
            return tensor
        if dtype is DType.OBJECT:
            return self._containers[tensor.item()]
        fixed, own, count = self._fixed.texts, self._texts, len(self._fixed.texts)
        if not self._handles:
            return self._fixed.array.take(tensor.ravel()).reshape(tensor.shape)
        own += list(itertools.islice(reversed(self._handles), len(self._handles) - len(own)))[::-1]
        texts = [fixed[x] if x < count else own[x - count] for x in tensor.ravel().tolist()]
        return np.array(texts, object).reshape(tensor.shape)
