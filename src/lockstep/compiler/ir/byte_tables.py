"""Lookup tables for functions of one byte: ordinary loads, in a form that generators recognize."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load
from lockstep.compiler.ir.sizes import Size
from lockstep.dtypes import DType

ENTRIES = 256


def entry_for(code: Expr) -> Size:
    """The position of a uint8 in a table. The clamp tells that the table has all `ENTRIES`."""
    return sizes.clamp(ex.to_size(code), 0, ENTRIES - 1)


def code_looked_up(load: Expr) -> Expr | None:
    """The uint8 at which this reads a table of bytes, if it does."""
    if not isinstance(load, Load) or load.tensor.dtype is not DType.UINT8:
        return None
    match [leaf.value for leaf in load.computed]:
        case [ex.Apply(name="cast", operands=(code,))] if code.dtype is DType.UINT8:
            return code if load.at == (entry_for(code),) else None
    return None
