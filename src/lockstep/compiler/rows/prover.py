"""Finds the proof that covers a feed, among a model's variants.

Any variant whose guards hold computes what the model means. A proof's guards do not depend on the
number of rows, so it covers the merged run and each feed alone, whichever compiled variant runs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from lockstep.compiler.frontend.model import Model
from lockstep.compiler.lowering.assumptions import value_under
from lockstep.compiler.lowering.walk import lower_model
from lockstep.compiler.rows.proof import Proof, prove
from lockstep.errors import InvalidGraph, UnsupportedModel
from lockstep.program.signature import input_symbols

_MOST_PROOFS = 32


class Prover:
    """Proves rows independent for each variant that a feed needs.

    `read` gives the model anew for each variant, so that its weights need not stay in memory.
    `usual` is the proof for the variant that is made at load.
    """

    def __init__(self, read: Callable[[], Model], outputs: Sequence[str] = ()) -> None:
        self._read, self._outputs = read, outputs
        model = read()
        self.signature, self.usual = model.signature, self._prove(model, {})
        self._proofs = [] if self.usual.is_partial else [self.usual]

    def obstacle(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """Why a feed of these shapes is not proved to keep its rows apart. None if it is."""
        ordered = [shapes.get(port.name) for port in self.signature.inputs]
        ranks = tuple(None if shape is None else len(shape) for shape in ordered)
        symbols = input_symbols(ordered)

        def covers(proof: Proof) -> bool:
            return proof.ranks == ranks and all(value_under(symbols, x) for x in proof.guards)

        if found := next(filter(covers, self._proofs), None):
            return found.obstacle
        if len(self._proofs) == _MOST_PROOFS:
            return f"the model needs more than {_MOST_PROOFS} variants"
        try:
            self._proofs.append(proof := self._prove(self._read(), symbols))
        except (InvalidGraph, UnsupportedModel):
            return "the model does not take inputs of these shapes"
        return proof.obstacle or (None if covers(proof) else "no variant covers these shapes")

    def _prove(self, model: Model, hints: Mapping[str, int]) -> Proof:
        return prove(model.signature, lower_model(model, hints), self._outputs)
