"""`compare`: whether a runner gets a model right, and where it first goes wrong."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

import numpy as np

from lockstep.diagnosis.running import Values
from lockstep.diagnosis.tolerances import flatten
from lockstep.dtypes import Array, DType
from lockstep.tools.diagnose.dumping import dump_values
from lockstep.tools.diagnose.examination import (
    HEALTHY,
    Examination,
    ModelSource,
    Setup,
    TrustedFailed,
    open_case,
    open_pair,
)
from lockstep.tools.diagnose.page import render_page
from lockstep.tools.diagnose.results import Comparison, OutputError
from lockstep.tools.diagnose.sweeping import SweepPoint, sweep_sizes
from lockstep.tools.outputs import summarize


def compare(
    model: ModelSource,
    feed: Values | None = None,
    setup: Setup | None = None,
    *,
    sweep: bool = False,
    dump: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Runs a model on both runners, and finds the first node at which they differ.

    `sweep` also tries edge sizes. `dump` is a folder for all values, `html` a page's file.
    """
    setup, case = setup or Setup(), open_case(model, feed)
    with open_pair(setup) as pair:
        try:
            examination = Examination(pair, case)
        except TrustedFailed as failure:
            if failure.kind == "error":
                raise
            return Comparison(setup.on, setup.against, True, failure.kind, str(failure))
        points: list[SweepPoint] = []
        where = ""
        if sweep and not examination.verdict.is_fault:
            points, faulty = sweep_sizes(examination)
            if faulty is not None:
                first = next(x for x in points if x.verdict not in (*HEALTHY, "skipped"))
                examination, where = faulty, f"With {first.dimension} = {first.size}: "
        result = _describe(examination)
        result = dataclasses.replace(result, summary=where + result.summary, sweep=points)
        if dump is not None:
            dump_values(examination, Path(dump))
        if html is not None:
            Path(html).write_text(render_page(examination, result), "utf-8", "backslashreplace")
    return result


def _describe(examination: Examination) -> Comparison:
    verdict, expected = examination.verdict, flatten(examination.expected)
    has_not_finite = any(summarize(*item).not_finite for item in expected.items())
    return Comparison(
        examination.pair.tested.name,
        examination.pair.trusted.name,
        verdict.is_fault,
        verdict.kind,
        verdict.text,
        output_errors(examination),
        verdict.divergence,
        examination.search.first_not_finite() if has_not_finite else None,
    )


def output_errors(examination: Examination) -> list[OutputError]:
    actual, expected = flatten(examination.outcome.outputs), flatten(examination.expected)
    errors = []
    for x in examination.outcome.differences:
        ours, theirs = (actual | expected)[x.name], (expected | actual)[x.name]
        largest = _largest_gap(ours, theirs) if x.name in actual and x.name in expected else None
        label = DType.of(theirs.dtype).label
        errors.append(OutputError(x.name, label, theirs.shape, x.error, largest, x.tolerance))
    return errors


def _largest_gap(one: Array, other: Array) -> float | None:
    if one.shape != other.shape or DType.STRING in (DType.of(one.dtype), DType.of(other.dtype)):
        return None
    with np.errstate(all="ignore"):
        gaps = np.abs(one.astype(np.float64) - other.astype(np.float64))
    return float(np.max(gaps, initial=0, where=~np.isnan(gaps)))
