"""Which runs of a Program can be recorded as a `Replay`."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.program.program import Program
from lockstep.program.steps import Branch, HostCall, ReadBack, Repeat, Segment
from lockstep.program.updates import reads_lengths_first, updatable_inputs

_FEW_SEGMENTS = 3


@dataclass(frozen=True, kw_only=True)
class Replayable:
    """A Program's fitness for each kind of replay: from C, with feeds, and with a binding.

    One that `speculates` assumes sizes that come from data. A run with others is done twice.
    With feeds, one that `replans` takes them as they come.
    """

    natively: bool
    with_feeds: bool
    bound: bool
    speculates: bool
    replans: bool


def replayable(program: Program, *, is_random: bool, uses_host_memory: bool) -> Replayable:
    kinds = {type(step) for step in program.body.all_steps()}
    ports = (*program.signature.inputs, *program.signature.outputs)
    has_objects = any(port.type.stored.is_handle for port in ports)
    # A replay that stops half way starts again, and would draw its samples twice.
    is_plain = not has_objects and (not is_random or kinds <= {Segment})
    is_straight = _is_straight(program) and (uses_host_memory or not _uploads_results(program))
    only_launches = kinds <= {Segment, Branch}
    # Nor may it have overwritten an input by then.
    may_stop = {Segment, Branch, ReadBack} | (set() if uses_host_memory else {Repeat})
    speculates = not only_launches and kinds <= may_stop and not updatable_inputs(program)
    # Sizes that are fed are compared like a loop's trips, and cost no launch to find.
    may_differ = {Segment, Branch, Repeat} | ({ReadBack} if _reads_only_inputs(program) else set())
    replans = uses_host_memory and not kinds <= may_differ and _is_short(program)
    return Replayable(
        natively=is_plain and only_launches and not is_random,
        with_feeds=is_straight or (is_plain and (replans or kinds <= may_differ)),
        bound=is_plain and (only_launches or speculates or reads_lengths_first(program)),
        speculates=speculates,
        replans=replans,
    )


def _is_straight(program: Program) -> bool:
    """Whether the inputs' shapes settle all launches, so that no Replay stops half way.

    It would have to start again, and call a user's function twice.
    """
    from_data: set[str] = set()
    for step in program.body.steps:
        if isinstance(step, HostCall):
            from_data.update(symbol for x in step.results for _, symbol in x.bound_axes)
        elif not isinstance(step, Segment) or from_data & dict(step.symbols).keys():
            return False
    return True


def _is_short(program: Program) -> bool:
    """Whether it is a few segments and read-backs. A Replay frees no tensor before its end."""
    steps = program.body.steps
    segments = [x for x in steps if isinstance(x, Segment)]
    is_in_place = any(output.takes_over for x in segments for output in x.outputs)
    is_a_line = all(isinstance(x, Segment | ReadBack) for x in steps)
    return is_a_line and len(segments) <= _FEW_SEGMENTS and not is_in_place


def _reads_only_inputs(program: Program) -> bool:
    inputs = {x.value for x in program.inputs if x is not None}
    return all(x.source in inputs for x in program.body.all_steps() if isinstance(x, ReadBack))


def _uploads_results(program: Program) -> bool:
    """Whether a kernel reads what a host function has made."""
    steps = program.body.steps
    made = {x.value for step in steps if isinstance(step, HostCall) for x in step.results}
    return any(x in made for step in steps if isinstance(step, Segment) for x, _ in step.inputs)
