"""Integer operands: the proof that they fit into 8 or 16 bits, and their copies in such a type."""

from __future__ import annotations

import dataclasses

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.schedule.formats import Format
from lockstep.compiler.schedule.kernels import LoopKernel, variables
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

_DEEPEST_DEFINITION = 8


def _holds(dtype: DType, values: tuple[int, int]) -> bool:
    return dtype.limits[0] <= values[0] and values[1] <= dtype.limits[1]


def limits_of(value: Expr, drafts: Drafts, reach: int = _DEEPEST_DEFINITION) -> tuple[int, int]:
    """Bounds of an integer expression. They include zero, which a guarded load may give."""
    found = value.dtype.limits
    match value:
        case ex.Const():
            found = min(value.value, 0), max(value.value, 0)
        case Load(tensor=Tensor(data=np.ndarray() as data)):
            found = int(data.min(initial=0)), int(data.max(initial=0))
        case Load() if reach and value.tensor in drafts.definitions:
            if not narrow.is_narrow(value.tensor.dtype):
                found = limits_of(drafts.definitions[value.tensor].value, drafts, reach - 1)
        case ex.Apply(name="cast", operands=(source,)) if reach and source.dtype.is_integer:
            found = limits_of(source, drafts, reach - 1)
        case ex.Apply(name="sub") if reach:
            first, second = (limits_of(x, drafts, reach - 1) for x in value.operands)
            found = first[0] - second[1], first[1] - second[0]
    return found if _holds(value.dtype, found) else value.dtype.limits


def copied_into(format: Format, load: Load, drafts: Drafts, origins: frozenset[int]) -> Load:
    """The same element in a copy of its tensor, which all contractions share."""
    source, at, (dtype,) = load.tensor, loop_indices(load.tensor.shape), format.planes
    definition = drafts.definitions.get(source)
    match definition and definition.value:
        case ex.Apply(name="cast", operands=(Load() as codes,)) if load.dtype.is_integer:
            is_whole = codes.tensor.shape == source.shape and codes is codes.tensor[at]
            if is_whole and codes.dtype.is_integer:
                source = codes.tensor
    if source.dtype is not dtype:
        if (source, dtype) not in drafts.copies:
            copy = drafts.copies[source, dtype] = Tensor(f"{source}.{dtype}", dtype, source.shape)
            value = format.encode(source[at])
            drafts.add(LoopKernel(copy[at], value, variables(at), origins=origins))
        source = drafts.copies[source, dtype]
    return Load(source, load.at, load.guard)


def without_zero_point(step: prim.MatMul, drafts: Drafts) -> list[prim.Compute] | None:
    """`(codes - zero) @ w` is `codes @ w - zero * sum(w)`, also where the sums wrap around.

    That leaves operands of one byte, which products with the same codes share.
    """
    weights, definition = step.right.data, drafts.definitions.get(step.left)
    if weights is None or definition is None or step.output.dtype is not DType.INT32:
        return None
    if not isinstance(drafts.target, CpuTarget) or set(weights.shape[:-2]) - {1}:
        return None
    match definition.value:
        case ex.Apply(name="sub", operands=(codes, zero)) if not zero.indices and _holds(
            DType.UINT8, limits_of(codes, drafts)
        ):
            if not drafts.ledger.allow("hoist_zero_point", step.origins):
                return None
        case _:
            return None
    name, at = step.output.name, loop_indices(step.output.shape)
    left = Tensor(f"{name}.codes", DType.INT32, step.left.shape)
    products = Tensor(f"{name}.products", DType.INT32, step.output.shape)
    totals = weights.sum(axis=-2, dtype=np.int32).reshape(-1)
    column_total = Tensor(f"{name}.totals", DType.INT32, totals.shape, totals)[at[-1]]
    return [
        prim.Map(left, codes, origins=definition.origins),
        dataclasses.replace(step, output=products, left=left),
        prim.Map(step.output, products[at] - zero * column_total, origins=step.origins),
    ]
