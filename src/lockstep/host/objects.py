"""Strings and containers, behind the integer handles that tensors hold for them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from lockstep.dtypes import Array, DType

# Gives a row of strings their handles as the first of a run, and where each new one first comes.
Intern: TypeAlias = Callable[[Array], tuple[Array, Array] | None]

# A dictionary is faster for fewer strings, as each call of NumPy has a cost.
_FEWEST_FOR_A_BATCH = 96
# A batch takes a pass over the table if that has at most so many strings for each of its own.
_MOST_KNOWN_FOR_EACH = 4


class NoValue:
    """The feed of an optional input that holds nothing. A feed of None is an input not fed."""


def holds_only_str(texts: Array) -> bool:
    return operator.countOf(map(type, texts.ravel().tolist()), str) == texts.size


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


def _as_array(texts: list[str]) -> Array:
    return np.fromiter(texts, object, len(texts))


class _ModelStrings:
    """A model's own strings, in the order of their handles, with what finds them."""

    def __init__(self, texts: Sequence[str], intern: Intern | None) -> None:
        self.texts, self.handles = texts, {text: handle for handle, text in enumerate(texts)}
        self.intern = intern

    @functools.cached_property
    def array(self) -> Array:
        return np.array(self.texts, object)


class ObjectTable:
    """The host objects of one run.

    Equal strings have equal handles, so generated code can move and compare them. The handle 0 is
    the empty string. `strings` are the model's own, in the order of their handles. Those of the
    run follow them.
    """

    __slots__ = ("_containers", "_fixed", "_handles", "_texts")

    def __init__(self, strings: Sequence[str] = ("",), intern: Intern | None = None) -> None:
        self._fixed = _ModelStrings(strings, intern)
        # The run's strings in two forms. Each is brought up to date only when it is needed.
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
        return *self._fixed.texts, *self._own_texts()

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
        texts = content.ravel()
        is_batch = len(texts) >= _FEWEST_FOR_A_BATCH
        handles = self._all_at_once(texts) if is_batch else self._one_by_one(texts.tolist())
        return handles if content.ndim == 1 else handles.reshape(content.shape)

    def _all_at_once(self, texts: Array) -> Array:
        """The run's strings go ahead of the new ones, and so keep their handles."""
        own, intern = self._own_texts(), self._fixed.intern
        if intern is None or len(own) > _MOST_KNOWN_FOR_EACH * len(texts):
            return self._one_by_one(texts.tolist())
        joined = np.concatenate([_as_array(own), texts]) if own else texts
        if (found := intern(joined)) is None:
            return self._one_by_one(texts.tolist())
        handles, firsts = (x[len(own) :] for x in found)
        own += joined.take(firsts).tolist()
        return handles

    def _one_by_one(self, texts: list[str]) -> Array:
        """A new string is numbered by how many came before it."""
        fixed, own, count = self._fixed.handles, self._handles, len(self._fixed.texts)
        if len(self._texts) > len(own):
            own.update(zip(self._texts[len(own) :], itertools.count(len(own))))
        handles = [fixed[x] if x in fixed else count + own.setdefault(x, len(own)) for x in texts]
        return np.array(handles, np.int64)

    def _own_texts(self) -> list[str]:
        if (lacking := len(self._handles) - len(self._texts)) > 0:
            self._texts += list(itertools.islice(reversed(self._handles), lacking))[::-1]
        return self._texts

    def decode(self, tensor: Array, dtype: DType) -> Any:
        """The host value that a tensor stands for."""
        if not dtype.is_handle:
            return tensor
        if dtype is DType.OBJECT:
            return self._containers[tensor.item()]
        fixed, own, count = self._fixed.texts, self._own_texts(), len(self._fixed.texts)
        if not own:
            return self._fixed.array.take(tensor.ravel()).reshape(tensor.shape)
        if (
            tensor.size >= _FEWEST_FOR_A_BATCH
            and count + len(own) <= _MOST_KNOWN_FOR_EACH * tensor.size
        ):
            return np.concatenate([self._fixed.array, _as_array(own)]).take(tensor)
        texts = [fixed[x] if x < count else own[x - count] for x in tensor.ravel().tolist()]
        return np.array(texts, object).reshape(tensor.shape)
