"""Code generation for a whole schedule: the steps of a Program, with their sources and weights."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from lockstep.compiler.codegen.built import Built, Source
from lockstep.compiler.codegen.cpu import build_cpu_kernel
from lockstep.compiler.codegen.cuda import build_cuda_kernel
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.launches import BuiltKernel, Launches
from lockstep.compiler.codegen.plan import Plan
from lockstep.compiler.codegen.runtime import support
from lockstep.compiler.codegen.runtime.launcher import cuda_launcher
from lockstep.compiler.codegen.runtime.texts import text_functions
from lockstep.compiler.codegen.runtime.threads import thread_pool
from lockstep.compiler.codegen.toolchain import Toolchain
from lockstep.compiler.codegen.weights import Weights
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size, Symbol
from lockstep.compiler.ir.traversal import values_in
from lockstep.compiler.lowering.assumptions import symbols_in
from lockstep.compiler.schedule.parameters import Instance
from lockstep.compiler.schedule.steps import HostStep, Schedule, Segment
from lockstep.dtypes import DType
from lockstep.program import steps
from lockstep.program.program import Constant
from lockstep.program.target import CpuTarget, CudaTarget, Options, Target


class Assembler:
    """Turns a schedule into a Program's steps, and collects their sources, weights and constants.

    The `toolchain` gets each source as soon as it exists, and compiles it meanwhile.
    """

    def __init__(self, target: Target, options: Options, toolchain: Toolchain) -> None:
        self._target, self._options, self._toolchain = target, options, toolchain
        self._numbers: dict[Tensor, int] = {}
        self._kernel_numbers = itertools.count()
        self.weights = Weights()
        self.sources: dict[str, Source] = {}
        self.constants: list[Constant] = []
        self.fault_sites: dict[str, None] = {}
        toolchain.add(thread_pool(target) if isinstance(target, CpuTarget) else cuda_launcher())
        toolchain.add(support.repeater())

    def number(self, tensor: Tensor) -> int:
        """The name of a tensor among the steps."""
        if tensor not in self._numbers:
            self._numbers[tensor] = len(self._numbers)
            if tensor.dtype is DType.STRING:
                self._keep(text_functions())
            if tensor.data is not None:
                piece, offset = self.weights.add(tensor.data, tensor.dtype)
                self.constants.append(
                    Constant(self._numbers[tensor], tensor.dtype, tensor.data.shape, piece, offset)
                )
        return self._numbers[tensor]

    def _all(self, tensors: Iterable[Tensor]) -> tuple[int, ...]:
        return tuple(map(self.number, tensors))

    def block(self, schedule: Schedule) -> steps.Block:
        built = [
            self._segment(x) if isinstance(x, Segment) else self._host_step(x)
            for x in schedule.steps
        ]
        released = tuple(map(self._all, schedule.released))
        return steps.Block(tuple(built), released, self._all(schedule.outputs))

    # Segments

    def _segment(self, segment: Segment) -> steps.Segment:
        graph, plan = segment.graph, Plan()
        for step in graph.primitives:
            if isinstance(step, prim.Condition):
                plan.require(step)
        for step in graph.primitives:
            for tensor in step.outputs:
                plan.require_countable(tensor.shape, min(step.origins, default=None))
        addresses = {tensor: plan.new_slot() for tensor in (*graph.inputs, *graph.outputs)}
        slots = self._buffer_slots(segment, plan, addresses)
        nbytes = segment.nbytes()
        launches = Launches(plan, slots, nbytes, isinstance(self._target, CudaTarget))
        records = launches.of([list(map(self._built, group)) for group in segment.groups])
        updated = segment.overwritable()
        outputs = [
            steps.SegmentOutput(
                value=self.number(x),
                dtype=x.dtype,
                address=addresses[x],
                shape=tuple(map(plan.size_slot, x.shape)),
                updates=self.number(updated[x]) if x in updated else None,
                takes_over=updated.get(x) in segment.disposable and updated[x].size == x.size,
            )
            for x in graph.outputs
        ]
        buffers = _buffers_written(segment, plan, nbytes)
        sites = [symbol.name for symbol in plan.symbols if isinstance(symbol, sizes.FaultSite)]
        self.fault_sites.update(dict.fromkeys(sites))
        return steps.Segment(
            plan=self._keep(plan.finish()),
            slots=plan.slot_count,
            symbols=tuple((symbol.name, slot) for symbol, slot in plan.symbols.items()),
            inputs=tuple((self.number(tensor), addresses[tensor]) for tensor in graph.inputs),
            outputs=tuple(outputs),
            weights=tuple(plan.weights),
            checks=tuple(plan.checks),
            launches=tuple(records),
            buffers=buffers,
        )

    def _buffer_slots(
        self, segment: Segment, plan: Plan, addresses: Mapping[Tensor, int]
    ) -> dict[Tensor, int]:
        slots = {buffer: addresses[tensor] for buffer, tensor in segment.boundary.items()}
        for buffer, values in segment.constants.items():
            slots[buffer] = plan.weights_slot(*self.weights.add(values, buffer.dtype))
        for members in segment.bins:
            slots |= dict.fromkeys(members, plan.bin_slot(list(members.values())))
        return slots

    def _built(self, kernel: Instance) -> BuiltKernel:
        number, ranks = next(self._kernel_numbers), self._options.tile_ranks
        ways: Sequence[Built]
        with self._toolchain.blaming(kernel.origins):
            if isinstance(self._target, CpuTarget):
                ways = build_cpu_kernel(kernel.template, self._target)
            else:
                rank = ranks[number] if number < len(ranks) else 0
                request = Request(kernel.template, self._target, rank)
                ways = build_cuda_kernel(request, self._options.generic_kernels)
        for source in (x for way in ways for x in (*way.helpers, way.source)):
            self._keep(source, sorted(kernel.origins))
        return BuiltKernel(kernel, number, ways)

    def _keep(self, source: Source, origins: Iterable[int] = ()) -> str:
        if source.name not in self.sources:
            self.sources[source.name] = source
            self._toolchain.add(source, origins)
        return source.name

    # Steps on the host

    def _host_step(self, host_step: HostStep) -> steps.Step:
        step, origin = host_step.barrier, min(host_step.barrier.origins)
        results = self._results(step.results, step.binds)
        match step:
            case prim.ReadBack():
                return steps.ReadBack(
                    origin, self.number(step.source), tuple(x.name for x in step.symbols)
                )
            case prim.Host():
                return steps.HostCall(
                    origin=origin,
                    function=step.function,
                    arguments=self._all(step.arguments),
                    attributes=step.attributes,
                    results=results,
                )
            case prim.If():
                first, second = map(self.block, host_step.blocks)
                return steps.Branch(origin, self.number(step.condition), (first, second), results)
        assert isinstance(step, prim.Loop)
        block = self.block(host_step.blocks[0])
        return steps.Repeat(
            origin=origin,
            trips=self.number(step.trips),
            condition=self.number(step.condition) if step.condition else None,
            initial=self._all(step.initial),
            iteration=step.iteration.name,
            carried=self._results(step.body.inputs, step.varying),
            body=block,
            empty_stacks=self.block(host_step.blocks[1]),
            results=results,
            is_uniform=_is_uniform(step, block),
        )

    def _results(
        self, tensors: Iterable[Tensor], binds: Collection[Symbol]
    ) -> tuple[steps.Result, ...]:
        def extent(size: Size) -> int | str | None:
            if isinstance(size, Symbol) and size in binds:
                return size.name
            return size if isinstance(size, int) else None

        return tuple(
            steps.Result(self.number(x), x.dtype, tuple(map(extent, x.shape))) for x in tensors
        )


def _buffers_written(
    segment: Segment, plan: Plan, nbytes: Mapping[Tensor, Size]
) -> tuple[tuple[int, int], ...]:
    """For each count of bytes, the first node that writes so many, and the count's slot."""
    writers: dict[Size, int] = {}
    for kernel in segment.kernels:
        if kernel.origins:
            writers.setdefault(nbytes[kernel.output], max(kernel.origins))
    return tuple((origin, plan.size_slot(size)) for size, origin in writers.items())


def _is_uniform(loop: prim.Loop, block: steps.Block) -> bool:
    if loop.varying or [type(step) for step in block.steps] != [steps.Segment]:
        return False
    extents = [n for step in loop.body.primitives for x in step.outputs for n in x.shape]
    return loop.iteration not in symbols_in(*values_in(extents))
