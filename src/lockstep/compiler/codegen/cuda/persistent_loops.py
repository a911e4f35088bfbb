"""A whole loop as one kernel. A block keeps an entry's state in shared memory through all steps.

A step is a chain of dependent instructions, in which nothing would hide a wait for global memory.
So weights stay in registers, and what changes with time is loaded one step ahead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.builder import FLOAT, Value
from lockstep.compiler.codegen.llvm.folds import at_position, fold_in_each_lane, unrolled
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.traversal import loads_in, substitute, tensors_in
from lockstep.compiler.schedule.kernels import PersistentKernel, volume

_MOST_THREADS, _MOST_UNROLLED_TERMS = 512, 128
_REGISTERS, _MOST_HELD_WEIGHTS, _MOST_LOADS_AHEAD = 128, 80, 8


@dataclass(frozen=True, kw_only=True)
class _Round:
    """So many `units` as the block has threads, or fewer. A thread's `own` one gets `value`."""

    units: range
    own: Index
    value: Expr


def build_persistent(request: Request, kernel: PersistentKernel) -> Built:
    widest = max(map(len, kernel.phases.sets))
    frame = Frame(request, min(-(-widest // WARP) * WARP, _MOST_THREADS))
    frame.function.allow_registers(_REGISTERS)
    frame.scope.fold = fold_in_each_lane
    loop = _Loop(frame, kernel)
    with frame.pieces(volume(kernel.entries)) as piece:
        loop.emit(at_position(frame.scope, kernel.entries, piece))
    return frame.built(volume(kernel.entries), spreads=True)


class _Loop:
    """A unit is set and given out by the same thread, so the latter needs no barrier."""

    def __init__(self, frame: Frame, kernel: PersistentKernel) -> None:
        assert isinstance(kernel.state, Load)
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._state = kernel.state
        self._shared = frame.held(frame.shared(FLOAT, kernel.phases.sets[-1].stop))
        self._phases = [list(map(self._round, self._split(x))) for x in kernel.phases.sets]

    def _split(self, units: range) -> list[range]:
        threads = self._frame.threads
        return [units[first : first + threads] for first in range(0, len(units), threads)]

    def _round(self, units: range) -> _Round:
        own = Index(f"own{len(units)}", len(units))
        value = substitute(self._kernel.value, {self._kernel.unit: own + units.start})
        return _Round(units=units, own=own, value=unrolled(value, _MOST_UNROLLED_TERMS))

    @contextlib.contextmanager
    def _own(self, units: range) -> Iterator[Value]:
        with self._function.when(self._frame.thread < len(units)):
            yield self._frame.thread + units.start

    def emit(self, entry: Renderer) -> None:
        kernel, function = self._kernel, self._function
        for units in (x for carried in kernel.phases.carried for x in self._split(carried)):
            with self._own(units) as unit:
                first = entry.at([(kernel.unit, unit)]).value(self._state)
                function.store(first, self._shared, unit)
        self._frame.barrier()
        with function.when(entry.size(kernel.time.extent) > 0):
            self._steps(self._scope_of_a_thread(entry))
        self._give(entry, kernel.phases.carried, 0)
        self._frame.barrier()

    def _scope_of_a_thread(self, entry: Renderer) -> Renderer:
        """Its loads of the state go to shared memory. Idle threads load what the last one does."""
        thread, function = self._frame.thread, self._function
        owns = {x.own: len(x.units) for rounds in self._phases for x in rounds}
        scope = entry.at([(own, function.minimum(thread, x - 1)) for own, x in owns.items()])
        shared = function.offset(
            self._shared, FLOAT, scope.size(self._kernel.unit - self._state.at[0])
        )
        scope.buffers = {**scope.buffers, self._state.tensor: shared}
        return scope

    def _steps(self, scope: Renderer) -> None:
        kernel, function, time = self._kernel, self._function, self._kernel.time
        start = scope.at([(time, 0)])
        loads = self._loads_of_inputs(start)
        for weight in [x for x in loads if time not in x.indices][:_MOST_HELD_WEIGHTS]:
            scope.value(weight)
        varying = [x for x in loads if time in x.indices][:_MOST_LOADS_AHEAD]
        loaded = {load: function.variable(start.value(load)) for load in varying}
        carried, recorded = (
            sum(map(len, x)) for x in (kernel.phases.carried, kernel.phases.recorded)
        )
        with function.loop(0, scope.size(time.extent)) as step:
            now = scope.at([(time, step)])
            following = now.at([(time, now.size(sizes.minimum(time + 1, time.extent - 1)))])
            for load, variable in loaded.items():
                now.define(load, variable.get())
                variable.set(following.value(load))
            for rounds in self._phases:
                self._phase(now, rounds)
            self._give(now, kernel.phases.recorded, carried + time * recorded)

    def _loads_of_inputs(self, scope: Renderer) -> list[Load]:
        """Those that need nothing of the state."""
        return [
            load
            for load in loads_in(*(x.value for rounds in self._phases for x in rounds))
            if scope.binds(load)
            and not load.may_fault
            and self._state.tensor not in tensors_in(load)
        ]

    def _phase(self, now: Renderer, rounds: Sequence[_Round]) -> None:
        for part in rounds:
            with self._own(part.units) as unit:
                self._function.store(now.value(part.value), self._shared, unit)
        self._frame.barrier()

    def _give(self, scope: Renderer, results: Sequence[range], position: Size) -> None:
        for units in (x for result in results for x in self._split(result)):
            with self._own(units) as unit:
                place = scope.at(
                    [(self._kernel.position, scope.size(position) + self._frame.thread)]
                )
                place.store(self._kernel.target, self._function.load(FLOAT, self._shared, unit))
            position += len(units)
