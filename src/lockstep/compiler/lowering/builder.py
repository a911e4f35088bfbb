"""What an operator's lowering writes with: new tensors, and the values of small ones."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from lockstep.compiler.frontend.model import Body, Node
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Operand, Tensor
from lockstep.compiler.ir.interpreter import fold_constant
from lockstep.compiler.ir.sizes import Shape, Size, Symbol
from lockstep.compiler.lowering import contents
from lockstep.compiler.lowering.assumptions import symbols_in
from lockstep.compiler.lowering.containers import Containers
from lockstep.compiler.lowering.depth import is_too_deep
from lockstep.compiler.lowering.emitter import Emitter, Scope
from lockstep.compiler.lowering.folding import fold
from lockstep.dtypes import Array, DType, integer_type
from lockstep.host import ObjectTable

# Folding may not blow a constant up, or the result of an Expand would land in the weights.
_FOLDED_GROWTH, _FOLDED_ELEMENTS = 2, 1 << 14
_MOST_READ_BACK = 1 << 16

Made = TypeVar("Made")


class Builder(Emitter):
    """The interface through which an operator's lowering defines tensors and reads small ones.

    `lower_body(body, inputs)` lowers a graph attribute of `node` into the current scope.
    A node `is_standard` unless a user or a function of the model defines its operator.
    """

    lower_body: Callable[[Body, Sequence[Tensor | None]], list[Tensor]]
    is_standard: Callable[[Node], bool]

    def __init__(self, labels: Sequence[str], hints: Mapping[str, int]) -> None:
        super().__init__(labels, hints)
        self.strings = ObjectTable()
        self.containers = Containers()
        self._producers: dict[Tensor, prim.Map | prim.Reduce] = {}
        self._tensor_numbers = itertools.count()
        self._shared: dict[Hashable, tuple[Scope, object]] = {}

    # New tensors

    def tensor(self, dtype: DType, shape: Iterable[Size]) -> Tensor:
        """A tensor that a primitive has yet to define."""
        return Tensor(f"t{next(self._tensor_numbers)}", dtype, tuple(shape))

    def constant(self, values: Any, dtype: DType | None = None) -> Tensor:
        dtype = dtype or DType.of(np.asarray(values).dtype)
        is_text = dtype is DType.STRING
        data = self.strings.encode(values, dtype) if is_text else np.asarray(values, dtype.numpy)
        return Tensor(f"c{next(self._tensor_numbers)}", dtype, data.shape, data)

    def vector(self, elements: Sequence[Operand], dtype: DType = DType.INT64) -> Tensor:
        """A 1-D tensor of sizes or scalar expressions."""
        values = [ex.scalar(element, dtype) for element in elements]
        return self.map(dtype, [len(values)], lambda i: contents.pick(values, i) if values else 0)

    def map(self, dtype: DType, shape: Iterable[Size], body: Callable[..., Operand]) -> Tensor:
        """The tensor whose element at `i, j, ...` is `body(i, j, ...)`."""
        output = self.tensor(dtype, shape)
        value = ex.scalar(body(*sizes.loop_indices(output.shape)), dtype)
        return self._define(prim.Map(output, value))

    def reduce(
        self,
        operation: str,
        dtype: DType,
        shape: Iterable[Size],
        extents: Iterable[Size],
        body: Callable[[Shape, Shape], Operand],
        *,
        is_convolution: bool = False,
    ) -> Tensor:
        """The tensor whose element `i` combines `body(i, r)` over all `r` within `extents`."""
        output, extents = self.tensor(dtype, shape), tuple(extents)
        at, over = sizes.loop_indices(output.shape), sizes.loop_indices(extents, "r")
        value = ex.scalar(body(at, over), dtype)
        if all(extent == 1 for extent in extents):
            return self._define(prim.Map(output, value))
        return self._define(prim.Reduce(output, operation, extents, value, is_convolution))

    def host(
        self,
        function: str,
        arguments: Sequence[Tensor],
        results: Sequence[tuple[DType, Sequence[Size | None]]],
        **attributes: Any,
    ) -> list[Tensor]:
        """Call a function of `lockstep.host`. A result's extent of None depends on the data."""
        binds: list[Symbol] = []

        def extent(size: Size | None) -> Size:
            if size is None:
                binds.append(self.symbol())
                return binds[-1]
            return size

        outputs = tuple(self.tensor(dtype, map(extent, shape)) for dtype, shape in results)
        self.emit(prim.Host(outputs, frozenset(binds), function, tuple(arguments), attributes))
        return list(outputs)

    def emit(self, primitive: prim.Primitive) -> None:
        """Adds a primitive, or folds it into constants. `_define` folds maps and reductions."""
        if isinstance(primitive, prim.Map | prim.Reduce) or not primitive.outputs:
            super().emit(primitive)
            return
        labelled = dataclasses.replace(primitive, origins=frozenset([self.node.origin]))
        if not fold(labelled, self._producers, self.strings, self.labels):
            super().emit(primitive)

    def shared(self, make: Callable[..., Made], *arguments: Hashable) -> Made:
        """`make(self, *arguments)`, once for all the nodes of a graph that ask for the same."""
        scope, made = self._shared.get((make, arguments), (None, None))
        if scope is not self.scope:
            made = make(self, *arguments)
            self._shared[make, arguments] = self.scope, made
        return cast("Made", made)

    def with_shallow_shape(self, x: Tensor) -> Tensor:
        """`x`, with a fresh symbol for each extent that is too deep. That ends a segment."""
        if not any(map(is_too_deep, x.shape)):
            return x
        renamed = self.scope.renamed
        if deep := [n for n in dict.fromkeys(x.shape) if is_too_deep(n) and n not in renamed]:
            symbols = tuple(self.symbol(role="d") for _ in deep)
            self.emit(prim.ReadBack((), frozenset(), self.vector(deep), symbols))
            renamed.update(zip(deep, symbols, strict=True))
        return self.map(x.dtype, [renamed.get(n, n) for n in x.shape], lambda *at: x[at])

    def _define(self, primitive: prim.Map | prim.Reduce) -> Tensor:
        output, inputs = primitive.output, primitive.inputs
        if primitive.body.dtype is not output.dtype.computed:
            raise ex.TypeMismatch(f"expected {output.dtype}, got {primitive.body.dtype}")
        if _is_foldable(primitive, inputs):
            output.data = fold_constant(primitive)
            return output
        if all(x.data is not None or x in self.scope.known for x in inputs):
            primitive = self._resolved(primitive)
        if output.data is None:
            self._producers[output] = primitive
            self.emit(primitive)
        return output

    def _resolved(self, primitive: prim.Map | prim.Reduce) -> prim.Map | prim.Reduce:
        """The same small tensor, defined by sizes alone if that is possible."""
        output = primitive.output
        if not contents.is_small(contents.domain_of(primitive)):
            return primitive
        elements = contents.evaluate_elements(primitive, self.scope.known)
        if elements is None:
            return primitive
        constants = [element.array for element in elements if isinstance(element, ex.Const)]
        if len(constants) == len(elements):
            values = np.array(constants).astype(output.dtype.numpy)
            output.data = values.reshape(contents.as_static(output.shape))
            return primitive
        self.scope.known[output] = elements
        position = sizes.flatten_index(sizes.loop_indices(output.shape), output.shape)
        return prim.Map(output, contents.pick(elements, position))

    # Values of small tensors

    def scalars(self, tensor: Tensor) -> list[Expr]:
        """The elements, in row-major order, as expressions of symbols.

        What depends on data is read back, which ends a segment. Ask only for what decides a shape.
        """
        if tensor.data is not None:
            return [ex.const(value, tensor.dtype) for value in tensor.data.ravel()]
        pending = [tensor]
        while pending:
            current = pending[-1]
            producer = self._producers.get(current)
            if current in self.scope.known:
                pending.pop()
            elif producer is None or not self._is_shape_arithmetic(producer):
                self.scope.known[current] = self._read_back(current)
            elif missing := [
                x for x in producer.inputs if x.data is None and x not in self.scope.known
            ]:
                pending += missing
            else:
                elements = contents.evaluate_elements(producer, self.scope.known)
                self.scope.known[current] = (
                    self._read_back(current) if elements is None else elements
                )
        return list(self.scope.known[tensor])

    def single_value(self, tensor: Tensor, name: str) -> Expr:
        """The one element of an input that should be a scalar, but may be a vector."""
        problem = f"{name} must be a single value, but has the shape {{}}"
        self.require(ex.equal(tensor.size, 1), problem, tensor.shape)
        return tensor[(0,) * tensor.rank]

    def sizes(self, tensor: Tensor) -> list[Size]:
        """The elements of an integer tensor as sizes. A new value costs no compile."""
        return [ex.to_size(element) for element in self.scalars(tensor)]

    def integers(self, tensor: Tensor) -> list[int]:
        """The elements of an integer tensor as numbers, such as axes. See `fixed`."""
        return [self.fixed(size) for size in self.sizes(tensor)]

    def array(self, tensor: Tensor) -> Array:
        """The value of a small tensor of any numeric type. See `fixed`."""
        if tensor.data is not None:
            return tensor.data
        words = [self.fixed(ex.to_size(_to_word(element))) for element in self.scalars(tensor)]
        values = [_from_word(ex.const(word, DType.INT64), tensor.dtype) for word in words]
        data = np.array([value.array for value in values if isinstance(value, ex.Const)])
        return data.astype(tensor.dtype.numpy).reshape([self.fixed(n) for n in tensor.shape])

    @staticmethod
    def _is_shape_arithmetic(producer: prim.Map | prim.Reduce) -> bool:
        small_inputs = all(
            x.data is not None or contents.is_small(x.shape) for x in producer.inputs
        )
        return small_inputs and contents.is_small(contents.domain_of(producer))

    def _read_back(self, tensor: Tensor) -> list[Expr]:
        count = math.prod(self.fixed(extent) for extent in tensor.shape)
        if count > _MOST_READ_BACK:
            raise self.unsupported(f"a list of {count} sizes or axes, above {_MOST_READ_BACK},")
        symbols = tuple(self.symbol(sizes.INT64_MIN, sizes.INT64_MAX, "v") for _ in range(count))
        words = tensor
        if tensor.dtype is not DType.INT64:
            words = self.map(DType.INT64, tensor.shape, lambda *at: _to_word(tensor[at]))
        self.emit(prim.ReadBack((), frozenset(), words, symbols))
        return [_from_word(ex.scalar(symbol), tensor.dtype) for symbol in symbols]


def _to_word(value: Expr) -> Expr:
    """Any scalar as an int64, from which `_from_word` recovers it."""
    if value.dtype.is_float:
        value = ex.bitcast(value, integer_type(value.dtype.bits, signed=True))
    return ex.cast(value, DType.INT64)


def _from_word(word: Expr, dtype: DType) -> Expr:
    dtype = dtype.computed
    if dtype.is_float:
        return ex.bitcast(ex.cast(word, integer_type(dtype.bits, signed=True)), dtype)
    return ex.cast(word, dtype)


def _is_foldable(primitive: prim.Map | prim.Reduce, inputs: list[Tensor]) -> bool:
    domain = contents.domain_of(primitive)
    arrays = [tensor.data for tensor in inputs if tensor.data is not None]
    if len(arrays) < len(inputs) or not contents.is_static(domain):
        return False
    limit = _FOLDED_GROWTH * sum(array.size for array in arrays) + _FOLDED_ELEMENTS
    unbound = [x for x in symbols_in(primitive.body) if not isinstance(x, sizes.FaultSite)]
    return not unbound and sizes.high(sizes.product(domain)) <= limit
