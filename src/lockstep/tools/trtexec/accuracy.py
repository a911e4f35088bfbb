"""The losses by which trtexec 11 checks outputs against reference files."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lockstep.dtypes import Array

LOSSES = ("l0", "l1", "l2", "lInf", "cos")


@dataclass(frozen=True)
class Accuracy:
    algorithm: str
    threshold: float
    atol: float
    rtol: float

    def loss(self, actual: Array, reference: Array) -> float:
        """The loss: 0 for a match. A NaN on one side alone gives NaN, which never passes."""
        ours, theirs = (x.astype(np.float64).ravel() for x in (actual, reference))
        is_equal = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        if is_equal.all():
            return 0.0
        with np.errstate(all="ignore"):
            gaps = np.where(is_equal, 0, np.abs(ours - theirs))
            match self.algorithm:
                case "l0":
                    is_close = is_equal | np.isclose(ours, theirs, self.rtol, self.atol)
                    return float(np.mean(~is_close))
                case "l1":
                    return float(gaps.mean())
                case "l2":
                    return float(np.square(gaps).mean())
                case "lInf":
                    return float(gaps.max())
            return float(1 - ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs)))
