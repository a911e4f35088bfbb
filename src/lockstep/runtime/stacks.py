"""The scan outputs of a loop that steps from the host, which its kernels write in their place."""

from __future__ import annotations

import math

from lockstep.dtypes import DType
from lockstep.program.abi import VECTOR_BYTES
from lockstep.runtime.values import Value
from lockstep.runtime.workspace import Workspace


class GrowingStack:
    """Memory for so many `trips`, with rows of the shape that the first one asks for."""

    def __init__(self, workspace: Workspace, trips: int) -> None:
        self._workspace, self._trips = workspace, trips
        self._whole: Value | None = None
        self._asked = self._given = 0

    def next_row(self, shape: tuple[int, ...], dtype: DType) -> Value | None:
        """The memory of the next row, or None if that has to lie elsewhere."""
        workspace, number = self._workspace, self._asked
        self._asked, stride = number + 1, math.prod(shape) * dtype.itemsize
        is_aligned = workspace.uses_host_memory or stride % VECTOR_BYTES == 0
        if number == 0 and is_aligned and 0 < self._trips * stride <= workspace.capacity.nbytes:
            self._whole = workspace.empty((self._trips, *shape), dtype)
        if (whole := self._whole) is None or whole.address is None or whole.shape[1:] != shape:
            return None
        self._given += 1
        host = None if whole.host is None else whole.host[number, ...]
        return Value(
            shape, dtype, host, whole.address + number * stride, whole.owner, is_fresh=True
        )

    @property
    def complete(self) -> Value | None:
        """The stack, if every row lies in it."""
        return self._whole if self._given == self._trips else None
