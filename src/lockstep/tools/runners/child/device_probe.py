"""The doctor's probes of the driver and of lockstep itself. Each reports facts as it finds them."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path
from typing import Any

from lockstep.errors import InvalidArgument, UnsupportedModel
from lockstep.models.runner import open_compiled
from lockstep.program.target import Options
from lockstep.runtime.cpu.device import CpuDevice
from lockstep.runtime.cuda.card import identify
from lockstep.runtime.cuda.device import CudaDevice
from lockstep.runtime.cuda.driver import Driver
from lockstep.runtime.device import Device
from lockstep.runtime.loaded import LoadedProgram
from lockstep.store.engine import EngineFile, is_engine
from lockstep.tools.engines import Engine
from lockstep.tools.feeds import make_feed

from .common import Failure, Report


class _Warnings(logging.Handler):
    def __init__(self, report: Report) -> None:
        super().__init__(logging.WARNING)
        self._report = report
        self._messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())
        self._report({"warnings": self._messages})


def driver(report: Report) -> None:
    library = Driver()
    report({"version": library.version})
    if status := library.start():
        report({"status": status})
        raise library.error("cuInit", status)
    gpus = [identify(library, x) for x in range(library.integer("cuDeviceGetCount"))]
    report({"gpus": list(map(dataclasses.asdict, gpus))})


def _open_device(report: Report, gpu: int | None, tensor_cores: bool) -> Device:
    logging.getLogger("lockstep").addHandler(_Warnings(report))
    return CpuDevice() if gpu is None else CudaDevice(gpu, tensor_cores=tensor_cores)


def kernels(report: Report, model: bytes, x: Any, gpu: int | None, tensor_cores: bool) -> None:
    """Compiles and runs a network past the disk cache, so that the compilers are tried too."""
    from lockstep.compiler.frontend.load import load_model
    from lockstep.compiler.pipeline import compile_model

    device = _open_device(report, gpu, tensor_cores)
    program = compile_model(load_model(model), device.target, Options(), {}).program
    loaded = LoadedProgram(program, device)
    report({"stage": "run"})
    report({"y": loaded.run([x.copy()])[0]})


def model(
    report: Report,
    path: str,
    inputs: str | None,
    shapes: dict[str, list[int]] | None,
    gpu: int | None,
    tensor_cores: bool,
) -> None:
    given = None if shapes is None else {name: tuple(shape) for name, shape in shapes.items()}
    if given is None and inputs is None and is_engine(Path(path)):
        given = dict(EngineFile(Path(path)).shapes.optimal)
    try:
        device = _open_device(report, gpu, tensor_cores)
        precision = Engine.suiting(Path(path), device.name).precision
        runner = open_compiled(Path(path), device, Options(precision))
        report({"stage": "run"})
        try:
            runner.run(make_feed(runner.signature, Path(inputs) if inputs else None, given))
        except InvalidArgument as error:
            raise Failure("input", str(error)) from None
    except UnsupportedModel as error:
        raise Failure("unsupported", str(error)) from None
