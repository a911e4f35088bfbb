"""The way from integers to the next layer's codes: a multiply-add, a clamp and a rounding."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.byte_rounding import byte_by_addition
from lockstep.compiler.ir.evaluation import Grid
from lockstep.compiler.ir.expressions import Apply, Const, Expr, Load, Tensor
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import inline, loads_in, postorder
from lockstep.compiler.rewrite.neighbourhood import Decline, Neighbourhood
from lockstep.compiler.rewrite.quantized.codes import LARGEST_CODE, SIGN_BIT, rounding_in
from lockstep.dtypes import Array, DType

_LONGEST_CHAIN = 24


@dataclass(frozen=True)
class _Line:
    """`sums * slope + offset` between two bounds. The arrays have an entry for each `channel`."""

    sums: Expr
    slope: Array
    offset: Array
    channel: Index | None = None
    lowest: float = -np.inf
    highest: float = np.inf
    origins: frozenset[int] = frozenset()


def fold_scales(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """All scales, biases and clamps between a sum of codes and its rounding become one of each."""
    if (rounding := rounding_in(step)) is None:
        return None
    assert isinstance(step, prim.Map)
    with np.errstate(all="ignore"):
        if (line := _line_of(graph, rounding.steps, _LONGEST_CHAIN)) is None:
            return None
        slope, offset = (x.astype(np.float32) for x in (line.slope, line.offset))
    if not (np.isfinite(slope).all() and np.isfinite(offset).all()):
        raise Decline("a scale or a bias is not finite")

    def read(name: str, values: Array) -> Expr:
        tensor = Tensor(f"{step.output}.{name}", DType.FLOAT32, (values.size,), values.ravel())
        return tensor[0 if line.channel is None else line.channel]

    steps = line.sums * read("slopes", slope)
    if offset.any():
        steps = ex.apply("fma", line.sums, read("slopes", slope), read("offsets", offset))
    if line.lowest > -rounding.zero:
        steps = ex.apply("max", steps, line.lowest)
    if line.highest < LARGEST_CODE - rounding.zero:
        steps = ex.apply("min", steps, line.highest)
    return [replace(step, body=rounding.of_number(steps), origins=step.origins | line.origins)]


def _line_of(graph: Neighbourhood, value: Expr, reach: int) -> _Line | None:
    match value:
        case Load(guard=ex.TRUE) if reach and value.tensor.dtype is DType.FLOAT32:
            producer = graph.producers.get(value.tensor)
            if not isinstance(producer, prim.Map):
                return None
            line = _line_of(graph, inline(value, producer.body), reach - 1)
            return line and replace(line, origins=line.origins | producer.origins)
        case Apply(name="cast", operands=(sums,)) if sums.dtype is DType.INT32:
            is_sum = any(x.dtype is DType.INT32 and x.tensor.data is None for x in loads_in(sums))
            return _Line(value, np.ones(()), np.zeros(())) if is_sum else None
        case Apply(name="add" | "sub" | "mul" | "div" | "min" | "max") if reach:
            first, second = value.operands
            if value.name in ("add", "mul") and _is_constant(first):
                first, second = second, first
            line = _line_of(graph, first, reach - 1) if _is_constant(second) else None
            return line and _followed_by(line, value.name, second)
    return None


def _is_constant(value: Expr) -> bool:
    """It may differ along one axis of a fixed length."""
    nodes = postorder([value])
    is_known = all(
        isinstance(x, Apply | Const) or (isinstance(x, Load) and x.tensor.data is not None)
        for x in nodes
    )
    leaves = {leaf for x in nodes for n in x.sizes if not isinstance(n, int) for leaf in n.leaves}
    is_fixed = all(isinstance(x, Index) and isinstance(x.extent, int) for x in leaves)
    return is_known and is_fixed and len(value.indices) <= 1


def _followed_by(line: _Line, operation: str, operand: Expr) -> _Line | None:
    axes = tuple(operand.indices)
    if axes and line.channel not in (None, *axes):
        return None
    line = replace(line, channel=axes[0]) if axes else line
    number = Grid(axes, {}, {}).full(operand).astype(np.float64)
    is_clamped = (line.lowest, line.highest) != (-np.inf, np.inf)
    if np.isnan(number).any() or (axes and (is_clamped or operation in ("min", "max"))):
        return None
    function = {"sub": np.subtract, "mul": np.multiply, "div": np.divide, "add": np.add}.get(
        operation, np.minimum if operation == "min" else np.maximum
    )
    if is_clamped or operation in ("min", "max"):
        lowest, highest = function([line.lowest, line.highest], number).tolist()
        if not lowest <= highest:
            return None
        line = replace(line, lowest=lowest, highest=highest)
    if operation in ("mul", "div"):
        line = replace(line, slope=function(line.slope, number))
    return (
        line if operation in ("min", "max") else replace(line, offset=function(line.offset, number))
    )


def round_by_adding(graph: Neighbourhood, step: prim.Primitive) -> list[prim.Primitive] | None:
    """The same code in fewer instructions: a clamp, one addition, and the sum's lowest byte."""
    if (rounding := rounding_in(step)) is None:
        return None
    assert isinstance(step, prim.Map)
    steps, zero = rounding.steps, rounding.zero
    if rounding.was_signed:
        steps = ex.select(ex.is_nan(steps), SIGN_BIT - zero, steps)
    return [replace(step, body=byte_by_addition(steps, zero))]
