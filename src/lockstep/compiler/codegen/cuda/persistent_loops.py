"""A whole loop as one kernel. A block keeps an entry's state in shared memory through all steps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.builder import FLOAT, Value
from lockstep.compiler.codegen.llvm.folds import at_position, fold_in_each_lane
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import TRUE, Expr, Load
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import loads_in, substitute
from lockstep.compiler.schedule.kernels import PersistentKernel, volume

_MOST_THREADS, _MOST_UNROLLED_TERMS = 512, 128
_STEPS_AHEAD, _REGISTERS = 2, 128


def build_persistent(request: Request, kernel: PersistentKernel) -> Built:
    phases, width = kernel.phases, sizes.high(kernel.unit.extent)
    ranges = list(itertools.pairwise([0, *phases.ends]))
    widest = max(stop - start for start, stop in ranges)
    frame = Frame(request, min(-(-widest // WARP) * WARP, _MOST_THREADS))
    function, state = frame.function, frame.shared(FLOAT, width)
    first_result = width - phases.carried - phases.recorded
    function.allow_registers(_REGISTERS)
    frame.scope.fold = functools.partial(fold_in_each_lane, most_unrolled=_MOST_UNROLLED_TERMS)

    @contextmanager
    def units(start: int, count: int) -> Iterator[Value]:
        with (
            function.loop(0, count, frame.threads) as first,
            function.when(frame.thread < count - first),
        ):
            yield first + frame.thread + start

    def give(entry: Renderer, position: Value, unit: Value) -> None:
        result = entry.at([(kernel.position, position)])
        result.store(kernel.target, function.load(FLOAT, state, unit))

    with frame.pieces(volume(kernel.entries)) as piece:
        entry = at_position(frame.scope, kernel.entries, piece)
        with units(first_result, phases.carried) as unit:
            function.store(entry.at([(kernel.unit, unit)]).value(kernel.state), state, unit)
        frame.barrier()
        with function.loop(0, entry.size(kernel.time.extent)) as time:
            now = _reading_from(entry, kernel, state).at([(kernel.time, time)])
            for start, stop in ranges:
                own = Index("own", stop - start)
                value = substitute(kernel.value, {kernel.unit: own + start})
                with units(0, stop - start) as number:
                    point = now.at([(own, number)])
                    _prefetch(point, kernel, value)
                    function.store(point.value(value), state, number + start)
                # No result reads another.
                if not first_result < stop < width:
                    frame.barrier()
            with units(first_result + phases.carried, phases.recorded) as unit:
                give(entry, time * phases.recorded + unit - first_result, unit)
        with units(first_result, phases.carried) as unit:
            give(entry, unit - first_result, unit)
        frame.barrier()
    return frame.built(volume(kernel.entries), spreads=True)


def _prefetch(point: Renderer, kernel: PersistentKernel, value: Expr) -> None:
    """What a later step reads, as nothing else hides the wait for it."""
    later = point.size(sizes.minimum(kernel.time + _STEPS_AHEAD, kernel.time.extent - 1))
    for load in loads_in(value):
        if (
            kernel.time in load.indices
            and point.binds(load)
            and load.guard is TRUE
            and not load.computed
        ):
            address = point.at([(kernel.time, later)]).address(load)
            point.function.assembly("prefetch.L1 [$0];", "l", address)


def _reading_from(entry: Renderer, kernel: PersistentKernel, shared: Value) -> Renderer:
    """A scope whose loads of this entry's state go to shared memory."""
    assert isinstance(kernel.state, Load)
    scope, start = entry.at([]), entry.size(kernel.unit - kernel.state.at[0])
    scope.buffers = {
        **scope.buffers,
        kernel.state.tensor: entry.function.offset(shared, FLOAT, start),
    }
    return scope
