"""Runs models on lockstep, past its disk cache, and reports each decision of its optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lockstep
from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.pipeline import compile_model
from lockstep.models.feeds import arrange_feed
from lockstep.models.runner import open_reference
from lockstep.program.target import Options
from lockstep.runtime.loaded import LoadedProgram
from lockstep.runtime.variants import Variants
from lockstep.tools.engines import Engine

from .common import Report, open_by_lines


@dataclass(kw_only=True)
class _ReportingLedger(Ledger):
    report: Report
    labels: Sequence[str]

    def is_enabled(self, rule: str) -> bool:
        if enabled := super().is_enabled(rule):
            self.report({"asked": rule})
        return enabled

    def allow(self, rule: str, origins: frozenset[int]) -> bool:
        if allowed := super().allow(rule, origins):
            nodes = [self.labels[origin] for origin in sorted(origins)]
            self.report({"applied": rule, "number": len(self.applied), "nodes": nodes})
        return allowed


def start(report: Report, device: str, precision: str) -> str:
    if device != "reference":
        Engine(device, precision).new_device()
    return f"lockstep {lockstep.__version__}"


def run(
    report: Report,
    model: str | bytes,
    feed: dict[str, Any],
    device: str,
    precision: str,
    optimize: bool = True,
    disabled: Sequence[str] = (),
    limit: int | None = None,
    lines: list[str] | None = None,
) -> Any:
    if lines:
        return open_by_lines(lines, model).run(None, feed)
    source = Path(model) if isinstance(model, str) else model
    if device == "reference":
        return open_reference(source).run(feed)
    loaded, hardware = load_model(source), Engine(device, precision).new_device()
    options = Options(precision, optimize, tuple(disabled), limit)

    def build(hints: Mapping[str, int]) -> LoadedProgram:
        ledger = _ReportingLedger(
            options.disabled, limit if optimize else 0, report=report, labels=loaded.labels
        )
        compiled = compile_model(loaded, hardware.target, options, hints, ledger=ledger)
        return LoadedProgram(compiled.program, hardware)

    return Variants(build({}), build).run(arrange_feed(loaded.signature, feed))
