"""The doctor's probes of onnxruntime and TensorRT. Each reports facts as it finds them."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
from typing import Any

from .common import Report


def _import_onnxruntime() -> Any:
    onnxruntime = importlib.import_module("onnxruntime")
    if not hasattr(onnxruntime, "InferenceSession"):
        raise ImportError("files are missing, as after one of two wheels was uninstalled")
    if hasattr(onnxruntime, "disable_telemetry_events"):
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def onnxruntime_build(report: Report) -> None:
    onnxruntime = _import_onnxruntime()
    report({"version": onnxruntime.__version__})
    report({"providers": onnxruntime.get_available_providers()})


def provider(report: Report, name: str, model: bytes, x: Any) -> None:
    """Runs a provider as a plain program would: with nothing preloaded, and free to fall back."""
    try:
        session = _import_onnxruntime().InferenceSession(model, providers=[name])
        report({"y": session.run(None, {"x": x})[0], "used": session.get_providers()[0]})
    finally:
        if name.startswith("CUDA"):
            report({"cudnn": _library_version("cudnn", "cudnnGetVersion", 9)})


def tensorrt_library(report: Report) -> None:
    """Reports the version of a TensorRT that was installed without its Python package."""
    if version := _library_version("nvinfer", "getInferLibVersion", 10):
        report({"version": version})


def _library_version(library: str, function: str, first_wide: int) -> str | None:
    """8.6.1 is the number 8601. From the major version `first_wide` on, 10.6.1 is 100601."""
    for major in range(first_wide + 2, 7, -1):
        with contextlib.suppress(OSError, AttributeError):
            number = ctypes.CDLL(f"lib{library}.so.{major}")[function]()
            rest = number % (10_000 if major >= first_wide else 1000)
            return f"{major}.{rest // 100}.{rest % 100}"
    return None


def tensorrt_package(report: Report, builds: bool) -> None:
    tensorrt = importlib.import_module("tensorrt")
    report({"version": tensorrt.__version__})
    if not builds:
        return
    errors: list[str] = []

    class Logger(tensorrt.ILogger):  # type: ignore[misc,name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(tensorrt.ILogger.Severity.ERROR):
                errors.append(message)

    logger = Logger()
    try:
        builder = tensorrt.Builder(logger)
        # The flag for an explicit batch is the first. Since version 10 there is no other kind.
        network = builder.create_network(int(int(tensorrt.__version__.partition(".")[0]) < 10))
        x = network.add_input("x", tensorrt.float32, (1, 8, 8, 8))
        network.mark_output(network.add_activation(x, tensorrt.ActivationType.RELU).get_output(0))
        plan = builder.build_serialized_network(network, builder.create_builder_config())
    except Exception as error:  # Its exceptions tell less than its log.
        errors.append(str(error))
        plan = None
    if plan is None:
        raise RuntimeError(errors[0] if errors else "it builds no engine, and logs no reason")
    report({"has_built": True})
