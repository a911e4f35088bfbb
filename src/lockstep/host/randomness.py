"""The random number stream of a loaded model: the symbols from which each run's samples derive."""

from __future__ import annotations

import hashlib
import itertools
import operator
import os
from collections.abc import Mapping

# Operators with a `seed` attribute hash it with the number of the run. The others use SEED_SYMBOL.
RUN_SYMBOL, SEED_SYMBOL = "run", "seed"
RANDOM_SYMBOLS = frozenset({RUN_SYMBOL, SEED_SYMBOL})

_SEED_BYTES = 7  # A symbol is a non-negative int64.
_default_seed: int | None = None


def set_seed(seed: int) -> None:
    """Seeds the random operators that have no `seed` attribute, in sessions created from now on."""
    global _default_seed
    _default_seed = operator.index(seed)


class RandomStream:
    """Hands each run its values of `RANDOM_SYMBOLS`. Threads share it without a lock."""

    def __init__(self) -> None:
        self._seed, self._runs = _default_seed, itertools.count()
        self._returned: list[dict[str, int]] = []

    def take(self) -> dict[str, int]:
        try:
            return self._returned.pop()
        except IndexError:
            run = next(self._runs)
        if self._seed is None:
            # Fresh in every run, so that forked processes do not repeat each other.
            entropy = os.urandom(_SEED_BYTES)
        else:
            entropy = hashlib.sha256(f"{self._seed} {run}".encode()).digest()[:_SEED_BYTES]
        return {RUN_SYMBOL: run, SEED_SYMBOL: int.from_bytes(entropy)}

    def peek(self) -> dict[str, int]:
        """What the next `take` will give."""
        self.put_back(symbols := self.take())
        return symbols

    def put_back(self, symbols: Mapping[str, int]) -> None:
        """Makes the next `take` repeat the values among `symbols`, if there are any."""
        if RUN_SYMBOL in symbols:
            self._returned.append({name: symbols[name] for name in RANDOM_SYMBOLS})
