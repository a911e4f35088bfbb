"""Finds the release of onnxruntime that brought a fault in, or fixed it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from lockstep.diagnosis.divergence import Outcome
from lockstep.errors import DeviceError, InvalidArgument
from lockstep.tools.diagnose.examination import Examination
from lockstep.tools.runners.runner import ChildRunner


@dataclass(frozen=True)
class History:
    """Which releases have a fault. `tried` maps them to good, bad or untestable.

    `bad` is the bad one nearest the change.
    """

    summary: str
    tried: dict[str, str]
    first_bad: str | None = None
    first_fixed: str | None = None
    bad: str | None = None


def search_releases(base: Examination, releases: list[str]) -> History:
    """Bisects sorted releases. One that cannot start, or fails in another way, is passed over."""
    oldest, newest = releases[0], releases[-1]
    ends = {release: _fault_in(base, release) for release in (oldest, newest)}
    tried = {release: "bad" if fault else "good" for release, fault in ends.items()}
    if tried[oldest] == tried[newest]:
        text = f"{oldest} and {newest} are both {tried[oldest]}, so those between were not tried."
        return History(text, tried, bad=newest if ends[newest] else None)
    fault = ends[oldest] or ends[newest]
    assert fault is not None
    before, after, between = oldest, newest, releases[1:-1]
    while between:
        middle = len(between) // 2
        release = between.pop(middle)
        tried[release] = _state_of(base, release, fault)
        if tried[release] == tried[oldest]:
            before, between = release, between[middle:]
        elif tried[release] == tried[newest]:
            after, between = release, between[:middle]
    tried = {release: tried[release] for release in releases if release in tried}
    passed = releases[releases.index(before) + 1 : releases.index(after)]
    caveat = f" Between them, {', '.join(passed)} cannot be tested." if passed else ""
    if ends[oldest]:
        text = f"The fault is in {before}, and fixed in {after}.{caveat}"
        return History(text, tried, first_fixed=after, bad=before)
    text = f"{before} is good, and {after} is the first bad release.{caveat}"
    return History(text, tried, first_bad=after, bad=after)


def _state_of(base: Examination, release: str, fault: Outcome) -> str:
    try:
        found = _fault_in(base, release)
    except (DeviceError, InvalidArgument):
        return "untestable"
    return "good" if found is None else "bad" if found.shows(fault.failure) else "untestable"


def _fault_in(base: Examination, release: str) -> Outcome | None:
    tested = base.pair.tested
    with ChildRunner(f"onnxruntime=={release}", tested.seconds, progress=tested.progress) as runner:
        runner.started()
        trial = Examination(dataclasses.replace(base.pair, tested=runner), base.case, base.expected)
        is_fault = trial.outcome.failure is not None or trial.verdict.is_fault
        return trial.outcome if is_fault else None
