"""Opens a model on a device of lockstep, or in onnxruntime to compare with."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.api.provider_options import require_known
from lockstep.api.providers import CPU, CUDA
from lockstep.compat import import_real
from lockstep.errors import DeviceError, InvalidArgument
from lockstep.models.runner import Runner, open_compiled, open_reference
from lockstep.program.target import CPU_PRECISIONS, PRECISIONS, Options
from lockstep.program.target import Progress as Progress
from lockstep.runtime.cpu.device import CpuDevice
from lockstep.runtime.device import Device
from lockstep.store.engine import EngineFile, is_engine
from lockstep.store.source import Source

# With this entry, onnxruntime's 8-bit sums do not saturate on AVX2.
EXACT_SUMS = "session.x64quantprecision"

_PRECISIONS_OF = {"cpu": CPU_PRECISIONS, "cuda": PRECISIONS}


@dataclass(frozen=True)
class Engine:
    """Where a model runs: on cpu, cuda or reference. 0 `threads` means one for each core."""

    device: str = "cpu"
    precision: str = "fp32"
    threads: int = 0

    def __post_init__(self) -> None:
        if self.precision not in _PRECISIONS_OF.get(self.device, ["fp32"]):
            require_known("precision", self.precision, PRECISIONS)
            devices = [x for x, known in _PRECISIONS_OF.items() if self.precision in known]
            places = " and ".join("GPU" if x == "cuda" else "CPU" for x in devices)
            raise InvalidArgument(
                f"The precision {self.precision} exists only on the {places}. Choose the device "
                f"{' or '.join(devices)}, or the precision fp32."
            )

    @staticmethod
    def suiting(
        path: Path, device: str | None = None, precision: str | None = None, threads: int = 0
    ) -> Engine:
        """The given settings, completed by those of an engine file, or else by defaults."""
        built = EngineFile(path) if is_engine(path) else None
        device = device or (built.device if built else "cpu")
        own = built.precision if built and built.device == device else "fp32"
        return Engine(device, precision or own, threads)

    def open(self, source: Source | Path | bytes, progress: Progress | None = None) -> Runner:
        if self.device == "reference":
            return open_reference(source)
        return open_compiled(source, self.new_device(), Options(self.precision), progress)

    def run(self, source: Path | bytes, feed: Mapping[str, Any]) -> list[Any]:
        return self.open(source).run(feed)

    def new_device(self, gpu: int = 0) -> Device:
        if self.device == "cpu":
            return CpuDevice(self.threads)
        from lockstep.runtime.cuda.device import CudaDevice

        try:
            return CudaDevice(gpu)
        except DeviceError as error:
            raise DeviceError(f"The GPU cannot be used: {error}.") from error


def open_onnxruntime(
    model: Path, device: str = "cpu", threads: int = 0, *, exact_sums: bool = False
) -> Any:
    """A session at its default settings, on the GPU if that is asked for and its build has one.

    Of an engine, it gets the portable model.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        onnxruntime = import_real()
    except ImportError:
        raise InvalidArgument(
            "onnxruntime is not installed. Install it with `pip install onnxruntime`."
        ) from None
    onnxruntime.set_default_logger_severity(3)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    on_gpu = device == "cuda" and CUDA in onnxruntime.get_available_providers()
    if exact_sums:
        options.add_session_config_entry(EXACT_SUMS, "1")
    with _as_onnx(Path(model)) as source:
        given = source if isinstance(source, bytes) else str(source)
        return onnxruntime.InferenceSession(given, options, [CUDA if on_gpu else CPU])


def _as_onnx(model: Path) -> contextlib.AbstractContextManager[Path | bytes]:
    if not is_engine(model):
        return contextlib.nullcontext(model)
    from lockstep.compiler.frontend.load import load_model
    from lockstep.compiler.frontend.protos import whole_proto
    from lockstep.diagnosis.running import stored

    return stored(whole_proto(load_model(model)))
