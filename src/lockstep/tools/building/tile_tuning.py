"""Measures which tile is fastest for each tensor-core kernel of a variant with fixed sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from lockstep.errors import GuardFailed, TensorCoresFailed
from lockstep.program.program import Program
from lockstep.program.steps import Segment
from lockstep.runtime.cuda.workspace import CudaWorkspace
from lockstep.runtime.device import Device
from lockstep.runtime.loaded import LoadedProgram

# So many of each kernel's tiles are tried, in the order of their estimated times.
_TRIED = 6
# A smaller gain may be noise.
_WORTHWHILE = 0.97


def measure_tile_ranks(
    compile_with: Callable[[tuple[int, ...]], Program], device: Device, feeds: Sequence[Any]
) -> tuple[int, ...]:
    """The `tile_ranks` of the options, which `compile_with` takes too."""
    first = compile_with(())
    segments = [step for step in first.body.all_steps() if isinstance(step, Segment)]
    count = max((launch.kernel + 1 for x in segments for launch in x.launches), default=0)
    ranks, best, known = [0] * count, dict[int, float](), dict[str, float]()
    for rank in range(_TRIED):
        program = compile_with((rank,) * count) if rank else first
        with contextlib.suppress(GuardFailed, TensorCoresFailed):
            for kernel, time in kernel_times(program, device, feeds, known).items():
                if kernel not in best or time < best[kernel] * _WORTHWHILE:
                    ranks[kernel], best[kernel] = rank, time
    return tuple(ranks)


def kernel_times(
    program: Program, device: Device, feeds: Sequence[Any], known: dict[str, float]
) -> dict[int, float]:
    """Each kernel's time. Equal ones are timed once, so they choose alike and share their code."""
    tiled, times = {x.name for x in program.gpu_functions if x.is_cubin}, dict[int, float]()
    if not tiled:
        return times
    with LoadedProgram(program, device).after_a_run(feeds) as execution:
        workspace = execution.workspace
        assert isinstance(workspace, CudaWorkspace)
        for state in execution.planned_segments():
            for number, launch in enumerate(state.segment.launches):
                if launch.function in tiled and state.table[launch.count] > 0:
                    if launch.function not in known:
                        known[launch.function] = workspace.milliseconds_of(state, number)
                    times[launch.kernel] = known[launch.function]
    return times
