"""Asks the reference interpreter who is right, once lockstep and onnxruntime have differed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from lockstep.diagnosis.divergence import Search
from lockstep.diagnosis.network import Network
from lockstep.diagnosis.running import Values
from lockstep.diagnosis.tolerances import Difference, differences
from lockstep.dtypes import Array
from lockstep.tools.engines import EXACT_SUMS, Engine
from lockstep.tools.outputs import compare, named_arrays

Outputs = Mapping[str, Array]


@dataclass(frozen=True)
class Verdict:
    """Why two engines differ. `cause` is lockstep, onnxruntime, rounding or random."""

    cause: str
    text: str


class Arbiter:
    def __init__(self, model: Path, engine: Engine, feed: Values, tolerance: float | None) -> None:
        self._network, reference = Network(model, feed), Engine("reference").run
        self._precision, self._tolerance = engine.precision, tolerance
        self._expected = named_arrays(self._network.signature, reference(model, feed))
        self._search = Search(self._network, engine.run, reference, engine.precision, tolerance)

    def verdict(
        self, ours: Outputs, theirs: Outputs, with_exact_sums: Callable[[], Outputs]
    ) -> Verdict:
        """Judges both results. `with_exact_sums` runs onnxruntime again, without saturation."""
        distances = (
            f"lockstep is {self._distance(ours):.1e} from the reference, and onnxruntime "
            f"{self._distance(theirs):.1e}."
        )
        random = next((step.label for step in self._network.steps if step.is_random), None)
        if not random and self._are_near(ours, theirs):
            cause = "a change in the last digits moves the reference's result about as far"
            return Verdict("rounding", f"{distances} The model amplifies rounding: {cause}.")
        if random or not self._are_near(ours):
            return self._node_by_node(distances, random)
        if self._are_near(with_exact_sums()):
            advice = f"Its 8-bit sums saturate on this processor, which {EXACT_SUMS}=1 cures."
        else:
            advice = "`lockstep bisect --on onnxruntime` looks for the cause."
        return Verdict("onnxruntime", f"{distances} So onnxruntime is off. {advice}")

    def _node_by_node(self, distances: str, random: str | None) -> Verdict:
        """The verdict of a search, which is slower but explains rare events, like swapped rows."""
        found = self._search.first_divergence()
        if found is not None and not found.is_fault:
            return Verdict("rounding", f"{distances} No node is wrong, but {found.explanation}")
        if found is None and random:
            text = f"{random} draws random numbers. Given the same ones, no node is wrong."
            return Verdict("random", text)
        cause = found.explanation if found else "No piece of the model shows that on its own."
        return Verdict("lockstep", f"{distances} So lockstep is wrong. {cause}")

    def _distance(self, outputs: Outputs) -> float:
        return max((x.error for x in compare(outputs, self._expected)), default=0)

    def _are_near(self, *results: Outputs) -> bool:
        """Whether results are within the tolerance, or as far off as rounding can move them."""
        wrong: list[Difference] = []
        for outputs in results:
            compared = compare(outputs, self._expected, self._precision, self._tolerance)
            off = {x.name for x in compared if not x.is_acceptable}
            wrong += [x for x in differences(outputs, self._expected) if x.name in off]
        if not wrong:
            return True
        # Of an output's two errors, the last one counts.
        wrong.sort(key=lambda x: x.error)
        whole = self._search.piece(0, len(self._network.steps))
        return self._search.rounding_explains(whole, wrong)
