"""Regular expressions, which RE2 matches in linear time against the UTF-8 bytes of strings."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from lockstep.dtypes import Array
from lockstep.host.calling import host_function

_START_MARK, _END_MARK = "\x02", "\x03"


def _bytes_of(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@functools.lru_cache(maxsize=256)
def compile_pattern(pattern: str, *, longest: bool = False) -> Any:
    """Of the matches at one position it finds the `longest`, or else the one that Perl would."""
    import re2

    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = longest, True, False
    try:
        return re2.compile(_bytes_of(pattern), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ValueError(f"the pattern {pattern!r} is not valid: {reason}") from None


@host_function
def full_match(texts: Array, *, pattern: str) -> Array:
    compiled = compile_pattern(pattern)
    matches = [compiled.fullmatch(_bytes_of(text)) is not None for text in texts.flat]
    return np.array(matches, bool).reshape(texts.shape)


@host_function
def tokenize(
    texts: Array, *, pattern: str, separators: list[str], shortest: int, marks: bool, pad: str
) -> Array:
    """The matches of `pattern`, or else what lies between `separators`, or else the characters."""

    def tokens(text: str) -> list[str]:
        pieces = [text.encode()]
        if pattern:
            return list(_matches(compile_pattern(pattern, longest=True), pieces[0], shortest))
        for separator in separators:
            compiled = compile_pattern(separator, longest=True)
            pieces = [x for piece in pieces for x in _between(compiled, piece)]
            pieces = [piece for piece in pieces if len(piece.decode()) >= shortest]
        return [piece.decode() for piece in pieces] if separators else list(text)

    try:
        rows = [tokens(text) for text in texts.flat]
    except UnicodeError as error:
        raise ValueError(f"a string or a token is not valid UTF-8 ({error}).") from None
    if marks and any(rows):
        rows = [[_START_MARK, *row, _END_MARK] for row in rows]
    width = max(map(len, rows), default=0)
    padded = [row + [pad] * (width - len(row)) for row in rows]
    return np.array(padded, object).reshape(*texts.shape, width)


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
