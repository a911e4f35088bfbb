"""Finds the layers that cost the most accuracy, and how many of them have to stay wide."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.diagnosis.searching import first_true
from lockstep.errors import InvalidArgument
from lockstep.models.runner import Runner
from lockstep.quantization.codes import Range
from lockstep.quantization.graph import Graph
from lockstep.quantization.layers import Layer
from lockstep.quantization.writing import quantized, switchable
from lockstep.tools.engines import Engine
from lockstep.tools.quantize.accuracy import Judge
from lockstep.tools.quantize.feeds import Steps


@dataclass(frozen=True)
class Candidate:
    """A quantized model. `errors` are those of its outputs on the held-out feeds."""

    graph: Graph
    runner: Runner
    errors: dict[str, float]

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0)


@dataclass(frozen=True)
class Search:
    graph: Graph
    layers: Sequence[Layer]
    to: str
    ranges: Mapping[str, Range]
    engine: Engine
    held_out: Judge
    steps: Steps

    def candidate(self, wide: Sequence[Layer] = ()) -> Candidate:
        narrow = [layer for layer in self.layers if layer not in wide]
        graph = quantized(self.graph, narrow, self.to, self.ranges)
        runner = self.engine.open(graph.source())
        return Candidate(graph, runner, self.held_out.errors(runner))

    def costs(self, judge: Judge) -> dict[Layer, float]:
        """The error with each layer alone quantized, the largest first. It takes one compile."""
        count, costs = len(self.layers), {}
        self.steps("Ranking layers", 0, count)
        graph, switches = switchable(self.graph, self.layers, self.to, self.ranges)
        runner = self.engine.open(graph.source())
        for number, layer in enumerate(self.layers):
            errors = judge.errors(runner, {switches: np.arange(count) == number})
            costs[layer] = max(errors.values(), default=0)
            self.steps("Ranking layers", number + 1, count)
        return dict(sorted(costs.items(), key=lambda item: -item[1]))

    def within(self, max_error: float, ranked: Sequence[Layer]) -> tuple[int, Candidate]:
        """How many of the `ranked` layers stay wide, by bisection, and the model with that many."""
        best: list[Candidate] = []
        errors, trials = [], itertools.count()

        def suffices(count: int) -> bool:
            self.steps("Choosing layers", next(trials), len(ranked).bit_length())
            errors.append((candidate := self.candidate(ranked[:count])).error)
            if candidate.error <= max_error:
                best[:] = [candidate]
            return candidate.error <= max_error

        count = first_true(suffices, 0, len(ranked))
        if not best:
            least = f": with only one in {self.to}, it is {errors[-1]:.2g}" if errors else ""
            raise InvalidArgument(
                f"No layer can be quantized within an error of {max_error:g}{least}. Allow a "
                "larger error, or judge fewer outputs with --only. Nothing was written."
            )
        return count, best[0]
