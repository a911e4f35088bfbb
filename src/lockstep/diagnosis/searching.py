"""Searches that need few probes, since each probe compiles and runs a model."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def first_true(holds: Callable[[int], bool], false_at: int, true_at: int) -> int:
    """A number at which `holds` is true, and false just before. The ends are not probed."""
    return bisect.bisect_left(range(true_at), True, false_at + 1, key=holds)


def gallop(holds: Callable[[int], bool], most: int, first: int = 1) -> tuple[int, int] | None:
    """Doubles a count until `holds` is true. Gives the last count that was false, and that one."""
    false_at, count = 0, min(first, most)
    while count > false_at:
        if holds(count):
            return false_at, count
        false_at, count = count, min(2 * count, most)
    return None


def least_true(holds: Callable[[int], bool], true_at: int) -> int:
    """Exponential search: as `first_true` from 0, but with few probes if the number is small."""
    return first_true(holds, *(gallop(holds, true_at - 1) or (true_at - 1, true_at)))


def minimize(items: Sequence[Item], suffices: Callable[[list[Item]], bool]) -> list[Item]:
    """A part of `items` that suffices, and no longer does without any one of its own.

    All of them together must suffice.
    """
    kept, size = list(items), max(len(items) // 2, 1)
    while kept:
        start, before = 0, len(kept)
        while start < len(kept):
            if suffices(rest := kept[:start] + kept[start + size :]):
                kept = rest
            else:
                start += size
        if size == 1 and len(kept) == before:
            break
        size = max(min(size, len(kept)) // 2, 1)
    return kept
