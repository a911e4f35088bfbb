"""Lends an idle lane to a caller outside Python, which then runs a variant in it by itself."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.program.abi import Launcher
from lockstep.program.program import Program
from lockstep.program.signature import dimension_symbol
from lockstep.program.steps import Segment
from lockstep.program.updates import updatable_inputs
from lockstep.runtime.cpu.device import CpuWorkspace
from lockstep.runtime.device import Lane
from lockstep.runtime.loaded import LoadedProgram
from lockstep.runtime.native import word_address, words
from lockstep.runtime.replay import NativeReplay, native_launch
from lockstep.runtime.retention import least_demand_for
from lockstep.runtime.segments import SegmentState

# In a shape that is lent with a `NativePlan`.
ANY_SIZE = -1


@dataclass(frozen=True, slots=True)
class NativePlan:
    """What lets the borrower run a Program of one segment on other sizes, as long as they fit.

    Each of the `extents` is a slot, a tensor's position among the inputs and then the outputs, and
    an axis. The borrower stores those of the inputs, calls `function`, and reads the others.
    `updates` has the input whose memory an output may share. A run's demand must be in its range.
    """

    function: int
    table: int
    extents: list[tuple[int, int, int]]
    updates: dict[int, int]
    arena_bytes: int
    scratch_bytes: int
    least_demand: int
    most_demand: int


@dataclass(frozen=True, slots=True)
class Loan:
    """A lane that a caller outside Python holds, and how it runs the variant there."""

    variant: LoadedProgram
    lane: Lane
    replay: NativeReplay
    plan: NativePlan | None = None

    def raise_fault(self) -> None:
        """Raises the fault that a run has left in the fault words."""
        self.lane.executions[self.variant].fetch([])

    def give_back(self) -> None:
        self.variant.device.idle.append(self.lane)


def lend(variant: LoadedProgram, *, for_any_size: bool) -> Loan | None:
    """The lane that was used last, with the variant's Replay or else with its plan.

    One that holds far more memory than its run needs stays, so that it gets trimmed.
    """
    try:
        lane = variant.device.idle.pop()
    except IndexError:
        return None
    loan = _with_plan(variant, lane) if for_any_size else _with_replay(variant, lane)
    if loan is None:
        variant.device.idle.append(lane)
    return loan


def _with_replay(variant: LoadedProgram, lane: Lane) -> Loan | None:
    replay = lane.replays.get(variant)
    if replay is None or replay.demand < least_demand_for(lane.workspace.peak):
        return None
    native = replay.for_native_caller()
    return None if native is None else Loan(variant=variant, lane=lane, replay=native)


def only_segment(program: Program) -> Segment | None:
    """The segment of a Program that has no other step, and no other outputs."""
    match program.body.steps:
        case [Segment() as segment]:
            is_whole = sorted(x.value for x in segment.outputs) == sorted(program.body.outputs)
            return segment if is_whole else None
    return None


def _with_plan(variant: LoadedProgram, lane: Lane) -> Loan | None:
    segment, execution = only_segment(variant.program), lane.executions.get(variant)
    state = execution.states.get(id(segment)) if execution else None
    # Planning has then filled in all that no size decides: the arena, ranks and fault sites.
    if execution is None or state is None or not state.is_planned_for_arena():
        return None
    if lane.workspace.demand < least_demand_for(lane.workspace.peak):
        return None
    state.forget_plan()
    state.restored = None
    fault_words = words(0) if execution.faults is None else execution.faults.words
    replay = _replay_of(variant.program, state, fault_words)
    return Loan(variant=variant, lane=lane, replay=replay, plan=_plan_of(variant.program, state))


def _replay_of(program: Program, state: SegmentState, fault_words: object) -> NativeReplay:
    segment = state.segment
    numbers = [*(x and x.value for x in program.inputs), *program.body.outputs]
    positions = {number: position for position, number in enumerate(numbers)}
    outputs = {x.value: ((ANY_SIZE,) * len(x.shape), x.dtype) for x in segment.outputs}
    slots = [*segment.inputs, *((x.value, x.address) for x in segment.outputs)]
    return NativeReplay(
        input_shapes=[_accepted_shape(program, i) for i in range(len(program.inputs))],
        outputs=[outputs[number] for number in program.body.outputs],
        patches=[(word_address(state.table, i), positions[x]) for x, i in slots if x in positions],
        stages=[native_launch(state)],
        fault_words=fault_words,
        owners=state,
    )


def _accepted_shape(program: Program, position: int) -> tuple[int, ...] | None:
    """The plan does not check the sizes that the model declares."""
    if (given := program.inputs[position]) is None:
        return None
    declared = program.signature.inputs[position].type.shape or (None,) * given.rank
    return tuple([x if isinstance(x, int) else ANY_SIZE for x in declared])


def _plan_of(program: Program, state: SegmentState) -> NativePlan:
    segment, workspace, slots = state.segment, state.workspace, dict(state.segment.symbols)
    assert isinstance(workspace, CpuWorkspace)
    extents = [
        (slots[symbol], position, axis)
        for position, given in enumerate(program.inputs)
        for axis in range(given.rank if given else 0)
        if (symbol := dimension_symbol(position, axis)) in slots
    ]
    shapes = {x.value: x.shape for x in segment.outputs}
    for position, number in enumerate(program.body.outputs, len(program.inputs)):
        extents += [(slot, position, axis) for axis, slot in enumerate(shapes[number])]
    return NativePlan(
        function=state.installed.library.address(segment.plan),
        table=word_address(state.table),
        extents=extents,
        updates=updatable_inputs(program),
        arena_bytes=workspace.arena_bytes,
        scratch_bytes=state.calls.all[Launcher.SCRATCH_STRIDE],
        least_demand=least_demand_for(workspace.peak),
        most_demand=workspace.capacity.nbytes,
    )
