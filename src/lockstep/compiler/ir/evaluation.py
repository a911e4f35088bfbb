"""Evaluates sizes and scalar expressions with NumPy, over whole grids of loop variables."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.scalar_ops import evaluate_op
from lockstep.compiler.ir.sizes import Computed, Index, Operation, Shape, Size, Symbol
from lockstep.compiler.ir.traversal import postorder
from lockstep.dtypes import Array
from lockstep.errors import CompilerError, InvalidArgument, describe_fault

_SIZE_OPERATIONS: dict[str, Any] = {
    "//": lambda left, right: left // np.maximum(right, 1),
    "%": lambda left, right: left % np.maximum(right, 1),
    "min": np.minimum,
    "max": np.maximum,
}


class Unbound(KeyError):
    """A symbol has no value yet."""


class Grid:
    """The points of a loop nest. A value over it is an array that broadcasts to `shape`."""

    def __init__(
        self,
        variables: Shape,
        symbols: Mapping[str, int],
        tensors: Mapping[Tensor, Array],
        accumulator: Array | None = None,
    ) -> None:
        self._symbols, self._tensors, self._accumulator = symbols, tensors, accumulator
        self._axes = {x: axis for axis, x in enumerate(variables) if isinstance(x, Index)}
        self._values: dict[Expr, Array] = {}
        self.shape = tuple(
            int(self.size(x.extent)) if isinstance(x, Index) else 1 for x in variables
        )

    def size(self, size: Size) -> Any:
        match size:
            case int():
                return size
            case Symbol():
                if size.name not in self._symbols:
                    raise Unbound(size.name)
                return self._symbols[size.name]
            case Index():
                axis = self._axes[size]
                return np.arange(self.shape[axis]).reshape(-1, *[1] * (len(self.shape) - axis - 1))
            case Computed():
                return self.value(size.value)
            case Operation():
                return _SIZE_OPERATIONS[size.name](self.size(size.left), self.size(size.right))
        return sum(
            functools.reduce(np.multiply, map(self.size, monomial), coefficient)
            for monomial, coefficient in size.terms
        )

    def _integer(self, size: Size) -> int:
        return int(np.asarray(self.size(size)).item())

    def value(self, root: Expr) -> Array:
        for node in postorder([root], skip=self._values.__contains__):
            self._values[node] = np.asarray(self._evaluate(node))
        return self._values[root]

    def full(self, root: Expr) -> Array:
        """The value at every point. An empty grid evaluates nothing, as no kernel would run."""
        if 0 in self.shape:
            return np.zeros(self.shape, root.dtype.numpy)
        return np.broadcast_to(self.value(root), self.shape)

    def _evaluate(self, node: Expr) -> Any:
        match node:
            case ex.Const():
                return node.array
            case ex.SizeValue():
                return np.asarray(self.size(node.size)).astype(node.dtype.numpy)
            case ex.Load():
                return self._load(node).astype(node.dtype.numpy, copy=False)
            case ex.Checked():
                return self._checked(node)
            case ex.Apply():
                return evaluate_op(node.name, node.dtype, [self._values[x] for x in node.operands])
            case ex.Accumulator() if self._accumulator is not None:
                return self._accumulator
        raise CompilerError(f"{node} has no value outside a kernel")

    def _load(self, load: ex.Load) -> Array:
        source = load.tensor.data if load.tensor.data is not None else self._tensors[load.tensor]
        if load.guard is ex.TRUE and (view := self._strided_view(source, load.at)) is not None:
            return view
        guard = self._values[load.guard]
        at = [np.where(guard, self.size(index), 0) for index in load.at]
        for index, extent in zip(at, source.shape, strict=True):
            if np.any(guard & ((index < 0) | (index >= extent))):
                raise CompilerError(f"a load leaves {load.tensor}, whose shape is {source.shape}")
        zero = np.zeros((), source.dtype)
        return np.where(guard, source[tuple(at)], zero) if source.size else zero

    def _strided_view(self, source: Array, at: Shape) -> Array | None:
        """A load with affine indices as a strided view, so folding a transposed weight is free."""
        origin: Any = []
        strides = [0] * len(self.shape)
        for index, extent, step in zip(at, source.shape, source.strides, strict=True):
            reaches = []
            for variable in sizes.indices_of(index):
                slope = sizes.stride_along(index, variable)
                if slope is None or sizes.indices_of(slope):
                    return None
                index = index - slope * variable
                strides[self._axes[variable]] += self._integer(slope) * step
                reaches.append(self._integer(slope) * (self.shape[self._axes[variable]] - 1))
            first = self._integer(index)
            lowest = first + sum(reach for reach in reaches if reach < 0)
            if lowest < 0 or lowest + sum(map(abs, reaches)) >= extent:
                return None
            origin.append(slice(first, None))
        shape = [
            extent if stride else 1 for extent, stride in zip(self.shape, strides, strict=True)
        ]
        # The array interface behind as_strided cannot name every narrow type.
        corner = source[*origin, ...].view(f"u{source.itemsize}")
        view = np.lib.stride_tricks.as_strided(corner, shape, strides, writeable=False)
        return view.view(source.dtype)

    def _checked(self, node: ex.Checked) -> Array:
        index, guard = np.broadcast_arrays(self._values[node.value], self._values[node.guard])
        extent = self._integer(node.extent)
        inside = (index >= -extent) & (index < extent)
        if np.any(bad := guard & ~inside):
            raise InvalidArgument(describe_fault(str(node.site), int(index[bad][0]), extent))
        return np.where(inside, np.where(index < 0, index + extent, index), 0)


def evaluate_size(size: Size, symbols: Mapping[str, int]) -> int:
    return size if isinstance(size, int) else int(Grid((), symbols, {}).size(size))


def evaluate_scalar(value: Expr, symbols: Mapping[str, int]) -> Any:
    return Grid((), symbols, {}).value(value).item()
