"""Narrows a fault that switching the optimizer off cures down to the rules to blame."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lockstep.diagnosis.searching import first_true, minimize
from lockstep.tools.diagnose.examination import Examination

# These only hold rules. To name one is right, but switches off far more than is needed.
_CONTAINER = re.compile("RuleBasedTransformer")


@dataclass(frozen=True)
class Decision:
    """The application of a rule of lockstep that brings the fault in. `number` counts from 1."""

    rule: str
    number: int
    nodes: list[str]


@dataclass(frozen=True)
class Blame:
    """The rules whose removal cures a fault. So does that of each of the `alternatives`."""

    culprits: list[str] = field(default_factory=list)
    alternatives: list[list[str]] = field(default_factory=list)
    decision: Decision | None = None


def blame(examination: Examination) -> Blame:
    @functools.cache
    def is_cured(disabled: tuple[str, ...]) -> bool:
        return examination.run(disabled=disabled).is_good

    def cures(names: Sequence[str]) -> bool:
        return is_cured(tuple(names))

    find = _blame_lockstep if examination.pair.tested.is_lockstep else _blame_onnxruntime
    return find(examination, cures)


def _blame_lockstep(examination: Examination, cures: Callable[[Sequence[str]], bool]) -> Blame:
    decision = _first_bad_decision(examination)
    if decision is not None and cures([decision.rule]):
        return Blame([decision.rule], decision=decision)
    # Leaving a rule out can give another one its turn, which only then becomes known.
    rules: list[str] = []
    while not examination.run(disabled=rules).is_good:
        reports = examination.pair.tested.last_child.reports
        if not (new := sorted({x["asked"] for x in reports if "asked" in x} - set(rules))):
            return Blame(decision=decision)
        rules += new
    return Blame(minimize(rules, cures), decision=decision)


def _first_bad_decision(examination: Examination) -> Decision | None:
    """The first application of a rule that brings the fault in.

    None if a rule fails while it is still looking for its pattern.
    """

    @functools.cache
    def attempt(limit: int | None) -> tuple[bool, dict[int, Decision]]:
        is_bad = not examination.run(limit=limit).is_good
        reports = [x for x in examination.pair.tested.last_child.reports if "applied" in x]
        # Each variant counts anew, and the last one to be compiled is the one that ran.
        start = max((at for at, x in enumerate(reports) if x["number"] == 1), default=0)
        made = [Decision(x["applied"], x["number"], x["nodes"]) for x in reports[start:]]
        return is_bad, {x.number: x for x in made}

    number = first_true(lambda limit: attempt(limit)[0], 0, len(attempt(None)[1]) + 1)
    return attempt(number)[1].get(number)


def _blame_onnxruntime(examination: Examination, cures: Callable[[Sequence[str]], bool]) -> Blame:
    names = _optimizer_names(examination)
    for candidates in ([x for x in names if not _CONTAINER.search(x)], names):
        if not cures(candidates):
            continue
        # No name in a set is needless, and yet a set without one of them may be smaller.
        sets = [minimize(candidates, cures)]
        for name in list(sets[0]):
            if cures(others := [x for x in candidates if x != name]):
                sets.append(minimize(others, cures))
        best, *rest = sorted(dict.fromkeys(tuple(sorted(x)) for x in sets), key=len)
        return Blame(list(best), list(map(list, rest)))
    return Blame()


def _optimizer_names(examination: Examination) -> list[str]:
    """A superset of onnxruntime's optimizers. Nothing lists them, but it ignores unknown names."""
    tested = examination.pair.tested
    strings: list[str] = tested.call("identifiers")
    # The linker stores a name that ends another one as that one's tail.
    names = {x[at.start() :] for x in strings for at in re.finditer("[A-Z](?=...)", x)}
    # Some names are put together at run time, and only the log has them. A load that fails cuts
    # the log short, so it is read with the names known so far switched off as well.
    for disabled in ([], sorted(names)):
        examination.run(disabled=disabled, verbose=True)
        names.update(re.findall(r"GraphTransformer (\S+) modified", tested.last_child.printed()))
    return sorted(names)
