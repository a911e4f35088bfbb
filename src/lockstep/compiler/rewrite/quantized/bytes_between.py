"""Rules that make unsigned bytes what is stored between layers. None changes a result."""

from __future__ import annotations

import math
from dataclasses import replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import traversal
from lockstep.compiler.ir.expressions import Apply, Const, Expr, Load, Tensor
from lockstep.compiler.ir.traversal import is_view, loads_in, transform
from lockstep.compiler.rewrite.neighbourhood import Neighbourhood, whole
from lockstep.compiler.rewrite.quantized.codes import (
    decoding_behind,
    decoding_of,
    flipped,
    rounding_in,
    rounding_of,
)
from lockstep.dtypes import DType


def store_unsigned(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """Dot products take unsigned activations. The rules after this read the uint8 for the int8."""
    if not isinstance(step, prim.Map) or step.output.dtype is not DType.INT8:
        return None
    are_loops = all(isinstance(x, prim.Map | prim.Reduce) for x in graph.readers[step.output])
    if not are_loops or rounding_of(flipped(step.body)) is None:
        return None
    unsigned = Tensor(f"{step.output}.unsigned", DType.UINT8, step.output.shape)
    return [
        replace(step, output=unsigned, body=flipped(step.body)),
        replace(step, body=flipped(whole(unsigned))),
    ]


def move_codes(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """Quantizes the inputs of a Concat or a MaxPool of dequantized values, and not its result."""
    match rounding := rounding_in(step), rounding and rounding.steps:
        case _, Apply(name="div", operands=(Load() as real, Const() as scale)):
            is_increasing = 0 < scale.value < math.inf
        case _, Load() as real:
            is_increasing = True
        case _:
            return None
    assert isinstance(step, prim.Map)
    mover = graph.producers.get(real.tensor)
    is_peak = isinstance(mover, prim.Reduce) and mover.operation == "max" and is_increasing
    is_choice = isinstance(mover, prim.Map) and not isinstance(mover.body, Load)
    if not (is_peak or is_choice) or real is not whole(real.tensor):
        return None
    assert isinstance(mover, prim.Map | prim.Reduce)
    if real.tensor.shape != step.output.shape or not _only_chooses(graph, mover.body):
        return None
    quantized = {
        x: prim.Map(
            Tensor(f"{step.output}.{x}", DType.UINT8, x.shape),
            traversal.replace(step.body, {real: whole(x)}),
            origins=step.origins,
        )
        for x in mover.inputs
    }

    def code_of(value: Expr) -> Expr:
        match value:
            case Apply(name="select", operands=(test, chosen, other)):
                return ex.select(test, code_of(chosen), code_of(other))
            case Load():
                code = ex.load(quantized[value.tensor].output, value.at, value.guard)
                return ex.select(value.guard, code, code_of(ex.const(0, value.dtype)))
        return traversal.replace(step.body, {real: value})

    body, origins = transform(code_of(mover.body), _tested_once), mover.origins | step.origins
    return [*quantized.values(), replace(mover, output=step.output, body=body, origins=origins)]


def _only_chooses(graph: Neighbourhood, value: Expr) -> bool:
    """Among dequantized values and constants, by position."""
    if isinstance(value, Apply) and value.name == "select":
        test, *choices = value.operands
        return not loads_in(test) and all(_only_chooses(graph, x) for x in choices)
    if isinstance(value, Load) and not loads_in(*value.children):
        return decoding_behind(graph, whole(value.tensor)) is not None
    return isinstance(value, Const) and not math.isnan(value.value)


def _tested_once(node: Expr) -> Expr:
    match node:
        case Apply(name="select", operands=(test, Apply(name="select") as inner, other)):
            if inner.operands[0] is test:
                return ex.select(test, inner.operands[1], other)
    return node


def read_codes(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """Each reader dequantizes for itself, so that the wide values are never stored."""
    if not isinstance(step, prim.Map | prim.Reduce) or is_view(step.body):
        return None

    def from_codes(node: Expr) -> Expr:
        is_real = isinstance(node, Load) and node.dtype.is_float
        decoding = decoding_behind(graph, node) if is_real else None
        return node if decoding is None else decoding.real

    if (own := decoding_of(graph, step.body)) is None:
        body = transform(step.body, from_codes)
    elif own.codes.tensor in step.inputs:
        return None
    else:
        body = own.real if step.body.dtype.is_float else own.centered
    return None if body is step.body else [replace(step, body=body)]
