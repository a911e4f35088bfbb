"""Constant folding of the primitives beside maps and reductions: products, scatters, loops."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.evaluation import Unbound
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.interpreter import Interpreter
from lockstep.dtypes import DType
from lockstep.errors import GuardFailed, InvalidArgument
from lockstep.host import ObjectTable

_GROWTH, _SPARE_BYTES = 2, 1 << 16
# A scatter may spread its constants this thinly over a filled tensor that was too large to fold.
_SPARSITY = 16
# Of a loop, over all its iterations. The interpreter takes about 0.1 ms for each.
_MOST_STEPS = 4096
# A user's function may have a state.
_IMPURE = ("call_numpy_operator",)


def fold(
    step: prim.Primitive,
    producers: Mapping[Tensor, prim.Map | prim.Reduce],
    strings: ObjectTable,
    labels: Sequence[str],
) -> bool:
    """Makes constants of the outputs, if constants decide them and they are not much larger.

    A step that fails is left for the run, which may never reach it.
    """
    inputs = step.inputs
    known = sum(x.data.nbytes for x in inputs if x.data is not None)
    fills = []
    for tensor in (x for x in inputs if x.data is None):
        producer = producers.get(tensor) if isinstance(step, prim.Scatter) else None
        if producer is None or producer.inputs or _nbytes(tensor) > _SPARSITY * known:
            return False
        fills.append(producer)
    limit = _GROWTH * (known + sum(_nbytes(x.output) for x in fills)) + _SPARE_BYTES
    if not _is_cheap(step, limit):
        return False
    with contextlib.suppress(Unbound, GuardFailed, InvalidArgument):
        graph = prim.Graph((), (*fills, step), tuple(step.outputs))
        results = Interpreter({}, strings, labels).run(graph, [])
        if sum(result.nbytes for result in results) <= limit:
            for tensor, result in zip(step.outputs, results, strict=True):
                tensor.data, tensor.shape = np.asarray(result), result.shape
            return True
    return False


def _nbytes(tensor: Tensor) -> int:
    return sizes.high(tensor.size) * tensor.dtype.itemsize


def _is_cheap(step: prim.Primitive, limit: int) -> bool:
    if any(x.dtype is DType.OBJECT for x in (*step.inputs, *step.outputs)):
        return False
    if isinstance(step, prim.Host):
        return step.function not in _IMPURE
    if isinstance(step, prim.Loop):
        assert step.trips.data is not None
        body = list(prim.all_primitives(step.body))
        return int(step.trips.data) * len(body) <= _MOST_STEPS and not any(
            isinstance(inner, prim.Loop | prim.Host)
            or any(_nbytes(x) > limit for x in inner.outputs)
            for inner in body
        )
    return isinstance(step, prim.Compute) and _nbytes(step.output) <= limit
