"""Replaces logical indices with offsets into flat buffers, and merges loops that run as one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.sizes import Index, Leaf, Operation, Size
from lockstep.compiler.ir.traversal import postorder, transform
from lockstep.compiler.schedule.formats import Format, Operand, usual_format
from lockstep.compiler.schedule.kernels import (
    Axes,
    IntegerWinogradKernel,
    Kernel,
    LoopKernel,
    QuantizingKernel,
    ScatterKernel,
    WinogradKernel,
    map_expressions,
    substitute_in,
)
from lockstep.compiler.schedule.layouts import Layouts
from lockstep.dtypes import Array, DType

# Any symbolic extent: a buffer's length is known to the arena, and kernels do not need it.
_UNBOUNDED = (sizes.extent_symbol("length"),)
_PLACEHOLDER = "(stored)"

_SHORTEST_LONG_LINE = 16


def flat_buffer(name: str, dtype: DType) -> Tensor:
    return Tensor(name, dtype, _UNBOUNDED)


class Buffers:
    """The flat buffer behind each tensor, in its type's usual format or the one in `formats`."""

    def __init__(self, layouts: Layouts, formats: Mapping[Tensor, Format]) -> None:
        self._layouts, self._formats = layouts, formats
        self.buffer_of: dict[Tensor, Tensor] = {}

    def flatten(self, kernel: Kernel) -> Kernel:
        place = kernel.target
        flat = self._undecoded(place)
        read = map_expressions(kernel, lambda root: transform(root, self._decoded), self._operand)
        stores: dict[str, Any] = {
            "place": flat,
            "value": self._format(place.tensor).encode(read.value),
        }
        if isinstance(kernel, QuantizingKernel) and isinstance(read, QuantizingKernel):
            assert isinstance(kernel.code_place, Load)
            stores["code_place"] = self._undecoded(kernel.code_place)
            stores["code"] = self._format(kernel.code_place.tensor).encode(read.code)
        return dataclasses.replace(read, **stores)

    def contents(self, constant: Tensor) -> Array:
        """A constant's elements in memory order, not yet converted to its buffer's type."""
        assert constant.data is not None
        return self._format(constant).pack(
            constant.data.transpose(self._layouts.order_of(constant))
        )[0]

    def _format(self, tensor: Tensor) -> Format:
        return self._formats.get(tensor) or usual_format(tensor.dtype)

    def _address(self, load: Load) -> Load:
        tensor = load.tensor
        if tensor not in self.buffer_of:
            self.buffer_of[tensor] = flat_buffer(tensor.name, self._format(tensor).planes[0])
        return Load(self.buffer_of[tensor], (self._layouts.offset(load),), load.guard)

    def _decoded(self, node: Expr) -> Expr:
        if not isinstance(node, Load) or node.tensor.name == _PLACEHOLDER:
            return node
        return self._format(node.tensor).decode(self._address(node))

    def _undecoded(self, load: Load) -> Load:
        """A load's address, with only the loads inside its indices decoded."""
        placeholder = Tensor(_PLACEHOLDER, load.tensor.dtype, load.tensor.shape)
        indices = transform(Load(placeholder, load.at, load.guard), self._decoded)
        assert isinstance(indices, Load)
        return self._address(Load(load.tensor, indices.at, indices.guard))

    def _operand(self, operand: Operand) -> Operand:
        if not isinstance(operand.loads[0], Load):
            return operand
        format = self._formats.get(operand.load.tensor, operand.format)
        others = [transform(x, self._decoded) for x in operand.loads[len(operand.planes) :]]
        return Operand(format, (*map(self._undecoded, operand.planes), *others))


def merge_loops(kernel: Kernel) -> Kernel:
    """Coalesces two nested loops wherever every offset treats them as one."""
    if isinstance(kernel, WinogradKernel | IntegerWinogradKernel):
        # Its tiles lie along particular rows, which must stay apart.
        return kernel
    steps = ["steps"] if isinstance(kernel, ScatterKernel) else []
    for member in ("batch", "rows", "inner", *steps):
        axes: Axes = getattr(kernel, member, ())
        for position in reversed(range(len(axes) - 1)):
            outer, inner = axes[position : position + 2]
            merged = Index(inner.name, outer.extent * inner.extent)
            joined = _with_flat_tests(kernel, outer, inner)
            if run_as_one(joined, outer, inner, merged):
                axes = (*axes[:position], merged, *axes[position + 2 :])
                changes: dict[str, Any] = {member: axes}
                kernel = dataclasses.replace(
                    substitute_in(joined, {outer: 0, inner: merged}), **changes
                )
    if isinstance(kernel, LoopKernel) and not kernel.across_rows:
        return dataclasses.replace(kernel, value=transform(kernel.value, _with_merged_fold))
    return kernel


def split_repeats(kernel: Kernel) -> Kernel:
    """A map's repeats of a long or free period, as in a Tile, get a loop and lose a division."""
    if type(kernel) is not LoopKernel or kernel.folds or kernel.inner or not kernel.rows:
        return kernel
    atoms = [x for load in kernel.reads() if not load.computed for x in sizes.atoms_of(load.at[0])]
    remainders = [x for x in atoms if isinstance(x, Operation) and x.name == "%"]
    periods = {x.left: x.right for x in remainders if x.left in kernel.rows}
    # Lines with a short period share their permutations, so their own loops stay long.
    if sizes.high(periods.get(kernel.rows[-1], _SHORTEST_LONG_LINE)) < _SHORTEST_LONG_LINE:
        return kernel
    for axis in [x for x in kernel.rows if x in periods]:
        period, count = periods[axis], axis.extent // periods[axis]
        if sizes.high(period) >= _SHORTEST_LONG_LINE and count * period == axis.extent:
            loops = Index(f"{axis.name}.repeat", count), Index(axis.name, period)
            rows = [x for row in kernel.rows for x in (loops if row is axis else (row,))]
            kernel = substitute_in(kernel, {axis: loops[0] * period + loops[1]})
            kernel = dataclasses.replace(kernel, rows=tuple(rows))
    return kernel


def _with_flat_tests(kernel: Kernel, line: Index, column: Index) -> Kernel:
    """A map over short lines, whose tests of the line, as in a Concat, count elements instead."""
    if not isinstance(kernel, LoopKernel) or kernel.folds or kernel.rows[-1:] != (column,):
        return kernel
    if not isinstance(width := column.extent, int) or width >= _SHORTEST_LONG_LINE:
        return kernel

    def flatten(node: Expr) -> Expr:
        if node.indices != {line} or (found := ex.cut_of(node, line)) is None:
            return node
        # Both tests of one cut must name it alike, to be known as such once sizes are parameters.
        cut, holds_before, position = found[0] * width, found[1], line * width + column
        if not (sizes.fits(cut, 64) and sizes.fits(position, 64)):
            return node
        return ex.less(position, cut) if holds_before else ex.at_most(cut, position)

    return map_expressions(kernel, lambda root: transform(root, flatten))


def _with_merged_fold(node: Expr) -> Expr:
    """Coalesces a fold's loops, so that the lines of a small plane fill more lanes."""
    while isinstance(node, ex.Fold) and len(node.over) > 1:
        *others, outer, inner = node.over
        # The folds inside this one are merged already, and their variables must stay apart.
        depth = sum(isinstance(x, ex.Fold) for x in postorder([node.body]))
        merged = Index(f"{inner.name}.{depth}", outer.extent * inner.extent)
        nested = (x.over for x in postorder([node.body]) if isinstance(x, ex.Fold))
        is_shadowed = any(outer in over or inner in over for over in nested)
        if is_shadowed or not run_as_one(Kernel(node.body, node.body), outer, inner, merged):
            break
        body = transform(node.body, None, {outer: 0, inner: merged})
        node = ex.Fold(node.operation, (*others, merged), body)
    return node


def run_as_one(kernel: Kernel, outer: Index, inner: Index, merged: Index) -> bool:
    forward: dict[Leaf, Size] = {outer: 0, inner: merged}
    back: dict[Leaf, Size] = {merged: outer * inner.extent + inner}
    return all(
        sizes.substitute(sizes.substitute(size, forward), back) == size
        for node in postorder(kernel.expressions())
        for size in node.sizes
    )
