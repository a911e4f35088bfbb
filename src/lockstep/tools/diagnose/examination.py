"""One model and feed on two runners: whether they differ, and why."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.compiler.frontend.load import load_model
from lockstep.diagnosis.divergence import Divergence, Outcome, Search
from lockstep.diagnosis.network import Network
from lockstep.diagnosis.running import RunFailed, Values, attempt
from lockstep.diagnosis.tolerances import differences
from lockstep.errors import InvalidArgument
from lockstep.models.feeds import arrange_feed
from lockstep.program.signature import Signature
from lockstep.tools.feeds import make_feed
from lockstep.tools.hub import locate_model
from lockstep.tools.runners.runner import ChildRunner

ModelSource = str | bytes | os.PathLike[str]
HEALTHY = ("agree", "rounding", "random")

# The trusted side is often the interpreter, which is slow.
_LEAST_TRUSTED_SECONDS = 600
_FAILURES = {
    "error": "raises an error",
    "crash": "crashes",
    "hang": "hangs",
    "fallback": "falls back to another provider",
}


@dataclass(frozen=True)
class Setup:
    """The settings of a diagnosis: `on` is the runner under test, and `against` the trusted one.

    `timeout` is for one load and run. A `tolerance` replaces those of the element types and the
    precision. `progress` is told in a line of each run that begins.
    """

    on: str = "cpu"
    against: str = "reference"
    precision: str = "fp32"
    tolerance: float | None = None
    timeout: float = 120.0
    progress: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        if not 0 < self.timeout < 1e6:
            raise InvalidArgument(f"The timeout must be above 0 and below 1e6, not {self.timeout}.")
        if self.tolerance is not None and not self.tolerance >= 0:
            raise InvalidArgument(f"The tolerance must be 0 or more, not {self.tolerance}.")


@dataclass(frozen=True)
class Pair:
    tested: ChildRunner
    trusted: ChildRunner
    tolerance: float | None

    @property
    def precision(self) -> str:
        """The coarser of the two runners' precisions."""
        return self.trusted.precision if self.tested.precision == "fp32" else self.tested.precision


@contextlib.contextmanager
def open_pair(setup: Setup) -> Iterator[Pair]:
    patience = max(setup.timeout, _LEAST_TRUSTED_SECONDS)
    with (
        ChildRunner(setup.on, setup.timeout, setup.precision, setup.progress) as tested,
        ChildRunner(setup.against, patience, progress=setup.progress) as trusted,
    ):
        # A runner that is not there is no finding about the model.
        tested.started()
        trusted.started()
        yield Pair(tested, trusted, setup.tolerance)


@dataclass(frozen=True)
class Case:
    source: Path | bytes
    feed: Values
    signature: Signature

    @property
    def outputs(self) -> list[str]:
        return [port.name for port in self.signature.outputs]


def open_case(model: ModelSource, feed: Values | None) -> Case:
    """A model with its checked feed, or with seeded data."""
    source = model if isinstance(model, bytes) else locate_model(os.fspath(model))
    signature = load_model(source).signature
    given = make_feed(signature) if feed is None else feed
    checked = zip(signature.inputs, arrange_feed(signature, given), strict=True)
    arranged = {x.name: value for x, value in checked if given.get(x.name) is not None}
    return Case(source, arranged, signature)


class TrustedFailed(InvalidArgument):
    """The trusted runner failed, so there is nothing to compare with."""

    def __init__(self, runner: str, failure: RunFailed) -> None:
        super().__init__(
            f"{runner}, the trusted side, {describe_failure(failure)} Check the inputs, or choose "
            "another runner to compare against."
        )
        self.kind, self.reason = failure.kind, f"{runner} {describe_failure(failure)}"


def describe_failure(failure: RunFailed) -> str:
    return f"{_FAILURES[failure.kind]}: {str(failure).rstrip('.')}."


@dataclass(frozen=True)
class Verdict:
    """The finding on a case. `kind` is one of `HEALTHY`, or a cause of `Divergence`."""

    kind: str
    text: str
    divergence: Divergence | None = None

    @property
    def is_fault(self) -> bool:
        return self.kind not in HEALTHY


class Examination:
    """A lazy comparison of two runners on a case. `expected` spares the trusted side its run."""

    def __init__(self, pair: Pair, case: Case, expected: Values | None = None) -> None:
        self.pair, self.case = pair, case
        if expected is None:
            result = attempt(pair.trusted, case.source, case.outputs, case.feed)
            if isinstance(result, RunFailed):
                raise TrustedFailed(pair.trusted.name, result)
            expected = result
        self.expected = expected

    def run(self, source: Path | bytes | None = None, **settings: Any) -> Outcome:
        """Runs the tested side, with other settings or an equivalent model."""
        execute = functools.partial(self.pair.tested, **settings)
        outputs = attempt(execute, source or self.case.source, self.case.outputs, self.case.feed)
        return Outcome.of(outputs, self.expected, self.pair.precision, self.pair.tolerance)

    @functools.cached_property
    def outcome(self) -> Outcome:
        return self.run()

    @functools.cached_property
    def search(self) -> Search:
        pair, network = self.pair, Network(self.case.source, self.case.feed)
        failure = self.outcome.failure
        try:
            return Search(
                network, pair.tested, pair.trusted, pair.precision, pair.tolerance, failure
            )
        except RunFailed as error:
            raise TrustedFailed(pair.trusted.name, error) from None

    @functools.cached_property
    def verdict(self) -> Verdict:
        tested, trusted, failure = (
            self.pair.tested.name,
            self.pair.trusted.name,
            self.outcome.failure,
        )
        if self.outcome.is_good:
            return Verdict("agree", f"{tested} agrees with {trusted}.")
        if failure is not None:
            text = f"{tested} {describe_failure(failure)}"
            found = None if failure.kind == "fallback" else self.search.first_divergence()
            return Verdict(failure.kind, f"{text} {found.explanation}" if found else text, found)
        differ = f"{tested} differs from {trusted}"
        found = self.search.first_divergence()
        if found is not None:
            lead = f"{differ}." if found.is_fault else f"{differ}, but no node is wrong."
            return Verdict(found.cause, f"{lead} {found.explanation}", found)
        if random := [step.label for step in self.search.network.steps if step.is_random]:
            text = f"{random[0]} draws random numbers. Given the same ones, no node is wrong."
            return Verdict("random", f"{differ}, because {text}")
        return Verdict("wrong", f"{differ}, {self._explain_elusive()}")

    def _explain_elusive(self) -> str:
        traced = {name: self.search.values.get(name, x) for name, x in self.expected.items()}
        if all(x.is_acceptable for x in differences(traced, self.expected, self.pair.precision)):
            return "but only in the whole model: no piece of it shows the difference."
        trusted = self.pair.trusted.name
        return f"but {trusted} differs from itself once its values are exposed. Put it under test."
