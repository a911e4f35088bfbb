"""Shortens a function of two bytes, such as a quantized Add or Mul.

A shorter form is taken only if it gives the same code for each of the 65,536 pairs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.byte_tables import ENTRIES
from lockstep.compiler.ir.expressions import Apply, Const, Expr, Load
from lockstep.compiler.ir.traversal import transform
from lockstep.compiler.rewrite.neighbourhood import Neighbourhood
from lockstep.compiler.rewrite.quantized.codes import rounding_in, rounding_of
from lockstep.compiler.rewrite.quantized.tables import codes_read, in_codes, values_for_all_codes
from lockstep.dtypes import Array, DType

# In steps of the result: how far the values may lie from a plane, and the offsets that are tried.
_FLAT = 1e-3
_NUDGES = [x * 2.0**-17 for x in (0, 1, -1, 2, -2, 4, -4)]


def shorten(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    if not isinstance(step, prim.Map) or rounding_in(step) is None:
        return None
    body, origins = in_codes(graph, step)
    sources, rounding = codes_read(body), rounding_of(body)
    if sources is None or len(sources) != 2 or rounding is None:
        return None
    exact = values_for_all_codes(rounding.steps, sources)
    if not np.isfinite(exact).all():
        return None

    def codes_of(steps: Array) -> Array:
        return np.rint(steps).clip(-rounding.zero, ENTRIES - 1 - rounding.zero)

    fused = transform(rounding.steps, _in_one_step)
    forms = (
        *_planes(exact, sources),
        *itertools.chain(*zip(*map(_without_division, (fused, rounding.steps)), strict=True)),
    )
    expected = codes_of(exact)
    fitting = (x for x in forms if (codes_of(values_for_all_codes(x, sources)) == expected).all())
    code = rounding.of_number(next(fitting, rounding.steps))
    return [replace(step, body=code, origins=origins)]


def _planes(exact: Array, sources: list[Load]) -> Iterator[Expr]:
    """Several that are a few roundings apart, as one may fall on the wrong side of some tie."""
    # The extremes may be those of a Relu or a Clip, which the saturation can stand in for.
    codes = np.nonzero((exact > exact.min()) & (exact < exact.max()))
    if len(values := exact[codes].astype(np.float64)) < ENTRIES:
        return
    terms = np.stack([*codes, np.ones_like(values)])
    fit = np.linalg.lstsq(terms @ terms.T, terms @ values, rcond=None)[0]
    down, across = (float(np.float32(x)) for x in fit[:2])
    rest = values - down * codes[0] - across * codes[1]
    if np.ptp(rest) > _FLAT:
        return
    first, second = (
        ex.cast(ex.cast(ex.bitcast(x, DType.UINT8), DType.INT32), DType.FLOAT32) for x in sources
    )
    for nudge in _NUDGES:
        yield ex.apply("fma", first, down, ex.apply("fma", second, across, rest.mean() + nudge))


def _in_one_step(node: Expr) -> Expr:
    """A dequantization as one multiply-add."""
    match node:
        case Apply(
            name="mul",
            operands=(Apply(name="sub", operands=(code, Const() as zero)), Const() as scale),
        ) if node.dtype is DType.FLOAT32:
            return ex.apply("fma", code, scale, -zero.value * scale.value)
    return node


def _without_division(steps: Expr) -> Iterator[Expr]:
    """A product with the inverse, and that after one step of Newton's method."""
    match steps:
        case Apply(name="div", operands=(real, Const(value=scale))):
            quotient = real * (1 / scale)
            yield quotient
            yield ex.apply("fma", ex.apply("fma", quotient, -scale, real), 1 / scale, quotient)
