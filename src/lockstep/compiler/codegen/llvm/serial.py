"""The work of one thread on one row of a scan, a scatter or a sort, on either device."""

from __future__ import annotations

from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Operand, Value
from lockstep.compiler.codegen.llvm.folds import Running, loop_nest
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.schedule.kernels import ScanKernel, SerialKernel, SortKernel, volume


def emit_row(scope: Renderer, kernel: SerialKernel) -> None:
    if isinstance(kernel, SortKernel):
        _Heap(scope, kernel).sort()
    elif isinstance(kernel, ScanKernel):
        running = Running(scope, kernel.operation, kernel.value.dtype, volume(kernel.steps), 1)
        with loop_nest(scope, kernel.steps) as step:
            running.include(step, kernel.value)
            step.store(kernel.target, running.result())
    else:
        # The element that an update reads may have been written by the one before it.
        with loop_nest(scope, kernel.steps) as step:
            step.store(kernel.target, step.value(kernel.value))


class _Heap:
    """Heapsort in the output row, which holds the best positions so far, the worst on top."""

    def __init__(self, scope: Renderer, kernel: SortKernel) -> None:
        self._scope, self._kernel, self._function = scope, kernel, scope.function

    def sort(self) -> None:
        function, scope = self._function, self._scope
        wanted = scope.size(self._kernel.steps[0].extent)
        with function.loop(0, wanted) as placed:
            # Filling from the back, every subtree below the new element is a heap already.
            rank = wanted - 1 - placed
            self._sink(rank, rank, wanted)
        with (
            function.loop(wanted, scope.size(self._kernel.position.extent)) as candidate,
            function.when(self._precedes(candidate, self._get(0))),
        ):
            self._sink(candidate, 0, wanted)
        with function.loop(1, wanted) as removed:
            end = wanted - removed
            last = self._get(end)
            self._set(end, self._get(0))
            self._sink(last, 0, end)

    def _sink(self, position: Value, start: Operand, end: Value) -> None:
        function = self._function
        hole = function.variable(start)
        with function.forever() as settled:
            left = hole.get() * 2 + 1
            function.leave_if(left >= end, settled)
            right = function.minimum(left + 1, end - 1)
            child = function.select(self._precedes(self._get(left), self._get(right)), right, left)
            function.leave_if(self._precedes(self._get(child), position), settled)
            self._set(hole.get(), self._get(child))
            hole.set(child)
        self._set(hole.get(), position)

    def _precedes(self, first: Value, second: Value) -> Value:
        function, kernel = self._function, self._kernel
        keys = [self._scope.at([(kernel.position, x)]).value(kernel.value) for x in (first, second)]
        smaller = function.compare("slt" if kernel.value.dtype.is_signed else "ult", *keys)
        return function.select(function.compare("eq", *keys), first < second, smaller)

    def _slot(self, rank: Operand) -> Value:
        return self._scope.at([(self._kernel.steps[0], rank)]).address(self._kernel.target)

    def _get(self, rank: Operand) -> Value:
        return self._function.load(llvm.I64, self._slot(rank))

    def _set(self, rank: Operand, position: Value) -> None:
        self._function.store(position, self._slot(rank))
