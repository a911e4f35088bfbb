"""Gives each way to run a kernel its launch, and its slots in the segment's table."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lockstep.compiler.codegen.built import Built, Matrix
from lockstep.compiler.codegen.plan import Plan
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.costs import operations_of
from lockstep.compiler.schedule.parameters import Instance
from lockstep.program.abi import MatrixShape
from lockstep.program.steps import Launch


@dataclass(frozen=True)
class BuiltKernel:
    instance: Instance
    number: int
    ways: Sequence[Built]

    def scratch(self, plan: Plan) -> list[Size]:
        return [plan.size_in(self.instance, way.scratch) for way in self.ways if way.scratch != 0]

    def shared(self, plan: Plan) -> list[Size]:
        return [plan.size_in(self.instance, way.shared) for way in self.ways if way.shared != 0]


@dataclass(frozen=True)
class Launches:
    """Makes a segment's launches. `slots` hold the addresses of the buffers, which have `nbytes`.

    After its buffers and sizes, a GPU kernel takes its scratch memory, and whether it follows.
    """

    plan: Plan
    slots: Mapping[Tensor, int]
    nbytes: Mapping[Tensor, Size]
    is_for_gpu: bool

    def of(self, groups: Sequence[Sequence[BuiltKernel]]) -> list[Launch]:
        if not self.is_for_gpu:
            kernels = list(itertools.chain(*groups))
            for nbytes in dict.fromkeys(x for kernel in kernels for x in kernel.scratch(self.plan)):
                self.plan.need_scratch(nbytes)
            nbytes_shared = [x for kernel in kernels for x in kernel.shared(self.plan)]
            shared = [self.plan.bin_slot(nbytes_shared)] if nbytes_shared else []
            return [
                launch
                for kernel in kernels
                for launch in self._launches(kernel, *(shared if kernel.shared(self.plan) else ()))
            ]
        # Kernels that run at once differ in their places within a group.
        scratch = [
            self.plan.bin_slot([nbytes for x in kernels if x for nbytes in x.scratch(self.plan)])
            for kernels in itertools.zip_longest(*groups)
        ]
        return [
            replace(launch, group=number, follows=place > 0)
            for number, group in enumerate(groups)
            for place, kernel in enumerate(group)
            for launch in self._launches(kernel, scratch[place], self.plan.size_slot(min(place, 1)))
        ]

    def _launches(self, built: BuiltKernel, *more_arguments: int) -> list[Launch]:
        kernel, slot_of = built.instance, self.plan.size_slot
        own = *[self.slots[x] for x in kernel.buffers], *map(slot_of, kernel.sizes)
        effort, copies = self._effort(kernel), None
        if kernel.copies is not None:
            copies = self.slots[kernel.copies], self.slots[kernel.output]
        return [
            Launch(
                built.number,
                kernel.template.kernel.kind,
                tuple(sorted(kernel.origins)),
                way.source.name,
                (*own, *more_arguments, *self._last_arguments(kernel, way)),
                slot_of(self.plan.size_in(kernel, way.count) * kernel.chosen),
                slot_of(self.plan.size_in(kernel, way.work)),
                effort,
                matrices=tuple(self._matrix(kernel, matrix) for matrix in way.matrices),
                copies=copies,
            )
            for way in built.ways
        ]

    def _last_arguments(self, kernel: Instance, way: Built) -> list[int]:
        own = way.planned if way.pass_number is None else (way.pass_number, *way.planned)
        return [self.plan.size_slot(self.plan.size_in(kernel, size)) for size in own]

    def _effort(self, kernel: Instance) -> tuple[int, ...]:
        counts = [self.nbytes[buffer] for buffer in kernel.buffers]
        fixed = sum(count for count in counts if isinstance(count, int))
        varying = [count for count in counts if not isinstance(count, int)]
        operations = kernel.size_of(operations_of(kernel.template.kernel))
        return tuple(map(self.plan.size_slot, (operations, fixed, *varying)))

    def _matrix(self, kernel: Instance, matrix: Matrix) -> tuple[int, int]:
        shape = {
            MatrixShape.COLUMNS: matrix.columns,
            MatrixShape.ROWS: matrix.rows,
            MatrixShape.ROW_BYTES: matrix.stride * matrix.buffer.dtype.itemsize,
            MatrixShape.ROW_STRIDE: matrix.stride,
            MatrixShape.COLUMN_STRIDE: 1,
        }
        buffer = kernel.buffers[kernel.template.buffers.index(matrix.buffer)]
        values = [kernel.size_of(shape[field]) for field in MatrixShape]
        return self.slots[buffer], self.plan.slots_in_a_row(values)
