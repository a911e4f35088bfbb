"""The policy for how much memory a session keeps between its runs."""

from __future__ import annotations

import time

# Giving back less than this is not worth allocating and planning again.
_SLACK_BYTES = 16 << 20
_FIRST_PATIENCE, _PATIENCE_GROWTH = 2, 4
_MOST_SECONDS = 10


class Retention:
    """A high-water mark of the bytes that runs need, which falls after a streak of small runs.

    Each fall makes the streak for the next one longer, so that sizes which alternate settle on
    keeping the memory. Some seconds without a large run count as a streak of any length. Threads
    share this without a lock, since a lost update only moves the moment of a fall.
    """

    def __init__(self) -> None:
        self.peak, self._patience = 0, _FIRST_PATIENCE
        self._begin_streak()

    @property
    def limit(self) -> int:
        """The most bytes for which a workspace may keep its memory."""
        return _with_room(self.peak)

    def _begin_streak(self) -> None:
        self._small_runs, self._streak_peak = 0, 0
        self._deadline = time.monotonic() + _MOST_SECONDS

    def note(self, demand: int) -> None:
        """Records the bytes that a finished run has needed."""
        if demand > self.peak:
            self.peak = demand
        if demand == self.peak or self.peak <= _with_room(demand):
            self._begin_streak()
            return
        self._small_runs += 1
        self._streak_peak = max(self._streak_peak, demand)
        if self._small_runs >= self._patience or time.monotonic() > self._deadline:
            self.peak, self._patience = self._streak_peak, self._patience * _PATIENCE_GROWTH
            self._begin_streak()


def _with_room(nbytes: int) -> int:
    return 2 * nbytes + _SLACK_BYTES


def least_demand_for(peak: int) -> int:
    """Runs that need less than this would have a workspace of that peak trimmed."""
    return (peak - _SLACK_BYTES + 1) // 2
