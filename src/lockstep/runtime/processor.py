"""What the host's processor is, and how many of its cores are ours."""

from __future__ import annotations

import dataclasses
import functools
import math
import os

import llvmlite.binding as llvm

from lockstep import system
from lockstep.errors import DeviceError, InvalidArgument
from lockstep.program.target import CPU_TARGETS, CpuTarget
from lockstep.runtime.cgroups import processor_quotas

TARGET_VARIABLE = "LOCKSTEP_CPU_TARGET"


@functools.cache
def runnable_targets() -> dict[str, CpuTarget]:
    """The targets that this processor can run, the best first."""
    present = features()
    needs = {name: target.features.split(",") for name, target in CPU_TARGETS.items()}
    names = [name for name in needs if all(feature[1:] in present for feature in needs[name])]
    names = [name for name in names if not CPU_TARGETS[name].has_amx or system.permit_amx()]
    return {name: for_this_system(CPU_TARGETS[name]) for name in names}


def for_this_system(target: CpuTarget) -> CpuTarget:
    """A target with this system's triple. One of another architecture stays one for Linux."""
    triple = code_triple(llvm.get_process_triple())
    is_own = triple.partition("-")[0] == target.triple.partition("-")[0]
    return dataclasses.replace(target, triple=triple) if is_own else target


def features() -> set[str]:
    """This processor's features, by LLVM's names."""
    triple = llvm.get_process_triple()
    if triple.startswith("x86_64"):
        return {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    return system.arm_features() if triple.startswith(("aarch64", "arm64")) else set()


def code_triple(process_triple: str) -> str:
    """The system's calling convention, in the ELF objects that `linking` reads everywhere."""
    architecture = process_triple.partition("-")[0].replace("arm64", "aarch64")
    if "-windows" in process_triple:
        return f"{architecture}-pc-windows-msvc-elf"
    return f"{architecture}-apple-macosx-elf" if "-apple" in process_triple else process_triple


def host_target() -> CpuTarget:
    targets = runnable_targets()
    if not targets:
        raise DeviceError(
            f"This processor ({llvm.get_host_cpu_name()}) is not supported: lockstep needs "
            "x86-64 with AVX2 and FMA, or AArch64 on Linux or macOS."
        )
    name = os.environ.get(TARGET_VARIABLE) or next(iter(targets))
    if name not in targets:
        raise InvalidArgument(
            f"{TARGET_VARIABLE} is {name!r}, but this processor can run only {', '.join(targets)}. "
            "Choose one of those, or unset it."
        )
    return targets[name]


def default_threads() -> int:
    """A thread for each physical core that the affinity mask and the cgroups' quotas allow."""
    return math.ceil(min([system.allowed_cores(), *processor_quotas()]))
