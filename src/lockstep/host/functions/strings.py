"""Work on the characters of strings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from lockstep.dtypes import Array
from lockstep.host.calling import host_function

_CASE_CHANGES: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper}


def _texts(values: Sequence[object], shape: tuple[int, ...]) -> Array:
    return np.fromiter(values, object, len(values)).reshape(shape)


def padded_rows(rows: Iterable[list[str]], shape: tuple[int, ...], pad: str) -> tuple[Array, Array]:
    """With one more axis than `shape`, as long as the longest row; and the length of each row.

    No row is kept, as the collector would visit thousands of lists again and again.
    """
    flat, lengths = list[str](), list[int]()
    for row in rows:
        flat += row
        lengths.append(len(row))
    counts, width = np.array(lengths, np.int64).reshape(shape), max(lengths, default=0)
    if len(flat) == len(lengths) * width:
        return _texts(flat, (*shape, width)), counts
    padded = np.empty((*shape, width), object)
    padded.fill(pad)
    padded[np.arange(width) < counts[..., None]] = _texts(flat, (-1,))
    return padded, counts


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
    rows: Iterable[list[str]]
    if delimiter:
        rows = (text.split(delimiter, most) if text else [] for text in texts.ravel().tolist())
    else:
        rows = (text.strip().split(None, most) for text in texts.ravel().tolist())
    return padded_rows(rows, texts.shape, "")


@host_function
def normalize_strings(texts: Array, *, stopwords: list[str], exact: bool, case: str) -> Array:
    kept, compared = texts.ravel().tolist(), "NONE" if exact else "LOWER"
    if dropped := set(_in_case(stopwords, compared)):
        pairs = zip(kept, _in_case(kept, compared), strict=True)
        kept = [text for text, word in pairs if word not in dropped]
    kept = _in_case(kept, case)
    return _texts(kept or [""], (*texts.shape[:-1], -1))
