"""Looks for a faster variant for one set of input shapes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lockstep.errors import GuardFailed, TensorCoresFailed
from lockstep.models.building import Blueprint, Hints
from lockstep.program.program import Program
from lockstep.program.shapes import Shape, ShapeRange
from lockstep.program.target import CpuTarget, Options, Target
from lockstep.runtime.device import Device
from lockstep.runtime.loaded import LoadedProgram
from lockstep.tools.bench.timing import time_interleaved
from lockstep.tools.building.records import Tuning
from lockstep.tools.building.tile_tuning import measure_tile_ranks

_SECONDS = 0.3
# A smaller gain may be noise, and is not worth a second variant.
_WORTHWHILE = 0.98
_GENERAL, _FIXED = "general", "fixed shapes"


def tune(
    blueprint: Blueprint,
    general: Program,
    target: Target,
    device: Device | None,
    sample: tuple[Mapping[str, Shape], Sequence[Any], Hints],
) -> tuple[Program | None, Tuning]:
    """The variant to put before `general`, if any. `sample` has the shapes, feeds and hints."""
    shapes, feeds, hints = sample
    extents = ShapeRange.of(None, shapes, None).fixed_extents(blueprint.model.signature)
    options = replace(blueprint.options, fixed_extents=extents)
    if device is None:
        if options == blueprint.options:
            return None, Tuning(target.name, _GENERAL, {})
        return blueprint.compile(target, options, hints), Tuning(target.name, _FIXED, {})
    best, times = None, {_GENERAL: _median_times([general], device, feeds)[0]}
    chosen, gain = _GENERAL, _WORTHWHILE
    seen = {_code_of(general)}
    compile_with = functools.partial(blueprint.compile, target, hints=hints)
    for name, program in _candidates(compile_with, options, device, feeds):
        if _code_of(program) in seen:
            continue
        seen.add(_code_of(program))
        with contextlib.suppress(GuardFailed, TensorCoresFailed):
            before, after = _median_times([general, program], device, feeds)
            # The machine's speed drifts, so only the ratio within a pair counts.
            times[name] = times[_GENERAL] * after / before
            if after / before < gain:
                best, chosen, gain = program, name, after / before
    if best is not None:
        blueprint.remember_as_tuned(best, device.target)
    return best, Tuning(target.name, chosen, times)


def _candidates(
    compile_with: Callable[[Options], Program],
    options: Options,
    device: Device,
    feeds: Sequence[Any],
) -> Iterator[tuple[str, Program]]:
    yield _FIXED, compile_with(options)
    if isinstance(device.target, CpuTarget):
        yield f"{_FIXED}, no Winograd", compile_with(replace(options, disabled=("winograd",)))
    elif device.target.triton is not None:

        def with_ranks(ranks: tuple[int, ...]) -> Program:
            return compile_with(replace(options, tile_ranks=ranks))

        yield f"{_FIXED}, measured tiles", with_ranks(measure_tile_ranks(with_ranks, device, feeds))


def _code_of(program: Program) -> object:
    return program.objects, program.gpu_functions


def _median_times(programs: Sequence[Program], device: Device, feeds: Sequence[Any]) -> list[float]:
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(LoadedProgram(x, device).resident(feeds)) for x in programs]
        calls = {str(number): run for number, run in enumerate(runs)}
        return [x.median_ms for x in time_interleaved(calls, _SECONDS, rounds=3).values()]
