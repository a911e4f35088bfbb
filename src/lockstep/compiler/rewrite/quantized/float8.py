"""Products of dequantized E4M3 operands, as products of their codes."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Apply, Const, Load, Tensor
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.ir.traversal import inline, is_tangled
from lockstep.compiler.rewrite.neighbourhood import Decline, Neighbourhood, whole
from lockstep.compiler.rewrite.quantized.lattices import e4m3_lattice_of
from lockstep.compiler.rewrite.quantized.sums import scaled, units_of
from lockstep.dtypes import DType

E4M3 = DType.FLOAT8_E4M3FN


def multiply_codes(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """A convolution or a matrix product with constant weights."""
    if not isinstance(step, prim.Conv | prim.MatMul) or step.output.dtype is not DType.FLOAT32:
        return None
    (left, right), name, at = step.inputs, step.output.name, loop_indices(step.output.shape)
    if right.data is None or 0 in right.shape or (found := codes_behind(graph, left)) is None:
        return None
    axis, channel = (0, at[1]) if isinstance(step, prim.Conv) else (right.rank - 1, at[-1])
    slices = np.moveaxis(right.data, axis, 0)
    if (lattice := e4m3_lattice_of(slices.reshape(len(slices), -1))) is None:
        raise Decline("its weights are not E4M3 codes with one scale for each output channel")
    values = np.moveaxis(lattice.codes.reshape(slices.shape), 0, axis)
    (codes, scale), weights = found, Tensor(f"{name}.right", E4M3, right.shape, values)
    view = prim.Map(Tensor(f"{name}.left", E4M3, left.shape), codes, origins=step.origins)
    sums = Tensor(f"{name}.sums", DType.FLOAT32, step.output.shape)
    product: prim.Primitive
    if isinstance(step, prim.Conv):
        product = replace(step, output=sums, image=view.output, weights=weights)
    else:
        product = replace(step, output=sums, left=view.output, right=weights)
    unit = units_of(step, scale * lattice.scales)[channel]
    return [view, product, scaled(step, whole(sums), unit)]


def codes_behind(graph: Neighbourhood, real: Tensor) -> tuple[Load, float] | None:
    """The code of each element and their scale, if a map has dequantized the tensor."""
    load = graph.through_views(whole(real))
    if not isinstance(load, Load) or load.tensor.dtype is not DType.FLOAT32 or is_tangled(load):
        return None
    body, scale = graph.body_of(load.tensor), 1.0
    match body:
        case Apply(name="mul", operands=(code, Const() as factor)):
            body, scale = code, factor.value
    is_code = isinstance(body, Load) and body.tensor.dtype is E4M3 and body.tensor.data is None
    if body is None or not is_code or not 0 < scale < math.inf:
        return None
    codes = inline(load, body)
    return (codes, scale) if isinstance(codes, Load) and codes.guard is ex.TRUE else None
