"""Checks, interns or makes a batch of strings in one native pass, with no Python call for each."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from lockstep.dtypes import Array
from lockstep.program import abi
from lockstep.program.abi import Interner, TextEntry, TextTable
from lockstep.program.memory import address_of
from lockstep.runtime.native import Library, python_function

# Calls through these keep the GIL, so no other thread frees a string meanwhile.
_WORD = ctypes.c_int64
_HAVE_TYPE = ctypes.PYFUNCTYPE(_WORD, _WORD, _WORD, _WORD, _WORD)
_INTERN = ctypes.PYFUNCTYPE(_WORD, _WORD)
_FORMAT_INTEGERS = ctypes.PYFUNCTYPE(None, *[_WORD] * 6)
# The type is the last field of an object's header.
_OFFSET_OF_TYPE = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
_AS_UTF8, _CLEAR_ERROR = map(python_function, ("PyUnicode_AsUTF8AndSize", "PyErr_Clear"))
_NEW_STRING, _RELEASE = map(python_function, ("PyUnicode_FromStringAndSize", "Py_DecRef"))
_FEWEST_FOR_A_LOOKUP = 512
# A slot has 32 bits.
_MOST_STRINGS = (1 << 32) - 2


class _Table:
    """An empty `TextTable` with room for `count` strings."""

    def __init__(self, count: int) -> None:
        bits = count.bit_length() + 1
        self._slots = np.zeros(1 << bits, np.uint32)
        self.entries = np.empty((count, TextEntry.WORDS), np.int64)
        self.record = np.empty(len(TextTable), np.int64)
        self.record[TextTable.SLOTS] = address_of(self._slots)
        self.record[TextTable.ENTRIES] = address_of(self.entries)
        self.record[TextTable.BITS] = bits


class NativeTexts:
    """A Program's code for strings. `strings` are the model's own, which are distinct."""

    def __init__(self, library: Library, strings: Sequence[str]) -> None:
        # The code and the table's entries point into these.
        self._library, self._strings = library, tuple(strings)
        self._have_type = _HAVE_TYPE(library.address(abi.HAVE_TYPE))
        self._intern = _INTERN(library.address(abi.INTERN))
        self._format_integers = _FORMAT_INTEGERS(library.address(abi.FORMAT_INTEGERS))

    def format_integers(self, values: Array) -> Array:
        """The host function of that name. Many small numbers, such as classes, share strings."""
        are_signed = values.dtype != np.uint64
        numbers = np.asarray(values, np.int64 if are_signed else np.uint64, order="C")
        if numbers.size >= _FEWEST_FOR_A_LOOKUP:
            # Negative numbers are the highest here.
            highest = int(numbers.view(np.uint64).max())
            if 2 * highest < numbers.size:
                return self.format_integers(np.arange(highest + 1)).take(numbers.view(np.int64))
        texts = np.empty(numbers.shape, object)
        self._format_integers(
            address_of(numbers), numbers.size, are_signed, address_of(texts), _NEW_STRING, _RELEASE
        )
        return texts

    def holds_only_str(self, texts: Array) -> bool:
        assert texts.dtype == object
        flat = texts.ravel()
        return bool(self._have_type(address_of(flat), flat.size, id(str), _OFFSET_OF_TYPE))

    def intern(self, texts: Array) -> tuple[Array, Array] | None:
        """The handles of a row of strings, and the first position of each that the model lacks.

        Those are numbered after the model's own. A string without a UTF-8 form, or too many
        collisions, give None.
        """
        if self._known is None or len(texts) > _MOST_STRINGS:
            return None
        new = _Table(len(texts))
        handles, count = self._fill(new, texts, self._known, len(self._strings))
        return None if count < 0 else (handles, new.entries[:count, TextEntry.POSITION])

    @functools.cached_property
    def _known(self) -> _Table | None:
        table = _Table(len(self._strings))
        _, count = self._fill(table, np.array(self._strings, object), _Table(0), 0)
        return table if count == len(self._strings) else None

    def _fill(self, new: _Table, texts: Array, known: _Table, count: int) -> tuple[Array, int]:
        texts, handles = np.ascontiguousarray(texts, object), np.empty(len(texts), np.int64)
        record = np.empty(len(Interner), np.int64)
        record[Interner.OBJECTS], record[Interner.COUNT] = address_of(texts), len(texts)
        record[Interner.HANDLES] = address_of(handles)
        record[Interner.KNOWN], record[Interner.KNOWN_COUNT] = address_of(known.record), count
        record[Interner.NEW] = address_of(new.record)
        record[Interner.AS_UTF8], record[Interner.CLEAR_ERROR] = _AS_UTF8, _CLEAR_ERROR
        return handles, self._intern(address_of(record))
