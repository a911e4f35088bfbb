"""From a model to a Program: lower, rewrite, schedule, generate code, compile."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from lockstep.compiler.codegen.assembly import Assembler
from lockstep.compiler.codegen.built import Source
from lockstep.compiler.codegen.toolchain import Toolchain
from lockstep.compiler.frontend.model import Model
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.primitives import Condition, Graph
from lockstep.compiler.ir.verify import verify_primitives
from lockstep.compiler.lowering.inference import inferred_signature
from lockstep.compiler.lowering.walk import Lowered, lower_model
from lockstep.compiler.rewrite.driver import rewrite
from lockstep.compiler.schedule.context import Context
from lockstep.compiler.schedule.cuda.scales import share_scales
from lockstep.compiler.schedule.scheduler import schedule_graph
from lockstep.compiler.schedule.steps import Schedule
from lockstep.compiler.schedule.unrolled import share_templates
from lockstep.compiler.text_models import stays_on_the_host
from lockstep.errors import TensorCoresFailed
from lockstep.program.program import Program, ProgramInput, Recipe
from lockstep.program.signature import Signature, dimension_symbol
from lockstep.program.target import CpuTarget, Options, Progress, Target

_ALLOCATIONS_FOR_A_COLLECTION = 100_000


@dataclass(frozen=True)
class Compilation:
    """A Program, with what led to it."""

    program: Program
    graph: Graph
    schedule: Schedule
    sources: Mapping[str, Source]
    ledger: Ledger


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Makes garbage collections rare. They took a fifth of a compile, and freed little."""
    usual = gc.get_threshold()
    if is_raised := 0 < usual[0] < _ALLOCATIONS_FOR_A_COLLECTION:
        gc.set_threshold(_ALLOCATIONS_FOR_A_COLLECTION)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(*usual)


@_collecting_rarely()
def compile_model(
    model: Model,
    target: Target,
    options: Options,
    hints: Mapping[str, int],
    progress: Progress | None = None,
    ledger: Ledger | None = None,
) -> Compilation:
    """Compiles one variant. A caller's own `ledger` sees the decisions even if that fails."""
    ledger = ledger or Ledger(options.disabled, options.limit if options.optimize else 0)
    lowered = lower_variant(model, options, hints)
    verify_primitives(lowered.graph.primitives, lowered.graph.inputs)
    if not isinstance(target, CpuTarget) and stays_on_the_host(lowered.graph, ledger):
        target, options = target.host, replace(options, precision="fp32")
    signature = functools.cache(lambda: inferred_signature(model, lowered, hints))
    recipe = Recipe(tuple(sorted(hints.items())), options.fixed_extents, lowered.user_needs)
    while True:
        try:
            return _compile(signature, recipe, lowered, target, options, progress, ledger)
        except TensorCoresFailed as failure:
            options = replace(options, generic_kernels=(*options.generic_kernels, *failure.causes))
            del ledger.applied[:], ledger.declined[:]


def lower_variant(model: Model, options: Options, hints: Mapping[str, int]) -> Lowered:
    """Lowers a model with the options' `fixed_extents` as constants, behind guards."""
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


def _compile(
    infer_signature: Callable[[], Signature],
    recipe: Recipe,
    lowered: Lowered,
    target: Target,
    options: Options,
    progress: Progress | None,
    ledger: Ledger,
) -> Compilation:
    """One attempt. It leaves a warning in the ledger before it raises `TensorCoresFailed`."""
    has_attention = isinstance(target, CpuTarget) or target.triton is not None
    # The generic form of attention is its spelled-out products and softmax.
    has_attention &= not any(name.startswith("attention") for name in options.generic_kernels)
    unwanted = [] if has_attention else ["attention", "masked_attention"]
    unwanted += ["wide_scores"] if has_attention or options.precision != "fp32" else []
    graph = rewrite(lowered.graph, ledger, unwanted)
    wide = frozenset(i for i, label in enumerate(lowered.labels) if label in options.wide_nodes)
    context = Context(target=target, precision=options.precision, wide=wide, ledger=ledger)
    schedule = share_templates(schedule_graph(graph, context, {}))
    schedule = schedule if isinstance(target, CpuTarget) else share_scales(schedule)
    host = target if isinstance(target, CpuTarget) else target.host
    with Toolchain(target, host, lowered.labels, progress) as toolchain:
        code = Assembler(target, options, toolchain)
        inputs = [
            ProgramInput(code.number(x), x.dtype, x.rank) if x else None for x in lowered.inputs
        ]
        body, weights = code.block(schedule), code.weights.finish()
        # It may lower the model again, which takes no time while LLVM is still at work.
        signature = infer_signature()
        try:
            objects, gpu_functions = toolchain.finish()
        except TensorCoresFailed as failure:
            nodes = [node for name in failure.causes for node in toolchain.nodes_of(name)]
            ledger.warnings.append(failure.warning("compile", nodes))
            raise
    program = Program(
        signature=signature,
        inputs=tuple(inputs),
        constants=tuple(code.constants),
        body=body,
        strings=lowered.strings,
        labels=lowered.labels,
        fault_sites=tuple(code.fault_sites),
        objects=objects,
        gpu_functions=gpu_functions,
        weights=weights,
        recipe=recipe,
        warnings=tuple(dict.fromkeys(ledger.warnings)),
        is_for_cpu=isinstance(target, CpuTarget),
    )
    return Compilation(
        program=program, graph=graph, schedule=schedule, sources=code.sources, ledger=ledger
    )
