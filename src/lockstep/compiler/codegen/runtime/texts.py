"""The native code of a Program with strings: it checks, interns and makes arrays of `str`."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Source
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I8, I32, I64, POINTER, VOID, Function, Value
from lockstep.compiler.codegen.runtime.support import record_at
from lockstep.program import abi
from lockstep.program.abi import Interner, TextEntry, TextTable

_WORD_BYTES = 8
# Odd numbers without a pattern in their bits.
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93
# A half-empty table has no such run by chance. This bounds the work on strings made to collide.
_MOST_PROBES = 128
_FAILED = -1
# The digits of the largest unsigned integer, or those of the lowest signed one and its sign.
_LONGEST_NUMERAL = 20


@dataclass(frozen=True)
class _Text:
    """A string's UTF-8. Up to a word's length, the `key` holds every byte; beyond, it is a hash."""

    bytes: Value
    length: Value
    key: Value


@functools.cache
def text_functions() -> Source:
    module = llvm.Module()
    _have_type(module.function(abi.HAVE_TYPE, I64, [POINTER, I64, I64, I64]))
    _intern(module.function(abi.INTERN, I64, [POINTER]))
    _format_integers(
        module.function(abi.FORMAT_INTEGERS, VOID, [POINTER, I64, I64, *[POINTER] * 3])
    )
    return Source("host", abi.INTERN, str(module))


def _have_type(function: Function) -> None:
    objects, count, wanted, offset_of_type = function.arguments
    with function.loop(0, count) as position:
        # NumPy reads a null pointer as None.
        with function.when(function.load(I64, objects, position).equals(0), is_rare=True):
            function.finish(0)
        found = function.load(I64, function.load(POINTER, objects, position) + offset_of_type)
        with function.when(found.differs_from(wanted), is_rare=True):
            function.finish(0)
    function.finish(1)


def _format_integers(function: Function) -> None:
    """It leaves at once if Python has no memory for a string, which has then set its error."""
    numbers, count, are_signed, objects, new_string, release = function.arguments
    characters = function.stack(I8, _LONGEST_NUMERAL)
    start = function.variable(0)

    def prepend(character: Value) -> None:
        start.set(start.get() - 1)
        function.store(function.convert("trunc", character, I8), characters, start.get())

    with function.loop(0, count) as position:
        start.set(function.constant(I64, _LONGEST_NUMERAL))
        number = function.load(I64, numbers, position)
        is_negative = (number < 0) & are_signed.differs_from(0)
        rest = function.variable(function.select(is_negative, 0 - number, number))
        with function.forever() as done:
            prepend(rest.get() % 10 + ord("0"))
            rest.set(rest.get() // 10)
            function.leave_if(rest.get().equals(0), done)
        with function.when(is_negative):
            prepend(function.constant(I64, ord("-")))
        length = _LONGEST_NUMERAL - start.get()
        string = function.call(POINTER, new_string, characters + start.get(), length)
        with function.when(function.convert("ptrtoint", string, I64).equals(0), is_rare=True):
            function.finish()
        function.call(VOID, release, function.load(POINTER, objects, position))
        function.store(string, objects, position)


def _intern(function: Function) -> None:
    (record,) = function.arguments
    known, new = (_Table(function, record, field) for field in (Interner.KNOWN, Interner.NEW))
    objects, handles = (
        function.load(POINTER, record, field) for field in (Interner.OBJECTS, Interner.HANDLES)
    )
    known_count, new_count = function.load(I64, record, Interner.KNOWN_COUNT), function.variable(0)
    with function.loop(0, function.load(I64, record, Interner.COUNT)) as position:
        text = _text_of(function, record, function.load(POINTER, objects, position))
        hashed = _mixed(text.key ^ text.length) * _SECOND_MULTIPLIER
        handle = function.variable(known.occupant(known.probe(text, hashed)))
        with function.when(handle.get() < 0):
            slot = new.probe(text, hashed)
            with function.when(new.occupant(slot) < 0):
                new.insert(slot, new_count.get(), text, position)
                new_count.set(new_count.get() + 1)
            handle.set(known_count + new.occupant(slot))
        function.store(handle.get(), handles, position)
    function.finish(new_count.get())


def _text_of(function: Function, record: Value, string: Value) -> _Text:
    length = function.variable(0)
    as_utf8 = function.load(POINTER, record, Interner.AS_UTF8)
    start = function.call(POINTER, as_utf8, string, length.address)
    with function.when(function.convert("ptrtoint", start, I64).equals(0), is_rare=True):
        function.call(VOID, function.load(POINTER, record, Interner.CLEAR_ERROR))
        function.finish(_FAILED)
    return _Text(start, length.get(), _key_of(function, start, length.get()))


def _key_of(function: Function, start: Value, length: Value) -> Value:
    """Overlapping loads cover a string without reading past its end."""

    def bits(type: llvm.Type, offset: llvm.Operand) -> Value:
        packed = function.emit(type, f"load {type}, {start + offset}, align 1")
        return function.convert("zext", packed, I64)

    key = function.variable(0)
    with function.when((length > 0) & (length < 4)):
        key.set(bits(I8, 0) | bits(I8, length >> 1) << 8 | bits(I8, length - 1) << 16)
    with function.when((length >= 4) & (length <= _WORD_BYTES)):
        key.set(bits(I32, 0) | bits(I32, length - 4) << 32)
    with function.when(length > _WORD_BYTES):
        with function.loop(0, length - _WORD_BYTES, _WORD_BYTES) as offset:
            key.set(_mixed(key.get() ^ bits(I64, offset)))
        key.set(_mixed(key.get()) ^ bits(I64, length - _WORD_BYTES))
    return key.get()


def _mixed(word: Value) -> Value:
    product = word * _FIRST_MULTIPLIER
    return product ^ product >> 32


class _Table:
    """A `TextTable`: open addressing with linear probing."""

    def __init__(self, function: Function, interner: Value, field: Interner) -> None:
        self._function, table = function, function.load(POINTER, interner, field)
        self._slots = function.load(POINTER, table, TextTable.SLOTS)
        self._entries = function.load(POINTER, table, TextTable.ENTRIES)
        self._bits = function.load(I64, table, TextTable.BITS)

    def occupant(self, slot: Value) -> Value:
        """The number of the slot's entry, or -1."""
        return self._function.convert("zext", self._function.load(I32, self._slots, slot), I64) - 1

    def probe(self, text: _Text, hashed: Value) -> Value:
        """The slot that holds the string, or else the empty one that would."""
        function, first = self._function, hashed >> 64 - self._bits
        mask, probes = (function.constant(I64, 1) << self._bits) - 1, function.variable(0)
        with function.forever() as done:
            number = self.occupant(first + probes.get() & mask)
            function.leave_if(number < 0, done)
            function.leave_if(self._holds(number, text), done)
            probes.set(probes.get() + 1)
            with function.when(probes.get() >= _MOST_PROBES, is_rare=True):
                function.finish(_FAILED)
        return first + probes.get() & mask

    def _holds(self, number: Value, text: _Text) -> Value:
        function, entry = self._function, self._entry(number)
        key, length = (function.load(I64, entry, x) for x in (TextEntry.KEY, TextEntry.LENGTH))
        is_equal = function.variable(key.equals(text.key) & length.equals(text.length))
        with function.when(is_equal.get() & (length > _WORD_BYTES)):
            theirs = function.load(POINTER, entry, TextEntry.BYTES)
            is_equal.set(function.call(I32, "memcmp", theirs, text.bytes, length).equals(0))
        return is_equal.get()

    def insert(self, slot: Value, number: Value, text: _Text, position: Value) -> None:
        function, entry = self._function, self._entry(number)
        function.store(function.convert("trunc", number + 1, I32), self._slots, slot)
        function.store(text.key, entry, TextEntry.KEY)
        function.store(text.length, entry, TextEntry.LENGTH)
        function.store(text.bytes, entry, TextEntry.BYTES)
        function.store(position, entry, TextEntry.POSITION)

    def _entry(self, number: Value) -> Value:
        return record_at(self._function, self._entries, number, TextEntry.WORDS)
