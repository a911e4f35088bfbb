"""Describes this machine, and tries lockstep on each of its devices."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from lockstep.diagnosis.tolerances import relative_error
from lockstep.program.shapes import Shape
from lockstep.runtime.cuda.card import Gpu
from lockstep.runtime.cuda.presence import triton_version
from lockstep.runtime.processor import TARGET_VARIABLE, default_threads, features, runnable_targets
from lockstep.tools.doctor.asking import DEFAULT_SECONDS, Answer, ask
from lockstep.tools.doctor.environment import TENSOR_CORES, Cuda, Environment, Processor, Trial
from lockstep.tools.doctor.native_probing import probe_native
from lockstep.tools.doctor.peer_probing import probe_onnxruntime, probe_tensorrt
from lockstep.tools.doctor.specimen import make_specimen

_VECTOR_FEATURES = (
    *("sse4.2", "avx", "avx2", "fma", "f16c", "avxvnni", "avx512f", "avx512vl", "avx512bw"),
    *("avx512dq", "avx512vnni", "avx512bf16", "avx512fp16", "amx-tile"),
    *("neon", "dotprod", "i8mm", "bf16"),
)
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class ModelRequest:
    """A model to try on each device. What `inputs` does not give is seeded data of `shapes`."""

    path: Path
    inputs: Path | None = None
    shapes: Mapping[str, Shape] | None = None


def examine(model: ModelRequest | None = None, seconds: float = DEFAULT_SECONDS) -> Environment:
    """Probes this machine, each probe in a child process of its own and for at most `seconds`."""
    cpu, cuda, specimen = _probe_processor(), probe_cuda(seconds), make_specimen()
    kernel_trials, model_trials = [], []
    for ordinal, tiers in _devices(cpu, cuda):
        for tier in tiers:
            choice: dict[str, Any] = {"gpu": ordinal, "tensor_cores": tier == TENSOR_CORES}
            answer = ask(
                "device_probe", "kernels", seconds, model=specimen.model, x=specimen.x, **choice
            )
            error = None if answer.failure else relative_error(answer.facts["y"], specimen.y)
            kernel_trials.append(_trial(ordinal, tier, answer, error))
        if model is not None:
            files = {"path": str(model.path), "inputs": model.inputs and str(model.inputs)}
            answer = ask("device_probe", "model", seconds, shapes=model.shapes, **files, **choice)
            model_trials.append(_trial(ordinal, tiers[-1], answer))
    return Environment(
        cpu=cpu,
        cuda=cuda,
        kernel_trials=kernel_trials,
        model_trials=model_trials,
        onnxruntime=probe_onnxruntime(specimen, seconds),
        tensorrt=probe_tensorrt(bool(cuda.gpus), seconds),
        native=probe_native(seconds),
    )


def _devices(cpu: Processor, cuda: Cuda) -> Iterator[tuple[int | None, list[str]]]:
    """The usable devices with their kinds of kernels. A GPU needs code for the host, too."""
    if cpu.target:
        yield None, [cpu.target]
        yield from ((gpu.ordinal, tiers) for gpu in cuda.gpus if (tiers := cuda.tiers(gpu)))


def _trial(gpu: int | None, kernels: str, answer: Answer, error: float | None = None) -> Trial:
    device = "cpu" if gpu is None else f"cuda:{gpu}"
    stage = answer.facts.get("stage", "load") if answer.failure else "done"
    return Trial(device, kernels, stage, answer.failure, error, answer.facts.get("warnings", []))


def _probe_processor() -> Processor:
    present = features()
    lines = (_read(Path("/proc/cpuinfo")) or "").splitlines()
    names = (x.partition(":")[2].strip() for x in lines if x.startswith("model name"))
    return Processor(
        name=next(names, None) or llvm.get_host_cpu_name(),
        features=[feature for feature in _VECTOR_FEATURES if feature in present],
        targets=list(runnable_targets()),
        threads=default_threads(),
        chosen=os.environ.get(TARGET_VARIABLE) or None,
    )


def probe_cuda(seconds: float = DEFAULT_SECONDS, root: Path = Path("/")) -> Cuda:
    """Describes the driver and its cards. `root` is where the system's own files are looked for."""
    answer = ask("device_probe", "driver", seconds)
    is_in_container = "KUBERNETES_SERVICE_HOST" in os.environ or any(
        (root / mark).exists() for mark in (".dockerenv", "run/.containerenv")
    )
    return Cuda(
        version=answer.facts.get("version"),
        status=answer.facts.get("status", 0),
        failure=answer.failure,
        release=_read(root / "sys/module/nvidia/version"),
        gpus=[Gpu(**fields) for fields in answer.facts.get("gpus", ())],
        cards_on_bus=sum(map(_is_nvidia_card, root.glob("sys/bus/pci/devices/*"))),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        is_in_container=is_in_container,
        triton=triton_version(),
    )


def _is_nvidia_card(device: Path) -> bool:
    kind = _read(device / "class") or ""
    return _read(device / "vendor") == _NVIDIA and kind.startswith(_DISPLAY_CLASS)


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None
