"""Puts the operands of contractions where their kernels can read them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.evaluation import Grid
from lockstep.compiler.ir.expressions import Expr, Load, Tensor
from lockstep.compiler.ir.ledger import Ledger
from lockstep.compiler.ir.sizes import Index, Shape, Size
from lockstep.compiler.ir.traversal import inline, is_tangled, is_view, loads_in, postorder
from lockstep.compiler.schedule.context import Context
from lockstep.compiler.schedule.formats import (
    FLOAT32,
    IN_BYTES,
    Format,
    Operand,
    usual_format,
)
from lockstep.compiler.schedule.kernels import Axes, Kernel, LoopKernel, variables
from lockstep.compiler.schedule.layouts import Layouts, walking_order
from lockstep.dtypes import Array, DType
from lockstep.program.target import CudaTarget, Target


@dataclasses.dataclass
class Drafts:
    """A segment's kernels before fusion. What contractions read stays stored, as `operands`.

    No precision may round the `exact` tensors, which hold integers. The `kept` ones stay
    stored for other kernels, which is no reason to round them. `unsplit` sums are not cut further.
    """

    context: Context
    layouts: Layouts
    primitives: Sequence[prim.Primitive] = ()
    kernels: list[Kernel] = dataclasses.field(default_factory=list)
    definitions: dict[Tensor, LoopKernel] = dataclasses.field(default_factory=dict)
    operands: set[Tensor] = dataclasses.field(default_factory=set)
    kept: set[Tensor] = dataclasses.field(default_factory=set)
    copies: dict[tuple[Tensor, DType], Tensor] = dataclasses.field(default_factory=dict)
    exact: set[Tensor] = dataclasses.field(default_factory=set)
    unsplit: set[Tensor] = dataclasses.field(default_factory=set)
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
        return self.target.has("amx-tile") and self.context.precision == "bf16"

    @functools.cached_property
    def has_one_convolution(self) -> bool:
        windows = [x for x in self.primitives if isinstance(x, prim.Reduce) and x.is_convolution]
        return len(windows) + sum(isinstance(x, prim.Conv) for x in self.primitives) == 1

    @functools.cached_property
    def rearranged(self) -> set[Tensor]:
        """What some map reads at other positions than it writes."""
        return {
            load.tensor
            for step in self.primitives
            if isinstance(step, prim.Map)
            for load in loads_in(step.body)
            if load.at != sizes.loop_indices(step.output.shape)
        }

    @functools.cached_property
    def gathered(self) -> set[Tensor]:
        """What maps read at positions from data, and the views of that."""
        found: set[Tensor] = set()
        for step in (x for x in self.primitives if isinstance(x, prim.Map)):
            is_view = isinstance(step.body, ex.Load) and step.body.tensor in found
            if is_view or any(load.computed for load in loads_in(step.body)):
                found.add(step.output)
        return found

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
        fits_a_half = dtype in (DType.FLOAT16, DType.FLOAT8_E4M3FN)
        return DType.FLOAT16 if on_gpu and fits_a_half else dtype.computed

    def strided(
        self,
        read: Expr,
        loops: Axes,
        origins: frozenset[int],
        *,
        contiguous: bool = True,
        dtype: DType | None = None,
    ) -> Expr:
        """`read` as a load from stored memory, contiguous along the last of `loops` if asked.

        Views are read in place where a layout allows that. Otherwise the operand is copied.
        A product that reads a `dtype` of its own names it.
        """
        if not isinstance(read, Load):
            return read
        return self._pin(self._stored(read, loops, origins, contiguous, dtype), loops)

    def laid_out(self, read: Expr, loops: Axes, origins: frozenset[int]) -> Expr:
        """Like `strided`, for a kernel that is no product."""
        if isinstance(read, Load):
            read = self._stored(read, loops, origins, contiguous=True, dtype=None)
            self.layouts.fix_for(read, loops)
            self.kept.add(read.tensor)
        return read

    def _stored(
        self,
        read: Load,
        loops: Axes,
        origins: frozenset[int],
        contiguous: bool,
        dtype: DType | None,
    ) -> Load:
        for candidate, passed in reversed(self._views_behind(read)):
            fits = self._is_readable(candidate, loops, contiguous, dtype)
            if fits and (candidate is read or self.ledger.allow("read_view_in_place", passed)):
                self.absorbed |= passed
                return candidate
        source, order = read.tensor, walking_order(read, loops)
        copy = self.define(
            source.name,
            dtype or self.readable_type(source.dtype),
            tuple(source.shape[axis] for axis in order),
            lambda *at: as_stored(
                source[tuple(at[order.index(axis)] for axis in range(source.rank))]
            ),
            origins,
        )
        return Load(copy, tuple(read.at[axis] for axis in order), read.guard)

    def as_encoded(self, read: Expr, loops: Axes, origins: frozenset[int]) -> Operand:
        """Like `strided`, for a kernel that decodes narrow floats and bytes by itself."""
        source, passed = self._views_behind(read)[-1] if isinstance(read, Load) else (None, origins)
        operand = None
        if source is not None and source.guard is ex.TRUE:
            definition = self.definitions.get(source.tensor)
            if definition and (operand := _in_bytes(inline(source, definition.value), loops[-1])):
                passed |= definition.origins
            elif self._stride(source, loops) == 1:
                operand = Operand(usual_format(source.tensor.dtype), (source,))
        if operand is None or not self.ledger.allow("read_view_in_place", passed):
            return Operand.of(self.strided(read, loops, origins))
        self.absorbed |= passed
        self._pin(operand.load, loops)
        return operand

    def _pin(self, load: Load, loops: Axes) -> Load:
        self.layouts.fix_for(load, loops)
        self.operands.add(load.tensor)
        return load

    def picks_weights(self, tensor: Tensor) -> bool:
        """Whether it is a constant, or is gathered from one, as the weights of experts are."""
        value = self.definitions[tensor].value if tensor in self.definitions else None
        return (value.tensor if isinstance(value, Load) else tensor).data is not None

    def input_behind(self, read: Expr) -> Load | None:
        """The same element in an input of the segment, if only views lie between them."""
        source = self._views_behind(read)[-1][0] if isinstance(read, Load) else None
        if source is None or any(kernel.output is source.tensor for kernel in self.kernels):
            return None
        return source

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

    def _is_readable(self, load: Load, loops: Axes, contiguous: bool, dtype: DType | None) -> bool:
        if load.tensor.dtype is not (dtype or self.readable_type(load.tensor.dtype)):
            return False
        stride = self._stride(load, loops)
        return stride == 1 or loops[-1].extent == 1 or (stride is not None and not contiguous)

    def _stride(self, load: Load, loops: Axes) -> Size | None:
        """Along the last of the loops."""
        order = None if load.tensor in self.layouts else walking_order(load, loops)
        return sizes.stride_along(self.layouts.offset(load, order), loops[-1])

    def constant_values(self, read: Expr, axes: Axes) -> Array | None:
        """The elements of an operand over these loops, if they are known. Halves stay halves."""
        if isinstance(read, Load) and read.tensor.dtype is DType.FLOAT16:
            data, halves = read.tensor.data, read.tensor
            bits = Tensor(halves.name, DType.UINT16, halves.shape)
            bits.data = None if data is None else data.view(np.uint16)
            values = self.constant_values(Load(bits, read.at, read.guard), axes)
            return None if values is None else values.view(np.float16)
        is_constant = isinstance(read, ex.Const) or (
            isinstance(read, Load) and read.tensor.data is not None
        )
        if is_constant and all(isinstance(axis.extent, int) for axis in axes):
            return Grid(axes, {}, {}).full(read)
        return None

    def weights(self, values: Array) -> Tensor:
        """A new row-major constant."""
        name = f"weights.{len(self.kernels)}.{values.dtype}"
        tensor = Tensor(name, DType.of(values.dtype), values.shape, values)
        self.layouts.fix_row_major(tensor)
        return tensor

    def packed(self, format: Format, values: Array, at: Shape) -> Operand:
        """The element `at` of new row-major weights."""
        planes = [
            Tensor(f"weights.{len(self.kernels)}", dtype, data.shape, data)
            for dtype, data in zip(format.planes, format.pack(values), strict=True)
        ]
        for plane in planes:
            self.layouts.fix_row_major(plane)
        if format is FLOAT32:
            self.operands.update(planes)  # A precision may still round them.
        return Operand(format, tuple(Load(plane, at, ex.TRUE) for plane in planes))


def _in_bytes(element: Expr, along: Index) -> Operand | None:
    """The operand, if its element is a whole number that comes from one byte of a row."""
    match element, loads_in(element):
        case ex.Apply(name="cast", operands=(code,)), [byte] if code.dtype.is_integer:
            is_in_a_row = all(along not in sizes.indices_of(x) for x in byte.at[:-1])
            is_plain = is_in_a_row and byte.guard is ex.TRUE and not _has_fold(code)
            if is_plain and byte.tensor.dtype in IN_BYTES and along in byte.indices:
                return Operand(IN_BYTES[byte.tensor.dtype], (byte, element))
    return None


def _has_fold(root: Expr) -> bool:
    return any(isinstance(node, ex.Fold) for node in postorder([root]))


def as_stored(element: Expr) -> Expr:
    """A float16 element, rounded even in a widened copy, as the GPU multiplies it as stored."""
    is_half = isinstance(element, Load) and element.tensor.dtype is DType.FLOAT16
    return ex.apply("round_half", element) if is_half else element


def padded(values: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * values.ndim
    widths[axis] = (0, -values.shape[axis] % multiple)
    return np.pad(values, widths) if widths[axis][1] else values
