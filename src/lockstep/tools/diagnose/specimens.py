"""A model with its feed, as `reduce` edits it."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import onnx


@dataclass(frozen=True)
class Specimen:
    model: onnx.ModelProto
    feed: dict[str, Any]

    def copy(self) -> Specimen:
        return Specimen(deepcopy(self.model), dict(self.feed))


# Whether a specimen still has the fault of the original.
HasFault = Callable[[Specimen], bool]
