"""What `compare` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from lockstep.diagnosis.divergence import Divergence
from lockstep.tools.diagnose.sweeping import SweepPoint


@dataclass(frozen=True)
class OutputError:
    """How far one output is off. `tolerance` bounds the relative `error`. `largest` is absolute."""

    name: str
    type: str
    shape: tuple[int, ...]
    error: float
    largest: float | None
    tolerance: float


@dataclass(frozen=True)
class Comparison:
    """The report of `compare`. `not_finite` tells of the trusted side's first NaN or infinity."""

    on: str
    against: str
    is_fault: bool
    verdict: str
    summary: str
    outputs: list[OutputError] = field(default_factory=list)
    divergence: Divergence | None = None
    not_finite: str | None = None
    sweep: list[SweepPoint] = field(default_factory=list)
