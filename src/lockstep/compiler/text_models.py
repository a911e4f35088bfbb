"""Finds the models that only look up and count strings, and so have no work for a GPU.

Strings live on the host. Sending their handles to a card and fetching the result would take several
times as long as the work itself.
"""

from __future__ import annotations

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.traversal import loads_in
from lockstep.dtypes import DType


def stays_on_the_host(graph: prim.Graph, ledger: Ledger) -> bool:
    takes_text = {x.dtype for x in graph.inputs} == {DType.STRING}
    if not (takes_text and all(map(_is_light, graph.primitives))):
        return False
    origins = frozenset().union(*(step.origins for step in graph.primitives))
    return ledger.allow("text_on_the_host", origins)


def _is_light(step: prim.Primitive) -> bool:
    """Whether it has no sum, and picks nothing from a matrix such as an embedding."""
    if isinstance(step, prim.Map):
        picked = (load.tensor for load in loads_in(step.body) if load.computed)
        return all(x.data is None or x.rank == 1 for x in picked)
    return isinstance(step, prim.Scatter | prim.Host | prim.Condition)
