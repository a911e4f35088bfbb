"""What the compiler makes of a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.compiler.codegen.built import Source
from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.frontend.model import Model
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.text import format_graph
from lockstep.compiler.lowering.walk import Lowered, lower_model, unsupported_operators
from lockstep.compiler.pipeline import Compilation, compile_model
from lockstep.compiler.rows.proof import prove
from lockstep.compiler.schedule.text import format_schedule
from lockstep.errors import DeviceError
from lockstep.models.compatibility import Hardware
from lockstep.models.feeds import arrange_feed
from lockstep.program.placement import Placement, placement_of
from lockstep.program.signature import Port
from lockstep.program.target import Options, Target
from lockstep.runtime.cpu.device import CpuDevice
from lockstep.runtime.device import Device
from lockstep.runtime.loaded import LoadedProgram
from lockstep.runtime.variants import Variants
from lockstep.store.engine import FORMAT, EngineFile
from lockstep.tools.engines import Engine, Progress


@dataclass(frozen=True)
class Declaration:
    name: str
    type: str
    shape: tuple[int | str | None, ...] | None
    has_default: bool


@dataclass(frozen=True)
class Declined:
    rule: str
    reason: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class RowIndependence:
    """Whether each output row is proved to depend on its own input row alone, or else why not."""

    is_proved: bool
    obstacle: str | None


@dataclass(frozen=True)
class Inspection:
    """The report on a variant. One that `is_partial` stops where it needs a run's numbers."""

    inputs: list[Declaration]
    outputs: list[Declaration]
    nodes: int
    unsupported: list[str]
    rows: RowIndependence | None = None
    target: str | None = None
    is_partial: bool = False
    steps: list[Placement] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    ir: str | None = None
    schedule: str | None = None
    code: list[Source] | None = None


@dataclass(frozen=True)
class EngineTarget:
    """An engine's code for one target. `obstacle` says why this machine cannot run it."""

    name: str
    variants: int
    is_tuned: bool
    obstacle: str | None


@dataclass(frozen=True)
class EngineSummary:
    format: int
    lockstep: str
    size: int
    device: str
    precision: str
    shapes: str
    kept_wide: tuple[str, ...]
    targets: list[EngineTarget]


def inspect_engine(path: Path) -> tuple[EngineSummary, Inspection]:
    """Checks the whole file and compiles nothing. The steps are those of a stored variant."""
    engine, shown = EngineFile(path), None
    engine.check(large_too=True)
    obstacles: list[str | None] = ["it is from another lockstep"] * len(engine.targets)
    if engine.is_current:
        try:
            hardware = Hardware.of(Engine(engine.device).new_device())
            obstacles = list(map(hardware.obstacle, engine.targets))
            shown = hardware.best_of(engine.targets)
        except DeviceError:
            obstacles = ["no GPU can be used"] * len(engine.targets)
    targets = [
        EngineTarget(code.name, len(code.variants), code.is_tuned, obstacle)
        for code, obstacle in zip(engine.targets, obstacles, strict=True)
    ]
    summary = EngineSummary(
        format=FORMAT,
        lockstep=engine.release,
        size=engine.size,
        device=engine.device,
        precision=engine.precision,
        shapes=str(engine.shapes),
        kept_wide=engine.wide_nodes,
        targets=targets,
    )
    report = _outline(model := load_model(path))
    if not report.unsupported:
        report = dataclasses.replace(report, rows=_rows(model, lower_model(model, {})))
    if engine.is_current:
        shown = shown or engine.targets[0]
        steps = placement_of(next(engine.programs(shown, {})), engine.device)
        report = dataclasses.replace(report, target=shown.name, steps=steps)
    return summary, report


def _outline(model: Model) -> Inspection:
    return Inspection(
        list(map(_declaration, model.signature.inputs)),
        list(map(_declaration, model.signature.outputs)),
        sum(1 for _ in model.body.all_nodes()),
        unsupported_operators(model),
    )


def inspect_model(
    model: Model,
    engine: Engine,
    *,
    target: Target | None = None,
    feed: Mapping[str, Any] | None = None,
    with_ir: bool = False,
    with_schedule: bool = False,
    with_code: bool = False,
    progress: Progress | None = None,
) -> Inspection:
    """Shows the variant that covers `feed`, or else the one that loading gives.

    A `target` stands in for the engine's own hardware, which then need not be present.
    """
    report = _outline(model)
    if report.unsupported:
        return report
    is_compiled = engine.device != "reference"
    device = engine.new_device() if is_compiled and target is None else CpuDevice()
    hints = {} if feed is None else _covering_hints(model, feed, device, progress)
    lowered = lower_model(model, hints)
    report = dataclasses.replace(report, rows=_rows(model, lowered))
    graph, labels = lowered.graph, lowered.labels
    if is_compiled:
        target = target or device.target
        compiled = compile_model(model, target, Options(engine.precision), hints, progress)
        graph, labels = compiled.graph, compiled.program.labels
        report = dataclasses.replace(
            report,
            target=target.name,
            steps=placement_of(compiled.program, engine.device),
            declined=_declined(compiled),
            schedule=format_schedule(compiled.schedule, labels) if with_schedule else None,
            code=list(compiled.sources.values()) if with_code else None,
        )
    ir = format_graph(graph, labels) if with_ir else None
    return dataclasses.replace(report, is_partial=_is_partial(graph), ir=ir)


def _rows(model: Model, lowered: Lowered) -> RowIndependence:
    obstacle = prove(model.signature, lowered).obstacle
    return RowIndependence(is_proved=obstacle is None, obstacle=obstacle)


def _declaration(port: Port) -> Declaration:
    return Declaration(port.name, str(port.type), port.type.shape, port.has_default)


def _covering_hints(
    model: Model, feed: Mapping[str, Any], device: Device, progress: Progress | None
) -> Mapping[str, int]:
    """The hints of a feed's variant, found by a run, as guards may depend on the data."""
    values = arrange_feed(model.signature, feed)

    def build(hints: Mapping[str, int]) -> LoadedProgram:
        program = compile_model(model, device.target, Options(), hints, progress).program
        return LoadedProgram(program, device)

    variants = Variants(build({}), build)
    variants.run(values)
    return dict(variants.recent[0].program.recipe.hints)


def _is_partial(graph: prim.Graph) -> bool:
    guards = (x for x in graph.primitives if isinstance(x, prim.Condition) and x.message is None)
    return any(guard.holds is ex.FALSE for guard in guards)


def _declined(compiled: Compilation) -> list[Declined]:
    labels = compiled.program.labels
    return [
        Declined(x.rule, x.reason or "", tuple(labels[origin] for origin in sorted(x.origins)))
        for x in dict.fromkeys(compiled.ledger.declined)
    ]
