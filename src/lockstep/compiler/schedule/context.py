"""What all segments of a variant are scheduled for."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.ir.ledger import Ledger
from lockstep.program.target import CudaTarget, Target


@dataclass
class Context:
    """The target, the precision and the ledger that all segments of a variant share.

    `wide` are the origins of the options' `wide_nodes`. `spent_memory` counts the bytes that
    weights have taken of the target's `spare_memory`.
    """

    target: Target
    precision: str
    wide: frozenset[int]
    ledger: Ledger
    spent_memory: int = 0

    def precision_of(self, origins: frozenset[int]) -> str:
        return "fp32" if origins & self.wide else self.precision

    def has_room_for(self, nbytes: int) -> bool:
        spare = self.target.spare_memory if isinstance(self.target, CudaTarget) else 0
        return self.spent_memory + nbytes <= spare
