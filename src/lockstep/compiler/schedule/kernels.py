"""Kernels: loop nests that both code generators render.

Until layouts are chosen, loads and stores have logical indices. Afterwards every tensor is a flat
buffer, and `at` holds one offset.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Index, Leaf, Shape, Size, Symbolic
from lockstep.compiler.ir.traversal import postorder, transform
from lockstep.compiler.schedule.formats import Operand
from lockstep.compiler.schedule.minimal_filtering import Method
from lockstep.compiler.schedule.products import Product

Axes = tuple[Index, ...]


@dataclass(frozen=True)
class Loads:
    """Any number of them, as one of a kernel's attributes."""

    loads: tuple[Expr, ...]


@dataclass(frozen=True)
class Kernel:
    """Writes `value` to the element that `place` would load, wherever its guard holds.

    It runs at the sizes for which `chosen` is 1. Where that is 0, another kernel does its work.
    """

    place: Expr
    value: Expr
    chosen: Size = field(default=1, kw_only=True)
    origins: frozenset[int] = field(default=frozenset(), kw_only=True, compare=False)

    @property
    def target(self) -> ex.Load:
        assert isinstance(self.place, ex.Load)
        return self.place

    @property
    def output(self) -> Tensor:
        return self.target.tensor

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output,)

    @property
    def axes(self) -> Axes:
        """The loops, outermost first, whose iterations write different elements."""
        raise NotImplementedError

    @property
    def kind(self) -> str:
        return type(self).__name__.removesuffix("Kernel").lower()

    def expressions(self) -> list[Expr]:
        members = (x.loads if isinstance(x, Operand | Loads) else (x,) for x in vars(self).values())
        return [x for member in members for x in member if isinstance(x, Expr)]

    def reads(self) -> list[ex.Load]:
        roots = [x for x in self.expressions() if x is not self.place] + list(self.place.children)
        return [node for node in postorder(roots) if isinstance(node, ex.Load)]


@dataclass(frozen=True)
class LoopKernel(Kernel):
    """A loop nest over a map, with any reductions as folds.

    Folds in `value` depend on `rows` alone, and are evaluated before the loops over `inner`.
    Neighbours in memory lie along the last of the rows if `across_rows`, or else along the last
    variable of `inner` and of each fold. On the CPU, the first `plane_rank` rows count planes: an
    access that moves with the last of them stays within its stride along it.
    """

    rows: Axes
    inner: Axes = ()
    across_rows: bool = True
    plane_rank: int = 0

    @property
    def axes(self) -> Axes:
        return self.rows + self.inner

    @property
    def folds(self) -> list[ex.Fold]:
        return [node for node in postorder([self.value]) if isinstance(node, ex.Fold)]

    @property
    def kind(self) -> str:
        return "reduce" if self.folds else "map"


@dataclass(frozen=True, kw_only=True)
class QuantizingKernel(LoopKernel):
    """It also writes `code` to `code_place`. The accumulator in `code` is the kernel's `value`."""

    code_place: Expr
    code: Expr

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        assert isinstance(self.code_place, ex.Load)
        return self.output, self.code_place.tensor


@dataclass(frozen=True)
class CopiesKernel(Kernel):
    """Several copies over the same `rows`. The first has its `place` and its `value`."""

    rows: Axes
    more_places: Loads
    more_values: Loads

    @property
    def axes(self) -> Axes:
        return self.rows

    @property
    def copies(self) -> list[LoopKernel]:
        places, values = (
            (self.place, *self.more_places.loads),
            (self.value, *self.more_values.loads),
        )
        return [LoopKernel(x, y, self.rows) for x, y in zip(places, values, strict=True)]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(copy.output for copy in self.copies)


@dataclass(frozen=True)
class RecurrenceKernel(Kernel):
    """Linear attention. `value` is the first state at `depth` and `column`.

    Each `token` adds `key * update` to it, and each `reader` then takes its sum with `query`.
    """

    heads: Axes
    row: Index
    column: Index
    depth: Index
    token: Index
    reader: Index
    query: Expr
    key: Expr
    update: Expr
    decay: Expr
    rate: Expr | None

    @property
    def axes(self) -> Axes:
        return (*self.heads, self.row, self.column)


@dataclass(frozen=True)
class EliminationKernel(Kernel):
    """Gaussian elimination. `value` is a matrix's element at `row` and `column`.

    It stores the inverse's element there if it `inverts`, and else one determinant.
    """

    batch: Axes
    row: Index
    column: Index
    inverts: bool

    @property
    def axes(self) -> Axes:
        return (*self.batch, self.row, self.column)

    @property
    def order(self) -> Size:
        return self.row.extent


@dataclass(frozen=True)
class Phases:
    """The units of a state: those that each phase `sets`, and those of the loop's results."""

    sets: tuple[range, ...]
    carried: tuple[range, ...]
    recorded: tuple[range, ...]


@dataclass(frozen=True)
class PersistentKernel(Kernel):
    """All steps of a loop, over a state for each of the `entries`.

    At each `time`, one phase after the other sets its units to `value`, in which loads of the
    `state` see the latest. The output has the last carried units, and then all recorded ones.
    """

    state: Expr
    entries: Axes
    position: Index
    unit: Index
    time: Index
    phases: Phases

    @property
    def axes(self) -> Axes:
        return (*self.entries, self.position)


@dataclass(frozen=True)
class WalkKernel(Kernel):
    """A fixed-point iteration from `start` on, in which `value` is the state after `state`."""

    rows: Axes
    start: Expr
    state: Index

    @property
    def axes(self) -> Axes:
        return self.rows


@dataclass(frozen=True)
class ProductKernel(Kernel):
    """Multiplies and adds its operands with a `product` of the target's table."""

    product: Product

    @property
    def operands(self) -> list[Operand]:
        return [x for x in vars(self).values() if isinstance(x, Operand)]


@dataclass(frozen=True)
class ContractionKernel(ProductKernel):
    """A matmul or a convolution, with its epilogue.

    The accumulator in `value` is the sum of `left * right` over `taps` and `depth`. `left` does not
    depend on `column` and is contiguous along `depth`; `right` does not depend on `rows`. On the
    CPU, `right` is packed in zero-padded panels of `panel` columns. `left` is `fill` where its
    guard fails. On the GPU, one that `may_specialize` can give its warps different jobs. On the
    CPU, one that `transposes` stores vectors along the last of its rows, and one that
    `skips_padding` leaves out a tap under which a whole tile has only zeros.
    """

    batch: Axes
    rows: Axes
    column: Index
    taps: Axes
    depth: Index
    left: Operand
    right: Operand
    panel: int
    name: str
    fill: int = field(default=0, kw_only=True)
    may_specialize: bool = field(default=False, kw_only=True)
    transposes: bool = field(default=False, kw_only=True)
    skips_padding: bool = field(default=False, kw_only=True)

    @property
    def axes(self) -> Axes:
        return (*self.batch, *self.rows, self.column)

    @property
    def kind(self) -> str:
        return self.name

    @property
    def padded_left(self) -> Expr:
        left = self.left
        return ex.select(left.load.guard, left.element, self.fill) if self.fill else left.element

    @property
    def walk(self) -> Axes:
        """The order of `left` in memory. A convolution's groups lie side by side in a pixel."""
        outer = (*self.rows, *self.batch) if self.name == "conv" else (*self.batch, *self.rows)
        return (*outer, self.depth)


@dataclass(frozen=True)
class RowMajorKernel(ContractionKernel):
    """A product with a fed row-major matrix. Hopper's TF32 tiles need a contiguous depth.

    At most `few_rows` read it `in_place`, in small tiles. More read `right`, a transposed copy.
    """

    in_place: Operand
    few_rows: int


@dataclass(frozen=True)
class MatVecKernel(ContractionKernel):
    """A contraction that is a matrix-vector product over `streamed` for at most `few_rows`.

    Only more rows read `right`. If a kernel prepares that, it is empty and costs nothing otherwise.
    On the GPU, a `right` that is still in blocks leaves more rows to other kernels, unless this one
    `decodes_tiles` of it for the tensor cores.

    If a single row `is_staged` in shared memory, it may do the work of other kernels too. `norm`
    is the element of `left`, from the norm's input. The load `gate` in `value` is `gate_value`,
    whose accumulator is the sum of `left * gate_weights`.
    """

    streamed: Operand
    few_rows: int
    decodes_tiles: bool = False
    is_staged: bool = False
    norm: Expr | None = None
    gate: Expr | None = None
    gate_value: Expr | None = None
    gate_weights: Operand | None = None

    @property
    def operands(self) -> list[Operand]:
        return [self.left, self.right]


@dataclass(frozen=True)
class WinogradKernel(ContractionKernel):
    """A convolution in tiles of outputs along the `sliding` ones of its rows.

    `patch` is `left` at the `padded` position, and `filters` is `right` transformed, by `point`.
    `importance` is the typical size of the weights for the channel at `depth`.
    """

    method: Method
    sliding: Axes
    padded: Axes
    point: Index
    patch: Expr
    filters: Expr
    importance: Expr


@dataclass(frozen=True)
class IntegerWinogradKernel(ContractionKernel):
    """A convolution of bytes in tiles of outputs along its last two rows.

    At a tile's first output, the `taps` go over its patch in `left`. In `right` they go over the
    points of the transformed filters.
    """


@dataclass(frozen=True)
class AttentionKernel(ProductKernel):
    """Flash attention. The accumulator in `score` is `query · key` over `depth`.

    That in `value` is the mean of `values` over `position`, weighted by the scores' softmax.
    `padded` has the value of `position`, in tensors whose rows go on past the last one.
    With a `first_key` and an `end_key`, a row needs only the keys from one up to the other.

    For a single query it may do the work of other kernels. `rotated` is the element of `query`,
    from that kernel's inputs. It first stores `new_key` and `new_value` at their places in a cache.
    """

    batch: Axes
    row: Index
    column: Index
    position: Index
    depth: Index
    query: Operand
    key: Operand
    values: Operand
    score: Expr
    clears_nan: bool
    allows_empty_rows: bool
    sink: Expr | None = None
    first_key: Expr | None = None
    end_key: Expr | None = None
    padded: Index | None = None
    rotated: Expr | None = None
    new_key: Expr | None = None
    new_key_place: Expr | None = None
    new_value: Expr | None = None
    new_value_place: Expr | None = None

    @property
    def axes(self) -> Axes:
        return (*self.batch, self.row, self.column)


@dataclass(frozen=True)
class SerialKernel(Kernel):
    """A kernel whose result is that of taking the `steps` in order, in independent `rows`."""

    rows: Axes
    steps: Axes

    @property
    def axes(self) -> Axes:
        return self.rows + self.steps

    @property
    def has_adjacent_rows(self) -> bool:
        """Whether the last of the rows runs along the flat output."""
        parts = sizes.split_linear(self.target.at[0], self.rows[-1]) if self.rows else None
        return parts is not None and parts[0] == 1


@dataclass(frozen=True)
class ScanKernel(SerialKernel):
    """A prefix scan: it stores the combination of all values so far."""

    operation: str

    @property
    def step(self) -> Index:
        return self.steps[0]


@dataclass(frozen=True)
class ScatterKernel(SerialKernel):
    """A scatter: it combines each value with the element that is there, or replaces it.

    The updates of a row that have the same `slot`, out of the `slots`, hit the same element.
    One that combines knows the number of its output's `elements`.
    """

    operation: str | None
    slot: Expr
    slots: Index
    elements: Index

    @property
    def owners(self) -> Axes:
        """The rows that have indices of their own. All others share theirs."""
        used = self.slot.indices | self.target.guard.indices
        return tuple(axis for axis in self.rows if axis in used)

    @property
    def sharers(self) -> Axes:
        return tuple(axis for axis in self.rows if axis not in self.owners)


@dataclass(frozen=True)
class SelectionKernel(SerialKernel):
    """Lists positions, by the `value` at each. The one step is the rank in that list."""

    position: Index

    @property
    def rank(self) -> Index:
        return self.steps[0]


@dataclass(frozen=True)
class SortKernel(SelectionKernel):
    """An argsort, with `value` as the key."""


@dataclass(frozen=True)
class CompactKernel(SelectionKernel):
    """Stream compaction: `value` says whether a position is listed.

    Those of a `chunk` have ranks from `start` on.
    """

    chunk: Index
    start: Expr


@dataclass(frozen=True)
class SuppressKernel(SelectionKernel):
    """Non-maximum suppression, with `value` as the key.

    `box` is the `coordinate` of the box at that position.
    """

    coordinate: Index
    box: Expr
    overlap: Expr


AnyKernel = TypeVar("AnyKernel", bound=Kernel)


def map_expressions(
    kernel: AnyKernel,
    change: Callable[[Expr], Expr],
    change_operand: Callable[[Operand], Operand] | None = None,
) -> AnyKernel:
    """The kernel with `change` applied to each expression, or `change_operand` to its operands."""
    changed: dict[str, Any] = {}
    for name, value in vars(kernel).items():
        if isinstance(value, Expr):
            changed[name] = change(value)
        elif isinstance(value, Operand) and change_operand:
            changed[name] = change_operand(value)
        elif isinstance(value, Operand | Loads):
            changed[name] = dataclasses.replace(value, loads=tuple(map(change, value.loads)))
    return dataclasses.replace(kernel, **changed)


def map_axes(kernel: AnyKernel, change: Callable[[Index], Index]) -> AnyKernel:
    changed: dict[str, Any] = {}
    for name, value in vars(kernel).items():
        if isinstance(value, Index):
            changed[name] = change(value)
        elif isinstance(value, tuple):
            changed[name] = tuple(map(change, value))
    return dataclasses.replace(kernel, **changed)


def loops_of(kernel: Kernel) -> set[Index]:
    """Its axes, and the variables that it sums or searches over, except those of folds."""
    members = (x if isinstance(x, tuple) else (x,) for x in vars(kernel).values())
    return {x for member in members for x in member if isinstance(x, Index)}


def substitute_in(kernel: AnyKernel, replacements: Mapping[Leaf, Size]) -> AnyKernel:
    return map_expressions(kernel, lambda root: transform(root, None, replacements))


def is_at_most(axis: Index, most: int) -> Size:
    """1 or 0."""
    return sizes.clamp(most + 1 - axis.extent, 0, 1)


def bounded(kernel: AnyKernel, axes: Axes, most: int) -> AnyKernel:
    """The kernel for sizes at which these axes are at most so long, whose code may rely on that."""
    short = {x: Index(x.name, sizes.minimum(x.extent, most)) for x in axes}
    kernel = substitute_in(kernel, sizes.bind_indices(axes, tuple(short.values())))
    return map_axes(kernel, lambda axis: short.get(axis, axis))


def variables(at: Shape) -> Axes:
    """The loops among canonical indices, leaving out the axes of one element."""
    return tuple(index for index in at if isinstance(index, Index))


def flat_position(axes: Axes) -> Size:
    """The number of a point of these loops, in row-major order."""
    return sizes.flatten_index(axes, [axis.extent for axis in axes])


def volume(axes: Axes) -> Size:
    return sizes.product(axis.extent for axis in axes)


def has_many_rows(kernel: ContractionKernel, few: int) -> Size:
    """1 where it has more rows than `few`, otherwise 0."""
    return sizes.clamp(volume(kernel.rows) - few, 0, 1)


def is_decoding(kernel: AttentionKernel) -> Size:
    """1 for a single query, and else 0. With a key for each query, one is too rare to matter."""
    rows = kernel.row.extent
    if rows == kernel.position.extent:
        return 0
    return sizes.minimum(rows, 1) - sizes.clamp(rows - 1, 0, 1)


_TYPICAL_EXTENT = 384


def estimate(size: Size, point: Mapping[Index, int] | None = None) -> int:
    """A typical value, for choices that affect only speed. Loop variables default to 0."""
    if isinstance(size, int):
        return size
    return _estimate_at(size, point) if point and size.indices else _estimate_at_start(size)


@functools.lru_cache(maxsize=4096)
def _estimate_at_start(size: Symbolic) -> int:
    """The extents of a deep network nest, and each layer's would be walked again and again."""
    return _estimate_at(size, None)


def _estimate_at(size: Symbolic, point: Mapping[Index, int] | None) -> int:
    match size:
        case Index():
            return point.get(size, 0) if point else 0
        case Leaf():
            return 0 if size.indices else min(_TYPICAL_EXTENT, size.high)
        case sizes.Operation():
            operands = estimate(size.left, point), estimate(size.right, point)
            return estimate(sizes.OPERATIONS[size.name](*operands))
    total = 0
    for monomial, coefficient in size.terms:
        for atom in monomial:
            coefficient *= estimate(atom, point)
        total += coefficient
    return total
