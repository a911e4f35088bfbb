"""Writes a loan of the runtime's as the `Recording` from which the C library runs by itself."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Sequence

from lockstep.dtypes import DType
from lockstep.native import interface as c
from lockstep.native.elements import is_packed, number_of
from lockstep.program.abi import Table
from lockstep.runtime.lending import Loan, NativePlan
from lockstep.runtime.loaded import LoadedProgram


def is_replayable(variant: LoadedProgram) -> bool:
    signature = variant.program.signature
    return (
        variant.replayable.natively
        and variant.device.name == "cpu"
        and not any(is_packed(port.type.stored) for port in (*signature.inputs, *signature.outputs))
    )


class LentRecording:
    """A loan as C's record. `input_order` has the model's position of each of C's inputs."""

    def __init__(self, host: c.Host, loan: Loan, input_order: Sequence[int]) -> None:
        self.loan, replay = loan, loan.replay
        # Outputs keep their positions.
        self._numbers = {position: number for number, position in enumerate(input_order)}
        ports = loan.variant.program.signature.inputs
        inputs = [(replay.input_shapes[i], ports[i].type.stored) for i in input_order]
        patches = [c.Patch(word=word, tensor=self._number(x)) for word, x in replay.patches]
        stages = [c.Stage(**dataclasses.asdict(x)) for x in replay.stages]
        self.recording = c.Recording(
            layouts=c.array_of(c.Layout, [_layout(*x) for x in (*inputs, *replay.outputs)]),
            patches=c.array_of(c.Patch, patches),
            patch_count=len(patches),
            stages=c.array_of(c.Stage, stages),
            stage_count=len(stages),
            fault_words=replay.fault_words,
            fault_word_count=len(replay.fault_words),
            plan=loan.plan and ctypes.pointer(self._plan(loan.plan, len(replay.outputs))),
        )
        self.recording.loan = host.hold(self, loan.give_back)

    def _number(self, position: int) -> int:
        return self._numbers.get(position, position)

    def _plan(self, plan: NativePlan, outputs: int) -> c.Plan:
        extents = [c.Extent(slot=x, tensor=self._number(i), axis=n) for x, i, n in plan.extents]
        updates = [self._number(plan.updates.get(output, -1)) for output in range(outputs)]
        return c.Plan(
            function=plan.function,
            table=plan.table,
            extents=c.array_of(c.Extent, extents),
            extent_count=len(extents),
            updates=c.array_of(ctypes.c_int64, updates),
            arena_slot=Table.ARENA_BYTES,
            scratch_slot=Table.SCRATCH_BYTES,
            arena_bytes=plan.arena_bytes,
            scratch_bytes=plan.scratch_bytes,
            least_demand=plan.least_demand,
            most_demand=plan.most_demand,
        )


def _layout(shape: tuple[int, ...] | None, dtype: DType) -> c.Layout:
    if shape is None:
        return c.Layout(rank=-1)
    sizes = c.array_of(ctypes.c_int64, shape)
    return c.Layout(rank=len(shape), shape=sizes, element_type=number_of(dtype))
