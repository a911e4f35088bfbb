"""Work on the characters of strings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lockstep.dtypes import Array
from lockstep.host.calling import host_function

_CASE_CHANGES: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper}


def _texts(values: Sequence[object], shape: tuple[int, ...]) -> Array:
    return np.array(values, object).reshape(shape)


def padded_rows(rows: Sequence[list[str]], shape: tuple[int, ...], pad: str) -> Array:
    """With one more axis than `shape`, as long as the longest row."""
    width, flat = max(map(len, rows), default=0), list[str]()
    for row in rows:
        flat += row
        flat += [pad] * (width - len(row))
    return _texts(flat, (*shape, width))


def _in_case(texts: list[str], case: str) -> list[str]:
    """Character by character, as the C library does it: a sharp s does not become two letters."""
    if (change := _CASE_CHANGES.get(case)) is None:
        return texts
    return [
        change(text)
        if text.isascii()
        else "".join(new if len(new := change(old)) == 1 else old for old in text)
        for text in texts
    ]


@host_function
def string_concat(left: Array, right: Array) -> Array:
    return np.add(left, right, out=np.empty(left.shape, object))


@host_function
def string_split(texts: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    rows: list[list[str]]
    if delimiter:
        rows = [text.split(delimiter, most) if text else [] for text in texts.ravel().tolist()]
    else:
        rows = [text.strip().split(None, most) for text in texts.ravel().tolist()]
    counts = np.array(list(map(len, rows)), np.int64)
    return padded_rows(rows, texts.shape, ""), counts.reshape(texts.shape)


@host_function
def normalize_strings(texts: Array, *, stopwords: list[str], exact: bool, case: str) -> Array:
    kept, compared = texts.ravel().tolist(), "NONE" if exact else "LOWER"
    if dropped := set(_in_case(stopwords, compared)):
        pairs = zip(kept, _in_case(kept, compared), strict=True)
        kept = [text for text, word in pairs if word not in dropped]
    kept = _in_case(kept, case)
    return _texts(kept or [""], (*texts.shape[:-1], -1))
