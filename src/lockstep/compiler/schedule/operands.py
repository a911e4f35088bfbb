"""Puts the operands of contractions where their kernels can read them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.evaluation import Grid
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.sizes import Index, Shape, Size
from lockstep.compiler.ir.traversal import guarded, inline, is_tangled, is_view, substitute
from lockstep.compiler.schedule.context import Context
from lockstep.compiler.schedule.kernels import Axes, Kernel, LoopKernel, variables, volume
from lockstep.compiler.schedule.layouts import Layouts, walking_order
from lockstep.compiler.schedule.splitting import fills_tensor_cores, split_weights
from lockstep.compiler.schedule.tiles import AMX_SIDE, LANE_BYTES
from lockstep.dtypes import Array, DType
from lockstep.program.target import CpuTarget, CudaTarget, Target

# Rows of weights on the GPU start at multiples of this, so that they load as whole vectors.
_GPU_ROW_MULTIPLE = 16


@dataclasses.dataclass
class Drafts:
    """A segment's kernels before fusion. What contractions read stays stored, as `operands`."""

    context: Context
    layouts: Layouts
    kernels: list[Kernel] = dataclasses.field(default_factory=list)
    definitions: dict[Tensor, LoopKernel] = dataclasses.field(default_factory=dict)
    operands: set[Tensor] = dataclasses.field(default_factory=set)
    copies: dict[tuple[Tensor, DType], Tensor] = dataclasses.field(default_factory=dict)
    absorbed: frozenset[int] = frozenset()
    depthwise_nodes: frozenset[int] = frozenset()

    @property
    def target(self) -> Target:
        return self.context.target

    @property
    def ledger(self) -> Ledger:
        return self.context.ledger

    @property
    def rounds_for_amx(self) -> bool:
        has_amx = isinstance(self.target, CpuTarget) and self.target.has_amx
        return has_amx and self.context.precision == "bf16"

    def add(self, kernel: Kernel) -> None:
        self.kernels.append(kernel)
        if isinstance(kernel, LoopKernel):
            self.definitions[kernel.output] = kernel

    def define(
        self,
        name: str,
        dtype: DType,
        shape: Shape,
        body: Callable[..., Expr],
        origins: frozenset[int],
    ) -> Tensor:
        """A new row-major tensor."""
        tensor, at = Tensor(f"{name}.{len(self.kernels)}", dtype, shape), sizes.loop_indices(shape)
        self.layouts.fix_row_major(tensor)
        self.add(LoopKernel(tensor[at], body(*at), variables(at), origins=origins))
        return tensor

    def readable_type(self, dtype: DType) -> DType:
        """The type in which a contraction can read a tensor's elements."""
        on_gpu = isinstance(self.target, CudaTarget)
        return dtype if on_gpu and dtype is DType.FLOAT16 else dtype.computed

    def strided(
        self, read: Expr, loops: Axes, origins: frozenset[int], *, contiguous: bool = True
    ) -> Expr:
        """`read` as a load from stored memory, contiguous along the last of `loops` if asked.

        Views are read in place where a layout allows that. Otherwise the operand is copied.
        """
        if not isinstance(read, Load):
            return read
        for candidate, passed in reversed(self._views_behind(read)):
            fits = self._is_readable(candidate, loops, contiguous)
            if fits and (candidate is read or self.ledger.allow("read_view_in_place", passed)):
                self.absorbed |= passed
                return self._pin(candidate, loops)
        source, order = read.tensor, walking_order(read, loops)
        copy = self.define(
            source.name,
            self.readable_type(source.dtype),
            tuple(source.shape[axis] for axis in order),
            lambda *at: _as_stored(
                source[tuple(at[order.index(axis)] for axis in range(source.rank))]
            ),
            origins,
        )
        return self._pin(Load(copy, tuple(read.at[axis] for axis in order), read.guard), loops)

    def _pin(self, load: Load, loops: Axes) -> Load:
        self.layouts.fix_for(load, loops)
        self.operands.add(load.tensor)
        return load

    def _views_behind(self, read: Load) -> list[tuple[Load, frozenset[int]]]:
        chain: list[tuple[Load, frozenset[int]]] = [(read, frozenset())]
        while (view := self.definitions.get(read.tensor)) and is_view(view.value):
            if is_tangled(read):
                break
            behind = inline(read, view.value)
            # The guard of a Pad could vary along the depth, which a microkernel cannot follow.
            if not isinstance(behind, Load) or behind.guard is not read.guard:
                break
            read = behind
            chain.append((read, chain[-1][1] | view.origins))
        return chain

    def _is_readable(self, load: Load, loops: Axes, contiguous: bool) -> bool:
        tensor, last = load.tensor, loops[-1]
        if tensor.dtype is not self.readable_type(tensor.dtype):
            return False
        offset = self.layouts.offset(
            load, None if tensor in self.layouts else walking_order(load, loops)
        )
        stride = sizes.stride_along(offset, last)
        return stride == 1 or last.extent == 1 or (stride is not None and not contiguous)

    def packed(
        self,
        read: Expr,
        batch: Axes,
        column: Index,
        depths: Axes,
        panel: int,
        origins: frozenset[int],
    ) -> Expr:
        """The right operand of a contraction, in the form that the target's kernel streams."""
        values = _constant_values(read, (*batch, column, *depths))
        if values is None and isinstance(self.target, CudaTarget):
            return self.strided(read, (*batch, *depths, column), origins, contiguous=False)
        name = read.tensor.name if isinstance(read, Load) else "zeros"
        if isinstance(self.target, CpuTarget):
            at: Shape = (*batch, column // panel, *depths, column % panel)
            if values is None:
                tensor = self._pack_while_running(name, read, batch, column, depths, panel, origins)
            else:
                data = _in_panels(values, len(batch), panel)
                tensor = Tensor(f"{name}.panels", read.dtype, data.shape, data)
        else:
            assert values is not None and isinstance(read, Load | ex.Const)
            at, data = (*batch, column, *depths), _padded(values, -1, _GPU_ROW_MULTIPLE)
            dtype = self.readable_type(read.tensor.dtype if isinstance(read, Load) else read.dtype)
            tensor = Tensor(f"{name}.rows", dtype, data.shape, data)
            if fills_tensor_cores(volume(depths)) and self._splits(tensor, origins):
                upper, lower = (
                    self._weights(Tensor(f"{name}.half", dtype, data.shape, half), at)
                    for half in split_weights(data)
                )
                return upper + lower
        return self._weights(tensor, at)

    def _splits(self, weights: Tensor, origins: frozenset[int]) -> bool:
        """Splitting beforehand spares the kernel that work, and takes twice the memory."""
        target, values = self.target, weights.data
        assert isinstance(target, CudaTarget) and values is not None
        if self.context.precision != "fp32" or weights.dtype is not DType.FLOAT32:
            return False
        has_room = self.context.spent_memory + values.nbytes <= target.spare_memory
        if not (target.triton and has_room and np.isfinite(values).all()):
            return False
        if is_allowed := self.ledger.allow("split_weights", origins):
            self.context.spent_memory += values.nbytes
        return is_allowed

    def packed_in_groups(
        self, read: Expr, batch: Axes, column: Index, depths: Axes, panel: int, group: int
    ) -> Expr:
        """Constant weights in panels, with `group` steps of the depth beside each other."""
        values = Grid((*batch, column, *depths), {}, {}).full(read)
        return self._in_groups(values, batch, column, depths, panel, group)

    def packed_for_amx(
        self, read: Expr, batch: Axes, column: Index, depths: Axes, panel: int
    ) -> Expr:
        """As in `packed_in_groups`, but all `depths` are one, which is padded to whole steps."""
        values = Grid((*batch, column, *depths), {}, {}).full(read)
        group = LANE_BYTES // read.dtype.itemsize
        values = _padded(values.reshape(*values.shape[: len(batch) + 1], -1), -1, AMX_SIDE * group)
        depth = sizes.flatten_index(depths, [axis.extent for axis in depths])
        return self._in_groups(values, batch, column, (depth,), panel, group)

    def _in_groups(
        self, values: Array, batch: Axes, column: Index, depths: Shape, panel: int, group: int
    ) -> Expr:
        panels = _in_panels(values, len(batch), panel)
        data = panels.reshape(*panels.shape[:-2], -1, group, panel).swapaxes(-1, -2)
        *taps, depth = depths
        at = (*batch, column // panel, *taps, depth // group, column % panel, depth % group)
        name = f"groups.{len(self.kernels)}"
        return self._weights(Tensor(name, DType.of(data.dtype), data.shape, data), at)

    def _weights(self, tensor: Tensor, at: Shape) -> Expr:
        self.layouts.fix_row_major(tensor)
        self.operands.add(tensor)
        return Load(tensor, at, ex.TRUE)

    def _pack_while_running(
        self,
        name: str,
        read: Expr,
        batch: Axes,
        column: Index,
        depths: Axes,
        panel: int,
        origins: frozenset[int],
    ) -> Tensor:
        def body(*at: Size) -> Expr:
            position = at[len(batch)] * panel + at[-1]
            values = (*at[: len(batch)], *at[len(batch) + 1 : -1], position)
            element = substitute(read, sizes.bind_indices((*batch, *depths, column), values))
            return guarded(_as_stored(element), ex.less(position, column.extent))

        leading, inner = ([axis.extent for axis in axes] for axes in (batch, depths))
        shape = (*leading, sizes.ceil_divide(column.extent, panel), *inner, panel)
        return self.define(name, read.dtype, shape, body, origins)


def _as_stored(element: Expr) -> Expr:
    """The GPU multiplies float16 operands as they are stored, so a widened copy is rounded too."""
    is_half = isinstance(element, Load) and element.tensor.dtype is DType.FLOAT16
    return ex.apply("round_half", element) if is_half else element


def _constant_values(read: Expr, axes: Axes) -> Array | None:
    is_constant = isinstance(read, ex.Const) or (
        isinstance(read, Load) and read.tensor.data is not None
    )
    if is_constant and all(isinstance(axis.extent, int) for axis in axes):
        return Grid(axes, {}, {}).full(read)
    return None


def _padded(values: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * values.ndim
    widths[axis] = (0, -values.shape[axis] % multiple)
    return np.pad(values, widths) if widths[axis][1] else values


def _in_panels(values: Array, axis: int, panel: int) -> Array:
    values = _padded(values, axis, panel)
    shape = (*values.shape[:axis], values.shape[axis] // panel, panel, *values.shape[axis + 1 :])
    return np.moveaxis(values.reshape(shape), axis + 1, -1)
