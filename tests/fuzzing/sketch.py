"""A graph under construction, with the shape of each value in each of its feeds."""

import contextlib
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import helper, numpy_helper

FEEDS = 3
OPSET = 24
MOST_ELEMENTS = 60_000

F16, F32, F64, BF16 = map(np.dtype, (np.float16, np.float32, np.float64, ml_dtypes.bfloat16))
BOOL, I32, I64 = map(np.dtype, (bool, np.int32, np.int64))
FLOATS = (F32, F16, F64, BF16)
INTEGERS = (I64, I32, *map(np.dtype, ("int8", "uint8", "int16", "uint16", "uint32", "uint64")))
TYPES = (*[F32] * 16, F16, F16, F64, *FLOATS, I64, I32, *INTEGERS, BOOL)

_EXTENTS = (2, 1, 3, 4, 1, 2, 3, 5, 6, 7, 8, 8, 9, 12, 16, 17, 24, 31, 32, 33)
_LONG_EXTENTS = (64, 65, 100, 130, 257, 600, 2049, 4100)


class Unfit(Exception):
    """A move does not suit the value that it was given. All that it added is taken back."""


def fixed(*extents):
    """A shape. Each extent is a tuple with one number for each feed."""
    return tuple((n,) * FEEDS if isinstance(n, int) else n for n in extents)


def each(function, *extents):
    return tuple(map(function, *fixed(*extents)))


def volume(shape):
    return each(lambda *numbers: math.prod(numbers), 1, *shape)


def is_fixed(*extents):
    return all(len(set(extent)) == 1 for extent in extents)


def in_feed(shape, feed):
    return tuple(extent[feed] for extent in shape)


def need(condition):
    if not condition:
        raise Unfit


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


@dataclass(frozen=True)
class Value:
    """`shape` is None where it depends on data. Such a value can only be an output."""

    name: str
    dtype: np.dtype
    shape: tuple | None

    @property
    def rank(self):
        return len(self.shape)

    def info(self, declared=None):
        return helper.make_tensor_value_info(self.name, onnx_type(self.dtype), declared)


@dataclass(frozen=True)
class Case:
    """`is_portable` is false if the model leans on something that ONNX leaves open."""

    model: object
    feeds: list
    is_portable: bool = True

    def __repr__(self):
        return f"Case({[node.op_type for node in self.model.graph.node]})"


class Sketch:
    """`random` makes every choice, so that hypothesis can replay and shrink them.

    A `hard_share` of the graphs has outliers and regions of zeros.
    """

    def __init__(self, random, hard_share=0.4):
        self.random = random
        self.data = np.random.default_rng(random.randrange(1 << 30))
        self.nodes, self.values, self.inputs, self.weights = [], [], [], []
        self.is_portable, self._count = True, 0
        self._has_special_values = self.chance(0.25)
        # A sum is exact only if data and weights are both whole, so that is one choice for all.
        self._is_whole = self.chance(0.15)
        self._has_hard_values = self.chance(hard_share)
        # Extents of 0 and 1 take paths of their own through every stage.
        self._is_tiny = self.chance(0.25)

    def chance(self, share):
        return self.random.randrange(100) >= 100 - 100 * share

    def choose(self, *options):
        return self.random.choice(options)

    def between(self, lowest, highest):
        return self.random.randint(lowest, highest)

    def axes(self, rank, least=1):
        need(rank >= least)
        return self.random.sample(range(rank), self.between(least, rank))

    def axis(self, x):
        need(x.rank)
        return self.random.randrange(x.rank)

    def number(self):
        if self._is_tiny:
            return self.choose(1, 1, 1, 1, 2, 2, 3, 4)
        return self.choose(*(_LONG_EXTENTS if self.chance(0.04) else _EXTENTS))

    def extent(self, least=0):
        count, empty = (1, 0.02) if self.chance(0.55) else (FEEDS, 0.05)
        empty *= 3 if self._is_tiny else 1
        numbers = [max(0 if self.chance(empty) else self.number(), least) for _ in range(count)]
        return tuple(numbers) * (FEEDS // count)

    def new_value(self, dtype, shape):
        need(shape is None or max(volume(shape)) <= MOST_ELEMENTS)
        self._count += 1
        # What is always empty leaves no trace in a run, by which the judge could tell.
        self.is_portable &= shape is None or any(volume(shape))
        return Value(f"v{self._count}", np.dtype(dtype), shape)

    def array(self, shape, dtype, scale=1.0):
        if dtype == BOOL:
            return np.asarray(self.data.random(shape) < 0.5)
        if dtype in INTEGERS:
            return np.asarray(self.data.integers(-9 * (dtype.kind == "i"), 10, shape), dtype)
        values = self.data.standard_normal(shape)
        if self._is_whole:
            return np.asarray(np.rint(2 * values), dtype)
        has_ties = self.data.random() < 0.25
        return np.asarray(scale * (np.rint(2 * values) / 2 if has_ties else values), dtype)

    def _with_hard_values(self, array):
        """Gives it a region of zeros or an outlier, which show an error that comes from outside."""
        if not (self._has_hard_values and array.dtype in FLOATS and array.size):
            return array
        kind = self.data.choice(["zeros", "outlier", "outlier among ones", "none"])
        if kind == "zeros":
            array[tuple(map(self._part_of, array.shape))] = 0
        elif kind != "none":
            if kind == "outlier among ones":
                array[...] = 1
            outlier = self.data.choice([1e3, 1e4 if array.dtype == F16 else 1e9])
            array.flat[self.data.integers(array.size)] = self.data.choice([outlier, -outlier])
        return array

    def _part_of(self, length):
        cut = self.data.integers(length)
        return (slice(None), slice(None), slice(cut, None), slice(cut + 1))[self.data.integers(4)]

    def _with_special_values(self, array):
        if array.dtype in FLOATS:
            special = [np.inf, -np.inf, np.nan, -0.0, 0.0, 1e4, -200]
        else:
            special = [False] if array.dtype == BOOL else _extremes(array.dtype)
        for _ in range(min(array.size, self.data.integers(4))):
            array.flat[self.data.integers(array.size)] = special[self.data.integers(len(special))]
        return array

    def fed(self, arrays):
        """An input with these contents."""
        shape = tuple(zip(*[array.shape for array in arrays], strict=True))
        value, hides = self.new_value(arrays[0].dtype, shape), self.chance(0.1)
        declared = [
            n[0] if is_fixed(n) and not (hides and self.chance(0.5)) else None for n in shape
        ]
        self.inputs.append((value.info(declared), arrays))
        return value

    def input(self, shape, dtype):
        need(max(volume(shape)) <= MOST_ELEMENTS)
        arrays = [self.array(in_feed(shape, feed), dtype) for feed in range(FEEDS)]
        # The first feed stays ordinary, so that onnxruntime can have its say.
        for array in arrays[1:]:
            self._with_hard_values(array)
        if self._has_special_values:
            self._with_special_values(arrays[-1])
        self.values.append(self.fed(arrays))
        return self.values[-1]

    def constant(self, contents, dtype=I64):
        array = np.asarray(contents, dtype)
        value = Value(self.new_value(dtype, None).name, array.dtype, fixed(*array.shape))
        self.weights.append((value, array, False))
        return value

    def weight(self, shape, dtype, scale=1.0):
        """Often one that is in use already."""
        need(max(volume(shape)) <= 4 * MOST_ELEMENTS)
        alike = [
            x for x, _, shared in self.weights if shared and (x.shape, x.dtype) == (shape, dtype)
        ]
        if alike and self.chance(0.4):
            return self.choose(*alike)
        array = self.array(in_feed(shape, 0), dtype, scale)
        array = self._with_hard_values(array) if self.chance(0.4) else array
        if self._has_special_values and self.chance(0.15):
            self.is_portable, array = False, self._with_special_values(array)
        value = self.constant(array, dtype)
        self.weights[-1] = (*self.weights[-1][:2], True)
        return value

    def operand(self, shape, dtype, scale=1.0):
        """A value of the graph, a weight or a new input."""
        alike = [x for x in self.values if (x.shape, x.dtype) == (shape, dtype)]
        if alike and self.chance(0.5):
            return self.choose(*alike)
        if is_fixed(*shape) and self.chance(0.75):
            return self.weight(shape, dtype, scale)
        return self.input(shape, dtype)

    def broadcast_operand(self, x, dtype=None):
        shape = x.shape
        if self.chance(0.55):
            shape = shape[self.between(0, x.rank) * self.chance(0.5) :]
            shape = tuple(self._maybe_one(extent) for extent in shape)
        return self.operand(shape, dtype or x.dtype)

    def _maybe_one(self, extent):
        if self.chance(0.06):
            return tuple(self.choose(n, 1) for n in extent)
        return fixed(1)[0] if self.chance(0.45) else extent

    def sizes(self, extents):
        """A vector of extents, each a constant, taken from a shape, or fed."""
        if is_fixed(*extents):
            return self.constant(in_feed(extents, 0))
        parts = [self._size(extent) for extent in extents]
        return self.helper("Concat", parts, fixed(len(parts)), axis=0) if parts[1:] else parts[0]

    def _size(self, extent):
        if is_fixed(extent):
            return self.constant(extent[:1])
        for x in self.values[:: self.choose(1, -1)]:
            if x.shape and extent in x.shape:
                axis = x.shape.index(extent)
                return self.helper("Shape", [x], fixed(1), I64, start=axis, end=axis + 1)
        return self.fed([np.array([n]) for n in extent])

    def several(self, operator, inputs, kinds, **attributes):
        """A node with an output for each pair of a type and a shape."""
        outputs = [self.new_value(*kind) for kind in kinds]
        names = [[x.name if x else "" for x in values] for values in (inputs, outputs)]
        self.nodes.append(
            helper.make_node(operator, *names, f"{operator}_{self._count}", **attributes)
        )
        self.values += outputs
        return outputs

    def node(self, operator, inputs, shape=..., dtype=None, **attributes):
        """By default the result is like the first input."""
        kind = dtype or inputs[0].dtype, inputs[0].shape if shape is ... else shape
        return self.several(operator, inputs, [kind], **attributes)[0]

    def helper(self, *arguments, **attributes):
        """A node that later moves do not build on."""
        self.node(*arguments, **attributes)
        return self.values.pop()

    def cast(self, x, *allowed):
        """`x` in one of these types."""
        if x.dtype in allowed:
            return x
        if x.dtype in FLOATS and allowed[0] in INTEGERS:
            bounds = -100 * (allowed[0].kind == "i"), 100
            x = self.node("Clip", [x, *[self.constant(bound, x.dtype) for bound in bounds]])
        return self.node("Cast", [x], dtype=allowed[0], to=onnx_type(allowed[0]))

    def attempt(self, move, *arguments):
        """The move's result, or None if it did not fit."""
        parts = self.nodes, self.values, self.inputs, self.weights
        lengths = [len(part) for part in parts]
        try:
            return move(self, *arguments)
        except Unfit:
            for part, length in zip(parts, lengths, strict=True):
                del part[length:]
            return None

    @contextlib.contextmanager
    def nested(self):
        """Yields the list that collects the nodes of a subgraph."""
        outer = self.nodes, self.values
        self.nodes, self.values = [], list(self.values)
        try:
            yield self.nodes
        finally:
            self.nodes, self.values = outer

    def case(self, outputs):
        weights = [numpy_helper.from_array(array, x.name) for x, array, _ in self.weights]
        inputs = [info for info, _ in self.inputs]
        graph = helper.make_graph(self.nodes, "fuzz", inputs, [x.info() for x in outputs], weights)
        model = helper.make_model(
            graph, ir_version=11, opset_imports=[helper.make_opsetid("", OPSET)]
        )
        feeds = [{info.name: arrays[i] for info, arrays in self.inputs} for i in range(FEEDS)]
        return Case(model, feeds, self.is_portable)


def _extremes(dtype):
    return [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
