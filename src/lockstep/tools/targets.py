"""Targets by name, for compiling for hardware that is not there."""

from __future__ import annotations

import dataclasses

from lockstep.errors import InvalidArgument
from lockstep.program.cards import CARDS
from lockstep.program.target import CPU_TARGETS, CudaTarget, Target
from lockstep.runtime.cuda.presence import triton_version
from lockstep.runtime.processor import for_this_system, host_target, runnable_targets

_GPU_NAMES = {f"sm_{capability}": capability for capability in CARDS}
_HOSTS = ("neon", "avx2")


def named_target(name: str) -> Target:
    if name in CPU_TARGETS:
        return for_this_system(CPU_TARGETS[name])
    card, plus, host = name.partition("+")
    if card not in _GPU_NAMES or (plus and host not in _HOSTS):
        known = ", ".join([*CPU_TARGETS, *_GPU_NAMES])
        raise InvalidArgument(
            f"{name!r} is no target. Choose from {known}. A GPU's may end in +neon or +avx2, for "
            "another kind of host than this one."
        )
    capability = _GPU_NAMES[card]
    spec = CARDS[capability]
    if spec.shares_a_chip_with_arm and host == "avx2":
        raise InvalidArgument(f"{card} exists only beside an AArch64 host. Leave out +avx2.")
    triton = triton_version() if spec.has("tensor cores") else None
    wanted = CPU_TARGETS.get("neon" if spec.shares_a_chip_with_arm else host)
    beside = wanted if wanted and wanted.is_arm != host_target().is_arm else host_target()
    return CudaTarget(capability, spec.multiprocessors, spec.shared_memory, triton, host=beside)


def with_portable_host(target: Target) -> Target:
    """A GPU target whose host code, which only plans and launches, runs on any processor."""
    if not isinstance(target, CudaTarget) or target.host.name not in runnable_targets():
        return target
    return dataclasses.replace(target, host=list(runnable_targets().values())[-1])
