"""Gets a trtexec run its device, its engine and its inputs."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

from lockstep.dtypes import Array
from lockstep.errors import DeviceError, InvalidArgument, InvalidProtobuf
from lockstep.program.shapes import Shape, ShapeRange, spell_shape
from lockstep.program.signature import Signature
from lockstep.runtime.cpu.device import CpuDevice
from lockstep.runtime.cuda.device import CudaDevice
from lockstep.runtime.device import Device
from lockstep.store.engine import is_engine
from lockstep.tools.engines import Progress
from lockstep.tools.feeds import make_feed
from lockstep.tools.hub import locate_model
from lockstep.tools.trtexec import specs
from lockstep.tools.trtexec.plans import refuse_tensorrt_plan
from lockstep.tools.trtexec.settings import Settings

log = logging.getLogger("lockstep.trtexec")


def find_source(settings: Settings) -> Path:
    """The engine to load, or else the model to build."""
    is_loading = "loadEngine" in settings.given
    name = settings.given["loadEngine" if is_loading else "onnx"]
    refuse_tensorrt_plan(path := locate_model(name))
    if is_loading and not is_engine(path):
        raise InvalidProtobuf(f"{name!r} is no engine of lockstep. Give an ONNX file as --onnx.")
    if not is_loading and is_engine(path):
        raise InvalidProtobuf(f"{name!r} is an engine. Give it as --loadEngine.")
    return path


def open_device(settings: Settings) -> Device:
    if settings.device == "cpu":
        return CpuDevice()
    try:
        return CudaDevice(settings.gpu)
    except DeviceError as error:
        from lockstep.tools.doctor import gpu_findings, probe_cuda

        cuda = probe_cuda()
        causes = [f"{x.message} {x.fix}" for x in gpu_findings(cuda) if not cuda.gpus]
        reason = " ".join(causes) or f"--device={settings.gpu} cannot be used: {error}."
        raise DeviceError(
            f"{reason} --on=cpu runs without a GPU, and `lockstep doctor` checks the machine."
        ) from error


def build(
    settings: Settings, model: Path, output: Path, device: Device, progress: Progress | None
) -> None:
    from lockstep.compiler.frontend.load import load_model
    from lockstep.tools.building import build_engine

    signature = load_model(model).signature
    check_formats(settings, signature)
    names = [port.name for port in signature.inputs]
    ranged = specs.range_of(settings.profiles, names)
    optimal = specs.shapes_of("shapes", settings.given, names) | dict(ranged.optimal)
    shapes = ShapeRange.of(ranged.smallest, optimal, ranged.largest)
    has_samples = settings.precision == "fp16" and "loadInputs" in settings.given
    built = build_engine(
        model,
        output,
        device=settings.device,
        precision=settings.precision,
        min_shapes=shapes.smallest,
        opt_shapes=shapes.optimal,
        max_shapes=shapes.largest,
        # Without a target, the build is for the first GPU.
        targets=[device.target.name] if settings.gpu and settings.device == "cuda" else (),
        tune=settings.tune,
        inputs=make_inputs(settings, signature, optimal) if has_samples else None,
        progress=progress,
    )
    log.info("Engine built in %g sec.", built.seconds)
    log.info("Created engine with size: %g MiB", built.size / (1 << 20))
    for node in built.kept_wide:
        log.info("Kept in fp32, since it would overflow: %s", node)
    for name, error in built.errors.items():
        log.info("In fp16, output %s has a relative error of %.1e.", name, error)


def check_formats(settings: Settings, signature: Signature) -> None:
    inputs = [port for port in signature.inputs if not port.has_default]
    specs.require_own_formats("inputIOFormats", settings.given, inputs)
    specs.require_own_formats("outputIOFormats", settings.given, signature.outputs)


def make_inputs(
    settings: Settings, signature: Signature, optimal: Mapping[str, Shape]
) -> dict[str, Array]:
    """The feed. A shape comes from --shapes, the profile, the engine's `optimal`, or the model."""
    ports = {port.name: port for port in signature.inputs}
    files = specs.files_of("loadInputs", settings.given, ports)
    shapes = {
        **optimal,
        **specs.range_of(settings.profiles, ports).optimal,
        **specs.shapes_of("shapes", settings.given, ports),
    }
    for name, port in ports.items():
        if name in shapes or port.type.kind != "tensor" or (port.has_default and name not in files):
            continue
        if (declared := port.type.shape) is None:
            raise InvalidArgument(f"The model does not declare the rank of {name!r}. Use --shapes.")
        shapes[name] = tuple(x if isinstance(x, int) else 1 for x in declared)
        if shapes[name] != declared:
            log.warning(
                "Input %s has dynamic dimensions, but no shape was given. It gets %s.",
                name,
                spell_shape(shapes[name]),
            )
    feed = make_feed(signature, None, shapes)
    for name, path in files.items():
        feed[name] = specs.read_raw(path, name, ports[name].type.stored, shapes[name], log.warning)
    return feed
