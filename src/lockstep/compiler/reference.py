"""Runs a variant on the NumPy interpreter: no rewrite, no fusion, no generated code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.compiler.frontend.model import Model
from lockstep.compiler.ir.interpreter import Interpreter
from lockstep.compiler.lowering.walk import lower_model
from lockstep.errors import GuardFailed
from lockstep.host import ObjectTable
from lockstep.host.randomness import RandomStream
from lockstep.program.signature import feed_shapes, input_symbols

InterpreterMaker = Callable[[dict[str, int], ObjectTable, Sequence[str]], Interpreter]


class ReferenceVariant:
    """A model that is lowered for the `hints`, and runs as a loaded Program does."""

    def __init__(
        self, model: Model, hints: Mapping[str, int], interpreter: InterpreterMaker = Interpreter
    ) -> None:
        self._signature, self._lowered = model.signature, lower_model(model, hints)
        self._interpreter, self.random_stream = interpreter, RandomStream()

    def run(self, feeds: Sequence[Any]) -> list[Any]:
        """Interprets the graph. `feeds` has an entry for each input, None where it is not fed."""
        graph, inputs = self._lowered.graph, self._lowered.inputs
        shapes = feed_shapes(self._signature, feeds)
        symbols = input_symbols(shapes) | self.random_stream.take()
        if [x and x.rank for x in inputs] != [None if x is None else len(x) for x in shapes]:
            raise GuardFailed(symbols)
        objects = ObjectTable(self._lowered.strings)
        arrays = [objects.encode(feed, x.dtype) for feed, x in zip(feeds, inputs, strict=True) if x]
        results = self._interpreter(symbols, objects, self._lowered.labels).run(graph, arrays)
        outputs = zip(results, graph.outputs, strict=True)
        return [objects.decode(np.array(result, order="C"), x.dtype) for result, x in outputs]
