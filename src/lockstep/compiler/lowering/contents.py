"""The elements of small tensors as expressions of sizes, so shape arithmetic runs no kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.primitives import Map, Reduce
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.ir.traversal import postorder, transform
from lockstep.compiler.lowering.assumptions import symbols_in
from lockstep.compiler.lowering.depth import is_too_deep
from lockstep.host.randomness import RANDOM_SYMBOLS

MOST_ELEMENTS = 64

Contents = Mapping[Tensor, Sequence[Expr]]


def is_static(shape: Shape) -> bool:
    return all(isinstance(extent, int) for extent in shape)


def as_static(shape: Shape) -> tuple[int, ...]:
    assert is_static(shape)
    return cast("tuple[int, ...]", shape)


def is_small(shape: Shape) -> bool:
    return is_static(shape) and math.prod(as_static(shape)) <= MOST_ELEMENTS


def domain_of(primitive: Map | Reduce) -> Shape:
    return primitive.output.shape + (primitive.extents if isinstance(primitive, Reduce) else ())


def evaluate_elements(primitive: Map | Reduce, known: Contents) -> list[Expr] | None:
    """The output's elements in row-major order, unless one of them needs memory or is too deep."""
    if any(symbol.name in RANDOM_SYMBOLS for symbol in symbols_in(primitive.body)):
        # Samples are data: no variant is compiled for one run's seed.
        return None
    extents = primitive.extents if isinstance(primitive, Reduce) else ()
    variables = sizes.loop_indices(primitive.output.shape) + sizes.loop_indices(extents, "r")
    elements = []
    inner = list(np.ndindex(as_static(extents)))
    for outer in np.ndindex(as_static(primitive.output.shape)):
        terms = [_at(primitive.body, variables, outer + point, known) for point in inner]
        element = _combine(primitive, terms)
        if any(isinstance(node, ex.Load | ex.Checked) for node in postorder([element])):
            return None
        if is_too_deep(element):
            return None
        elements.append(element)
    return elements


def _at(body: Expr, variables: Shape, point: Shape, known: Contents) -> Expr:
    def look_up(node: Expr) -> Expr:
        if not (isinstance(node, ex.Load) and node.tensor in known and is_static(node.at)):
            return node
        elements, position = known[node.tensor], sizes.flatten_index(node.at, node.tensor.shape)
        inside = isinstance(position, int) and 0 <= position < len(elements)
        return ex.select(node.guard, elements[cast("int", position)], 0) if inside else node

    return transform(body, look_up, sizes.bind_indices(variables, point))


def _combine(primitive: Map | Reduce, terms: list[Expr]) -> Expr:
    if isinstance(primitive, Map):
        return terms[0]
    operation, dtype = primitive.operation, primitive.body.dtype
    terms = terms or [ex.const(neutral_element(operation, dtype), dtype)]
    return functools.reduce(functools.partial(ex.apply, operation), terms)


def pick(elements: Sequence[Expr], position: Size) -> Expr:
    """`elements[position]` for a symbolic position."""
    result = elements[-1]
    for candidate in reversed(range(len(elements) - 1)):
        result = ex.select(ex.equal(position, candidate), elements[candidate], result)
    return result
