"""Merges quantized products of one tensor, such as an attention's three, while they are floats."""

from __future__ import annotations

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.rewrite.neighbourhood import Decline, Neighbourhood, whole
from lockstep.compiler.rewrite.quantized.codes import decoding_behind
from lockstep.compiler.rewrite.quantized.float8 import codes_behind
from lockstep.compiler.rewrite.quantized.lattices import e4m3_lattice_of, lattice_of
from lockstep.compiler.rewrite.siblings import merge_siblings
from lockstep.dtypes import DType

_LONGEST_EPILOGUE = 12


def merge_quantized(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    if not isinstance(step, prim.MatMul) or step.output.dtype is not DType.FLOAT32:
        return None
    is_fp8 = codes_behind(graph, step.left) is not None
    if not (is_fp8 or decoding_behind(graph, whole(step.left))):
        return None
    if (steps := merge_siblings(graph, step)) is None:
        return None
    product, _, *columns = steps
    if any(_is_quantized(graph, x, _LONGEST_EPILOGUE) for view in columns for x in view.outputs):
        raise Decline("each of them quantizes its result in its own epilogue")
    weights = product.inputs[1].data
    assert weights is not None
    if (e4m3_lattice_of if is_fp8 else lattice_of)(
        weights.reshape(-1, weights.shape[-1]).T
    ) is None:
        raise Decline("not all their weights are codes")
    return steps


def _is_quantized(graph: Neighbourhood, values: Tensor, reach: int) -> bool:
    """Whether maps alone lead from them to bytes."""
    if values.dtype.bits == 8:
        return True
    maps = [x for x in graph.readers[values] if reach and isinstance(x, prim.Map)]
    return any(_is_quantized(graph, x.output, reach - 1) for x in maps)
