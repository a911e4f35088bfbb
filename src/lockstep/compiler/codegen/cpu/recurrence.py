"""Linear attention. A task takes some columns of one head's state, which stay in the L1 cache."""

from __future__ import annotations

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cpu.frame import Frame
from lockstep.compiler.codegen.cpu.vectors import tail_mask
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import FLOAT, Value
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.kernels import RecurrenceKernel, volume

# Each is a chain of multiply-adds, and they hide each other's latency.
_REGISTERS = 4


def build_recurrence(frame: Frame, kernel: RecurrenceKernel) -> Built:
    function, columns, depth = frame.function, kernel.column.extent, kernel.depth.extent
    lanes = frame.lanes * (_REGISTERS if sizes.high(columns) > 2 * frame.lanes else 1)
    with frame.tasks_over(kernel.heads, sizes.ceil_divide(columns, lanes)) as (scope, [piece]):
        first, mask = piece * lanes, None
        if sizes.modulo(columns, lanes) != 0:
            mask = tail_mask(scope, first, scope.size(columns), lanes)
        scope = scope.across(Lanes(kernel.column, first, lanes, mask))
        with function.loop(0, scope.size(depth)) as row:
            initial = scope.at([(kernel.depth, row)]).vector(kernel.value)
            function.store(initial, frame.scratch, row * lanes)
        with function.loop(0, scope.size(kernel.token.extent)) as token:
            _advance(scope.at([(kernel.token, token)]), kernel, frame.scratch, token)
        with function.loop(0, scope.size(depth)) as row:
            final = function.load(FLOAT.times(lanes), frame.scratch, row * lanes)
            scope.at([(kernel.row, row)]).store(kernel.target, final)
    work = volume(kernel.heads) * (kernel.token.extent + 2) * depth * columns // 2
    return frame.built(work, 4 * depth * lanes)


def _advance(scope: Renderer, kernel: RecurrenceKernel, state: Value, token: Value) -> None:
    function, lanes, depth = scope.function, scope.width(), scope.size(kernel.depth.extent)
    zero, count = llvm.constant(FLOAT.times(lanes), 0), sizes.high(kernel.reader.extent)

    def decayed(step: Renderer, row: Value) -> Value:
        return function.load(zero.type, state, row * lanes) * step.vector(kernel.decay)

    for root in (kernel.decay, kernel.key, kernel.query):
        scope.hoist(root)
    update = scope.vector(kernel.update)
    if kernel.rate is not None:
        recalled = function.variable(zero)
        with function.loop(0, depth) as row:
            step = scope.at([(kernel.depth, row)])
            key = step.vector(kernel.key)
            recalled.set(function.multiply_add(key, decayed(step, row), recalled.get()))
        update = (update - recalled.get()) * scope.vector(kernel.rate)
    results = [function.variable(zero) for _ in range(count)]
    with function.loop(0, depth) as row:
        step = scope.at([(kernel.depth, row)])
        after = function.multiply_add(step.vector(kernel.key), update, decayed(step, row))
        function.store(after, state, row * lanes)
        for reader, result in enumerate(results):
            query = step.at([(kernel.reader, reader)]).vector(kernel.query)
            result.set(function.multiply_add(query, after, result.get()))
    for reader, result in enumerate(results):
        scope.at([(kernel.row, depth + token * count + reader)]).store(kernel.target, result.get())
