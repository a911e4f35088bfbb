"""Regular expressions, which RE2 matches in linear time against the UTF-8 bytes of strings."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from lockstep.dtypes import Array
from lockstep.host.automata import Automaton, Unsupported
from lockstep.host.calling import host_function
from lockstep.host.functions.strings import padded_rows
from lockstep.host.packed_texts import pack_texts

_START_MARK, _END_MARK = "\x02", "\x03"
_REPEATED_CLASS = re.compile(r"(\\[dswDSW]|\[\^?([^][\\^]|\\[^Q])+\])\+")
_LITERAL = re.compile(r"[^][\\^$.|?*+(){}]+")
# Fewer strings cost less with a call of RE2 for each.
_FEWEST_FOR_AN_AUTOMATON = 128


@functools.lru_cache(maxsize=256)
def compile_pattern(pattern: str, *, longest: bool = False) -> Any:
    """An RE2 pattern. At one position it finds the `longest` match, or else Perl's."""
    import re2

    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = longest, True, False
    try:
        return re2.compile(pattern.encode(errors="surrogateescape"), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ValueError(f"the pattern {pattern!r} is not valid: {reason}") from None


@functools.lru_cache(maxsize=256)
def _full_matcher(pattern: str) -> Callable[[bytes], object]:
    """A set of one pattern builds no match objects, which take most of a short match's time."""
    import re2

    compiled = compile_pattern(pattern)
    patterns = re2.Set.FullMatchSet(compiled.options)
    try:
        patterns.Add(compiled.pattern)
        patterns.Compile()
    except re2.error:
        # A set runs only as a DFA, for which a large pattern may leave no memory.
        patterns = None
    matcher: Callable[[bytes], object] = patterns.Match if patterns else compiled.fullmatch
    return matcher


def _takes(atom: str, character: str) -> bool:
    return _full_matcher(atom)(character.encode()) is not None


@functools.lru_cache(maxsize=256)
def _automaton(pattern: str) -> Automaton | None:
    try:
        return Automaton(pattern, _takes)
    except Unsupported:
        return None


def _match_each(texts: list[str], pattern: str) -> Array:
    matches = _full_matcher(pattern)
    return np.array(
        [matches(x.encode("utf-8", "surrogateescape")) is not None for x in texts], bool
    )


@host_function
def full_match(texts: Array, *, pattern: str) -> Array:
    items = texts.ravel().tolist()
    automaton = _automaton(pattern) if len(items) >= _FEWEST_FOR_AN_AUTOMATON else None
    if automaton and (packed := pack_texts(items)):
        with contextlib.suppress(Unsupported):
            found, undecided = automaton.walk(packed)
            found[undecided] = _match_each(texts.take(undecided).tolist(), pattern)
            return found.reshape(texts.shape)
    return _match_each(items, pattern).reshape(texts.shape)


def _runs_in_ascii(pattern: str) -> Callable[[str], list[str]] | None:
    """For a pattern that repeats one class, a finder of its matches in ASCII text.

    Each call of RE2 costs microseconds. It only says which characters are in the class, and `re`
    finds all their runs in one call, and in linear time.
    """
    if not _REPEATED_CLASS.fullmatch(pattern):
        return None
    matches = compile_pattern(pattern).fullmatch
    members = "".join(f"\\x{code:02x}" for code in range(128) if matches(bytes([code])))
    return re.compile(f"[{members}]+").findall if members else None


@functools.lru_cache(maxsize=256)
def _tokenizer(
    pattern: str, separators: tuple[str, ...], shortest: int
) -> Callable[[str], list[str]]:
    runs = _runs_in_ascii(pattern)
    is_literal = len(separators) == 1 and _LITERAL.fullmatch(separators[0])

    def tokens(text: str) -> list[str]:
        if (runs or is_literal) and text.isascii():
            found = runs(text) if runs else text.split(separators[0])
            is_whole = runs and shortest == 1
            return found if is_whole else [token for token in found if len(token) >= shortest]
        pieces = [text.encode()]
        if pattern:
            return list(_matches(compile_pattern(pattern, longest=True), pieces[0], shortest))
        for separator in separators:
            compiled = compile_pattern(separator, longest=True)
            pieces = [x for piece in pieces for x in _between(compiled, piece)]
            pieces = [piece for piece in pieces if len(piece.decode()) >= shortest]
        return [piece.decode() for piece in pieces] if separators else list(text)

    return tokens


@host_function
def tokenize(
    texts: Array, *, pattern: str, separators: list[str], shortest: int, marks: bool, pad: str
) -> Array:
    """The matches of `pattern`, or else what lies between `separators`, or else the characters."""
    tokens = _tokenizer(pattern, tuple(separators), shortest)
    try:
        rows: Iterable[list[str]] = map(tokens, texts.ravel().tolist())
        if marks and any(rows := list(rows)):
            rows = [[_START_MARK, *row, _END_MARK] for row in rows]
        return padded_rows(rows, texts.shape, pad)[0]
    except UnicodeError as error:
        raise ValueError(f"a string or a token is not valid UTF-8 ({error}).") from None


def _matches(pattern: Any, text: bytes, shortest: int) -> Iterator[str]:
    """After a match that is too short, the search goes on from that match's second character."""
    position = 0
    while position <= len(text) and (match := pattern.search(text, position)):
        start, position = match.span()
        if len(token := text[start:position].decode()) >= shortest:
            yield token
        else:
            position = _next_character(text, start)


def _between(separator: Any, text: bytes) -> Iterator[bytes]:
    """As in onnxruntime, a separator that matches nothing drops the character after it."""
    position = 0
    while position <= len(text) and (match := separator.search(text, position)):
        start, end = match.span()
        yield text[position:start]
        position = end if end > start else _next_character(text, start)
    yield text[position:]


def _next_character(text: bytes, position: int) -> int:
    """UTF-8 continues a character in bytes whose first two bits are 1 and 0."""
    position += 1
    while position < len(text) and text[position] >> 6 == 0b10:
        position += 1
    return position
