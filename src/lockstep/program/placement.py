"""Which original nodes went into which kernel, on which device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.program import steps
from lockstep.program.program import Program

_KINDS = {steps.ReadBack: "read back", steps.Branch: "if", steps.Repeat: "loop"}


@dataclass(frozen=True)
class Placement:
    """A kernel, or a step whose `device` is `host`. `functions` names a kernel's tilings."""

    device: str
    kind: str
    nodes: tuple[str, ...]
    functions: tuple[str, ...] = ()


def placement_of(program: Program, device: str) -> list[Placement]:
    placements, device = [], "cpu" if program.is_for_cpu else device
    for step in program.body.all_steps():
        if not isinstance(step, steps.Segment):
            placements.append(host_placement(program, step))
            continue
        for _, tilings in itertools.groupby(step.launches, lambda launch: launch.kernel):
            placements.append(kernel_placement(program, device, list(tilings)))
    return placements


def kernel_placement(program: Program, device: str, tilings: Sequence[steps.Launch]) -> Placement:
    nodes = tuple(program.labels[origin] for origin in tilings[0].origins)
    return Placement(device, tilings[0].kind, nodes, tuple(launch.function for launch in tilings))


def host_placement(
    program: Program, step: steps.ReadBack | steps.HostCall | steps.Branch | steps.Repeat
) -> Placement:
    kind = step.function if isinstance(step, steps.HostCall) else _KINDS[type(step)]
    return Placement("host", kind, (program.labels[step.origin],))
