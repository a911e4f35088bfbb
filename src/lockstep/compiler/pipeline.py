"""From a model to a Program: lower, rewrite, schedule, generate code, compile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lockstep.compiler.codegen import support
from lockstep.compiler.codegen.assembly import Assembler
from lockstep.compiler.codegen.built import Built, Source
from lockstep.compiler.codegen.cpu import build_cpu_kernel
from lockstep.compiler.codegen.cpu.threads import thread_pool
from lockstep.compiler.codegen.cuda import build_cuda_kernel
from lockstep.compiler.codegen.cuda.launcher import cuda_launcher
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.toolchain import Progress, Toolchain
from lockstep.compiler.frontend.model import Model
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.primitives import Condition, Graph
from lockstep.compiler.ir.verify import verify_primitives
from lockstep.compiler.ops.lower import Lowered, lower_model
from lockstep.compiler.rewrite.driver import rewrite
from lockstep.compiler.schedule.parameters import Instance
from lockstep.errors import TensorCoresFailed
from lockstep.program.program import Program, ProgramInput
from lockstep.program.signature import dimension_symbol
from lockstep.program.target import CpuTarget, Options, Target


@dataclass(frozen=True)
class Compilation:
    """A Program, with what led to it."""

    program: Program
    graph: Graph
    sources: Mapping[str, Source]
    ledger: Ledger


def compile_model(
    model: Model,
    target: Target,
    options: Options,
    hints: Mapping[str, int],
    progress: Progress | None = None,
    ledger: Ledger | None = None,
) -> Compilation:
    """A caller's own `ledger` sees the decisions even of a compile that fails."""
    lowered, ledger = lower_variant(model, options, hints), ledger or Ledger(options)
    verify_primitives(lowered.graph.primitives, lowered.graph.inputs)
    ledger.wide = frozenset(i for i, x in enumerate(lowered.labels) if x in options.wide_nodes)
    warnings: list[str] = []
    while True:
        try:
            return _compile(model, lowered, target, options, progress, ledger, warnings)
        except TensorCoresFailed as failure:
            options = replace(options, generic_kernels=(*options.generic_kernels, *failure.causes))
            del ledger.applied[:], ledger.declined[:]
            ledger.spent_memory = 0


def lower_variant(model: Model, options: Options, hints: Mapping[str, int]) -> Lowered:
    """With the options' `fixed_extents` as constants, behind guards."""
    if not options.fixed_extents:
        return lower_model(model, hints)
    ports, guards = list(model.body.inputs), []
    for position, axis, extent in options.fixed_extents:
        port = ports[position]
        shape = tuple(extent if i == axis else x for i, x in enumerate(port.type.shape or ()))
        ports[position] = replace(port, type=replace(port.type, shape=shape))
        symbol = sizes.extent_symbol(dimension_symbol(position, axis))
        guards.append(Condition(ex.equal(symbol, extent), None, ()))
    lowered = lower_model(replace(model, body=replace(model.body, inputs=tuple(ports))), hints)
    graph = replace(lowered.graph, primitives=(*guards, *lowered.graph.primitives))
    return replace(lowered, graph=graph)


def _gpu_kernel(request: Request, options: Options) -> Sequence[Built]:
    built = build_cuda_kernel(request)
    if any(way.source.name in options.generic_kernels for way in built):
        return build_cuda_kernel(replace(request, target=replace(request.target, triton=None)))
    return built


def _compile(
    model: Model,
    lowered: Lowered,
    target: Target,
    options: Options,
    progress: Progress | None,
    ledger: Ledger,
    warnings: list[str],
) -> Compilation:
    """Adds to `warnings` before it raises `TensorCoresFailed`."""
    has_attention = isinstance(target, CpuTarget) or target.triton is not None
    # The generic form of attention is its spelled-out products and softmax.
    has_attention &= not any(name.startswith("attention") for name in options.generic_kernels)
    graph = rewrite(
        lowered.graph, ledger, [] if has_attention else ["attention", "masked_attention"]
    )

    host = target if isinstance(target, CpuTarget) else target.host
    launcher = thread_pool(host) if target is host else cuda_launcher()
    with Toolchain(target, host, lowered.labels, progress) as toolchain:

        def build(kernel: Instance, number: int, unaligned: tuple[Tensor, ...]) -> Sequence[Built]:
            with toolchain.blaming(kernel.origins):
                if isinstance(target, CpuTarget):
                    return build_cpu_kernel(kernel.template, target)
                precision = "fp32" if kernel.origins & ledger.wide else options.precision
                rank = options.tile_ranks[number] if number < len(options.tile_ranks) else 0
                request = Request(kernel.template, target, precision, unaligned, rank)
                return _gpu_kernel(request, options)

        toolchain.add(launcher)
        toolchain.add(support.repeater())
        assembler = Assembler(target, ledger, build, toolchain.add)
        inputs = [
            ProgramInput(assembler.number(x), x.dtype, x.rank) if x else None
            for x in lowered.inputs
        ]
        body = assembler.block(graph, {})
        weights = assembler.weights.finish()
        try:
            objects, gpu_functions = toolchain.finish()
        except TensorCoresFailed as failure:
            nodes = [node for name in failure.causes for node in toolchain.nodes_of(name)]
            warnings.append(failure.warning("compile", nodes))
            raise
    program = Program(
        model.signature,
        tuple(inputs),
        tuple(assembler.constants),
        body,
        lowered.strings,
        lowered.labels,
        tuple(assembler.fault_sites),
        objects,
        gpu_functions,
        weights,
        tuple(warnings),
    )
    return Compilation(program, graph, assembler.sources, ledger)
