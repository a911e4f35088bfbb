"""Runs the float32 model on feeds, and chooses a range for each value that is to be quantized."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from lockstep.dtypes import Array
from lockstep.errors import InvalidArgument
from lockstep.quantization.codes import Range, rounded_to_bytes
from lockstep.quantization.graph import Graph
from lockstep.quantization.layers import Layer
from lockstep.quantization.placement import byte_values, lowest_that_matters, shared_ranges
from lockstep.tools.engines import Engine
from lockstep.tools.quantize.feeds import Sample, Steps

# The shares of an outlier channel's excess, in its logarithm, that may move into the weights.
_STRENGTHS = (0.25, 0.5, 0.625, 0.75, 0.875, 1.0)
# Damping takes a multiplication in each run, so it has to leave at most this share of the noise.
_WORTH_DAMPING = 0.7

# Gives the numbers to keep statistics of, from a value's name and its elements.
Measure = Callable[[str, Array], Array]


def calibrate(
    graph: Graph,
    layers: Sequence[Layer],
    to: str,
    samples: Sequence[Sample],
    engine: Engine,
    steps: Steps,
) -> dict[str, Range]:
    """Each value's range, from the least to the greatest number seen, unless it is always 0."""
    in_bytes = byte_values(graph, layers) if to == "int8" else {}
    axes: dict[str, int | None] = dict.fromkeys(in_bytes)
    for layer in layers:
        axis = 1 if layer.is_convolution else -1
        # A value that is read along two axes has no one kind of channel.
        is_mixed = any(
            x.input == layer.input and x.is_convolution != layer.is_convolution for x in layers
        )
        axes[layer.input] = None if is_mixed else axis
    steps("Calibrating", 0, len(samples))
    runner = engine.open(graph.with_ports(outputs=axes).source())

    def observe(doing: str, names: Collection[str], measure: Measure) -> dict[str, _Statistics]:
        observed = {name: _Statistics(axes[name]) for name in names}
        for done, sample in enumerate(samples if names else (), 1):
            for name, values in sample.run(runner, only=names).items():
                if values.size and not observed[name].add(measure(name, values)):
                    raise InvalidArgument(
                        f"{sample.name}: With this feed, the model's value {name!r} holds NaN or "
                        "an infinity, which has no range. Check its scaling, or remove it."
                    )
            steps(doing, done, len(samples))
        return observed

    seen = observe("Calibrating", axes, lambda _, values: values)
    ranges = {name: x.range() for name, x in seen.items() if x.peaks.any()}
    if to != "int8":
        return ranges
    for name, span in ranges.items():
        if name in in_bytes:
            ranges[name] = replace(span, low=max(span.low, lowest_that_matters(graph, name)))
        else:
            ranges[name] = _damped(seen[name], [x for x in layers if x.input == name])
    used = ranges | shared_ranges(graph, layers, ranges)
    roundings = observe(
        "Correcting biases",
        {name for name in ranges if axes[name] is not None},
        lambda name, values: rounded_to_bytes(values, used[name]) - values,
    )
    return ranges | {name: replace(ranges[name], shift=x.mean) for name, x in roundings.items()}


class _Statistics:
    """The statistics of each channel of a value. Without an `axis`, all of it is one channel."""

    def __init__(self, axis: int | None) -> None:
        self._axis, self._count = axis, 0
        self.low = self.high = self._sums = self._squares = np.zeros(1)

    def add(self, values: Array) -> bool:
        """Includes one run's values. False if they are not all finite."""
        kept = () if self._axis is None else (self._axis % values.ndim,)
        others = tuple(x for x in range(values.ndim) if x not in kept)
        self.low = np.minimum(self.low, values.min(others))
        self.high = np.maximum(self.high, values.max(others))
        if not np.isfinite(self.peaks).all():
            return False
        if kept:
            self._sums = self._sums + values.sum(others, np.float64)
            self._squares = self._squares + np.square(values, dtype=np.float64).sum(others)
        self._count += values.size // self.low.size
        return True

    @property
    def peaks(self) -> Array:
        return np.maximum(-self.low, self.high)

    @property
    def mean(self) -> Array:
        return self._sums / self._count

    @property
    def energy(self) -> Array:
        return self._squares / self._count

    def range(self, damping: Array | None = None) -> Range:
        factors = 1 if damping is None else damping
        low, high = float((self.low * factors).min()), float((self.high * factors).max())
        return Range(low, high, damping=damping, mean=self.mean, energy=self.energy)


def _damped(seen: _Statistics, layers: Sequence[Layer]) -> Range:
    """The range of the `layers`' input, once its outlier channels are scaled down.

    A transformer has a few, which would leave the others only a handful of codes. The weights are
    scaled up to match, as in SmoothQuant, so the strength is the one with the least noise from
    both. No channel is stretched, as one that was quiet in calibration may not always be.
    """
    excess = np.maximum(seen.peaks / np.median(seen.peaks[seen.peaks > 0]), 1)
    magnitudes = np.abs(np.hstack([x.weight if x.axis else x.weight.T for x in layers]))
    gains = np.square(magnitudes, dtype=np.float64).sum(1)

    def noise(span: Range) -> float:
        """In the products, up to a constant factor."""
        damping = np.ones(len(excess), np.float32) if span.damping is None else span.damping
        weight_steps = (magnitudes / damping[:, None]).max(0).astype(np.float64) / 127
        of_input = ((span.high - span.low) / 255) ** 2 * (gains / damping**2).sum()
        return float(of_input + np.square(weight_steps).sum() * (seen.energy * damping**2).sum())

    # A channel that meets a large weight has less room on that side, and one with small ones more.
    weight_peaks = np.maximum(magnitudes.max(1), 1e-30, dtype=np.float64)
    room = np.median(weight_peaks) / weight_peaks
    divisors = [np.clip(excess**x * room ** (1 - x), 1, excess) for x in _STRENGTHS]
    best = min((seen.range((1 / x).astype(np.float32)) for x in divisors), key=noise)
    return best if noise(best) < _WORTH_DAMPING * noise(seen.range()) else seen.range()
