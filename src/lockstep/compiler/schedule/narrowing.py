"""Operands of 8 or 16 bits, of which a CPU multiplies and adds several in each 32-bit lane.

Integers are narrowed only where their range proves that it changes nothing. Floats are rounded to
bfloat16 in the precision of that name, and travel as their bits.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow, sizes
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.sizes import Index, loop_indices
from lockstep.compiler.schedule.kernels import Axes, LoopKernel, variables, volume
from lockstep.compiler.schedule.operands import Drafts
from lockstep.compiler.schedule.tiles import LANE_BYTES
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

_DEEPEST_DEFINITION = 8
# Without dot products of bytes, two products are first added in 16 bits, with saturation.
_LARGEST_UNSATURATING_WEIGHT = (2**15 - 1) // (2 * 255)
# Shorter sums of floats take no longer on the vector units, where they need no rounding.
_SHORTEST_AMX_SUM = 16


@dataclass(frozen=True)
class Narrowed:
    """Operands whose `group` neighbours along the depth share a lane."""

    left: Load
    right: Expr
    is_for_amx: bool

    @property
    def group(self) -> int:
        return LANE_BYTES // self.left.dtype.itemsize


def narrowed(
    left: Expr, right: Expr, taps: Axes, depth: Index, drafts: Drafts, origins: frozenset[int]
) -> Narrowed | None:
    """For constant weights, and except in floats on AMX, a depth along one axis in whole groups."""
    target = drafts.target
    if not (isinstance(target, CpuTarget) and isinstance(left, Load) and isinstance(right, Load)):
        return None
    if right.tensor.data is None:
        return None
    if left.dtype is DType.FLOAT32 and drafts.rounds_for_amx:
        terms = volume((*taps, depth))
        is_long = isinstance(terms, int) and terms >= _SHORTEST_AMX_SUM
        return Narrowed(left, _converted(right, DType.UINT16), True) if is_long else None
    steps = [sizes.stride_along(x, depth) for x in left.at if depth in sizes.indices_of(x)]
    types = _narrow_types(left, right, target, drafts) if steps == [1] else None
    if types is None or sizes.modulo(depth.extent, LANE_BYTES // types[0].itemsize) != 0:
        return None
    if left.dtype.is_integer and not drafts.ledger.allow("narrow_integers", origins):
        return None
    operands = _stored_as(left, types[0], drafts, origins), _converted(right, types[1])
    return Narrowed(*operands, target.has_amx and types[0] is DType.UINT8)


def _narrow_types(
    left: Load, right: Load, target: CpuTarget, drafts: Drafts
) -> tuple[DType, DType] | None:
    if left.dtype is DType.FLOAT32 and drafts.context.precision == "bf16":
        return DType.UINT16, DType.UINT16
    if left.dtype is not DType.INT32 or not target.has("avx2"):
        return None
    choices = [(DType.INT16, DType.INT8), (DType.INT16, DType.INT16)]
    ranges = [_range_of(operand, drafts) for operand in (left, right)]
    multiplies_bytes = target.has_integer_dot_products or target.has_amx
    if multiplies_bytes or max(map(abs, ranges[1])) <= _LARGEST_UNSATURATING_WEIGHT:
        choices.insert(0, (DType.UINT8, DType.INT8))
    return next((types for types in choices if all(map(_holds, types, ranges))), None)


def _holds(dtype: DType, values: tuple[int, int]) -> bool:
    return dtype.limits[0] <= values[0] and values[1] <= dtype.limits[1]


def _range_of(value: Expr, drafts: Drafts, reach: int = _DEEPEST_DEFINITION) -> tuple[int, int]:
    """Bounds of an integer expression. They include zero, which a guarded load may give."""
    found = value.dtype.limits
    match value:
        case ex.Const():
            found = min(value.value, 0), max(value.value, 0)
        case Load(tensor=Tensor(data=np.ndarray() as data)):
            found = int(data.min(initial=0)), int(data.max(initial=0))
        case Load() if reach and value.tensor in drafts.definitions:
            if not narrow.is_narrow(value.tensor.dtype):
                found = _range_of(drafts.definitions[value.tensor].value, drafts, reach - 1)
        case ex.Apply(name="cast", operands=(source,)) if reach and source.dtype.is_integer:
            found = _range_of(source, drafts, reach - 1)
        case ex.Apply(name="sub") if reach:
            first, second = (_range_of(x, drafts, reach - 1) for x in value.operands)
            found = first[0] - second[1], first[1] - second[0]
    return found if _holds(value.dtype, found) else value.dtype.limits


def _converted(value: Expr, dtype: DType) -> Expr:
    return narrow.to_bits(value, DType.BFLOAT16) if value.dtype.is_float else ex.cast(value, dtype)


def _stored_as(load: Load, dtype: DType, drafts: Drafts, origins: frozenset[int]) -> Load:
    """From a narrow copy of its tensor, which all contractions share."""
    source, at = load.tensor, loop_indices(load.tensor.shape)
    definition = drafts.definitions.get(source)
    match definition and definition.value:
        case ex.Apply(name="cast", operands=(Load() as codes,)) if load.dtype.is_integer:
            is_whole = codes.tensor.shape == source.shape and codes is codes.tensor[at]
            if is_whole and codes.dtype.is_integer:
                source = codes.tensor
    if source.dtype is not dtype:
        if (source, dtype) not in drafts.copies:
            copy = drafts.copies[source, dtype] = Tensor(f"{source}.{dtype}", dtype, source.shape)
            value = _converted(source[at], dtype)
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
            DType.UINT8, _range_of(codes, drafts)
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
