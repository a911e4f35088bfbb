"""The work of a build, which happens in a process of its own."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lockstep import system
from lockstep.errors import DeviceError, InvalidArgument, OutOfMemory
from lockstep.models.building import Blueprint, Hints
from lockstep.models.compatibility import Hardware
from lockstep.models.feeds import arrange_feed
from lockstep.program.shapes import Shape, ShapeRange, spell_shapes
from lockstep.program.signature import Signature, feed_shapes
from lockstep.program.target import CudaTarget, Options, Target
from lockstep.runtime.device import Device
from lockstep.store.engine import Compiled, EngineFile, is_engine, write_engine
from lockstep.store.source import Source
from lockstep.tools.building.float16 import Float16Model
from lockstep.tools.building.records import Build, Order
from lockstep.tools.building.tuning import tune
from lockstep.tools.engines import Progress
from lockstep.tools.feeds import make_feed
from lockstep.tools.shapes import complete_shapes
from lockstep.tools.targets import with_portable_host

_log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class _Sample:
    """Inputs that the engine must have code for. Without a `feed`, their values are made up."""

    signature: Signature
    shapes: Mapping[str, Shape]
    feed: Mapping[str, Any] | None = None

    @functools.cached_property
    def feeds(self) -> list[Any]:
        feed = make_feed(self.signature, None, self.shapes) if self.feed is None else self.feed
        return arrange_feed(self.signature, feed)

    def cover(self, blueprint: Blueprint) -> Hints:
        return blueprint.cover(self.shapes, lambda: self.feeds)


def fulfil(order: Order, progress: Progress) -> Build:
    device = _present_device(order)
    targets = [_fitted(target, device) for target in order.targets]
    if not targets and device is not None:
        targets = [with_portable_host(device.target)]
    blueprint = Blueprint(order.model, Options(order.engine.precision), order.shapes, progress)
    given = _given_sample(order, blueprint.model.signature)
    narrowed = _keep_wide(order, blueprint, given)
    best = _cover(order, blueprint, given)
    compiled, tunings = [], []
    for target in targets:
        programs, tuned = blueprint.programs(target), None
        if order.tune and best is not None:
            sample, hints = best
            here = device if _is_present(target, device) else None
            tuned, tuning = tune(
                blueprint, programs[0], target, here, (sample.shapes, sample.feeds, hints)
            )
            tunings.append(tuning)
        compiled.append(Compiled(target, [*filter(None, [tuned]), *programs], tuned is not None))
        for warning in dict.fromkeys(x for program in programs for x in program.warnings):
            _log.warning("For %s: %s", target.name, warning)
    model = blueprint.portable_model()
    try:
        write_engine(order.output, model, compiled, blueprint.options, order.shapes)
    except OSError as error:
        raise InvalidArgument(
            f"Cannot write {str(order.output)!r}: {error.strerror}. Whatever was there is "
            "unchanged. Make room, or choose another path."
        ) from None
    build = Build(
        str(order.output),
        order.output.stat().st_size,
        order.engine.device,
        order.engine.precision,
        [target.name for target in targets],
        sum(len(x.programs) for x in compiled),
        kept_wide=list(blueprint.options.wide_nodes),
        tunings=tunings,
    )
    if narrowed is None:
        return build
    if any(_is_present(target, device) for target in targets):
        built = Source(order.output, is_trusted=True)
        outputs = order.engine.open(built).variants.run(narrowed.feeds)
        return replace(build, errors=narrowed.errors_of(outputs))
    return replace(build, errors=narrowed.errors_of(narrowed.simulate()), are_errors_simulated=True)


def _present_device(order: Order) -> Device | None:
    try:
        return order.engine.new_device()
    except DeviceError as error:
        if order.targets:
            return None
        raise DeviceError(f"{error} To build without one, name it: --target sm_90.") from None


def _is_present(target: Target, device: Device | None) -> bool:
    return device is not None and Hardware.of(device).name == target.name


def _fitted(target: Target, device: Device | None) -> Target:
    """The target to compile for: this machine's own if it has that name, or a typical card."""
    if device is not None and _is_present(target, device):
        target = device.target
    elif (
        isinstance(target, CudaTarget) and target.triton is None and target.spec.has("tensor cores")
    ):
        _log.warning(
            "Triton is not installed, so the code for %s leaves the tensor cores unused. %s",
            target.name,
            system.TRITON_ADVICE,
        )
    return with_portable_host(target)


def _given_sample(order: Order, signature: Signature) -> _Sample | None:
    if order.inputs is None:
        return None
    feed = make_feed(signature, order.inputs) if isinstance(order.inputs, Path) else order.inputs
    pairs = zip(
        signature.inputs, feed_shapes(signature, arrange_feed(signature, feed)), strict=True
    )
    shapes = {x.name: shape for x, shape in pairs if shape is not None and x.type.kind == "tensor"}
    return _Sample(signature, shapes, feed)


def _keep_wide(order: Order, blueprint: Blueprint, given: _Sample | None) -> Float16Model | None:
    if order.engine.precision != "fp16":
        return None
    narrowed = None if given is None else Float16Model.of(blueprint.model, given.feeds)
    inherited = EngineFile(order.model).wide_nodes if is_engine(order.model) else ()
    wide = inherited if narrowed is None else narrowed.wide_nodes
    blueprint.options = replace(blueprint.options, wide_nodes=wide)
    return narrowed


def _cover(
    order: Order, blueprint: Blueprint, given: _Sample | None
) -> tuple[_Sample, Hints] | None:
    """Adds the variants for the shapes and inputs, and returns the sample to tune for."""
    signature, covered = blueprint.model.signature, []
    if given is not None:
        _require_within(given.shapes, order.shapes)
    corners = [_made_up(signature, x) for x in order.shapes.corners() if x]
    if given is not None and (not corners or corners[0].shapes == given.shapes):
        corners[:1] = [given]
    elif given is not None:
        corners.append(given)
    for sample in corners:
        if sample.feed is None:
            blueprint.require_possible(sample.shapes)
        try:
            covered.append((sample, sample.cover(blueprint)))
        except (InvalidArgument, OutOfMemory) as error:
            if sample.feed is not None:
                raise
            # Their shapes are fine, so the values that were made up are to blame.
            _log.warning("%s So a run with them may compile. Give real ones with --inputs.", error)
    if not corners and order.tune:
        sample = _made_up(signature, {})
        _log.warning("Tuning for %s. Choose others with --opt-shapes.", spell_shapes(sample.shapes))
        covered.append((sample, sample.cover(blueprint)))
    elif not corners and blueprint.is_partial:
        _log.warning(
            "This model's code depends on its inputs, so the engine will compile at its first run. "
            "Give --opt-shapes or --inputs."
        )
    return covered[0] if covered else None


def _made_up(signature: Signature, shapes: Mapping[str, Shape]) -> _Sample:
    ports = [x for x in signature.inputs if x.type.kind == "tensor"]
    needed = [x for x in ports if x.name in shapes or not x.has_default]
    return _Sample(signature, complete_shapes(needed, shapes))


def _require_within(shapes: Mapping[str, Shape], bounds: ShapeRange) -> None:
    for name in shapes.keys() & bounds.optimal.keys():
        low, shape, high = bounds.smallest[name], shapes[name], bounds.largest[name]
        extents = zip(low, shape, high, strict=False)
        if len(shape) != len(low) or not all(a <= b <= c for a, b, c in extents):
            raise InvalidArgument(
                f"The given input {name!r} has the shape {list(shape)}, outside the range from "
                f"{list(low)} to {list(high)}. Widen the range, or give other inputs."
            )
