"""The text form of what compare, bisect and reduce find."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep.cli.reports import spell_feed
from lockstep.cli.terminal import print_table, say
from lockstep.dtypes import Array
from lockstep.program.shapes import spell_shape

if TYPE_CHECKING:
    from lockstep.tools.diagnose import Bisection, Comparison, Reduction


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"


def print_comparison(feed: Mapping[str, Array], result: Comparison) -> None:
    say(f"Inputs: {spell_feed(feed)}", "")
    if result.sweep:
        rows = [
            [
                x.dimension,
                str(x.size),
                _number(x.error),
                x.verdict,
                x.detail * (x.verdict != "agree"),
            ]
            for x in result.sweep
        ]
        print_table(["dimension", "size", "relative error", "verdict", "detail"], rows)
        say("")
    if result.outputs:
        rows = [
            [x.name, x.type, spell_shape(x.shape), *map(_number, (x.largest, x.error, x.tolerance))]
            for x in result.outputs
        ]
        print_table(["output", "type", "shape", "largest gap", "relative error", "allowed"], rows)
        say("")
    say(result.summary)
    if result.not_finite:
        say(f"On {result.against}: {result.not_finite}")
    if result.is_fault:
        say("`lockstep bisect` names the cause, and `lockstep reduce` makes a small example.")


def print_bisection(model: Path, result: Bisection) -> None:
    if result.releases is not None:
        print_table(["release", "result"], list(result.releases.tried.items()))
        say("", result.releases.summary, "")
    say(result.symptom, "", result.summary)
    if result.workaround:
        lines = [f"path = {str(model)!r}", *result.workaround]
        say("", "These lines were run, and avoid the fault:", "", *(f"    {x}" for x in lines))


def print_reduction(result: Reduction) -> None:
    say(result.summary)
    if not result.is_fault:
        return
    shapes = ", ".join(f"{name}:{spell_shape(x)}" for name, x in result.inputs.items()) or "none"
    say("", f"{result.original_nodes} node(s) became {result.nodes}. Inputs: {shapes}")
    if result.unscrubbed:
        say(f"Not scrubbed: {', '.join(result.unscrubbed)}.")
    say(f"Wrote {', '.join(result.files)}.")
