"""What a rule may ask about the graph around a primitive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar, cast

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.primitives import Graph, Map, Primitive
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.ir.traversal import inline, is_tangled, is_view

Found = TypeVar("Found")


class Decline(Exception):
    """A rule's pattern is there, but one of its conditions cannot be proved."""


class Neighbourhood:
    def __init__(self, graph: Graph) -> None:
        self.producers = {x: step for step in graph.primitives for x in step.outputs}
        self._found: dict[object, object] = {}
        self.outputs = set(graph.outputs)
        self.readers: dict[Tensor, list[Primitive]] = defaultdict(list)
        for step in graph.primitives:
            for tensor in dict.fromkeys(step.inputs):
                self.readers[tensor].append(step)

    def analysis(self, analyse: Callable[[Neighbourhood], Found]) -> Found:
        """`analyse(self)`, once for all the steps that a rule is asked about."""
        if analyse not in self._found:
            self._found[analyse] = analyse(self)
        return cast("Found", self._found[analyse])

    def body_of(self, tensor: Tensor) -> Expr | None:
        """The definition of a tensor that a map produces."""
        producer = self.producers.get(tensor)
        return producer.body if isinstance(producer, Map) else None

    def through_views(self, value: Expr, passed: list[Tensor] | None = None) -> Expr:
        """A load, traced back through maps that only move elements, which join `passed`."""
        while isinstance(value, ex.Load) and not is_tangled(value):
            body = self.body_of(value.tensor)
            if not (isinstance(body, ex.Load) and is_view(body)):
                break
            if body.tensor.dtype is not value.tensor.dtype:
                break
            if passed is not None:
                passed.append(value.tensor)
            value = inline(value, body)
        return value


def whole(tensor: Tensor) -> Expr:
    """The load that reads each element of a tensor at its own position."""
    return tensor[loop_indices(tensor.shape)]
