"""What the host's processor is, and how many of its cores are ours."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
import os
import sys
from pathlib import Path

import llvmlite.binding as llvm

from lockstep.errors import DeviceError, InvalidArgument
from lockstep.program.target import CPU_TARGETS, CpuTarget
from lockstep.runtime.cgroups import processor_quotas

TARGET_VARIABLE = "LOCKSTEP_CPU_TARGET"
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@functools.cache
def runnable_targets() -> dict[str, CpuTarget]:
    """Those that this processor can run, the best first."""
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        names = ["neon"]
    else:
        present = llvm.get_host_cpu_features() if triple.startswith("x86_64") else {}
        needs = {name: target.features.split(",") for name, target in CPU_TARGETS.items()}
        names = [name for name in needs if all(present.get(feature[1:]) for feature in needs[name])]
    names = [name for name in names if not CPU_TARGETS[name].has_amx or _permit_amx()]
    return {name: dataclasses.replace(CPU_TARGETS[name], triple=triple) for name in names}


def _permit_amx() -> bool:
    """Linux kills a process that uses AMX unasked. Its consent holds for all threads and forks."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


def host_target() -> CpuTarget:
    targets = runnable_targets()
    if not targets:
        raise DeviceError(
            f"This processor ({llvm.get_host_cpu_name()}) is not supported: lockstep needs "
            "x86-64 with AVX2 and FMA, or AArch64."
        )
    name = os.environ.get(TARGET_VARIABLE) or next(iter(targets))
    if name not in targets:
        raise InvalidArgument(
            f"{TARGET_VARIABLE} is {name!r}, but this processor can run only {', '.join(targets)}. "
            "Choose one of those, or unset it."
        )
    return targets[name]


def default_threads() -> int:
    """One for each physical core that the affinity mask and the control groups' quotas allow."""
    has_affinity = hasattr(os, "sched_getaffinity")
    allowed = os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)
    cores = len({_core_of(processor) for processor in allowed})
    return math.ceil(min([cores, *processor_quotas()]))


def _core_of(processor: int) -> str:
    try:
        return Path(
            f"/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list"
        ).read_text()
    except OSError:
        return str(processor)
