"""Decides whether a result is one that correct rounding could have given.

No fixed tolerance is right for every graph: a difference of two near sums amplifies rounding
without bound, and a Floor or an ArgMax turns it into a jump. So each element has an interval of its
own, which follows from its operands and from nothing that an engine does. See docs/fuzzing.md.
"""

import functools
from collections import Counter

import numpy as np

from fuzzing.analysis import Analysis, ForeignAnalysis, interval_of
from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.lowering.walk import lower_model
from lockstep.dtypes import DType
from lockstep.errors import GuardFailed
from lockstep.host import ObjectTable
from lockstep.program.signature import input_symbols
from lockstep.runtime.variants import Variants

# A float counts as checked if its interval is narrower than this share of it, or is as good as 0.
_WIDEST_CHECK, _NEGLIGIBLE = 0.1, 1e-30
# Just below the largest float16.
_LARGEST_ORDINARY = 6e4


class _Watcher(Analysis):
    """Notes whether every value of a run is ordinary."""

    is_ordinary = True

    def compute(self, step):
        values = super().compute(step)
        self.is_ordinary &= _is_ordinary(values, step.output.dtype is DType.INT64)
        return values


def _is_ordinary(values, is_key=False):
    magnitudes = np.abs(np.asarray(values, np.float64))
    return values.size > 0 and (is_key or bool(np.all(magnitudes < _LARGEST_ORDINARY)))


class _Variant:
    def __init__(self, lowered):
        self._lowered = lowered

    def run(self, request):
        feeds, kind = request
        symbols = input_symbols([feed.shape for feed in feeds])
        if None in self._lowered.inputs:
            raise GuardFailed(symbols)
        analysis, graph = kind(symbols, ObjectTable(), self._lowered.labels), self._lowered.graph
        with np.errstate(all="ignore"):
            results = zip(analysis.run(graph, feeds), graph.outputs, strict=True)
            return [_Output(values, x.dtype) for values, x in results], analysis


class _Output:
    """The reference's `values`, and the `interval` of each, which is rounded as they are."""

    def __init__(self, values, dtype):
        self.values, self._computed = np.array(values, dtype.numpy), dtype.computed.numpy
        self.interval = interval_of(values, dtype).converted(dtype.numpy).converted(self._computed)

    def count_checked(self):
        interval = self.interval
        is_checked = interval.is_single
        if interval.dtype.kind == "f":
            with np.errstate(all="ignore"):
                width = interval.high - interval.low
                is_narrow = width < _WIDEST_CHECK * interval.magnitude + _NEGLIGIBLE
            is_checked = is_checked | (is_narrow & ~interval.may_be_nan)
        return int(np.sum(is_checked))

    def fault_in(self, actual):
        expected = self.values
        if actual.dtype != expected.dtype:
            return f"is {actual.dtype}, not {expected.dtype}"
        if actual.shape != expected.shape:
            return f"has the shape {actual.shape}, not {expected.shape}"
        fits = self.interval.admits(actual.astype(self._computed))
        if fits.all():
            return None
        at = tuple(np.argwhere(~fits)[0].tolist())
        allowed = f"from {self.interval.low[at]!s} to {self.interval.high[at]!s}"
        count = f"{np.sum(~fits)} of {fits.size} elements; shape {actual.shape}"
        return f"has {actual[at]!s} at {at}, not {expected[at]!s} ({allowed}; {count})"


class Judge:
    def __init__(self, model):
        loaded = load_model(model.SerializeToString())
        self._names = [x.name for x in model.graph.output]
        self._variants = Variants(
            _Variant(lower_model(loaded, {})), lambda hints: _Variant(lower_model(loaded, hints))
        )

    def expect(self, feed):
        return Expectation(self._names, self._variants, list(feed.values()), _Watcher)


class Expectation:
    """What a run must give. `results` are the reference's."""

    def __init__(self, names, variants, feeds, kind):
        self._names, self._variants, self._feeds = names, variants, feeds
        self._outputs, self._analysis = variants.run((feeds, kind))
        self.results = [output.values for output in self._outputs]

    @property
    def is_ordinary(self):
        """Whether no value is empty, huge or special, where engines differ."""
        return self._analysis.is_ordinary and all(map(_is_ordinary, self._feeds))

    @functools.cached_property
    def of_foreign_engine(self):
        return Expectation(self._names, self._variants, self._feeds, ForeignAnalysis)

    @functools.cached_property
    def elements(self):
        """How many are `checked` closely, and how many are `excused` by a wide interval."""
        checked = sum(x.count_checked() for x in self._outputs) * self._analysis.is_decided
        return Counter(checked=checked, excused=sum(x.size for x in self.results) - checked)

    def fault_in(self, results):
        """What is wrong with an engine's results, or None."""
        if self._analysis.is_decided:
            for name, output, actual in zip(self._names, self._outputs, results, strict=True):
                if fault := output.fault_in(actual):
                    return f"output {name} {fault}"
        return None
