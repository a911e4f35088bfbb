"""Asks a fresh child process, since the drivers and libraries under test may crash or hang."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lockstep.children.process import Child, ChildFailed, this_python
from lockstep.tools.doctor.environment import Failure
from lockstep.tools.runners.runner import SERVED

DEFAULT_SECONDS = 120.0


@dataclass(frozen=True)
class Answer:
    """What a probe found. `facts` holds all that the child reported, even if it failed later."""

    facts: dict[str, Any]
    failure: Failure | None
    printed: str


def ask(module: str, function: str, seconds: float, **arguments: Any) -> Answer:
    failure = None
    with Child(this_python(), SERVED / module) as child:
        try:
            child.call(seconds, function, **arguments)
        except ChildFailed as error:
            failure = Failure(error.kind, str(error))
        facts = {name: value for report in child.reports for name, value in report.items()}
        return Answer(facts, failure, child.printed())
