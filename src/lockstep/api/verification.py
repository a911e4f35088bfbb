"""`SessionOptions.verify`: checks the first run of each compiled variant against the reference."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.diagnosis.divergence import Divergence, Search
from lockstep.diagnosis.network import Network
from lockstep.diagnosis.running import Values
from lockstep.diagnosis.tolerances import differences
from lockstep.errors import CompilerError
from lockstep.models.feeds import arrange_feed
from lockstep.models.runner import Runner, open_compiled, open_reference
from lockstep.program.target import Options
from lockstep.runtime.control import Control
from lockstep.runtime.device import Device
from lockstep.runtime.loaded import LoadedProgram
from lockstep.store.source import Source
from lockstep.threads import without_forks

_log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class VerifiedRunner(Runner):
    """A Runner that checks each variant against the reference, at every run until it passes."""

    source: Source
    device: Device
    options: Options
    passed: weakref.WeakSet[LoadedProgram] = field(default_factory=weakref.WeakSet)

    def run(self, feed: Mapping[str, Any], *control: Control) -> list[Any]:
        feeds = arrange_feed(self.signature, feed)

        def run_variant(variant: LoadedProgram) -> list[Any]:
            if variant in self.passed:
                return variant.run(feeds, *control)
            reference = open_reference(self.source)
            reference.variants.random_stream.put_back(variant.random_stream.peek())
            results = variant.run(feeds, *control)
            self._check(feed, results, reference.run(feed))
            self.passed.add(variant)
            return results

        return self.variants.attempt(run_variant)

    @without_forks()
    def _check(self, feed: Values, results: list[Any], wanted: list[Any]) -> None:
        actual = dict(zip(self.output_names, results, strict=True))
        expected = dict(zip(self.output_names, wanted, strict=True))
        found = differences(actual, expected, self.options.precision)
        if all(difference.is_acceptable for difference in found):
            return
        worst = next(difference for difference in found if not difference.is_acceptable)
        problem = (
            f"The output {worst.name!r} differs from the reference by {worst.error:.1e} "
            f"(allowed: {worst.tolerance:.0e})."
        )
        network = Network(self.source, feed)
        search = Search(network, self._run_piece, _run_reference, self.options.precision)
        cause = search.first_divergence()
        if cause is not None and not cause.is_fault:
            _log.warning("%s %s", problem, cause.explanation)
        elif cause is not None or not any(step.is_random for step in network.steps):
            raise CompilerError(f"{problem} {_advice(cause)}")

    def _run_piece(self, source: Path | bytes, feed: Values) -> list[Any]:
        return open_compiled(source, self.device, self.options).run(feed)


def _run_reference(source: Source | Path | bytes, feed: Values) -> list[Any]:
    return open_reference(source).run(feed)


def _advice(cause: Divergence | None) -> str:
    if cause is not None and cause.cause == "overflow":
        return cause.explanation
    where = cause.explanation if cause else "No part of the model differs when it runs alone."
    return f"{where} Run `lockstep bisect` on this model and input, and please report the result."
