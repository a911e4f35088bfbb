"""Range analysis of integer operands, which proves that they fit into a smaller type."""

from __future__ import annotations

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType

_DEEPEST_DEFINITION = 8


def holds(dtype: DType, values: tuple[int, int]) -> bool:
    return dtype.limits[0] <= values[0] and values[1] <= dtype.limits[1]


def limits_of(value: Expr, drafts: Drafts, reach: int = _DEEPEST_DEFINITION) -> tuple[int, int]:
    """Bounds of an integer expression. They include zero, which a guarded load may give."""
    found = value.dtype.limits
    match value:
        case ex.Const():
            found = min(value.value, 0), max(value.value, 0)
        case Load(tensor=Tensor(data=np.ndarray() as data)):
            found = int(data.min(initial=0)), int(data.max(initial=0))
        case Load() if reach and value.tensor in drafts.definitions and value.dtype.bits > 8:
            if not narrow.is_narrow(value.tensor.dtype):
                found = limits_of(drafts.definitions[value.tensor].value, drafts, reach - 1)
        case ex.Apply(name="cast", operands=(source,)) if reach and source.dtype.is_integer:
            found = limits_of(source, drafts, reach - 1)
        case ex.Apply(name="sub") if reach:
            first, second = (limits_of(x, drafts, reach - 1) for x in value.operands)
            found = first[0] - second[1], first[1] - second[0]
        case ex.Apply(name="select") if reach:
            first, second = (limits_of(x, drafts, reach - 1) for x in value.operands[1:])
            found = min(first[0], second[0]), max(first[1], second[1])
    return found if holds(value.dtype, found) else value.dtype.limits
