"""Addresses what lies in the order of a scatter's updates by their flat position.

Their indices along free axes would each take a division before a load could start.
"""

from __future__ import annotations

from lockstep.compiler.codegen.llvm.builder import I64, Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import transform
from lockstep.compiler.schedule.kernels import Axes, flat_position, volume


class Positions:
    """The row-major `index` over some axes."""

    def __init__(self, axes: Axes) -> None:
        self._axes, self.index = axes, Index("position", volume(axes))

    def point_at(self, scope: Renderer, position: Value) -> Renderer:
        index = scope.function.convert("zext", position, I64)
        return at_position(scope, self._axes, position).at([(self.index, index)])

    def flattened(self, root: Expr) -> Expr:
        """The same value, for such a point."""
        return transform(root, self._by_position)

    def _by_position(self, node: Expr) -> Expr:
        if not isinstance(node, ex.Load) or len(self._axes) < 2:
            return node
        if (stride := sizes.stride_along(node.at[0], self._axes[-1])) is None:
            return node
        rest = node.at[0] - stride * flat_position(self._axes)
        if stride == 0 or not sizes.indices_of(rest).isdisjoint(self._axes):
            return node
        return ex.Load(node.tensor, (rest + stride * self.index,), node.guard)
