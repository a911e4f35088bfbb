"""Runs models on whichever onnxruntime this Python has."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import onnxruntime

from .common import Failure, Report, open_by_lines

_INFORMATION, _ERRORS = 1, 3


def start(report: Report, providers: list[str]) -> str:
    if hasattr(onnxruntime, "disable_telemetry_events"):
        onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(_ERRORS)
    if providers[0] != "CPUExecutionProvider" and hasattr(onnxruntime, "preload_dlls"):
        # CUDA's libraries are not found otherwise, if they came from pip.
        onnxruntime.preload_dlls()
    return f"onnxruntime {onnxruntime.__version__}"


def run(
    report: Report,
    model: str | bytes,
    feed: dict[str, Any],
    providers: list[str],
    optimize: bool = True,
    disabled: list[str] | None = None,
    lines: list[str] | None = None,
    verbose: bool = False,
) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _INFORMATION if verbose else _ERRORS
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if lines:
        session = open_by_lines(lines, model)
    else:
        keywords = {"disabled_optimizers": set(disabled)} if disabled else {}
        session = onnxruntime.InferenceSession(model, options, providers, **keywords)
    outputs = session.run(None, feed)
    # Asked last, since a run that fails on the GPU is quietly repeated on the CPU, too.
    used = session.get_providers()[0]
    if used != providers[0]:
        offered = ", ".join(onnxruntime.get_available_providers())
        raise Failure("fallback", f"{used} ran instead of {providers[0]} (available: {offered})")
    return outputs


def identifiers(report: Report) -> list[str]:
    """The names among the library's strings. Those of its rewrite rules are found nowhere else."""
    found: set[bytes] = set()
    for library in Path(onnxruntime.__file__).with_name("capi").glob("onnxruntime_pybind11_state*"):
        if library.suffix in (".so", ".pyd"):
            # Reversed, each name starts with its NUL, which the search can skip to.
            found.update(re.findall(rb"\0(\w{3,63}[A-Z])", library.read_bytes()[::-1]))
    return sorted(name[::-1].decode() for name in found)
