"""Decides whether a result is one that correct rounding could have given.

No fixed tolerance is right for every graph: a difference of two near sums amplifies rounding
without bound, and a Floor or an ArgMax turns it into a jump. So the reference runs again with
noise of the size of a rounding error wherever an engine has a choice, and each element of a result
must lie within the spread of those runs. An element that no noise reaches must be exact.
"""

import ml_dtypes
import numpy as np

from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.evaluation import Grid
from lockstep.compiler.ir.interpreter import Interpreter
from lockstep.compiler.ir.scalar_ops import SCALAR_OPS
from lockstep.compiler.ir.traversal import is_view
from lockstep.compiler.lowering.walk import lower_model
from lockstep.compiler.schedule.cpu.winograd import method_for
from lockstep.dtypes import DType
from lockstep.errors import GuardFailed, LockstepError
from lockstep.host import ObjectTable
from lockstep.program.signature import input_symbols
from lockstep.program.target import CPU_TARGETS
from lockstep.runtime.variants import Variants

# More runs are made only while some element is outside the spread.
_RUNS = (2, 4, 10, 48, 300)
# In units of the last place: of a function's value, and of the sum of the terms' magnitudes.
_FUNCTION_ERROR, _SUM_ERROR = 3, 6
_TERMS_FOR_EACH_ERROR, _NEAR = 48, 2 * _SUM_ERROR
# Below this, the last bits of an operand lie beyond the subnormal numbers of TF32.
_SMALLEST_WHOLE_OPERAND = 2.0**-113
_ROUNDED = ("add", "sub", "mul", "div", "sqrt", "fma")


def _largest_winograd_term(tiling):
    """How much larger than a pixel times a weight the terms are that their product is made of."""
    matrices = vars(tiling.transforms)
    paths = (np.abs(matrices[name]) for name in ("result", "filter", "patch"))
    return np.einsum("oi,it,ip->otp", *paths).max()


def _is_float(array):
    return "float" in array.dtype.name


class _Noise:
    """`is_foreign` is for an engine with formulas of its own, where every operation may differ."""

    def __init__(self, seed, is_foreign):
        self.random, self.is_foreign = np.random.default_rng(seed), is_foreign
        self._seed = seed

    def added(self, values, magnitude, places, dtype):
        limits = ml_dtypes.finfo(dtype)
        unit = np.abs(magnitude.astype(np.float64)) * float(limits.eps)
        unit = unit + float(limits.smallest_subnormal) * (magnitude != 0)
        change = np.where(np.isfinite(unit), unit, 0) * self.random.uniform(
            -places, places, values.shape
        )
        return np.where(change == 0, values, values + change).astype(values.dtype)

    def unrounded_share(self):
        """Fusion spares whole tensors from rounding, and in the first run all of them."""
        return self.random.choice([0, 0.5, 1]) if self._seed else 1

    def with_any_zero(self, values):
        return np.where((values == 0) & self.half_of(values.shape), -values, values)

    def half_of(self, shape):
        return self.random.random(shape) < 0.5


class _NoisyGrid(Grid):
    noise = None

    def _evaluate(self, node):
        values, noise = np.asarray(super()._evaluate(node)), self.noise
        if isinstance(node, ex.Apply) and node.name == "eq" and node.operands[0].dtype.is_float:
            # No smooth noise would make two near values equal.
            left, right = (self._values[x] for x in node.operands)
            is_near = np.abs(left - right) < _NEAR * np.finfo(left.dtype).eps * np.abs(left)
            return values | (is_near & noise.half_of(values.shape))
        if not (isinstance(node, ex.Apply) and node.dtype.is_float):
            return values
        if node.name in ("min", "max"):
            return noise.with_any_zero(values)
        if node.name in SCALAR_OPS and node.name != "rem" and SCALAR_OPS[node.name].cost > 4:
            return noise.added(values, values, _FUNCTION_ERROR, values.dtype)
        if noise.is_foreign and node.name in _ROUNDED:
            magnitude = np.abs(values)
            if node.name in ("add", "sub"):
                magnitude = sum(np.abs(self._values[x]) for x in node.operands)
            return noise.with_any_zero(
                noise.added(values, magnitude, _FUNCTION_ERROR, values.dtype)
            )
        return values


class _Magnitudes(Interpreter):
    """Sums the magnitudes of the terms that the interpreter sums."""

    def _wide(self, tensor):
        values = np.abs(super()._wide(tensor))
        return np.where(values == 0, 0, np.maximum(values, _SMALLEST_WHOLE_OPERAND))


class _NoisyInterpreter(Interpreter):
    noise = None

    def _grid(self, variables, accumulator=None):
        grid = _NoisyGrid(variables, self.symbols, self.tensors, accumulator)
        grid.noise = self.noise
        return grid

    def compute(self, step):
        dtype, noise = step.output.dtype, self.noise
        if not dtype.is_float:
            return super().compute(step)
        is_map = isinstance(step, prim.Map)
        moves = is_map and is_view(step.body) and step.body.tensor.dtype is dtype
        wide = ex.Tensor("wide", dtype.computed, step.output.shape)
        step = type(step)(**vars(step) | {"output": wide})
        values = super().compute(step)
        with np.errstate(all="ignore"):
            if (magnitude := self._magnitude(step, values)) is not None:
                overflows = (magnitude > np.finfo(values.dtype).max / 8) & np.isfinite(magnitude)
                noisy = noise.added(values, magnitude, _SUM_ERROR, values.dtype)
                # Terms that nearly cancel may do so exactly, which no smooth noise would hit.
                cancels = (np.sign(noisy) == -np.sign(values)) & noise.half_of(values.shape)
                values = noise.with_any_zero(np.where(cancels, 0, noisy))
                values = np.where(overflows & (noise.random.random() < 0.5), np.nan, values)
            if isinstance(step, prim.Reduce) and step.operation == "mul":
                # An infinity that meets a zero gives NaN.
                either = noise.random.choice([0, np.nan]).astype(values.dtype)
                values = np.where(self._depends_on_order(step), either, values)
            if noise.is_foreign and is_map and not moves:
                # onnxruntime's approximations, such as its sigmoid, have an absolute error.
                values = noise.added(values, np.abs(values) + 1, _FUNCTION_ERROR, np.float32)
            return values if moves or dtype is dtype.computed else self._narrowed(values, dtype)

    def _narrowed(self, values, dtype):
        """A narrow value that is fused away is never rounded."""
        noise, rounded = self.noise, values.astype(dtype.numpy).astype(values.dtype)
        if noise.is_foreign:
            values = noise.added(values, values, 1, dtype.numpy)
        return np.where(
            noise.random.random(values.shape) < noise.unrounded_share(), values, rounded
        )

    def _read(self, tensor):
        values = super()._read(tensor)
        return values.astype(tensor.dtype.computed.numpy) if tensor.dtype.is_float else values

    def _stack(self, values, tensor, step):
        return super()._stack([x.astype(tensor.dtype.numpy) for x in values], tensor, step)

    def _growth(self, extents):
        """Adding equal terms rounds the same way each time, so the error grows with their count."""
        return max(np.prod(self._shape(extents)) / _TERMS_FOR_EACH_ERROR, 1)

    def _depends_on_order(self, step):
        """Whether finite factors can overflow, or those beside an infinity can underflow."""

        def folded(operation, bound):
            factors = ex.apply(bound, abs(step.body), 1)
            return np.asarray(
                self._reduce(prim.Reduce(step.output, operation, step.extents, factors))
            )

        limits, largest = np.finfo(step.output.dtype.numpy), folded("max", "max")
        overflows = np.isfinite(largest) & (folded("mul", "max") > limits.max)
        underflows = (folded("min", "min") > 0) & (folded("mul", "min") < limits.tiny)
        return overflows | (np.isinf(largest) & underflows)

    def _magnitude(self, step, values):
        if isinstance(step, prim.Reduce) and step.operation in ("add", "mul"):
            step = prim.Reduce(step.output, step.operation, step.extents, abs(step.body))
            return self._growth(step.extents) * np.asarray(self._reduce(step))
        if isinstance(step, prim.MatMul | prim.Conv | prim.Scan):
            sums = _Magnitudes(self.symbols, self.objects)
            sums.tensors = self.tensors
            magnitude = getattr(sums, f"_{type(step).__name__.lower()}")(step)
            if isinstance(step, prim.MatMul):
                return self._growth(step.left.shape[-1:]) * magnitude
            if isinstance(step, prim.Scan):
                return self._growth([step.source.shape[step.axis]]) * magnitude
            if method := method_for(step, CPU_TARGETS["neon"]):
                # Winograd's method spreads an error over its tile.
                growth = np.prod(list(map(_largest_winograd_term, method.tilings))) / _SUM_ERROR
                finite = np.where(np.isfinite(magnitude), magnitude, 0) * growth
                return magnitude + finite.max(
                    tuple(range(2, finite.ndim)), keepdims=True, initial=0
                )
            return magnitude
        return np.zeros(values.shape) if isinstance(step, prim.Reduce | prim.Scatter) else None


class _Watcher(Interpreter):
    """Notes whether every value of a run is ordinary."""

    is_ordinary = True

    def compute(self, step):
        values = super().compute(step)
        self.is_ordinary &= _is_ordinary(values, step.output.dtype is DType.INT64)
        return values


def _is_ordinary(values, is_key=False):
    return values.size > 0 and (is_key or bool(np.all(np.abs(values.astype(np.float64)) < 6e4)))


class _Variant:
    def __init__(self, lowered):
        self._lowered = lowered

    def run(self, request):
        feeds, kind, noise = request
        symbols = input_symbols([feed.shape for feed in feeds])
        if None in self._lowered.inputs:
            raise GuardFailed(symbols)
        interpreter = kind(symbols, ObjectTable(), self._lowered.labels)
        interpreter.noise, graph = noise, self._lowered.graph
        with np.errstate(all="ignore"):
            results = zip(interpreter.run(graph, feeds), graph.outputs, strict=True)
            return [np.array(values, x.dtype.numpy) for values, x in results], interpreter


class Judge:
    def __init__(self, model):
        loaded = load_model(model.SerializeToString())
        self._names = [x.name for x in model.graph.output]
        self._variants = Variants(
            _Variant(lower_model(loaded, {})), lambda hints: _Variant(lower_model(loaded, hints))
        )

    def expect(self, feed):
        return Expectation(self._names, self._variants, list(feed.values()))


class Expectation:
    """`is_ordinary` says that no value is empty, huge or special, where engines differ."""

    def __init__(self, names, variants, feeds):
        self._names, self._variants, self._feeds = names, variants, feeds
        self.results, watcher = variants.run((feeds, _Watcher, None))
        self.is_ordinary = watcher.is_ordinary and all(map(_is_ordinary, feeds))
        self._samples = {False: [], True: []}

    def fault_in(self, results, is_foreign=False):
        """What is wrong with an engine's results, or None."""
        for position, (name, actual) in enumerate(zip(self._names, results, strict=True)):
            for runs in (0, *_RUNS):
                samples = [self.results, *self._noisy(runs, is_foreign)]
                fault = _outside(actual, [sample[position] for sample in samples])
                if fault is None:
                    break
            else:
                return f"output {name} {fault}"
        return None

    def _noisy(self, runs, is_foreign):
        samples = self._samples[is_foreign]
        while len(samples) < runs:
            request = self._feeds, _NoisyInterpreter, _Noise(len(samples), is_foreign)
            try:
                samples.append(self._variants.run(request)[0])
            except LockstepError:
                samples.append(self.results)
        return samples[:runs]


def _outside(actual, samples):
    expected = samples[0]
    if actual.dtype != expected.dtype:
        return f"is {actual.dtype}, not {expected.dtype}"
    if any(sample.shape != expected.shape for sample in samples):
        return None
    if actual.shape != expected.shape:
        return f"has the shape {actual.shape}, not {expected.shape}"
    stack = np.stack(samples)
    if _is_float(expected):
        fits = _within_spread(actual.astype(np.float64), stack.astype(np.float64), expected.dtype)
    else:
        fits = (actual == expected) | (stack != expected).any(0)
    if fits.all():
        return None
    at = tuple(np.argwhere(~fits)[0].tolist())
    count = f"{np.sum(~fits)} of {fits.size} elements"
    return f"has {actual[at]} at {at}, not {expected[at]} ({count}; shape {actual.shape})"


def _within_spread(actual, stack, dtype):
    with np.errstate(all="ignore"):
        lowest, highest = stack.min(0), stack.max(0)
        last_place = np.abs(stack[0]) * float(ml_dtypes.finfo(dtype).eps) * (len(stack) > 1)
        margin = highest - lowest + np.where(np.isfinite(last_place), last_place, 0)
        inside = (actual >= lowest - margin) & (actual <= highest + margin)
    undefined = np.isnan(stack)
    is_chaotic = (undefined.any(0) & ~undefined.all(0)) | np.isinf(margin)
    return inside | is_chaotic | (actual == stack[0]) | (np.isnan(actual) & undefined.all(0))
