"""Measures how far a model's outputs are from the float32 model's, over several feeds."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument
from lockstep.models.runner import Runner
from lockstep.tools.quantize.feeds import Sample


class Judge:
    """Keeps the `original`'s outputs for the `samples`: all of them, or `only` those."""

    def __init__(self, original: Runner, samples: Sequence[Sample], only: Collection[str]) -> None:
        self._expected = {sample: _expected(original, sample, only) for sample in samples}

    def errors(self, runner: Runner, more: Mapping[str, Array] | None = None) -> dict[str, float]:
        """The relative L2 error over all feeds. For what is no float, the share that differs."""
        sums: dict[str, Array] = collections.defaultdict(lambda: np.zeros(2))
        are_floats = set()
        for sample, expected in self._expected.items():
            actual = sample.run(runner, more)
            for name, theirs in expected.items():
                sums[name] += _gap_and_size(actual.get(name), theirs)
                are_floats |= {name} if DType.of(theirs.dtype).is_float else set()
        shares = {
            name: float(gap / size if size else gap > 0) for name, (gap, size) in sums.items()
        }
        return {name: math.sqrt(x) if name in are_floats else x for name, x in shares.items()}


def _expected(original: Runner, sample: Sample, only: Collection[str]) -> dict[str, Array]:
    outputs = sample.run(original, only=only)
    for name, array in outputs.items():
        if DType.of(array.dtype).is_float and np.isnan(array).any():
            raise InvalidArgument(
                f"{sample.name}: With this feed, the float32 model's output {name!r} holds NaN. "
                "Check the feed for an infinity or a wrong scale, or remove it."
            )
    return outputs


def _gap_and_size(actual: Array | None, expected: Array) -> tuple[float, float]:
    """A result of another shape, such as another number of detections, is wholly wrong."""
    fits = actual is not None and actual.shape == expected.shape
    if not DType.of(expected.dtype).is_float:
        size = max(expected.size, 0 if actual is None else actual.size)
        return float(np.sum(actual != expected)) if fits else size, size
    theirs = expected.astype(np.float64)
    finite = np.isfinite(theirs)
    energy = float(np.square(theirs[finite]).sum())
    if actual is None or not fits:
        return energy or 1, energy
    ours = actual.astype(np.float64)
    if not np.array_equal(np.isfinite(ours), finite):
        return math.inf, energy
    return float(np.square(ours[finite] - theirs[finite]).sum()), energy
