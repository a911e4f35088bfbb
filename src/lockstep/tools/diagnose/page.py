"""A comparison as one page, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from html import escape

from lockstep.diagnosis.divergence import Divergence, Search
from lockstep.diagnosis.tolerances import flatten
from lockstep.dtypes import DType
from lockstep.tools.diagnose.examination import Examination
from lockstep.tools.diagnose.results import Comparison

_CUTS = 16
_NEIGHBOURS, _MOST_NEIGHBOURS = 3, 20
# The plot's frame, and the powers of ten at its lower and upper edge.
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 880, 20, 260
_LOWEST, _HIGHEST = -9, 1

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>lockstep compare</title>
<style>
:root { color-scheme: light dark; --good: #2a8a4a; --bad: #d33; --faint: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 58rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2rem }
p, td { overflow-wrap: anywhere }
.verdict { border-left: 5px solid var(--good); padding: .6rem 1rem; background: #8881 }
.verdict.bad { border-color: var(--bad) }
table { border-collapse: collapse; width: 100%; font-size: .9rem }
th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid var(--faint) }
td { vertical-align: top; min-width: 3.5rem; white-space: pre-line }
@media (min-width: 50rem) { td + td { min-width: 11rem } }
tr.bad { background: #d333 } tr.involved { background: #e9a82826 }
svg { width: 100%; font-size: 12px } text { fill: currentColor }
line { stroke: var(--faint) } polyline { fill: none; stroke: #888 }
line.mark { stroke: var(--bad); stroke-dasharray: 5 4 }
circle { fill: var(--good) } circle.bad { fill: var(--bad) }
</style>
"""


def render_page(examination: Examination, result: Comparison) -> str:
    parts = [
        f"<h1>{escape(result.on)} against {escape(result.against)}: {result.verdict}</h1>",
        f'<p class="verdict {"bad" * result.is_fault}">{escape(result.summary)}</p>',
    ]
    if result.not_finite:
        parts.append(f"<p>On the trusted side too: {escape(result.not_finite)}</p>")
    if result.outputs:
        rows = [
            _row(
                [x.name, f"{x.type} {list(x.shape)}", f"{x.error:.1e}", f"{x.tolerance:.0e}"],
                "bad" * (x.error > x.tolerance),
            )
            for x in result.outputs
        ]
        parts += ["<h2>Outputs</h2>", _table(["output", "type", "relative error", "allowed"], rows)]
    if result.outputs and examination.search.network.steps:
        parts += ["<h2>Error along the graph</h2>", _plot(examination.search, result.divergence)]
    if result.divergence is not None:
        parts += [
            "<h2>Around that node</h2>",
            _neighbourhood(examination.search, result.divergence),
        ]
    if result.sweep:
        rows = [_row([x.dimension, str(x.size), x.verdict, x.detail]) for x in result.sweep]
        parts += ["<h2>Edge sizes</h2>", _table(["dimension", "size", "verdict", "detail"], rows)]
    return _HEAD + "\n".join(parts) + "\n</html>\n"


def _row(cells: Iterable[str], style: str = "") -> str:
    return f'<tr class="{style}">{"".join(f"<td>{escape(x)}</td>" for x in cells)}</tr>'


def _table(header: Sequence[str], rows: Sequence[str]) -> str:
    return f"<table><tr>{''.join(f'<th>{x}</th>' for x in header)}</tr>{''.join(rows)}</table>"


def _height(error: float) -> float:
    power = min(math.log10(max(error, 10.0**_LOWEST)), _HIGHEST)
    return round(_BOTTOM - (power - _LOWEST) / (_HIGHEST - _LOWEST) * (_BOTTOM - _TOP), 1)


def _plot(search: Search, divergence: Divergence | None) -> str:
    """The error after the graph's first nodes, as SVG. Each point is one run, so fusion stays."""
    steps = search.network.steps
    ends = {math.ceil(len(steps) * (cut + 1) / _CUTS) for cut in range(_CUTS)}
    ends |= {end for start, end in search.probes if start == 0}
    ends |= {divergence.position, divergence.position + 1} - {0} if divergence else set()

    def across(end: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * end / len(steps), 1)

    shapes, points = [], []
    for power in range(_LOWEST, _HIGHEST + 1, 2):
        y, sign = _height(10.0**power), {_LOWEST: "≤ ", _HIGHEST: "≥ "}.get(power, "")
        shapes.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{sign}1e{power}</text>')
    for end in sorted({round(len(steps) * quarter / 4) for quarter in range(5)}):
        shapes.append(
            f'<text x="{across(end)}" y="{_BOTTOM + 20}" text-anchor="middle">{end}</text>'
        )
    if divergence is not None:
        x = across(divergence.position + 1)
        shapes.append(f'<line class="mark" x1="{x}" x2="{x}" y1="{_TOP}" y2="{_BOTTOM}"/>')
    dots = []
    for end in sorted(ends):
        if (probe := search.probe(0, end)).differences:
            error = max(x.error for x in probe.differences)
            x, y = across(end), _height(error)
            points.append(f"{x},{y}")
            title = f"<title>{escape(steps[end - 1].label)}: {error:.1e}</title>"
            style = "bad" * bool(probe.wrong)
            dots.append(f'<circle class="{style}" cx="{x}" cy="{y}" r="4">{title}</circle>')
    return (
        f'<svg viewBox="0 0 900 290" role="img" aria-label="Relative error by number of nodes">'
        f'{"".join(shapes)}<polyline points="{" ".join(points)}"/>{"".join(dots)}</svg>'
        "<p>The largest relative error when the graph is cut after so many nodes. Red points are "
        "beyond their tolerance. Point at one for its node.</p>"
    )


def _neighbourhood(search: Search, divergence: Divergence) -> str:
    steps, rows = search.network.steps, []
    first = max(divergence.window[0] - _NEIGHBOURS, divergence.position - _MOST_NEIGHBOURS, 0)
    for position in range(first, min(divergence.position + _NEIGHBOURS + 1, len(steps))):
        step = steps[position]
        written = flatten({name: search.values[name] for name in step.writes})
        outputs = [f"{name}: {DType.of(x.dtype)} {list(x.shape)}" for name, x in written.items()]
        cells = [str(position + 1), step.label, "\n".join(step.proto.input), "\n".join(outputs)]
        involved = "involved" * (position in divergence.window)
        rows.append(_row(cells, "bad" if position == divergence.position else involved))
    note = "<p>The difference first shows at the red node. The tinted ones run with it.</p>"
    return _table(["number", "node", "reads", "writes"], rows) + note
