"""Limit pushdown: a non-maximum suppression stops at as many boxes as the model goes on to read.

torchvision and Ultralytics export one without a limit, and then slice its result. Each candidate
is compared with every box that was kept, so the limit turns quadratic work into linear.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.sizes import Leaf, Size
from lockstep.compiler.ir.traversal import loads_in, postorder, values_in
from lockstep.compiler.lowering.assumptions import symbols_in
from lockstep.compiler.rewrite.neighbourhood import Neighbourhood

RULE = "limit_suppression"
_ALL = math.inf

# For a position among a graph's outputs, the number of leading rows that are read of it.
RowsOfOutput = Callable[[int], float]


def limit_suppressions(
    graph: prim.Graph, ledger: Ledger, rows_of_output: RowsOfOutput = lambda _: _ALL
) -> prim.Graph:
    if not any(isinstance(step, prim.Suppress) for step in prim.all_primitives(graph)):
        return graph
    demand = _Demand(graph, rows_of_output)

    def of_subgraph(step: prim.Primitive, inner: prim.Graph) -> prim.Graph:
        if isinstance(step, prim.If):
            return limit_suppressions(inner, ledger, lambda i: demand.rows(step.outputs[i]))
        return limit_suppressions(inner, ledger)

    steps: list[prim.Primitive] = []
    for step in graph.primitives:
        if isinstance(step, prim.Suppress) and (listing := demand.listing_of(step)):
            most = demand.rows(listing)
            if most < sizes.high(step.output.shape[2]) and ledger.allow(RULE, step.origins):
                steps += _limited(step, int(most))
                continue
        steps.append(prim.with_subgraphs(step, functools.partial(of_subgraph, step)))
    return dataclasses.replace(graph, primitives=tuple(steps))


def _limited(step: prim.Suppress, most: int) -> list[prim.Primitive]:
    """The first `most` boxes of all classes hold no more than that of any one."""
    *rows, limit = step.output.shape
    short = Tensor(f"{step.output}.short", step.output.dtype, (*rows, sizes.minimum(limit, most)))
    at = sizes.loop_indices(step.output.shape)
    is_kept = ex.less(at[2], most)
    padded = ex.select(is_kept, ex.load(short, at, is_kept), -1)
    return [
        dataclasses.replace(step, output=short),
        prim.Map(step.output, padded, origins=step.origins),
    ]


class _Demand:
    """Finds how many leading rows of a tensor have any effect, where the data gives their count."""

    def __init__(self, graph: prim.Graph, rows_of_output: RowsOfOutput) -> None:
        self._graph, self._rows_of_output = graph, rows_of_output
        self._around = Neighbourhood(graph)
        self._places = {step: place for place, step in enumerate(graph.primitives)}
        self._users: dict[Leaf, list[prim.Primitive]] = defaultdict(list)
        for step in graph.primitives:
            for symbol in symbols_in(*step.expressions):
                self._users[symbol].append(step)

    def listing_of(self, step: prim.Suppress) -> Tensor | None:
        """The result of a NonMaxSuppression, which has a row for each box that is kept."""
        readers = self._around.readers
        match [x for flat in readers[step.output] for x in readers[flat.outputs[0]]]:
            case [prim.Reduce(), prim.Compact(output=places), prim.Map() as listing]:
                return listing.output if readers[places] == [listing] else None
        return None

    def rows(self, tensor: Tensor) -> float:
        """Cutting `tensor` to so many rows, and their count with it, changes no result.

        A map with a row for each of its rows is cut along with it. One row always stays, so a test
        for none keeps its outcome.
        """
        count, around = tensor.shape[0], self._around
        if not isinstance(count, sizes.Atom):
            return _ALL
        made = self._places[around.producers[tensor]]
        users = min((self._users[x] for x in symbols_in(ex.scalar(count))), key=len)
        steps = {step for step in users if self._places[step] > made}
        cut = {tensor, *(x.outputs[0] for x in steps if _has_rows(x, count))}
        steps.update(step for x in cut for step in around.readers[x])
        outputs = [i for i, x in enumerate(self._graph.outputs) if x in cut]
        demands = [_rows_for(step, cut, count) for step in steps]
        return max([1, *demands, *map(self._rows_of_output, outputs)])


def _has_rows(step: prim.Primitive, count: Size) -> bool:
    return isinstance(step, prim.Map) and step.output.shape[:1] == (count,)


def _rows_for(step: prim.Primitive, cut: set[Tensor], count: sizes.Atom) -> float:
    """How many rows a step needs of the tensors that are `cut`."""
    if not cut.isdisjoint(step.inputs if isinstance(step, prim.Barrier) else step.operands):
        return _ALL
    values, own_row = [step.holds] if isinstance(step, prim.Condition) else step.expressions, None
    if isinstance(step, prim.Map) and _has_rows(step, count):
        values = [step.body, *values_in(step.output.shape[1:])]
        own_row = sizes.loop_indices(step.output.shape)[0]
    read = [x.at[0] for x in loads_in(*values) if x.tensor in cut and x.at[0] is not own_row]
    is_empty = ex.equal(count, 0)
    used = [size for node in postorder(values, lambda x: x is is_empty) for size in node.sizes]
    return max([0, *(sizes.high(row) + 1 for row in read), *(_saturation(x, count) for x in used)])


def _saturation(size: Size, count: sizes.Atom) -> float:
    """The value of `count` beyond which `size` stays the same."""
    if size is count:
        return _ALL
    if not count.leaves <= sizes.leaves_of(size) or isinstance(size, Leaf):
        return 0
    if not isinstance(size, sizes.Operation):
        return max(_saturation(atom, count) for atom in sizes.atoms_of(size))
    if size.name == "min" and size.left is count and isinstance(size.right, int):
        return size.right
    return max(_saturation(size.left, count), _saturation(size.right, count))
