"""A running error analysis: the reference interpreter, with an interval beside each element."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from fuzzing import intervals, sums
from fuzzing.intervals import Interval, hull, select, where
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.interpreter import Interpreter
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.ir.traversal import loads_in, postorder, values_in
from lockstep.dtypes import DType

# What each step of an engine with formulas of its own may differ by, in units in the last place.
FOREIGN_ULPS = 3


class Bounded(np.ndarray):
    """The reference's values, which take their `interval` along through branches and loops."""

    interval = None


def interval_of(values, dtype):
    """In the computed type. An input or a constant is certain."""
    interval = getattr(values, "interval", None)
    return interval or Interval.of(np.asarray(values).astype(dtype.computed.numpy))


def _bounded(values, interval):
    values = np.asarray(values).view(Bounded)
    values.interval = interval
    return values


class Analysis(Interpreter):
    """`is_decided` turns false when rounding may change a shape or the path that the run takes."""

    is_decided = True
    sum_roundoffs = staticmethod(sums.sum_roundoffs)
    _origins, _conditional_bodies = 1, frozenset()

    def compute(self, step):
        values = super().compute(step)
        if values.size == 0:
            return values
        interval = getattr(self, f"_bound_{type(step).__name__.lower()}")(step)
        if interval is None:
            interval = interval_of(values, step.output.dtype)
        if not step.output.dtype.is_float:
            interval = Interval.of(interval.low) if np.all(interval.is_single) else interval
        elif narrow.is_narrow(step.output.dtype):
            interval = self._stored(interval, step.output.dtype)
        return _bounded(values, self._with_origins(interval.spread_over(values.shape)))

    def _stored(self, interval, dtype):
        """A narrow value need not be rounded between two steps."""
        rounded = interval.converted(dtype.numpy).converted(interval.dtype)
        is_kept = interval.is_certain and np.array_equal(rounded.low, interval.low, equal_nan=True)
        return interval if is_kept else hull(interval, rounded)

    def _with_origins(self, interval):
        if interval.is_certain:
            return interval
        fresh = self._origins + np.arange(interval.low.size).reshape(interval.low.shape)
        self._origins += fresh.size
        return replace(interval, origin=np.where(interval.origin == 0, fresh, interval.origin))

    def _interval(self, tensor):
        return interval_of(self._read(tensor), tensor.dtype)

    # Steps that the host takes

    def _step(self, step):
        match step:
            case prim.If():
                self._decide_by(step.condition)
            case prim.Loop(condition=None):
                self._decide_by(step.trips)
            case prim.Loop():
                self._decide_by(step.trips, step.condition)
                self._conditional_bodies |= {step.body}
            case prim.Barrier():
                self._decide_by(*step.inputs)
        super()._step(step)

    def run(self, graph, inputs):
        results = super().run(graph, inputs)
        if graph in self._conditional_bodies:
            self.is_decided &= bool(np.all(interval_of(results[0], DType.BOOL).is_single))
        return results

    def _decide_by(self, *tensors):
        self.is_decided &= all(np.all(self._interval(x).is_single) for x in tensors)

    def _stack(self, values, tensor, step):
        stacked = super()._stack(values, tensor, step)
        layers = [interval_of(x, tensor.dtype) for x in values]
        if all(x.is_certain for x in layers):
            return stacked
        parts = zip(*[np.broadcast_arrays(*x.parts) for x in layers], strict=True)
        return _bounded(stacked, Interval(*map(np.stack, parts)))

    # Expressions

    def _apply(self, name, dtype, operands):
        return intervals.apply(name, dtype, operands)

    def _evaluate(self, grid, *roots):
        known = {}
        for node in postorder(roots):
            if isinstance(node, ex.Apply):
                known[node] = self._apply(node.name, node.dtype, [known[x] for x in node.operands])
            elif isinstance(node, ex.Load):
                known[node] = self._load(grid, node, known)
            else:
                known[node] = Interval.of(grid.value(node)).unless(_is_open(node.children, known))
        return [known[root].spread_over(grid.shape) for root in roots]

    def _load(self, grid, load, known):
        source, guard = self._interval(load.tensor), known[load.guard]
        zero = Interval.of(source.dtype.type(0))
        if source.low.size == 0:
            return zero
        extents = zip(load.at, source.low.shape, strict=True)
        at = tuple(np.clip(grid.size(index), 0, extent - 1) for index, extent in extents)
        loaded = source.moved(lambda part: part[at])
        if np.any(is_open := _is_open([x.value for x in load.computed], known)):
            ends = np.fmin.reduce(source.low, None), np.fmax.reduce(source.high, None)
            loaded = where(is_open, Interval(*ends, np.any(source.may_be_nan)), loaded)
        return loaded if load.guard is ex.TRUE else select(guard, loaded, zero)

    # Primitives. None stands for a result that is certain.

    def _bound_map(self, step):
        grid, dtype = self._grid(loop_indices(step.output.shape)), step.output.dtype
        if dtype is DType.BFLOAT16:
            # Intervals would lose their way in the bit operations that spell this rounding.
            for load in loads_in(step.body):
                if step.body is narrow.round_to(load, dtype):
                    (source,) = self._evaluate(grid, load)
                    if not source.is_certain:
                        return source.converted(dtype.numpy).converted(np.float32)
        return self._evaluate(grid, step.body)[0]

    def _bound_reduce(self, step):
        grid, body = self._grid(loop_indices(step.output.shape) + step.over), step.body
        count = math.prod(grid.shape[step.output.rank :])
        if count == 0:
            return None
        is_sum = step.operation == "add"
        is_dot = is_sum and isinstance(body, ex.Apply) and body.name == "mul"
        factors = [
            x.moved(lambda part: sums.last_axes_as_one(part, step.output.rank))
            for x in self._evaluate(grid, *(body.operands if is_dot else [body]))
        ]
        if not body.dtype.is_float and all(np.all(x.is_single) for x in factors):
            return None
        if is_sum:
            total = sums.summing(lambda terms: terms.sum(-1))
            return sums.bound_sum(total, factors, self.sum_roundoffs(count))
        if step.operation in ("min", "max") or body.dtype is DType.BOOL:
            return sums.bound_extreme(factors[0], step.operation in ("max", "or"))
        if body.dtype.is_float:
            return sums.bound_product(lambda x: np.asarray(x.prod(-1)), factors[0], count)
        return Interval.anything(body.dtype.numpy)

    def _bound_scan(self, step):
        source, axis = self._interval(step.source), step.axis
        if source.dtype.kind != "f" and np.all(source.is_single):
            return None
        counts = np.cumsum(np.ones(source.low.shape), axis)
        if step.operation == "add":
            return sums.bound_sum(lambda x: x.cumsum(axis), [source], self.sum_roundoffs(counts))
        if step.operation == "mul" and source.dtype.kind == "f":
            return sums.bound_product(lambda x: x.cumprod(axis), source, counts)
        return Interval.anything(source.dtype)

    def _bound_matmul(self, step):
        (count,) = self._shape(step.left.shape[-1:])
        return self._bound_contraction(step, np.matmul, count)

    def _bound_conv(self, step):
        def total(image, weights):
            return _Correlation(self.symbols, self.objects).of(step, image, weights)

        return self._bound_contraction(step, total, math.prod(self._shape(step.weights.shape[1:])))

    def _bound_contraction(self, step, total, count):
        factors = [self._factor(tensor) for tensor in step.inputs]
        if not step.output.dtype.is_float and all(np.all(x.is_single) for x in factors):
            return None
        return sums.bound_sum(total, factors, self.sum_roundoffs(count))

    def _factor(self, tensor):
        """A narrow factor may be rounded before a scale is applied to it, and so either way."""
        interval = self._interval(tensor)
        if not (tensor.dtype.is_float and narrow.is_narrow(tensor.dtype)):
            return interval
        roundoff = float(ml_dtypes.finfo(tensor.dtype.numpy).eps) / 2
        return interval.widened(np.where(interval.is_single, 0, roundoff * interval.magnitude))

    def _bound_sort(self, step):
        keys, (*_, count) = self._interval(step.keys), self._shape(step.output.shape)
        return None if keys.is_certain else sums.bound_order(keys).moved(lambda x: x[..., :count])

    def _bound_compact(self, step):
        (flags,) = self._evaluate(self._grid(loop_indices([step.length], "r")), step.holds)
        return None if np.all(flags.is_single) else Interval.anything(step.output.dtype.numpy)

    def _bound_scatter(self, step):
        """The updates of an element come in a fixed order. Each turn takes the next of each."""
        base, grid = self._interval(step.base), self._grid(loop_indices(step.extents, "r"))
        if 0 in grid.shape:
            return base
        updates, *deciding = self._evaluate(grid, step.value, step.guard, *values_in(step.at))
        if not all(np.all(x.is_single) for x in deciding):
            return Interval.anything(base.dtype)
        kept, shape = deciding[0].low, base.low.shape
        at = [np.broadcast_to(grid.size(index), grid.shape)[kept] for index in step.at]
        positions, updates = np.ravel_multi_index(at, shape), updates.moved(lambda x: x[kept])
        parts = [part.flatten() for part in np.broadcast_arrays(*base.parts)]
        order = np.argsort(positions, kind="stable")
        turns = np.arange(len(order)) - np.searchsorted(positions[order], positions[order])
        for turn in range(turns.max(initial=-1) + 1):
            now = order[turns == turn]
            new = updates.moved(lambda x, now=now: x[now])
            if step.operation is not None:
                old = Interval(*[part[positions[now]] for part in parts])
                new = self._apply(step.operation, step.value.dtype, [old, new])
            for part, values in zip(parts, new.parts, strict=True):
                part[positions[now]] = values
        return Interval(*[part.reshape(shape) for part in parts])


class ForeignAnalysis(Analysis):
    """For an engine with formulas of its own, in which every step may round differently."""

    sum_roundoffs = staticmethod(sums.worst_sum_roundoffs)

    def _apply(self, name, dtype, operands):
        result = super()._apply(name, dtype, operands)
        if not dtype.is_float:
            return result
        if name in ("add", "sub"):
            magnitude = operands[0].magnitude + operands[1].magnitude
        elif name in ("mul", "div", "sqrt", *intervals.FUNCTIONS):
            magnitude = result.magnitude
        else:
            return result
        return result.widened(FOREIGN_ULPS * np.finfo(dtype.numpy).eps * magnitude)

    def _bound_map(self, step):
        result = super()._bound_map(step)
        names = {node.name for node in postorder([step.body]) if isinstance(node, ex.Apply)}
        if names.isdisjoint(intervals.FUNCTIONS) or not step.output.dtype.is_float:
            return result
        # Its activations are approximated as a whole, to an absolute error in float32.
        return result.widened(FOREIGN_ULPS * np.finfo(np.float32).eps * (result.magnitude + 1))

    def _stored(self, interval, dtype):
        limits = ml_dtypes.finfo(dtype.numpy)
        error = float(limits.eps) * interval.magnitude + float(limits.smallest_subnormal)
        return interval.widened(error)


class _Correlation(Interpreter):
    """A convolution's geometry, applied to other arrays in their own precision."""

    def of(self, step, image, weights):
        self._operands = iter([image, weights])
        return self._conv(step)

    def _wide(self, tensor):
        return next(self._operands)


def _is_open(nodes, known):
    is_open = np.False_
    for node in nodes:
        is_open = is_open | ~known[node].is_single
    return is_open
