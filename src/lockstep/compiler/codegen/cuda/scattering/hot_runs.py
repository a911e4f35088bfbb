"""Finds by a sample where neighbouring targets are hot together, as in a row of padding.

Dealt as one run, they would leave one block with all their updates. So they are dealt singly.
"""

from __future__ import annotations

import functools
import operator

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.scattering.partitioning import (
    HEADER_BYTES,
    Dealing,
    Layout,
    Updates,
)
from lockstep.compiler.codegen.cuda.spreading import load_ahead
from lockstep.compiler.codegen.llvm.builder import I32, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import volume

_THREADS, _SAMPLES, _CELLS, _PRIME = 1024, 2048, 8192, 8191
# A cell rarely gets more samples by chance. Many hot runs keep many blocks busy as they are.
_HOT, _MANY_RUNS, _HOT_AMONG_MANY = 5, 48, 48
# Its multiples spread evenly over 32 bits, and keep in step with no row's length.
_GOLDEN_RATIO = 0x9E3779B9


def sample_runs(request: Request, layout: Layout, updates: Updates, chosen: Size) -> list[Built]:
    """A pass that leaves the flags of the hot laps in the layout's header."""
    chosen = sizes.if_nonempty(chosen, sizes.minimum(layout.run_bits, volume(layout.axes)))
    if chosen == 0:
        return []
    frame = Frame(request, _THREADS, is_pass=True)
    function, zero = frame.function, frame.function.constant(I32, 0)
    dealing = Dealing(frame.word(layout.buckets), frame.word(layout.run_bits), hot_laps=zero)
    points = [_sample(frame, layout, frame.thread + x) for x in range(0, _SAMPLES, _THREADS)]
    load_ahead(points, updates.target)
    targets = [function.low_word(point.value(updates.target)) for point in points]
    with function.when(frame.thread.equals(0)):
        function.store(zero, frame.scratch)
    are_applied = [point.value(updates.is_applied) for point in points]
    counts = _count(frame, [target >> dealing.run_bits for target in targets], are_applied)
    # Only one thread for each run sees a certain count.
    found = functools.reduce(operator.or_, (count.equals(_HOT) for count in counts))
    least = function.select(frame.count_threads(found) > _MANY_RUNS, zero + _HOT_AMONG_MANY, _HOT)
    for target, count in zip(targets, counts, strict=True):
        with function.when(count.equals(least)):
            atomic(function, "or", frame.scratch, dealing.flag_of_the_lap(target))
    return [frame.built(chosen, scratch=HEADER_BYTES)]


def _sample(frame: Frame, layout: Layout, number: Value) -> Renderer:
    fraction = number * _GOLDEN_RATIO % (1 << I32.bits)
    position = fraction * frame.scope.size(volume(layout.axes)) >> I32.bits
    return at_position(frame.scope, layout.axes, frame.function.low_word(position))


def _count(frame: Frame, keys: list[Value], are_counted: list[Value]) -> list[Value]:
    """For each key, about how many equal ones were counted before it. It has a barrier."""
    function, table, each = frame.function, frame.shared(I32, _CELLS), _CELLS // _THREADS
    zeros = function.constant(I32.times(each), 0)
    function.store(zeros, table, frame.thread * each, aligned=4)
    frame.barrier()
    cells = [function.offset(table, I32, key % _PRIME) for key in keys]
    ones = [function.convert("zext", is_counted, I32) for is_counted in are_counted]
    return [atomic(function, "add", cell, one) for cell, one in zip(cells, ones, strict=True)]
