"""Which of a Program's outputs may be written over the inputs that they update."""

from __future__ import annotations

from lockstep.program import steps
from lockstep.program.program import Program


def updatable_inputs(program: Program) -> dict[int, int]:
    """For the position of each output that may overwrite an input, that input's position.

    A run that fails a guard, or takes another branch than its replay, starts again from its inputs.
    So no step after the update may do either.
    """
    inputs = {x.value: position for position, x in enumerate(program.inputs) if x is not None}
    updated: dict[int, int] = {}
    for step in reversed(program.body.steps):
        if isinstance(step, steps.Branch | steps.Repeat):
            break
        if isinstance(step, steps.Segment):
            updated |= {x.value: inputs[x.updates] for x in step.outputs if x.updates in inputs}
            if any(isinstance(x, steps.Check) and x.message is None for x in step.checks):
                break
    outputs = enumerate(program.body.outputs)
    return {position: updated[value] for position, value in outputs if value in updated}


def reads_lengths_first(program: Program) -> bool:
    """Whether it updates inputs in place, and the host only reads sizes back, all before that.

    Such sizes are a cache's lengths, which seldom change a shape, so the run is worth replaying.
    """
    *earlier, last = program.body.steps or [None]
    if not (isinstance(last, steps.Segment) and updatable_inputs(program)):
        return False
    return all(
        isinstance(step, steps.ReadBack)
        or (isinstance(step, steps.Segment) and all(x.updates is None for x in step.outputs))
        for step in earlier
    )
