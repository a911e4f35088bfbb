"""Turns onnxruntime's provider lists into a device and a precision."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from lockstep.api.provider_options import CPU as CPU
from lockstep.api.provider_options import CUDA as CUDA
from lockstep.api.provider_options import TENSORRT as TENSORRT
from lockstep.api.provider_options import (
    checked_options,
    describe_unknown,
    precision_of,
    require_known,
)
from lockstep.errors import DeviceError, InvalidArgument
from lockstep.runtime.cpu.device import CpuDevice
from lockstep.runtime.device import Device
from lockstep.store.source import Source

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
# A list beside the providers, or a table by name as `get_provider_options` gives it.
ProviderOptions = Sequence[Mapping[str, Any]] | Mapping[str, Mapping[str, Any]]

_log = logging.getLogger("lockstep")

_OURS = (TENSORRT, CUDA, CPU)
_ONLY_IN_ONNXRUNTIME = tuple(
    f"{name}ExecutionProvider"
    for name in (
        *("ACL", "ArmNN", "Azure", "CANN", "CoreML", "Dml", "Dnnl", "Js", "MIGraphX", "Nnapi"),
        *("NvTensorRTRTX", "OpenVINO", "QNN", "ROCM", "Rknpu", "SNPE", "Tvm"),
        *("VSINPU", "VitisAI", "WebGpu", "WebNN", "Xnnpack"),
    )
)


@dataclass(frozen=True)
class Choice:
    """A session's device and precision, and its providers in effect, the running one first."""

    providers: Mapping[str, Mapping[str, str]]
    device: Device
    precision: str


def get_available_providers() -> list[str]:
    """The providers that work on this machine, the fastest first."""
    from lockstep.runtime.cuda.presence import has_usable_gpu

    return [TENSORRT, CUDA, CPU] if has_usable_gpu() else [CPU]


def list_providers(
    providers: Providers | None, parallel: ProviderOptions | None
) -> dict[str, dict[str, str]]:
    """Each provider with its checked options, in the order of preference."""
    providers = providers or [CPU]
    if isinstance(parallel, Mapping):
        for name in parallel:
            if name not in providers:
                _require_provider(name)
        parallel = [parallel.get(x, {}) if isinstance(x, str) else {} for x in providers]
    if isinstance(providers, str) or (parallel and len(parallel) != len(providers)):
        raise InvalidArgument(
            "providers must be a list, and provider_options, if given, a list of the same length."
        )
    listed: dict[str, dict[str, str]] = {}
    for position, entry in enumerate(providers):
        if isinstance(entry, str):
            entry = entry, parallel[position] if parallel else {}
        match entry:
            case (str() as name, Mapping() as options):
                listed.setdefault(name, checked_options(name, options) if name in _OURS else {})
            case _:
                raise InvalidArgument(
                    f"A provider is a name or a pair (name, options), not {entry!r}."
                )
    if not any(name in _OURS for name in listed):
        for name in listed:
            _require_provider(name)
    return listed


def _require_provider(name: str) -> None:
    if name not in _ONLY_IN_ONNXRUNTIME:
        require_known("provider", name, _OURS)


def choose_provider(
    listed: Mapping[str, Mapping[str, str]], threads: int, source: Source
) -> Choice:
    """The first listed provider that works. Passing over others is one warning, never silent.

    On its own device, an engine's precision holds unless the provider's options ask for one.
    """
    engine, is_private = source.engine, not source.may_be_stored
    unknown = [name for name in listed if name not in (*_OURS, *_ONLY_IN_ONNXRUNTIME)]
    reasons = [describe_unknown("provider", name, _OURS) for name in unknown]
    for name, options in listed.items():
        if name in unknown:
            continue
        try:
            device = _open_device(name, options, threads, is_private)
        except DeviceError as error:
            reasons.append(f"{name} cannot be used: {error}.")
            continue
        if reasons:
            place = "CPU" if name == CPU else "GPU"
            _log.warning("%s So the model runs on the %s.", " ".join(reasons), place)
        if options.get("trt_dla_enable") == "1":
            _log.warning("lockstep does not have trt_dla_enable, so the model runs on the GPU.")
        in_effect = {x: listed[x] for x in (name, CUDA if name != CPU else CPU, CPU) if x in listed}
        own = engine.precision if engine and engine.device == device.name else "fp32"
        return Choice(in_effect, device, precision_of(options, own))
    raise DeviceError(f"{' '.join(reasons)} To allow the CPU instead, list {CPU} last.")


def _open_device(
    provider: str, options: Mapping[str, str], threads: int, is_private: bool
) -> Device:
    if provider == CPU:
        return CpuDevice(int(options.get("threads", threads)))
    if provider not in (CUDA, TENSORRT):
        raise DeviceError("it exists only in onnxruntime")
    from lockstep.runtime.cuda.device import CudaDevice
    from lockstep.runtime.cuda.driver import without_code_cache

    limits = [int(options.get(name, 0)) for name in ("gpu_mem_limit", "gpu_device_mem_limit")]
    with without_code_cache() if is_private else nullcontext():
        return CudaDevice(
            int(options["device_id"]),
            tensor_cores=options["use_tensor_cores"] == "1",
            memory_limit=min(filter(None, limits), default=None),
            stream=int(options["user_compute_stream"]) or None,
            host_threads=threads,
        )
