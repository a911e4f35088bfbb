"""One trtexec command from start to end. It reports through the logger `lockstep.trtexec`."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument
from lockstep.models.feeds import arrange_feed
from lockstep.models.runner import Runner, open_compiled
from lockstep.program.placement import placement_of
from lockstep.program.shapes import spell_shape, spell_shapes
from lockstep.program.target import Options
from lockstep.runtime.cuda.card import spell_capability
from lockstep.runtime.cuda.device import CudaDevice
from lockstep.runtime.device import Device
from lockstep.store.source import Source
from lockstep.tools.destinations import spare
from lockstep.tools.engines import Engine, Progress
from lockstep.tools.outputs import named_arrays
from lockstep.tools.trtexec import exports, preparing, specs, summary
from lockstep.tools.trtexec.measuring import HostLane, Measurement, Pace, measure
from lockstep.tools.trtexec.preparing import log
from lockstep.tools.trtexec.settings import Settings
from lockstep.tools.trtexec.streams import gpu_lanes

_WRITTEN = ("saveEngine", "exportOutput", "exportTimes", "exportProfile", "exportLayerInfo")


def run_trtexec(settings: Settings, progress: Progress | None = None) -> bool:
    """Runs a command. False if the outputs are too far from their references."""
    log.info("This is lockstep, with kernels of its own. NVIDIA's TensorRT is not involved.")
    for warning in settings.warnings:
        log.warning("%s", warning)
    source, device = preparing.find_source(settings), preparing.open_device(settings)
    _describe_device(device)
    read = [settings.path("calib"), *specs.possible_files(settings.given)]
    for flag in _WRITTEN:
        spare(settings.path(flag), source, read)
    with contextlib.ExitStack() as stack:
        if "loadEngine" not in settings.given:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            model, source = source, settings.path("saveEngine") or folder / "engine"
            if settings.quantized_types:
                from lockstep.tools.trtexec.quantizing import quantized_model

                model = quantized_model(settings, model, folder)
            preparing.build(settings, model, source, device, progress)
        began, loaded = time.perf_counter(), Source(source, is_trusted=True)
        engine = loaded.engine
        assert engine is not None
        precision = Engine.suiting(source, settings.device).precision
        runner = open_compiled(loaded, device, Options(precision), progress)
        log.info("Loaded engine size: %g MiB", engine.size / (1 << 20))
        log.info("Engine deserialized in %g sec.", time.perf_counter() - began)
        log.info("Precision: %s", precision.upper())
        log.debug("Targets: %s", ", ".join(code.name for code in engine.targets))
        log.debug("Range of shapes: %s", str(engine.shapes) or "any")
        preparing.check_formats(settings, runner.signature)
        if "skipInference" in settings.given:
            _report_layers(settings, runner, device)
            log.info("Skipped inference phase since --skipInference is added.")
            return True
        feed = preparing.make_inputs(settings, runner.signature, engine.shapes.optimal)
        return _infer(settings, runner, device, feed)


def _log_all(lines: Iterable[str]) -> None:
    for line in lines:
        log.info("%s", line)


def _describe_device(device: Device) -> None:
    log.info("=== Device Information ===")
    if isinstance(device, CudaDevice):
        card = device.card
        log.info("Selected Device: %s", card.name)
        log.info("Compute Capability: %s", spell_capability(card.capability))
        log.info("SMs: %d", card.multiprocessors)
        log.info("Device Global Memory: %d MiB", card.memory >> 20)
    else:
        log.info("Selected Device: CPU. The times that are labelled GPU below are the CPU's.")


def _infer(settings: Settings, runner: Runner, device: Device, feed: Mapping[str, Array]) -> bool:
    outputs, given = _first_run(runner, feed), settings.given
    for side, arrays in (("Input", feed), ("Output", outputs)):
        for name, array in arrays.items():
            shape = spell_shape(array.shape)
            log.info("%s binding for %s with dimensions %s is created.", side, name, shape)
    _report_layers(settings, runner, device)
    is_accurate = _check_accuracy(settings, outputs)
    log.info("Starting inference")
    measurement = _measure(runner, feed, settings.pace)
    _log_all(summary.trace_lines(measurement, 1000 * settings.pace.warm_up, settings.averaged_runs))
    _log_all(["", *summary.summary_lines(measurement, settings.percentiles)])
    for warning in summary.summary_warnings(measurement, isinstance(device, CudaDevice)):
        log.warning("%s", warning)
    if path := settings.path("exportTimes"):
        exports.write_json(path, list(map(exports.time_record, measurement.iterations)))
    if "dumpOutput" in given:
        _log_all(exports.output_lines(outputs))
    if path := settings.path("exportOutput"):
        exports.write_json(path, exports.output_records(outputs))
    if "dumpProfile" in given or "exportProfile" in given:
        records = exports.profile_records(runner, feed, max(settings.pace.iterations, 1))
        _log_all(exports.profile_lines(records) if "dumpProfile" in given else ())
        if path := settings.path("exportProfile"):
            exports.write_json(path, records)
    return is_accurate


def _first_run(runner: Runner, feed: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs of an untimed run, which also finds the variant that the timed runs repeat."""
    try:
        return named_arrays(runner.signature, runner.run(feed))
    except InvalidArgument as error:
        shapes = spell_shapes({name: array.shape for name, array in feed.items()})
        raise InvalidArgument(
            f"{str(error).rstrip('.')}. The inputs were {shapes}; choose others with --shapes or "
            "--loadInputs."
        ) from error


def _measure(runner: Runner, feed: Mapping[str, Array], pace: Pace) -> Measurement:
    variant, feeds = runner.variants.recent[0], arrange_feed(runner.signature, feed)
    if not isinstance(device := variant.device, CudaDevice):
        return measure([HostLane(functools.partial(variant.run, feeds))], pace)
    with gpu_lanes(device.card, variant, feeds, pace) as lanes:
        return measure(lanes, pace)


def _report_layers(settings: Settings, runner: Runner, device: Device) -> None:
    placements = placement_of(runner.variants.recent[0].program, device.name)
    records, signature = list(map(exports.layer_record, placements)), runner.signature
    is_detailed = settings.given.get("profilingVerbosity") in ("detailed", "verbose")
    bindings = [x.name for x in (*signature.inputs, *signature.outputs) if not x.has_default]
    lines = [f"Name: {x['Name']}, LayerType: {x['LayerType']}, On: {x['Device']}" for x in records]
    if "dumpLayerInfo" in settings.given:
        layers = lines if is_detailed else [x["Name"] for x in records]
        _log_all(["Layer Information:", "Layers:", *layers, "Bindings:", *bindings])
    else:
        for line in lines:
            log.debug("%s", line)
    if path := settings.path("exportLayerInfo"):
        exported = [x if is_detailed else x["Name"] for x in records]
        exports.write_json(path, {"Layers": exported, "Bindings": bindings})


def _check_accuracy(settings: Settings, outputs: Mapping[str, Array]) -> bool:
    if (accuracy := settings.accuracy) is None:
        return True
    verdicts = []
    for name, path in specs.files_of("loadRefOutputs", settings.given, outputs).items():
        actual = outputs[name]
        reference = specs.read_raw(path, name, DType.of(actual.dtype), actual.shape, log.warning)
        loss = accuracy.loss(actual, reference)
        verdicts.append(loss <= accuracy.threshold)
        (log.info if verdicts[-1] else log.error)(
            "Output %s has the %s loss %g, and --accuracyThreshold allows %g.",
            name,
            accuracy.algorithm,
            loss,
            accuracy.threshold,
        )
    return all(verdicts)
