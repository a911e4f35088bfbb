"""Work on the characters of strings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from lockstep.dtypes import Array
from lockstep.host.calling import host_function

_CASE_CHANGES: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper}


def _texts(values: Sequence[object], shape: tuple[int, ...]) -> Array:
    return np.fromiter(values, object, len(values)).reshape(shape)


def padded_rows(
    rows: Iterable[list[str]], shape: tuple[int, ...], pad: str
) -> tuple[Array, list[int]]:
    """Rows as one array, with an axis after `shape` that fits the longest; and their lengths.

    No row is kept, as the collector would visit thousands of lists again and again.
    """
    flat: list[str] = []
    lengths: list[int] = []
    for row in rows:
        flat += row
        lengths.append(len(row))
    width = max(lengths) if lengths else 0
    if len(flat) == len(lengths) * width:
        return _texts(flat, (*shape, width)), lengths
    padded = np.empty((*shape, width), object)
    padded.fill(pad)
    padded[np.arange(width) < np.reshape(lengths, (*shape, 1))] = _texts(flat, (-1,))
    return padded, lengths


def _in_case(texts: list[str], case: str) -> list[str]:
    """Character by character, as the C library does it: a sharp s does not become two letters."""
    if (change := _CASE_CHANGES.get(case)) is None:
        return texts
    if "".join(texts).isascii():
        return list(map(change, texts))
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
    parts, counts = padded_rows(rows, texts.shape, "")
    return parts, np.array(counts, np.int64).reshape(texts.shape)


@host_function
def normalize_strings(texts: Array, *, stopwords: list[str], exact: bool, case: str) -> Array:
    kept, compared = texts.ravel().tolist(), "NONE" if exact else "LOWER"
    if stopwords:
        dropped = set(_in_case(stopwords, compared))
        pairs = zip(kept, _in_case(kept, compared), strict=True)
        kept = [text for text, word in pairs if word not in dropped]
    kept = _in_case(kept, case)
    return _texts(kept or [""], (*texts.shape[:-1], -1))
