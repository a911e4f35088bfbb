"""Merges products of one tensor with several constant matrices into one wider product."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.rewrite.neighbourhood import Decline, Neighbourhood, whole
from lockstep.dtypes import Array

# Each sibling's columns start on a vector boundary.
_COLUMN_MULTIPLE = 8
# Products with so many weights are efficient apart, and merging holds one more copy of them.
_MOST_WEIGHTS = 1 << 21


@dataclass(frozen=True)
class _Sibling:
    """A product, and the addition of a value for each column if only that reads it."""

    weights: Array
    bias: Array
    result: Tensor
    origins: frozenset[int]


def merge_siblings(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    if not (isinstance(step, prim.MatMul) and _has_constant_matrix(step)):
        return None
    products = [
        other
        for other in graph.readers[step.left]
        if isinstance(other, prim.MatMul)
        and other.left is step.left
        and _has_constant_matrix(other)
    ]
    if len(products) < 2 or products[0] is not step:
        return None
    siblings = [_sibling(graph, product) for product in products]
    dtype = siblings[0].result.dtype
    if any(sibling.result.dtype is not dtype for sibling in siblings):
        raise Decline("the results differ in type")
    if len({sibling.weights.shape[:-1] for sibling in siblings}) > 1:
        raise Decline("the matrices differ in height")
    if any(len(sibling.bias) % _COLUMN_MULTIPLE for sibling in siblings):
        raise Decline(f"a width is no multiple of {_COLUMN_MULTIPLE}")
    if all(sibling.weights.size > _MOST_WEIGHTS for sibling in siblings):
        raise Decline(f"each matrix has more than {_MOST_WEIGHTS:,} weights")

    name, origins = step.output.name, frozenset().union(*(x.origins for x in siblings))
    columns = np.concatenate([sibling.weights for sibling in siblings], axis=-1)
    addends = np.concatenate([sibling.bias for sibling in siblings])
    weights = Tensor(f"{name}.weights", step.right.dtype, columns.shape, columns)
    bias = Tensor(f"{name}.bias", dtype.computed, addends.shape, addends)
    sums = Tensor(f"{name}.sums", dtype.computed, (*step.output.shape[:-1], len(addends)))
    merged = Tensor(f"{name}.merged", dtype, sums.shape)
    steps: list[prim.Primitive] = [
        prim.MatMul(sums, step.left, weights, origins=origins),
        prim.Map(merged, whole(sums) + bias[loop_indices(sums.shape)[-1]], origins=origins),
    ]
    start = 0
    for sibling in siblings:
        *rows, column = loop_indices(sibling.result.shape)
        steps.append(prim.Map(sibling.result, merged[*rows, start + column]))
        start += len(sibling.bias)
    return steps


def _has_constant_matrix(step: prim.MatMul) -> bool:
    is_matrix = all(extent == 1 for extent in step.right.shape[:-2])
    return step.right.data is not None and is_matrix and step.output.dtype.is_float


def _sibling(graph: Neighbourhood, product: prim.MatMul) -> _Sibling:
    weights, output = product.right.data, product.output
    assert weights is not None
    readers, dtype = graph.readers[output], output.dtype.computed.numpy
    if len(readers) == 1 and output not in graph.outputs and isinstance(readers[0], prim.Map):
        bias = _bias_added(graph, readers[0], output)
        if bias is not None and bias.size == weights.shape[-1]:
            origins = product.origins | readers[0].origins
            return _Sibling(weights, bias.ravel().astype(dtype), readers[0].output, origins)
    # Negative zero is the one addend that changes no value.
    return _Sibling(weights, np.full(weights.shape[-1], -0.0, dtype), output, product.origins)


def _bias_added(graph: Neighbourhood, step: prim.Map, product: Tensor) -> Array | None:
    body = step.body
    if not (
        isinstance(body, ex.Apply) and body.name == "add" and step.output.shape == product.shape
    ):
        return None
    others = [graph.through_views(x) for x in body.operands if x is not whole(product)]
    match others:
        case [ex.Load(guard=ex.TRUE) as bias] if bias.at[-1:] == loop_indices(product.shape)[-1:]:
            return bias.tensor.data if bias.tensor.size == product.shape[-1] else None
    return None
