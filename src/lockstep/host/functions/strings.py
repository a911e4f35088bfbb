"""Work on the characters of strings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lockstep.dtypes import Array
from lockstep.host.calling import host_function

_CASE_CHANGES: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper}


def _texts(values: Sequence[object], shape: tuple[int, ...]) -> Array:
    return np.array(values, object).reshape(shape)


def _in_case(text: str, case: str) -> str:
    """Character by character, as the C library does it: a sharp s does not become two letters."""
    change = _CASE_CHANGES.get(case, str)
    if text.isascii():
        return change(text)
    return "".join(new if len(new := change(old)) == 1 else old for old in text)


@host_function
def string_concat(left: Array, right: Array) -> Array:
    return _texts([x + y for x, y in zip(left.flat, right.flat, strict=True)], left.shape)


@host_function
def string_split(texts: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    def split(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, most) if text else []
        return text.strip().split(None, most)

    rows = [split(text) for text in texts.flat]
    counts = np.array([len(row) for row in rows], np.int64).reshape(texts.shape)
    width = int(counts.max(initial=0))
    return _texts([row + [""] * (width - len(row)) for row in rows], (*texts.shape, width)), counts


@host_function
def normalize_strings(texts: Array, *, stopwords: list[str], exact: bool, case: str) -> Array:
    compared = "NONE" if exact else "LOWER"
    dropped = {_in_case(word, compared) for word in stopwords}
    kept = [_in_case(text, case) for text in texts.flat if _in_case(text, compared) not in dropped]
    return _texts(kept or [""], (*texts.shape[:-1], -1))
