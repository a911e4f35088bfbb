"""The meaning of each primitive in plain NumPy, with sums in float64.

It folds constants, and it is the `reference` runner that generated code is compared with.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.block_matrix import with_quantized_blocks
from lockstep.compiler.ir.elimination import determinants, inverses
from lockstep.compiler.ir.evaluation import Grid, evaluate_scalar, evaluate_size
from lockstep.compiler.ir.expressions import Expr, Tensor, to_size
from lockstep.compiler.ir.scalar_ops import SCALAR_OPS, neutral_element
from lockstep.compiler.ir.sizes import Shape, Symbol, loop_indices
from lockstep.compiler.ir.suppression import suppress
from lockstep.compiler.ir.traversal import substitute
from lockstep.dtypes import Array
from lockstep.errors import CompilerError, GuardFailed, InvalidArgument
from lockstep.host import HostFunction, ObjectTable


def _widened(values: Array, tensor: Tensor | Expr) -> Array:
    return values.astype(np.float64 if tensor.dtype.is_float else tensor.dtype.computed.numpy)


@dataclass(eq=False)
class Interpreter:
    """The state of one run: the symbols that are bound and the tensors that are computed."""

    symbols: dict[str, int]
    objects: ObjectTable
    labels: Sequence[str] = ()
    tensors: dict[Tensor, Array] = field(default_factory=dict, init=False)

    def run(self, graph: prim.Graph, inputs: Sequence[Array]) -> list[Array]:
        self.tensors.update(zip(graph.inputs, inputs, strict=True))
        reads = [primitive.inputs for primitive in graph.primitives]
        last_reader = {tensor: step for step, tensors in enumerate(reads) for tensor in tensors}
        temporary = {x for step in graph.primitives for x in step.outputs} - set(graph.outputs)
        for step, primitive in enumerate(graph.primitives):
            self._step(primitive)
            for tensor in temporary.intersection(reads[step]):
                if last_reader[tensor] == step:
                    del self.tensors[tensor]
        return [self._read(tensor) for tensor in graph.outputs]

    def compute(self, primitive: prim.Compute) -> Array:
        """The output of a primitive whose inputs are known. It may be a read-only view."""
        with np.errstate(all="ignore"):
            result = np.asarray(_MEANINGS[type(primitive)](self, primitive))
            return result.astype(primitive.output.dtype.numpy, copy=False)

    def _step(self, primitive: prim.Primitive) -> None:
        match primitive:
            case prim.Compute():
                self.tensors[primitive.output] = self.compute(primitive)
            case prim.Condition() if not evaluate_scalar(primitive.holds, self.symbols):
                if primitive.message is None:
                    raise GuardFailed(self.symbols)
                raise InvalidArgument(primitive.message.format(*self._shape(primitive.values)))
            case prim.ReadBack():
                names = [symbol.name for symbol in primitive.symbols]
                values = self._read(primitive.source).ravel().tolist()
                self.symbols.update(zip(names, values, strict=True))
            case prim.Barrier():
                results = _MEANINGS[type(primitive)](self, primitive)
                self._bind(primitive.results, results, primitive.binds)

    def _bind(
        self, tensors: Sequence[Tensor], arrays: Sequence[Array], binds: frozenset[Symbol]
    ) -> None:
        for tensor, array in zip(tensors, arrays, strict=True):
            for size, extent in zip(tensor.shape, array.shape, strict=True):
                if isinstance(size, Symbol) and size in binds:
                    self.symbols[size.name] = extent
            if self._shape(tensor.shape) != array.shape:
                raise CompilerError(f"{tensor} should be {tensor.shape}, but is {array.shape}")
            self.tensors[tensor] = array

    def _read(self, tensor: Tensor) -> Array:
        return tensor.data if tensor.data is not None else self.tensors[tensor]

    def _wide(self, tensor: Tensor) -> Array:
        return _widened(self._read(tensor), tensor)

    def _shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(evaluate_size(size, self.symbols) for size in shape)

    def _grid(self, variables: Shape, accumulator: Array | None = None) -> Grid:
        return Grid(variables, self.symbols, self.tensors, accumulator)

    def _map(self, step: prim.Map) -> Array:
        return self._grid(loop_indices(step.output.shape)).full(step.body)

    def _reduce(self, step: prim.Reduce) -> Any:
        values = self._grid(loop_indices(step.output.shape) + step.over).full(step.body)
        wide = np.float64 if step.body.dtype.is_float else values.dtype
        initial = np.asarray(neutral_element(step.operation, step.body.dtype)).astype(wide)
        axes = tuple(range(step.output.rank, values.ndim))
        combine: Any = SCALAR_OPS[step.operation].reference
        return combine.reduce(values, axes, wide, initial=initial)

    def _matmul(self, step: prim.MatMul) -> Any:
        return self._wide(step.left) @ self._wide(step.right)

    def _block_matmul(self, step: prim.BlockMatMul) -> Any:
        left = self._read(step.left)
        if step.quantizes_left:
            left = with_quantized_blocks(left, step.weights.block)
        weights = step.weights.dequantized()
        if step.chosen is not None:
            stack = weights.reshape(-1, *self._shape(step.output.shape[-1:]), weights.shape[1])
            weights = stack[self._read(step.chosen)]
        return _widened(left, step.left) @ weights.swapaxes(-1, -2)

    def _conv(self, step: prim.Conv) -> Array:
        image, weights = self._wide(step.image), self._wide(step.weights)
        batch, channels, *spatial = self._shape(step.output.shape)
        window, depth = weights.shape[2:], weights.shape[1]
        result = np.zeros((batch, step.groups, channels // step.groups, *spatial), image.dtype)
        if result.size == 0:
            return result.reshape(batch, channels, *spatial)
        geometry = list(zip(spatial, step.strides, step.dilations, strict=True))
        reach = [
            (n - 1) * s + (k - 1) * d + 1 for (n, s, d), k in zip(geometry, window, strict=True)
        ]
        padding = zip(self._shape(step.pads), reach, image.shape[2:], strict=True)
        widths = [(0, 0), (0, 0), *[(p, max(r - p - n, 0)) for p, r, n in padding]]
        image = np.pad(image, widths, constant_values=step.fill)
        tap: Any
        for tap in itertools.product(*map(range, window)):
            picks = [
                slice(t * d, t * d + (n - 1) * s + 1, s)
                for t, (n, s, d) in zip(tap, geometry, strict=True)
            ]
            patch = image[:, :, *picks].reshape(batch, step.groups, depth, int(np.prod(spatial)))
            filters = weights[:, :, *tap].reshape(step.groups, channels // step.groups, depth)
            result += (filters @ patch).reshape(result.shape)
        return result.reshape(batch, channels, *spatial)

    def _attention(self, step: prim.Attention) -> Any:
        products = (self._wide(step.query) @ self._wide(step.key)).astype(step.score.dtype.numpy)
        grid = self._grid(loop_indices(step.scores_shape), products)
        scores = grid.full(step.score)
        floor = np.finfo(scores.dtype).min if step.allows_empty_rows else -np.inf
        peak = scores.max(-1, keepdims=True, initial=floor).astype(np.float64)
        weights, values = np.exp(scores - peak), self._wide(step.value)
        total = np.maximum(weights.sum(-1, keepdims=True), 1)
        if step.sink is not None:
            total = total + np.exp(grid.full(step.sink) - peak)
        weights = weights / total
        if step.clears_nan:
            weights[np.isnan(weights)] = 0
        if step.span is not None:
            ends = grid.full(step.span[1]).max(-2, initial=0)
            values = np.where((np.arange(ends.shape[-1]) < ends)[..., None], values, 0)
        return weights @ values

    def _recurrence(self, step: prim.Recurrence) -> Array:
        state, query, key, value = map(self._wide, (step.initial, step.query, step.key, step.value))
        decay, rate = (None if x is None else self._wide(x) for x in (step.decay, step.rate))
        results = []
        for token in range(key.shape[2]):
            state = state if decay is None else state * decay[:, :, token, :, None]
            row, update = key[:, :, token, None], value[:, :, token, None]
            if rate is not None:
                update = rate[:, :, token, None, None] * (update - row @ state)
            state = state + row.swapaxes(2, 3) * update
            results.append(query[:, :, token] @ state)
        return np.concatenate([state, *results], 2)

    def _eliminate(self, step: prim.Eliminate) -> Array:
        return (inverses if step.inverts else determinants)(self._wide(step.matrices))

    def _walk(self, step: prim.Walk) -> Array:
        at, earlier = (
            loop_indices(step.output.shape),
            Tensor("states", step.output.dtype, step.output.shape),
        )
        following = substitute(step.step, {step.state: to_size(earlier[at])})
        states = self._grid(at).full(step.start)
        while True:
            moved = Grid(at, self.symbols, ChainMap({earlier: states}, self.tensors)).full(
                following
            )
            if np.array_equal(moved, states):
                return states
            states = moved

    def _scan(self, step: prim.Scan) -> Any:
        values = self._wide(step.source)
        combine: Any = SCALAR_OPS[step.operation].reference
        return combine.accumulate(values, step.axis, values.dtype)

    def _sort(self, step: prim.Sort) -> Array:
        count = self._shape(step.output.shape)[-1]
        return np.argsort(self._read(step.keys), axis=-1, kind="stable")[..., :count]

    def _compact(self, step: prim.Compact) -> Array:
        return np.flatnonzero(self._grid(loop_indices([step.length], "r")).full(step.holds))

    def _suppress(self, step: prim.Suppress) -> Array:
        keys, boxes, overlap = map(self._read, step.inputs)
        return suppress(keys, boxes, overlap, self._shape(step.output.shape)[-1])

    def _scatter(self, step: prim.Scatter) -> Array:
        result = np.array(self._read(step.base), step.value.dtype.numpy, order="C")
        grid = self._grid(loop_indices(step.extents, "r"))
        if 0 in grid.shape:
            return result
        kept = grid.full(step.guard)
        at = [np.broadcast_to(grid.size(index), grid.shape)[kept] for index in step.at]
        positions, values = np.ravel_multi_index(at, result.shape), grid.full(step.value)[kept]
        if step.operation is None:
            np.put(result, positions, values)
        else:
            combine: Any = SCALAR_OPS[step.operation].reference
            combine.at(result.reshape(-1), positions, values)
        return result

    def _host(self, step: prim.Host) -> list[Array]:
        values = [self.objects.decode(self._read(x), x.dtype) for x in step.arguments]
        label = self.labels[min(step.origins)]
        results = HostFunction(step.function, step.attributes, label).apply(values)
        return [self.objects.encode(x, y.dtype) for x, y in zip(results, step.results, strict=True)]

    def _if(self, step: prim.If) -> list[Array]:
        return self.run(step.branches[0 if self._read(step.condition).item() else 1], [])

    def _loop(self, step: prim.Loop) -> list[Array]:
        carried = [self._read(tensor) for tensor in step.initial]
        going = step.condition is None or self._read(step.condition).item()
        stacks: list[list[Array]] = [[] for _ in step.results[len(carried) :]]
        for iteration in range(self._read(step.trips).item()):
            if not going:
                break
            self.symbols[step.iteration.name] = iteration
            self._bind(step.body.inputs, carried, step.varying)
            outputs = self.run(step.body, carried)
            if step.condition is not None:
                going = outputs.pop(0).item()
            carried = outputs[: len(carried)]
            for stack, value in zip(stacks, outputs[len(carried) :], strict=True):
                stack.append(value)
        stacked = zip(stacks, step.results[len(carried) :], strict=True)
        return carried + [self._stack(stack, tensor, step) for stack, tensor in stacked]

    def _stack(self, values: list[Array], tensor: Tensor, step: prim.Loop) -> Array:
        if not values:
            shape = tuple(0 if size in step.binds else size for size in tensor.shape)
            return np.zeros(self._shape(shape), tensor.dtype.numpy)
        return np.asarray(*HostFunction("stack", {}, self.labels[min(step.origins)]).apply(values))


_MEANINGS: dict[type, Any] = {
    prim.Map: Interpreter._map,
    prim.Reduce: Interpreter._reduce,
    prim.MatMul: Interpreter._matmul,
    prim.BlockMatMul: Interpreter._block_matmul,
    prim.Conv: Interpreter._conv,
    prim.Attention: Interpreter._attention,
    prim.Recurrence: Interpreter._recurrence,
    prim.Eliminate: Interpreter._eliminate,
    prim.Walk: Interpreter._walk,
    prim.Scan: Interpreter._scan,
    prim.Sort: Interpreter._sort,
    prim.Compact: Interpreter._compact,
    prim.Suppress: Interpreter._suppress,
    prim.Scatter: Interpreter._scatter,
    prim.Host: Interpreter._host,
    prim.If: Interpreter._if,
    prim.Loop: Interpreter._loop,
}


def fold_constant(primitive: prim.Compute) -> Array:
    """The output of a primitive that reads only constants and has no symbolic size."""
    return Interpreter({}, ObjectTable()).compute(primitive)
