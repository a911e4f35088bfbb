"""What a build is asked for, and what it reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.program.shapes import ShapeRange
from lockstep.program.target import Target
from lockstep.tools.engines import Engine


@dataclass(frozen=True)
class Tuning:
    """The outcome of tuning. `median_ms` has each candidate's time, if the hardware is present."""

    target: str
    chosen: str
    median_ms: dict[str, float]


@dataclass(frozen=True)
class Build:
    """The report on a build.

    `kept_wide` names the nodes that stay float32 in `fp16`, and `errors` what is left of that
    mode's relative L2 error in each output. Both need `inputs`. The errors are simulated unless the
    GPU is present.
    """

    output: str
    size: int
    device: str
    precision: str
    targets: list[str]
    variants: int
    seconds: float = 0.0
    kept_wide: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    are_errors_simulated: bool = False
    tunings: list[Tuning] = field(default_factory=list)


@dataclass(frozen=True)
class Order:
    """What is to be built. Without `targets`, it is for the hardware of `engine`."""

    model: Path
    output: Path
    engine: Engine
    shapes: ShapeRange
    targets: Sequence[Target]
    tune: bool
    inputs: Path | Mapping[str, Any] | None
