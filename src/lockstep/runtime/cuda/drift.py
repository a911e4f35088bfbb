"""Finds the few launches that differ between two runs, so that one CUDA graph can serve both.

A decoder never repeats a length, but only a handful of its kernels take that as an argument.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from lockstep.program.abi import MatrixShape
from lockstep.program.steps import Launch
from lockstep.runtime.calls import Calls
from lockstep.runtime.cuda.card import Card
from lockstep.runtime.cuda.graphs import Graph

# Updating a node from Python takes several times as long as a native launch.
_LAUNCHES_FOR_AN_UPDATE = 4
# A graph costs several runs to build.
_RUNS_WITHOUT_A_GRAPH = 2


def _slots_of(launch: Launch) -> list[int]:
    shapes = [first + field for _, first in launch.matrices for field in MatrixShape]
    return [launch.count, *launch.arguments, *(slot for slot, _ in launch.matrices), *shapes]


class Drift:
    """Follows the tables of one segment, and keeps a graph while few launches change each time."""

    def __init__(self, card: Card, calls: Calls) -> None:
        self._card, self._table = card, np.frombuffer(calls.table, np.int64)
        self._before = self._table.copy()
        self._readers: dict[int, list[int]] = defaultdict(list)
        for number, launch in enumerate(calls.launches):
            for slot in _slots_of(launch):
                self._readers[slot].append(number)
        self._counts = np.array([launch.count for launch in calls.launches])
        self._running: dict[int, int] = {}
        self.graph: Graph | None = None
        self._similar_runs = 0

    def follow(self, calls: Calls, describe: Callable[[], Any]) -> Graph | None:
        """A graph for the table as it is, if that pays. `describe` gives the `Node` records."""
        slots = (self._table != self._before).nonzero()[0].tolist()
        changed = {number for slot in slots for number in self._readers[slot]}
        self._before[:] = self._table
        # A failure on the way must not leave a graph that is half updated.
        graph, self.graph = self.graph, None
        # Of a kernel's several ways, those that do not run cost nothing either way.
        running = {number for number in changed if calls.launches[number].runs_with(calls.table)}
        if _LAUNCHES_FOR_AN_UPDATE * len(running) > np.count_nonzero(self._table[self._counts]):
            self._similar_runs = 0
            return None
        if graph is not None and running == self._running.keys() & changed:
            nodes = describe()
            for number in running:
                graph.update(self._running[number], nodes, number)
            self.graph = graph
            return graph
        self._similar_runs = 0 if graph is not None else self._similar_runs + 1
        if self._similar_runs > _RUNS_WITHOUT_A_GRAPH:
            numbers = [i for i, x in enumerate(calls.launches) if x.runs_with(calls.table)]
            nodes, self._running = describe(), {x: i for i, x in enumerate(numbers)}
            self.graph = Graph(self._card, calls, [(nodes, x) for x in numbers])
        return self.graph
