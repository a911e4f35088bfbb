"""Replaces logical indices with offsets into flat buffers, and merges loops that run as one."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow, sizes
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.sizes import Index, Leaf, Size
from lockstep.compiler.ir.traversal import postorder, transform
from lockstep.compiler.schedule.kernels import (
    Axes,
    Kernel,
    ScatterKernel,
    WinogradKernel,
    map_expressions,
    substitute_in,
)
from lockstep.compiler.schedule.layouts import Layouts
from lockstep.compiler.schedule.storage import NARROW_TYPES, nudged, nudged_values, without_nudge
from lockstep.dtypes import DType, integer_type

# Any symbolic extent: a buffer's length is known to the arena, and kernels do not need it.
_UNBOUNDED = (sizes.extent_symbol("length"),)


def flat_buffer(name: str, dtype: DType) -> Tensor:
    return Tensor(name, dtype, _UNBOUNDED)


class Buffers:
    """The flat buffer behind each tensor. Those in `narrowed` have the precision's own form."""

    def __init__(self, layouts: Layouts, narrowed: Collection[Tensor], precision: str) -> None:
        self._layouts = layouts
        self._nudged = narrowed if precision == "tf32" else ()
        self._types = {x: NARROW_TYPES[precision] for x in narrowed if x not in self._nudged}
        self.buffer_of: dict[Tensor, Tensor] = {}

    def flatten(self, kernel: Kernel) -> Kernel:
        place, dtype = kernel.target, kernel.output.dtype
        indices = transform(Load(_placeholder(place.tensor), place.at, place.guard), self._load)
        if isinstance(kernel, ScatterKernel) and kernel.operation is not None:
            combined = ex.apply(kernel.operation, place, kernel.value)
            kernel = dataclasses.replace(kernel, value=combined, operation=None)
        kernel = map_expressions(kernel, lambda root: transform(root, self._load))
        assert isinstance(indices, Load)
        flat = self._address(Load(place.tensor, indices.at, indices.guard))
        value = narrow.to_bits(kernel.value, dtype) if _is_encoded(dtype) else kernel.value
        value = nudged(value) if place.tensor in self._nudged else value
        return dataclasses.replace(kernel, place=flat, value=value)

    def contents(self, constant: Tensor) -> Any:
        """A constant's elements in memory order, not yet converted to its buffer's type."""
        assert constant.data is not None
        values = constant.data.transpose(self._layouts.order_of(constant))
        if _is_encoded(constant.dtype):
            return np.ascontiguousarray(values, constant.dtype.numpy).view(
                self._buffer(constant).dtype.numpy
            )
        return nudged_values(values) if constant in self._nudged else values

    def _buffer(self, tensor: Tensor) -> Tensor:
        if tensor not in self.buffer_of:
            dtype = self._types.get(tensor, tensor.dtype)
            if _is_encoded(tensor.dtype) or dtype.is_handle:
                dtype = integer_type(8 * dtype.itemsize, signed=dtype.is_handle)
            self.buffer_of[tensor] = flat_buffer(tensor.name, dtype)
        return self.buffer_of[tensor]

    def _address(self, load: Load) -> Load:
        return Load(self._buffer(load.tensor), (self._layouts.offset(load),), load.guard)

    def _load(self, node: Expr) -> Expr:
        if not isinstance(node, Load) or node.tensor.name == _PLACEHOLDER:
            return node
        flat, dtype = self._address(node), node.tensor.dtype
        if node.tensor in self._nudged:
            return without_nudge(flat)
        return (
            ex.select(node.guard, narrow.from_bits(flat, dtype), 0) if _is_encoded(dtype) else flat
        )


_PLACEHOLDER = "(stored)"


def _placeholder(tensor: Tensor) -> Tensor:
    """Stands for the stored tensor while the loads inside its indices are flattened."""
    return Tensor(_PLACEHOLDER, tensor.dtype, tensor.shape)


def _is_encoded(dtype: DType) -> bool:
    """Whether no device loads this type directly, so that its bits are converted by arithmetic."""
    return dtype is not dtype.computed and dtype is not DType.FLOAT16 and not dtype.is_handle


def merge_loops(kernel: Kernel) -> Kernel:
    """Two nested loops become one wherever every offset treats them as one."""
    if isinstance(kernel, WinogradKernel):
        # Its tiles lie along particular rows, which must stay apart.
        return kernel
    for member in ("batch", "rows", "inner"):
        axes: Axes = getattr(kernel, member, ())
        for position in reversed(range(len(axes) - 1)):
            outer, inner = axes[position : position + 2]
            merged = Index(inner.name, outer.extent * inner.extent)
            if run_as_one(kernel, outer, inner, merged):
                axes = (*axes[:position], merged, *axes[position + 2 :])
                changes: dict[str, Any] = {member: axes}
                kernel = dataclasses.replace(
                    substitute_in(kernel, {outer: 0, inner: merged}), **changes
                )
    return kernel


def run_as_one(kernel: Kernel, outer: Index, inner: Index, merged: Index) -> bool:
    forward: dict[Leaf, Size] = {outer: 0, inner: merged}
    back: dict[Leaf, Size] = {merged: outer * inner.extent + inner}
    return all(
        sizes.substitute(sizes.substitute(size, forward), back) == size
        for node in postorder(kernel.expressions())
        for size in node.sizes
    )
