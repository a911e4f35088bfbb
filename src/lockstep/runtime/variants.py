"""Finds the variant of a model that covers a run, and asks for a new one when none does."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from lockstep.errors import GuardFailed, UnsupportedModel
from lockstep.host.randomness import RANDOM_SYMBOLS, RandomStream

MOST_VARIANTS = 32
_MOST_COMPILES_IN_A_RUN = 256


class Runnable(Protocol):
    random_stream: RandomStream

    def run(self, feeds: Sequence[Any]) -> list[Any]:
        """Raises `GuardFailed` if this variant does not cover the feeds."""


Variant = TypeVar("Variant", bound=Runnable)


class Variants(Generic[Variant]):
    """A model's variants. `build` makes one for the symbols of a run that no other covered.

    Before that, the `stored` ones are tried, each loaded only when its turn comes. A `first`
    that `is_preferred` is faster than others that cover its runs too, so every run starts with it.
    All share its random stream, and a run that fails a guard starts again with the same samples.
    """

    def __init__(
        self,
        first: Variant,
        build: Callable[[Mapping[str, int]], Variant],
        stored: Iterable[Variant] = (),
        *,
        is_preferred: bool = False,
    ) -> None:
        self._preferred = first if is_preferred else None
        self.random_stream = first.random_stream = RandomStream()
        self._build, self._stored = build, iter(stored)
        self._locks: dict[int, threading.RLock] = {}
        # The most recently used comes first. It is replaced whole, so runs read it without a lock.
        self.recent: tuple[Variant, ...] = (first,)
        self.built = 1

    @property
    def _building(self) -> threading.RLock:
        """One for each process, since a fork may copy a lock that another thread holds."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    @property
    def leader(self) -> Variant:
        """The one that a run tries first."""
        return self._preferred or self.recent[0]

    def run(self, feeds: Sequence[Any], *control: Any) -> list[Any]:
        """Runs the variant that covers the feeds. Only compiled ones take a `Control`."""
        latest = self.recent[0]
        if self._preferred is None or self._preferred is latest:
            try:
                # Unpacking nothing costs a twentieth of a tiny run.
                return latest.run(feeds, *control) if control else latest.run(feeds)
            except GuardFailed as failure:
                self.random_stream.put_back(failure.symbols)
        return self.attempt(lambda variant: variant.run(feeds, *control))

    def attempt(self, run: Callable[[Variant], list[Any]]) -> list[Any]:
        """Calls `run` with one variant after another, until it raises no `GuardFailed`."""
        tried: set[Variant] = set()
        hints: dict[str, int] = {}
        built_from: list[dict[str, int]] = []
        while hints not in built_from and len(built_from) < _MOST_COMPILES_IN_A_RUN:
            variant, is_new = self._next(tried, hints)
            built_from += [hints] * is_new
            tried.add(variant)
            try:
                results = run(variant)
            except GuardFailed as failure:
                self.random_stream.put_back(failure.symbols)
                # The attempt that got furthest knows the most.
                known = {
                    name: x for name, x in failure.symbols.items() if name not in RANDOM_SYMBOLS
                }
                hints = known if is_new else max(hints, known, key=len)
            else:
                if variant is not self.recent[0]:
                    with self._building:
                        self._promote(variant)
                return results
        raise UnsupportedModel(
            "No single variant covers this run: a rank or an axis changes between the iterations "
            "of a loop. Make it the same in every iteration."
        )

    def _next(self, tried: set[Variant], hints: Mapping[str, int]) -> tuple[Variant, bool]:
        if not tried:
            return self.leader, False
        with self._building:
            for variant in self.recent:
                if variant not in tried:
                    return variant, False
            for variant in self._stored:
                self._promote(variant)
                return variant, False
            variant = self._build(hints)
            self.built += 1
            self._promote(variant)
            return variant, True

    def _promote(self, variant: Variant) -> None:
        variant.random_stream = self.random_stream
        self.recent = (variant, *[x for x in self.recent if x is not variant])[:MOST_VARIANTS]
