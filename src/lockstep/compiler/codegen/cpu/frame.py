"""What every CPU kernel has: its signature, and its loop over tasks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from lockstep.compiler.codegen.built import PLACEHOLDER, Built, Source, named_source
from lockstep.compiler.codegen.cpu.accesses import VectorRenderer
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import I64, POINTER, Operand, Value
from lockstep.compiler.codegen.llvm.folds import unflatten
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.parameters import Template
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

NO_TASK = -1


class Frame:
    """A function `(arguments, first task, end of tasks, scratch, earlier)`, its arguments loaded.

    `earlier` is the last task of this launch that used the same scratch memory, or `NO_TASK`.
    `lanes` are the float32 elements in one of the target's registers.
    """

    def __init__(self, template: Template, target: CpuTarget) -> None:
        self._module = llvm.Module(rounds_to_bfloat16=target.has("avx512bf16"))
        self.target, self.lanes = target, lanes_of(target, DType.FLOAT32)
        self._kind = template.kernel.kind
        self.task_count: Size = 0
        function = self._module.function(PLACEHOLDER, llvm.VOID, [POINTER, I64, I64, POINTER, I64])
        arguments, self.first_task, self.end_task, self.scratch, self._earlier = function.arguments
        types = [POINTER] * len(template.buffers) + [I64] * len(template.sizes)
        values = [
            function.load(x, function.load(POINTER, arguments, i)) for i, x in enumerate(types)
        ]
        self.function = function
        self._is_first_task = function.variable(llvm.constant(llvm.I1, 1))
        scope = VectorRenderer.over(function, template, values)
        scope.target = target
        self.scope: Renderer = scope

    def tasks(self, extents: Sequence[Size]) -> contextlib.AbstractContextManager[list[Value]]:
        self.task_count = sizes.product(extents)
        return positions(self.scope, extents, self.first_task, self.end_task)

    @contextlib.contextmanager
    def tasks_over(
        self, axes: Sequence[Index], *counts: Size
    ) -> Iterator[tuple[Renderer, list[Value]]]:
        """Yields a scope at a point of the axes, and a number below each of the `counts`."""
        with self.tasks([*(axis.extent for axis in axes), *counts]) as indices:
            yield self.scope.at(zip(axes, indices, strict=False)), indices[len(axes) :]

    @contextlib.contextmanager
    def when_new(self, last_index: Value, length: Size) -> Iterator[None]:
        """Emits what a run of `length` tasks shares in scratch memory, unless that is there.

        A run often spans several calls, as the pool deals out small chunks.
        """
        function = self.function
        into_run = self._earlier - (self.first_task - last_index)
        joins_run = function.compare("uge", into_run, self.scope.size(length))
        starts_run = last_index.equals(0)
        with function.when(function.select(self._is_first_task.get(), joins_run, starts_run)):
            yield
        self._is_first_task.set(llvm.constant(llvm.I1, 0))

    def has_done_task(self, number: int) -> Value:
        """Asked in the task after it, whether the scratch memory is as that one has left it."""
        return (self.first_task <= number) | self._earlier.equals(number)

    def share(self, number: Value, shares: Size, items: Size, multiple: int) -> tuple[Value, Value]:
        """The start and the end of one share, when items are spread evenly in whole multiples."""
        function, size, ends = self.function, self.scope.size, []
        for step in (0, 1):
            groups = (number + step) * size(sizes.ceil_divide(items, multiple))
            ends.append(function.minimum(groups // size(shares) * multiple, size(items)))
        return ends[0], ends[1]

    def span(self, number: Value, length: int, axis: Index) -> tuple[Value, Value]:
        """The start and the end of one of the stretches of `length` that cover an axis."""
        if sizes.high(axis.extent) <= length:
            return self.scope.size(0), self.scope.size(axis.extent)
        start = number * length
        stop = self.function.minimum(start + length, self.scope.size(axis.extent))
        return start, stop

    def built(
        self, work: Size, scratch: Size = 0, *helpers: Source, chosen: Size = 1, shared: Size = 0
    ) -> Built:
        """The finished function, which has no tasks where `chosen` is 0."""
        source = named_source("host", self._kind, str(self._module))
        return Built(source, self.task_count * chosen, work, scratch, helpers, shared=shared)


@contextlib.contextmanager
def positions(
    scope: Renderer, extents: Sequence[Size], start: Value, stop: Value
) -> Iterator[list[Value]]:
    """Loops over row-major positions, yielding their indices. Only the first takes a division."""
    function = scope.function
    varying = [extent for extent in extents if extent != 1]
    limits = [scope.size(extent) for extent in varying]
    digits = [function.variable(index) for index in unflatten(scope, start, varying)]
    with function.loop(start, stop):
        indices = (digit.get() for digit in digits)
        yield [scope.size(0) if extent == 1 else next(indices) for extent in extents]
        carry: Operand = 1
        for digit, limit in zip(reversed(digits), reversed(limits), strict=True):
            following = digit.get() + carry
            wraps = following.equals(limit)
            digit.set(function.select(wraps, 0, following))
            carry = function.convert("zext", wraps, I64)
