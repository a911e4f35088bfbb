"""Gives quantized layers one template, where they differ only in their scales and zero points.

With those as constants, each layer of a transformer would be compiled on its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import traversal
from lockstep.compiler.ir.expressions import Const, Expr
from lockstep.compiler.ir.sizes import Symbol
from lockstep.compiler.schedule.kernels import map_expressions
from lockstep.compiler.schedule.parameters import Template
from lockstep.compiler.schedule.steps import Schedule
from lockstep.compiler.schedule.unrolled import Shared, rewritten, templates_in
from lockstep.dtypes import DType


def share_scales(schedule: Schedule) -> Schedule:
    families: dict[Template, dict[Template, list[Const]]] = defaultdict(dict)
    for template in dict.fromkeys(templates_in(schedule)):
        if any(x.dtype is DType.UINT8 for x in template.buffers):
            floats = _floats_in(template)
            families[_with_parameters(template, floats).template][template] = floats
    shared = {x: y for members in families.values() for x, y in _common(members).items()}
    return rewritten(schedule, shared)


def _common(members: Mapping[Template, list[Const]]) -> dict[Template, Shared]:
    """A number that all of them have stays a constant."""
    differs = [len(set(column)) > 1 for column in zip(*members.values(), strict=True)]
    return {
        template: _with_parameters(template, [x for x, y in zip(floats, differs, strict=True) if y])
        for template, floats in members.items()
    }


def _floats_in(template: Template) -> list[Const]:
    nodes = traversal.postorder(template.kernel.expressions())
    return [x for x in nodes if isinstance(x, Const) and x.dtype is DType.FLOAT32]


def _with_parameters(template: Template, floats: list[Const]) -> Shared:
    """Each number travels as its bits."""
    first = len(template.sizes)
    symbols = [Symbol(f"size{first + x}", *DType.INT32.limits) for x in range(len(floats))]
    reads: dict[Expr, Expr] = {
        number: ex.bitcast(ex.scalar(symbol, DType.INT32), DType.FLOAT32)
        for number, symbol in zip(floats, symbols, strict=True)
    }
    kernel = map_expressions(template.kernel, lambda root: traversal.replace(root, reads))
    general = replace(template, kernel=kernel, sizes=(*template.sizes, *symbols))
    return Shared(general, tuple(int(x.array.view("i4")) for x in floats))
