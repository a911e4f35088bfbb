"""Integer operands as bytes or words: without their zero point, in whole lanes, and copied."""

from __future__ import annotations

import dataclasses

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.schedule.cpu.tiles import LANE_BYTES
from lockstep.compiler.schedule.formats import Format
from lockstep.compiler.schedule.kernels import LoopKernel, variables
from lockstep.compiler.schedule.operands import Drafts, padded
from lockstep.compiler.schedule.ranges import holds, limits_of
from lockstep.compiler.schedule.short_taps import has_short_taps
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget


def copied_into(format: Format, load: Load, drafts: Drafts, origins: frozenset[int]) -> Load:
    """The same element in a copy of its tensor, which all contractions share."""
    source, at, (dtype,) = load.tensor, loop_indices(load.tensor.shape), format.planes
    definition, value = drafts.definitions.get(source), format.encode(source[at])
    match definition and definition.value:
        case ex.Apply(name="cast", operands=(Load() as codes,)) if load.dtype.is_integer:
            is_whole = codes.tensor.shape == source.shape and codes is codes.tensor[at]
            if is_whole and codes.dtype.is_integer:
                source, value = codes.tensor, format.encode(codes)
            elif codes.tensor.dtype is dtype:
                value = codes  # A view, which may be read in place.
    if source.dtype is not dtype:
        if (source, dtype) not in drafts.copies:
            copy = drafts.copies[source, dtype] = Tensor(f"{source}.{dtype}", dtype, source.shape)
            drafts.add(LoopKernel(copy[at], value, variables(at), origins=origins))
        source = drafts.copies[source, dtype]
    return Load(source, load.at, load.guard)


def without_zero_point(step: prim.Conv | prim.MatMul, drafts: Drafts) -> list[prim.Compute] | None:
    """Hoists a zero point: `(codes - zero) @ w` is `codes @ w - zero * sum(w)`, wrapped or not.

    That leaves operands of one byte, which products with the same codes share. An image is then
    padded with its zero point.
    """
    (left, right), name, at = step.inputs, step.output.name, loop_indices(step.output.shape)
    weights, definition = right.data, drafts.definitions.get(left)
    parts = None if definition is None else _byte_codes(definition.value, drafts)
    if weights is None or definition is None or parts is None:
        return None
    (codes, zero), hoisted = parts, Tensor(f"{name}.codes", DType.INT32, left.shape)
    products = Tensor(f"{name}.products", DType.INT32, step.output.shape)
    byte = _byte_type(drafts)
    product: prim.Compute
    if isinstance(step, prim.MatMul):
        if set(weights.shape[:-2]) - {1}:
            return None
        totals, column = weights.sum(axis=-2, dtype=np.int32).reshape(-1), at[-1]
        product = dataclasses.replace(step, output=products, left=hoisted)
    elif isinstance(zero, ex.Const) and holds(byte, (zero.value,) * 2) and not step.fill:
        totals, column = weights.reshape(len(weights), -1).sum(axis=1, dtype=np.int32), at[1]
        product = dataclasses.replace(step, output=products, image=hoisted, fill=zero.value)
    else:
        return None
    if not drafts.ledger.allow("hoist_zero_point", step.origins):
        return None
    if isinstance(zero, ex.Const):
        totals, zero = totals * zero.array, ex.const(1, DType.INT32)
    column_total = Tensor(f"{name}.totals", DType.INT32, totals.shape, totals)[column]
    return [
        prim.Map(hoisted, codes, origins=definition.origins),
        product,
        prim.Map(step.output, products[at] - zero * column_total, origins=step.origins),
    ]


def _byte_type(drafts: Drafts) -> DType:
    """That of the left operand. Arm's first dot products want the same sign on both sides."""
    target = drafts.target
    is_signed = isinstance(target, CpuTarget) and target.has("dotprod") and not target.has("i8mm")
    return DType.INT8 if is_signed else DType.UINT8


def _byte_codes(value: Expr, drafts: Drafts) -> tuple[Expr, Expr] | None:
    """Values that the target's bytes hold, and what all of them exceed `value` by."""
    codes, zero = value, ex.scalar(0, DType.INT32)
    match value:
        case ex.Apply(name="sub", operands=(minuend, shift)) if not shift.indices:
            codes, zero = minuend, shift
    if holds(_byte_type(drafts), limits_of(codes, drafts)):
        return None if codes is value else (codes, zero)
    match codes:
        case ex.Apply(name="cast", operands=(ex.Expr(dtype=DType.INT8) as signed,)):
            return ex.cast(ex.bitcast(signed, DType.UINT8) ^ 128, DType.INT32), zero + 128
        case ex.Apply(name="cast", operands=(ex.Expr(dtype=DType.UINT8) as unsigned,)):
            return ex.cast(ex.bitcast(unsigned ^ 128, DType.INT8), DType.INT32), zero - 128
    return None


def in_whole_lanes(step: prim.Conv | prim.MatMul, drafts: Drafts) -> list[prim.Compute] | None:
    """Pads a depth of bytes to a multiple of the four that a lane takes, with weights of zero."""
    (left, right), name = step.inputs, step.output.name
    if isinstance(step, prim.Conv) and (step.groups > 1 or has_short_taps(step)):
        return None
    axis, weight_axis = (1, 1) if isinstance(step, prim.Conv) else (left.rank - 1, right.rank - 2)
    assert right.data is not None
    depth, weights = right.data.shape[weight_axis], padded(right.data, weight_axis, LANE_BYTES)
    if depth % LANE_BYTES == 0 or left.data is not None:
        return None
    is_narrow = holds(_byte_type(drafts), limits_of(left[loop_indices(left.shape)], drafts))
    if not is_narrow or not drafts.ledger.allow("pad_depth", step.origins):
        return None
    shape = (*left.shape[:axis], weights.shape[weight_axis], *left.shape[axis + 1 :])
    codes, at = Tensor(f"{name}.padded", DType.INT32, shape), loop_indices(shape)
    longer = Tensor(f"{name}.weights", DType.INT32, weights.shape, weights)
    copy = prim.Map(codes, ex.load(left, at, ex.less(at[axis], depth)), origins=step.origins)
    if isinstance(step, prim.Conv):
        return [copy, dataclasses.replace(step, image=codes, weights=longer)]
    return [copy, dataclasses.replace(step, left=codes, right=longer)]
