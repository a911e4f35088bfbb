"""Targets by name, for compiling for hardware that is not there."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata

from lockstep.errors import InvalidArgument
from lockstep.program.cards import CARDS
from lockstep.program.target import CPU_TARGETS, CudaTarget, Target
from lockstep.runtime.processor import host_target, runnable_targets

_GPU_NAMES = {f"sm_{capability}": capability for capability in CARDS}


def named_target(name: str) -> Target:
    if name in CPU_TARGETS:
        return CPU_TARGETS[name]
    if name not in _GPU_NAMES:
        known = ", ".join([*CPU_TARGETS, *_GPU_NAMES])
        raise InvalidArgument(f"{name!r} is no target. Choose from {known}.")
    capability, triton = _GPU_NAMES[name], None
    spec = CARDS[capability]
    if spec.has("tensor cores"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            triton = importlib.metadata.version("triton")
    return CudaTarget(capability, spec.multiprocessors, spec.shared_memory, triton, host_target())


def with_portable_host(target: Target) -> Target:
    """For a GPU the host only plans and launches, so that code may as well run on any processor."""
    if not isinstance(target, CudaTarget):
        return target
    return dataclasses.replace(target, host=list(runnable_targets().values())[-1])


def name_of(target: Target) -> str:
    return f"sm_{target.capability}" if isinstance(target, CudaTarget) else target.name


def device_of(target: Target) -> str:
    return "cuda" if isinstance(target, CudaTarget) else "cpu"
