"""Tries each dynamic dimension at the sizes at which kernels tend to break."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lockstep import system
from lockstep.diagnosis.network import Network
from lockstep.diagnosis.running import RunFailed, Values
from lockstep.diagnosis.tolerances import flatten
from lockstep.dtypes import Array
from lockstep.tools.diagnose.examination import Case, Examination, TrustedFailed

# Past the 65,535 blocks that the second and third axis of a CUDA grid may have.
_HUGE = 65537
# The search holds all values, in two processes, and the interpreter widens them to doubles.
_SHARE_OF_MEMORY = 1 / 16


@dataclass(frozen=True)
class SweepPoint:
    """One size of a sweep, with a comparison's `verdict` or `skipped`, and the worst `error`."""

    dimension: str
    size: int
    shapes: dict[str, tuple[int, ...]]
    verdict: str
    detail: str
    error: float | None = None


def sweep_sizes(base: Examination) -> tuple[list[SweepPoint], Examination | None]:
    """Every point, and the examination of the first one that has a fault."""
    dimensions = _Dimensions(base.case)
    points, faulty = [], None
    for name, usual in dimensions.sizes.items():
        for size in sorted({1, 3, (usual + 1) | 1, _HUGE} - {usual}):
            sizes = _fitting(base, dimensions, name) if size == _HUGE else {name: size}
            if isinstance(sizes, str):
                points.append(SweepPoint(name, size, {}, "skipped", sizes))
                continue
            feed = dimensions.feed(sizes)
            shapes = {x: array.shape for x, array in flatten(feed).items()}
            try:
                trial = Examination(base.pair, dataclasses.replace(base.case, feed=feed))
                verdict = trial.verdict
            except TrustedFailed as failure:
                points.append(SweepPoint(name, size, shapes, "skipped", failure.reason))
                continue
            error = max((x.error for x in trial.outcome.differences), default=None)
            points.append(SweepPoint(name, size, shapes, verdict.kind, verdict.text, error))
            faulty = faulty or (trial if verdict.is_fault else None)
    return points, faulty


class _Dimensions:
    """A feed's dynamic dimensions. Axes of one name change together, if they are equally long."""

    def __init__(self, case: Case) -> None:
        self._feed = case.feed
        self.sizes: dict[str, int] = {}
        self._names: dict[tuple[str, int], str] = {}
        for port in case.signature.inputs:
            if not isinstance(array := case.feed.get(port.name), np.ndarray):
                continue
            for axis, declared in enumerate(port.type.shape or [None] * array.ndim):
                if isinstance(declared, int):
                    continue
                extent, name = array.shape[axis], declared
                if name is None or name == "?" or self.sizes.get(name, extent) != extent:
                    name = f"{port.name}[{axis}]"
                self.sizes[name], self._names[port.name, axis] = extent, name

    def feed(self, sizes: Mapping[str, int]) -> Values:
        feed = dict(self._feed)
        for (port, axis), name in self._names.items():
            if name in sizes:
                feed[port] = _resized(feed[port], axis, sizes[name])
        return feed


def _resized(array: Array, axis: int, size: int) -> Array:
    """An array with another extent, drawn from its own values, the only ones known to be valid.

    Their order is random: in a repeating pattern, a kernel that reads the wrong row could pass.
    """
    if (extent := array.shape[axis]) == 0:
        return np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    random = np.random.default_rng(0)
    extra = max(size - extent, 0)
    result = array.take([*range(min(size, extent)), *random.integers(extent, size=extra)], axis)
    if array.dtype.kind == "f" and not np.array_equal(array, np.rint(array)):
        added = np.moveaxis(result, axis, 0)[extent:]
        added *= random.uniform(0.5, 1, (extra, *[1] * (array.ndim - 1))).astype(array.dtype)
    return result


def _fitting(base: Examination, dimensions: _Dimensions, name: str) -> dict[str, int] | str:
    """Sizes with this dimension huge, and the others 1 if need be. Or why there are none."""
    allowed = _SHARE_OF_MEMORY * system.memory_bytes()
    reason, size = "", max(dimensions.sizes[name], 2)
    for others in ({}, dict.fromkeys(dimensions.sizes, 1)):
        small = _bytes(base, dimensions.feed(others | {name: size}))
        double = _bytes(base, dimensions.feed(others | {name: 2 * size}))
        if small is None or double is None:
            reason = reason or f"the model does not run with {name} at {size} or at {2 * size}"
            continue
        # Each value grows with some power of the size: attention scores with the second.
        powers = {x: math.log2(max(double.get(x, 0), n) / n) for x, n in small.items() if n}
        needed = sum(small[x] * (_HUGE / size) ** power for x, power in powers.items())
        if needed <= allowed:
            return others | {name: _HUGE}
        reason = f"its values would take about {needed / 2**30:.3g} GiB"
    return reason


def _bytes(base: Examination, feed: Values) -> dict[str, int] | None:
    values = Network(base.case.source, feed).trace(base.pair.trusted)
    if isinstance(values, RunFailed):
        return None
    return {name: array.nbytes for name, array in flatten({**feed, **values}).items()}
