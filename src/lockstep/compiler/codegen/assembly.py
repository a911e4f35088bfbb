"""Turns a graph into the steps of a Program, collecting the sources and weights that they need."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from lockstep.compiler.codegen.built import Built, Source
from lockstep.compiler.codegen.launches import BuiltKernel, Launches
from lockstep.compiler.codegen.plan import Plan
from lockstep.compiler.codegen.suppression import suppressor
from lockstep.compiler.codegen.weights import Weights
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.sizes import Size, Symbol
from lockstep.compiler.ir.traversal import postorder, values_in
from lockstep.compiler.schedule.parameters import Instance
from lockstep.compiler.schedule.scheduler import Schedule, schedule_segment
from lockstep.compiler.schedule.segments import Cut, Floating, split_at_barriers, tensors_read
from lockstep.program import steps
from lockstep.program.program import Constant
from lockstep.program.target import CudaTarget, Target

# It is told the kernel's number, and which buffers of its template may be unaligned.
KernelBuilder = Callable[[Instance, int, tuple[Tensor, ...]], Sequence[Built]]

_NATIVE_HELPERS = {"non_max_suppression": suppressor}


class Assembler:
    """Each new source is passed to `submit` as soon as it exists, with its kernel's nodes."""

    def __init__(
        self,
        target: Target,
        ledger: Ledger,
        build: KernelBuilder,
        submit: Callable[[Source, Iterable[int]], None],
    ) -> None:
        self._target, self._ledger, self._build, self._submit = target, ledger, build, submit
        self._numbers: dict[Tensor, int] = {}
        self._kernel_numbers = itertools.count()
        self.weights = Weights()
        self.sources: dict[str, Source] = {}
        self.constants: list[Constant] = []
        self.fault_sites: dict[str, None] = {}

    def number(self, tensor: Tensor) -> int:
        """The name of a tensor among the steps."""
        if tensor not in self._numbers:
            self._numbers[tensor] = len(self._numbers)
            if tensor.data is not None:
                offset = self.weights.add(tensor.data, tensor.dtype)
                self.constants.append(
                    Constant(self._numbers[tensor], tensor.dtype, tensor.data.shape, offset)
                )
        return self._numbers[tensor]

    def _all(self, tensors: Iterable[Tensor]) -> tuple[int, ...]:
        return tuple(map(self.number, tensors))

    def block(
        self, graph: prim.Graph, outer: Floating, stacked: Collection[Tensor] = ()
    ) -> steps.Block:
        """`stacked` outputs are written into the middle of a loop's stack, at any alignment."""
        parts = split_at_barriers(graph, outer)
        made = [part.barrier.outputs if isinstance(part, Cut) else part.outputs for part in parts]
        last_use = {x: i for i, part in enumerate(parts) for x in (*made[i], *tensors_read(part))}
        released: list[list[Tensor]] = [[] for _ in parts]
        for tensor in dict.fromkeys(itertools.chain(*made)):
            if tensor not in graph.outputs:
                released[last_use[tensor]].append(tensor)
        built = [
            self._barrier(x) if isinstance(x, Cut) else self._segment(x, stacked) for x in parts
        ]
        return steps.Block(tuple(built), tuple(map(self._all, released)), self._all(graph.outputs))

    # Segments

    def _segment(self, graph: prim.Graph, stacked: Collection[Tensor]) -> steps.Segment:
        schedule, plan = schedule_segment(graph, self._target, self._ledger), Plan()
        for condition in schedule.conditions:
            plan.require(condition)
        for step in graph.primitives:
            for tensor in step.outputs:
                plan.require_countable(tensor.shape, min(step.origins, default=None))
        addresses = {tensor: plan.new_slot() for tensor in (*graph.inputs, *graph.outputs)}
        slots = self._buffer_slots(schedule, plan, addresses)
        nbytes = schedule.nbytes()
        launches = Launches(plan, slots, nbytes, isinstance(self._target, CudaTarget))
        unaligned = {buffer for buffer, x in schedule.boundary.items() if x in stacked}
        records = launches.of([self._built(group, unaligned) for group in schedule.groups])
        outputs = [
            steps.SegmentOutput(
                self.number(x), x.dtype, addresses[x], tuple(map(plan.size_slot, x.shape))
            )
            for x in graph.outputs
        ]
        buffers = _buffers_written(schedule, plan, nbytes)
        sites = [symbol.name for symbol in plan.symbols if isinstance(symbol, sizes.FaultSite)]
        self.fault_sites.update(dict.fromkeys(sites))
        return steps.Segment(
            self._keep(plan.finish()),
            plan.slot_count,
            tuple((symbol.name, slot) for symbol, slot in plan.symbols.items()),
            tuple((self.number(tensor), addresses[tensor]) for tensor in graph.inputs),
            tuple(outputs),
            tuple(plan.checks),
            tuple(records),
            bool(sites),
            buffers,
        )

    def _buffer_slots(
        self, schedule: Schedule, plan: Plan, addresses: Mapping[Tensor, int]
    ) -> dict[Tensor, int]:
        slots = {buffer: addresses[tensor] for buffer, tensor in schedule.boundary.items()}
        for buffer, values in schedule.constants.items():
            slots[buffer] = plan.weights_slot(self.weights.add(values, buffer.dtype))
        for members in schedule.bins:
            slots |= dict.fromkeys(members, plan.bin_slot(list(members.values())))
        return slots

    def _built(self, group: Sequence[Instance], unaligned: Collection[Tensor]) -> list[BuiltKernel]:
        built = []
        for kernel, number in zip(group, self._kernel_numbers, strict=False):
            pairs = zip(kernel.template.buffers, kernel.buffers, strict=True)
            ways = self._build(
                kernel, number, tuple(x for x, buffer in pairs if buffer in unaligned)
            )
            for source in (x for way in ways for x in (*way.helpers, way.source)):
                self._keep(source, sorted(kernel.origins))
            built.append(BuiltKernel(kernel, number, ways))
        return built

    def _keep(self, source: Source, origins: Iterable[int] = ()) -> str:
        if source.name not in self.sources:
            self.sources[source.name] = source
            self._submit(source, origins)
        return source.name

    # Steps on the host

    def _barrier(self, cut: Cut) -> steps.Step:
        step, origin = cut.barrier, min(cut.barrier.origins)
        results = self._results(step.results, step.binds)
        match step:
            case prim.ReadBack():
                return steps.ReadBack(
                    origin, self.number(step.source), tuple(x.name for x in step.symbols)
                )
            case prim.Host():
                arguments, helper = self._all(step.arguments), _NATIVE_HELPERS.get(step.function)
                native = None if helper is None else self._keep(helper(), step.origins)
                return steps.HostCall(
                    origin, step.function, arguments, step.attributes, results, native
                )
            case prim.If():
                first, second = (self.block(branch, cut.floating) for branch in step.branches)
                return steps.Branch(origin, self.number(step.condition), (first, second), results)
        assert isinstance(step, prim.Loop)
        body = _with_own_outputs(step.body)
        stack_count = len(step.results) - len(step.initial)
        block = self.block(body, cut.floating, body.outputs[len(body.outputs) - stack_count :])
        return steps.Repeat(
            origin,
            self.number(step.trips),
            self.number(step.condition) if step.condition else None,
            self._all(step.initial),
            step.iteration.name,
            self._results(body.inputs, step.varying),
            block,
            self.block(_empty_stacks(step), {}),
            results,
            _is_uniform(step, block),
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
    schedule: Schedule, plan: Plan, nbytes: Mapping[Tensor, Size]
) -> tuple[tuple[int, int], ...]:
    """For each count of bytes, the first node that writes so many, and the count's slot."""
    writers: dict[Size, int] = {}
    for kernel in schedule.kernels:
        if kernel.origins:
            writers.setdefault(nbytes[kernel.output], max(kernel.origins))
    return tuple((origin, plan.size_slot(size)) for size, origin in writers.items())


def _with_own_outputs(body: prim.Graph) -> prim.Graph:
    """Gives each output a buffer of its own, which the next iteration cannot overwrite."""
    copies, outputs = [], []
    computed = {step.output for step in body.primitives if isinstance(step, prim.Compute)}
    for position, tensor in enumerate(body.outputs):
        if tensor not in computed or tensor in outputs:
            element = tensor[sizes.loop_indices(tensor.shape)]
            tensor = Tensor(f"{tensor}.output{position}", tensor.dtype, tensor.shape)
            copies.append(prim.Map(tensor, element))
        outputs.append(tensor)
    return dataclasses.replace(body, primitives=(*body.primitives, *copies), outputs=tuple(outputs))


def _empty_stacks(loop: prim.Loop) -> prim.Graph:
    maps = []
    for stack in loop.results[len(loop.initial) :]:
        shape = (0, *[0 if extent in loop.binds else extent for extent in stack.shape[1:]])
        maps.append(
            prim.Map(Tensor(f"{stack}.empty", stack.dtype, shape), ex.const(0, stack.dtype))
        )
    return prim.Graph((), tuple(maps), tuple(step.output for step in maps))


def _is_uniform(loop: prim.Loop, block: steps.Block) -> bool:
    if loop.varying or [type(step) for step in block.steps] != [steps.Segment]:
        return False
    extents = [n for step in loop.body.primitives for x in step.outputs for n in x.shape]
    own_sizes = [size for node in postorder(values_in(extents)) for size in node.sizes]
    return not any(loop.iteration in sizes.leaves_of(size) for size in own_sizes)
