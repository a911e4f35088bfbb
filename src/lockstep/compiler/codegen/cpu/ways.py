"""A kernel's several functions, of which a run's sizes choose one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.parameters import Template
from lockstep.program.target import CpuTarget

# A size that is 1 where the way suits and otherwise 0, and its builder.
Way = tuple[Size, Callable[[Frame], Built]]


def first_that_suits(
    template: Template, target: CpuTarget, ways: Iterable[Way]
) -> tuple[Built, ...]:
    """Builds those that can be the first to suit. The others have no tasks in such a run."""
    built = []
    undecided: Size = 1
    for suits, build in ways:
        if (chosen := undecided * suits) != 0:
            way = build(Frame(template, target))
            built.append(dataclasses.replace(way, count=way.count * chosen))
        undecided -= chosen
    return tuple(built)


def may_be_short(axis: Index) -> bool:
    """Whether it is free, and has no constant factor that shows it to be long."""
    return not isinstance(axis.extent, int) and sizes.content(axis.extent) == 1
