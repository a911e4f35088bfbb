"""Finds the first node at which an engine leaves the trusted one, by cutting the graph.

A probe runs a window of consecutive nodes on the trusted engine's values. Its outputs are only what
later nodes read, so all fusion inside the window stays as it is in the whole model.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lockstep.diagnosis.branches import with_taken_branches
from lockstep.diagnosis.network import Network, Piece
from lockstep.diagnosis.rounding import is_rounding
from lockstep.diagnosis.running import Execute, RunFailed, Values, stored
from lockstep.diagnosis.searching import first_true, gallop, least_true
from lockstep.diagnosis.tolerances import Difference, differences, flatten
from lockstep.dtypes import Array, DType
from lockstep.errors import LockstepError

_LARGEST_HALF = 65504
_FIRST_WINDOW = 32


@dataclass(frozen=True)
class Divergence:
    """The node at which results go wrong.

    `cause` is wrong, nan, overflow, rounding, or the kind of a `RunFailed`. `window` holds the
    positions of the nodes that show the difference when they run alone.
    """

    node: str
    position: int
    cause: str
    explanation: str
    window: tuple[int, ...]

    @property
    def is_fault(self) -> bool:
        return self.cause != "rounding"


@dataclass(frozen=True)
class Outcome:
    """A run beside the trusted one. `spoiled` names the outputs with a wrong NaN or infinity."""

    outputs: Values
    differences: list[Difference]
    spoiled: list[str]
    failure: RunFailed | None = None

    @staticmethod
    def of(
        outputs: Values | RunFailed, expected: Values, precision: str, tolerance: float | None
    ) -> Outcome:
        if isinstance(outputs, RunFailed):
            return Outcome({}, [], [], outputs)
        ours, theirs = flatten(outputs), flatten(expected)
        spoiled = [x for x in ours if x in theirs and _not_finite(ours[x]) > _not_finite(theirs[x])]
        return Outcome(outputs, differences(outputs, expected, precision, tolerance), spoiled)

    @property
    def wrong(self) -> list[Difference]:
        return [x for x in self.differences if not x.is_acceptable]

    @property
    def is_good(self) -> bool:
        return self.failure is None and not self.wrong

    def shows(self, failure: RunFailed | None) -> bool:
        """Whether it fails that way, or for None is wrong. Another failure tells nothing."""
        if failure is None:
            return bool(self.wrong)
        return self.failure is not None and self.failure.resembles(failure)


class Search:
    """Searches a network for the nodes at which `tested` leaves `trusted`.

    `failure` is how the whole model failed on `tested`, or None if it gave wrong results. Raises
    `RunFailed` if `trusted` cannot run the model.
    """

    def __init__(
        self,
        network: Network,
        tested: Execute,
        trusted: Execute,
        precision: str = "fp32",
        tolerance: float | None = None,
        failure: RunFailed | None = None,
    ) -> None:
        self.network, self._tested, self._trusted = network, tested, trusted
        self._precision, self._tolerance, self._failure = precision, tolerance, failure
        traced = network.trace(trusted) if network.steps else {}
        if isinstance(traced, RunFailed):
            raise traced
        self.values: Values = network.feed | traced
        self.probes: dict[tuple[int, int], Outcome] = {}

    def first_divergence(self) -> Divergence | None:
        """The first fault, or else the first node that amplifies rounding, or else None.

        Past amplified rounding, the search goes on from exact values, so that it hides no fault.
        """
        amplified, start = None, 0
        while bounds := self._bad_stretch(start):
            good, end = bounds
            if amplified is None or not self._is_rounding(start, end):
                end = first_true(functools.partial(self._is_bad, start), good, end)
                found = self._explain(self._latest_start(start, end), end)
                if found.is_fault:
                    return self._inside_branch(found) or found
                amplified = amplified or found
            start = end
        return amplified

    def probe(self, start: int, end: int) -> Outcome:
        if (start, end) not in self.probes:
            self.probes[start, end] = replace(self.examine(self.piece(start, end)), outputs={})
        return self.probes[start, end]

    def piece(self, start: int, end: int) -> Piece:
        """Cuts out a window of nodes, without random ones: no two engines draw the same numbers."""
        steps, compares = self.network.steps, self._failure is None
        kept = {at for at in range(start, end) if not (compares and steps[at].is_random)}
        return self.network.cut(kept, self.network.leaving(kept), self.values)

    def examine(self, piece: Piece, tested: Execute | None = None) -> Outcome:
        outputs = piece.run(tested or self._tested) if piece.outputs else {}
        expected = {name: self.values[name] for name in piece.outputs}
        return Outcome.of(outputs, expected, self._precision, self._tolerance)

    def _is_bad(self, start: int, end: int) -> bool:
        return self.probe(start, end).shows(self._failure)

    def _bad_stretch(self, start: int) -> tuple[int, int] | None:
        """The ends of two windows from `start`: a good one, and a longer bad one."""
        most = len(self.network.steps) - start
        counts = gallop(lambda n: self._is_bad(start, start + n), most, _FIRST_WINDOW)
        return counts and (start + counts[0], start + counts[1])

    def _latest_start(self, start: int, end: int) -> int:
        return end - least_true(lambda count: self._is_bad(end - count, end), end - start)

    def _is_rounding(self, start: int, end: int) -> bool:
        probe = self.probe(start, end)
        is_finite = not (probe.failure or probe.spoiled)
        return is_finite and self.rounding_explains(self.piece(start, end), probe.wrong)

    def rounding_explains(self, piece: Piece, wrong: list[Difference]) -> bool:
        return is_rounding(self.network, piece, wrong, self.values, self._trusted, self._precision)

    def _explain(self, start: int, end: int) -> Divergence:
        probe, steps, window = self.probe(start, end), self.network.steps, tuple(range(start, end))

        def finding(position: int, cause: str, text: str) -> Divergence:
            label = steps[position].label
            return Divergence(label, position, cause, f"{label} {text}", window)

        setting = "on its own" if len(window) == 1 else f"when run from {steps[start].label} on"
        if probe.failure:
            return finding(end - 1, probe.failure.kind, f"fails that way {setting}.")
        worst = max(probe.wrong, key=lambda x: x.error)
        amount = f"{worst.name!r} is off by {worst.error:.1e} (allowed: {worst.tolerance:.0e})"
        if self._is_rounding(start, end):
            text = "a change in the last digits moves the trusted result as far"
            return finding(end - 1, "rounding", f"amplifies rounding: {amount}, but {text}.")
        if (position := self._overflow(window)) is not None:
            text = f"reaches {self._peak(position):.4g}, and fp16 ends at {_LARGEST_HALF}."
            return finding(position, "overflow", f"{text} Keep it in fp32, or scale it down.")
        if probe.spoiled:
            return finding(end - 1, "nan", f"gives the first NaN or infinity {setting}.")
        return finding(end - 1, "wrong", f"is wrong {setting}, given exact inputs: {amount}.")

    def _inside_branch(self, outer: Divergence) -> Divergence | None:
        """Names the node within an If. Positions stay those of this network."""
        if self.network.steps[outer.position].proto.op_type != "If":
            return None
        piece = self.piece(outer.window[0], outer.window[-1] + 1)
        if (opened := with_taken_branches(piece.model, self.values)) is None:
            return None
        settings = self._tested, self._trusted, self._precision, self._tolerance, self._failure
        try:
            with stored(opened) as source:
                inner = Search(Network(source, piece.feed), *settings).first_divergence()
        except LockstepError:  # A branch may reuse a name of the graph around it.
            return None
        if inner is None or not inner.is_fault:
            return None
        text = f"Inside {outer.node}, {inner.explanation}"
        return Divergence(inner.node, outer.position, inner.cause, text, outer.window)

    def _overflow(self, window: tuple[int, ...]) -> int | None:
        """The first node whose values pass fp16's range, also among those that feed the window."""
        if self._precision != "fp16":
            return None
        steps, writer = self.network.steps, self.network.writer
        sources = {writer[name] for at in window for name in steps[at].reads if name in writer}
        return next((x for x in sorted({*sources, *window}) if self._peak(x) > _LARGEST_HALF), None)

    def _peak(self, position: int) -> float:
        arrays = _floats(self.values, self.network.steps[position].writes)
        return max((float(np.abs(x[np.isfinite(x)]).max(initial=0)) for x in arrays), default=0)

    def first_not_finite(self) -> str | None:
        """Describes the first node that makes a NaN or an infinity on the trusted engine."""
        counts: list[tuple[str, Callable[[Array], Array]]] = [("NaN", np.isnan), ("inf", np.isinf)]
        for step in self.network.steps:
            read, written = _floats(self.values, step.reads), _floats(self.values, step.writes)
            for what, test in counts if read and not step.is_constant else ():
                made = [x for x in written if test(x).any()]
                if made and not any(test(x).any() for x in read):
                    is_half = what == "inf" and made[0].dtype == np.float16
                    deed = "overflows fp16" if is_half else f"gives the first {what}"
                    return f"{step.label} {deed}."
        return None


def _floats(values: Values, names: tuple[str, ...]) -> list[Array]:
    arrays = flatten({name: values.get(name) for name in names}).values()
    return [x for x in arrays if DType.of(x.dtype).is_float]


def _not_finite(array: Array) -> int:
    return int((~np.isfinite(array)).sum()) if DType.of(array.dtype).is_float else 0
