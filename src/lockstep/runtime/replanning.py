"""The end of a Replay on the host, where sizes come from data and differ from run to run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lockstep.program import steps
from lockstep.program.memory import address_of
from lockstep.runtime.execution import Execution
from lockstep.runtime.segments import SegmentState
from lockstep.runtime.values import Value


class ReplannedSteps:
    """A stage for the segments and read-backs from the step `first` on.

    It finds each tensor among a run's arrays, unless that is `kept` from one run to the next.
    """

    def __init__(self, execution: Execution, first: int, kept: Mapping[int, Value]) -> None:
        self._workspace, self._faults = execution.workspace, execution.faults
        rest, self._kept = execution.program.body.steps[first:], dict(kept)
        self._steps = [
            x if isinstance(x, steps.ReadBack) else execution.states[id(x)] for x in rest
        ]
        from_data = {name for x in rest if isinstance(x, steps.ReadBack) for name in x.symbols}
        self._symbols = {x: size for x, size in execution.symbols.items() if x not in from_data}

    def __call__(self, arrays: dict[int, Any]) -> None:
        symbols = self._symbols.copy()
        for step in self._steps:
            if isinstance(step, SegmentState):
                step.plan_for(symbols)
                self._launch(step, arrays)
                continue
            if self._faults is not None:
                self._faults.check()
            kept = self._kept.get(step.source)
            sizes: Any = arrays[step.source] if kept is None else kept.host
            symbols.update(zip(step.symbols, sizes.ravel().tolist(), strict=True))

    def _launch(self, state: SegmentState, arrays: dict[int, Any]) -> None:
        table, segment, kept = state.table, state.segment, self._kept
        for number, slot in segment.inputs:
            table[slot] = kept[number].address if number in kept else address_of(arrays[number])
        for output, shape in zip(segment.outputs, state.output_shapes, strict=True):
            arrays[output.value] = array = self._workspace.recycler.empty(shape, output.dtype.numpy)
            table[output.address] = address_of(array)
        self._workspace.launch(state.calls)
