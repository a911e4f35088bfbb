"""Runs many feeds in few runs, and gives each the result or the error that it would get alone."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from lockstep.dtypes import Array
from lockstep.errors import DeviceError, Fail, LockstepError
from lockstep.scoring.model import Model, Tensors

Outcome = Tensors | LockstepError

_log = logging.getLogger("lockstep")


class Merger:
    """Joins feeds along their first axis, up to `most_rows`, where that is proved to be harmless.

    An open first axis need not be a batch: a model may normalize over it, or choose one scale for
    a whole tensor. Inputs without such an axis apply to all rows, so feeds must agree in them.

    `observe` is told each run's rows and seconds. Unless it `waits_for_proof`, feeds run alone
    while the compiler is being imported.
    """

    def __init__(
        self,
        model: Model,
        most_rows: int,
        observe: Callable[[int, float], None] | None = None,
        *,
        waits_for_proof: bool = True,
    ) -> None:
        self._model, self.most_rows = model, most_rows
        self._observe, self._waits_for_proof = observe, waits_for_proof
        self._has_warned = False

    def warn_ahead(self) -> None:
        """Says what is known without a feed, if that is that rows will not be merged."""
        if self.most_rows > 1:
            obstacle, is_partial = self._model.independence.usual
            if obstacle is not None:
                self._warn("may be run" if is_partial else "are run", obstacle)

    def run(self, feeds: Sequence[Tensors]) -> list[Outcome]:
        outcomes = {position: x for run in self.each_run(feeds) for position, x in run.items()}
        return [outcomes[position] for position in range(len(feeds))]

    def run_alone(self, feed: Tensors) -> Outcome:
        try:
            return self._run(feed)
        except DeviceError:
            raise
        except Exception as error:
            return as_outcome(error)

    def each_run(self, feeds: Sequence[Tensors]) -> Iterator[dict[int, Outcome]]:
        """The outcomes by the positions of their feeds, as soon as they are known."""
        for group in self._groups(feeds):
            yield dict(zip(group, self._run_group([feeds[i] for i in group]), strict=True))

    def joins_all_inputs(self, feed: Tensors) -> bool:
        """Whether feeds of these shapes may share a run, whatever their values."""
        is_joined = self._model.takes(feed) and all(self._model.has_rows(*x) for x in feed.items())
        return self.most_rows > 1 and is_joined and self._is_proved(feed)

    def _groups(self, feeds: Sequence[Tensors]) -> Iterator[list[int]]:
        if self.most_rows == 1 or len(feeds) == 1:
            yield from ([position] for position in range(len(feeds)))
            return
        counts = [self._model.rows(feed) if self._model.takes(feed) else 0 for feed in feeds]
        if not any(counts):
            self.warn_ahead()
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for position, feed in enumerate(feeds):
            alike[self._form(feed) if counts[position] else position].append(position)
        for positions in alike.values():
            first = positions[0]
            is_proved = counts[first] and self._is_proved(feeds[first])
            most_rows = self.most_rows if is_proved else -1
            group: list[int] = []
            rows = 0
            for position in positions:
                if group and rows + counts[position] > most_rows:
                    yield group
                    group, rows = [], 0
                group.append(position)
                rows += counts[position]
            yield group

    def _is_proved(self, feed: Tensors) -> bool:
        independence = self._model.independence
        if not (self._waits_for_proof or independence.is_prepared()):
            return False
        obstacle = independence.obstacle(tuple((name, x.shape) for name, x in feed.items()))
        if obstacle is not None:
            self._warn("are run", obstacle)
        return obstacle is None

    def _warn(self, verb: str, obstacle: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("Rows and requests %s one by one, as %s.", verb, obstacle)

    def _run_group(self, feeds: list[Tensors]) -> list[Outcome]:
        if len(feeds) == 1:
            return [self.run_alone(feeds[0])]
        try:
            return [*_split(self._run(self._join(feeds)), list(map(self._model.rows, feeds)))]
        except DeviceError:
            raise
        except Exception:  # In halves, it turns out whose error that was.
            pass
        half = len(feeds) // 2
        return self._run_group(feeds[:half]) + self._run_group(feeds[half:])

    def _run(self, feed: Tensors) -> Tensors:
        start = time.perf_counter()
        outputs = self._model.run(feed)
        if self._observe is not None:
            self._observe(self._model.rows(feed) or 1, time.perf_counter() - start)
        return outputs

    def _form(self, feed: Tensors) -> Hashable:
        """Equal for feeds that can be joined."""
        return frozenset(
            (name, x.dtype, x.shape[1:] if self._model.has_rows(name, x) else _contents(x))
            for name, x in feed.items()
        )

    def _join(self, feeds: list[Tensors]) -> Tensors:
        return {
            name: np.concatenate([x[name] for x in feeds])
            if self._model.has_rows(name, first)
            else first
            for name, first in feeds[0].items()
        }


def as_outcome(error: Exception) -> LockstepError:
    """An exception as the result of the row that raised it, so that it fails no others."""
    if isinstance(error, LockstepError):
        return error
    return Fail(f"lockstep failed with {type(error).__name__}: {error}")


def _contents(array: Array) -> Hashable:
    return array.shape, repr(array.tolist()) if array.dtype == object else array.tobytes()


def _split(outputs: Tensors, counts: list[int]) -> list[Tensors]:
    ends = np.cumsum(counts).tolist()
    return [
        {name: array[end - count : end] for name, array in outputs.items()}
        for count, end in zip(counts, ends, strict=True)
    ]
