"""What `compare` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from lockstep.diagnosis.divergence import Divergence
from lockstep.tools.diagnose.sweeping import SweepPoint


@dataclass(frozen=True)
class OutputError:
    """`error` is relative, and is what `tolerance` bounds. `largest` is an absolute difference."""

    name: str
    type: str
    shape: tuple[int, ...]
    error: float
    largest: float | None
    tolerance: float


@dataclass(frozen=True)
class Comparison:
    """`not_finite` describes where the trusted side first makes a NaN or an infinity."""

    on: str
    against: str
    is_fault: bool
    verdict: str
    summary: str
    outputs: list[OutputError] = field(default_factory=list)
    divergence: Divergence | None = None
    not_finite: str | None = None
    sweep: list[SweepPoint] = field(default_factory=list)
