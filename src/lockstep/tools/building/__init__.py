"""Builds an engine: one file with a model and its compiled code."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.errors import InvalidArgument
from lockstep.models.isolation import call_isolated
from lockstep.program.shapes import Shape, ShapeRange
from lockstep.tools.building.records import Build, Order
from lockstep.tools.destinations import writable
from lockstep.tools.engines import Engine, Progress
from lockstep.tools.targets import named_target


def build_engine(
    model: Path,
    output: Path,
    *,
    device: str | None = None,
    precision: str = "fp32",
    min_shapes: Mapping[str, Shape] | None = None,
    opt_shapes: Mapping[str, Shape] | None = None,
    max_shapes: Mapping[str, Shape] | None = None,
    targets: Sequence[str] = (),
    tune: bool = False,
    inputs: Path | Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Build:
    """Builds an engine for the `targets`, or this machine's `device`: cpu, the default, or cuda.

    Give all three shapes, or `opt_shapes` alone, or none. `inputs` is an .npz file or a feed.
    """
    start, model, output = time.perf_counter(), Path(model), Path(output)
    hardware = [named_target(name) for name in dict.fromkeys(targets)]
    devices = {*(x.device for x in hardware), *([str(device)] if device else [])} or {"cpu"}
    if devices not in ({"cpu"}, {"cuda"}):
        raise InvalidArgument(
            f"An engine is for one device, cpu or cuda, but the device and the targets ask for "
            f"{' and '.join(sorted(devices))}."
        )
    engine = Engine(devices.pop(), str(precision))
    shapes = ShapeRange.of(min_shapes, opt_shapes, max_shapes)
    target = writable(output, model, [inputs])
    order = Order(model.absolute(), target, engine, shapes, hardware, tune, inputs)
    build = call_isolated(functools.partial(_fulfil, order), progress)
    return replace(build, output=str(output), seconds=time.perf_counter() - start)


def _fulfil(order: Order, progress: Progress) -> Build:
    from lockstep.tools.building.compiling import fulfil

    return fulfil(order, progress)
