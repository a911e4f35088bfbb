"""A tile of sorted updates in shared memory, for some columns that share their indices."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds, power_of_two_above
from lockstep.compiler.codegen.cuda.scattering.buckets import BATCH
from lockstep.compiler.codegen.cuda.scattering.counting_sort import number_in
from lockstep.compiler.codegen.cuda.scattering.partitioning import Dealing
from lockstep.compiler.codegen.cuda.scattering.positions import Positions
from lockstep.compiler.codegen.cuda.scattering.targets import in_memory_order
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value, type_of
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import loads_in
from lockstep.compiler.schedule.kernels import ScatterKernel, flat_position, volume
from lockstep.dtypes import DType

# A thread takes so many bytes of neighbouring columns, and so many threads share an update.
STRIP_BYTES, _MOST_STRIPS = 16, 4
# Between the strips of a tile, so that neighbouring threads use different banks.
_PADDING = 2
_UNPADDED_BYTES = 16 << 10
TILE_BYTES = _UNPADDED_BYTES + _MOST_STRIPS * _PADDING * STRIP_BYTES


def first_target(kernel: ScatterKernel) -> Size:
    """That of a row that owns indices. Its slots follow."""
    return flat_position(kernel.owners) * kernel.slots.extent


class Columns:
    """They come in `groups` of a power of two of strips. A thread takes a strip of some `width`.

    That is a vector of as many `lanes` if its columns are plain neighbours.
    """

    def __init__(self, kernel: ScatterKernel) -> None:
        self.count, dtype = volume(kernel.sharers), kernel.value.dtype
        self.dtype = dtype
        register_bytes = max(dtype.itemsize, DType.FLOAT32.itemsize)
        widest = 1 if dtype is DType.BOOL else STRIP_BYTES // register_bytes
        self.width = min(widest, power_of_two_above(sizes.high(self.count)))
        self.lanes = self.width if self.width > 1 and _has_whole_vectors(kernel, self.width) else 1
        self.strip_bytes = self.width * register_bytes
        strips = sizes.ceil_divide(self.count, self.width)
        doublings = range(_MOST_STRIPS.bit_length() - 1)
        self._strip_bits = sizes.total([exceeds(strips, 1 << bit) for bit in doublings])
        self.groups = sizes.ceil_divide(strips, _MOST_STRIPS)

    def strip_bits_in(self, frame: Frame) -> Value:
        """The logarithm of a group's strips."""
        return frame.word(self._strip_bits)

    def own_strip(self, frame: Frame) -> Value:
        thread, bits = frame.function.low_word(frame.thread), self.strip_bits_in(frame)
        return thread - (thread >> bits << bits)


def _has_whole_vectors(kernel: ScatterKernel, width: int) -> bool:
    if kernel.value.may_fault or not kernel.value.dtype.is_float:
        return False
    last, accesses = kernel.sharers[-1], [kernel.target, *loads_in(kernel.value)]
    return sizes.modulo(last.extent, width) == 0 and all(
        sizes.stride_along(x.at[0], last) == 1 and x.tensor.dtype.is_float for x in accesses
    )


@dataclass(frozen=True, kw_only=True)
class Row:
    """The `scope` of a column or a vector. To spare a branch, one past the end is the last."""

    scope: Renderer
    exists: Value


class Group:
    """A block's work: the updates of one `bucket`, in the group of columns with this `number`."""

    def __init__(
        self, frame: Frame, kernel: ScatterKernel, dealing: Dealing, bucket: Value, number: Value
    ) -> None:
        function = frame.function
        self.frame, self.kernel, self.columns = frame, kernel, Columns(kernel)
        self._dealing, self._bucket = dealing, bucket
        self._first_column = function.convert("zext", number, I64) * (
            _MOST_STRIPS * self.columns.width
        )
        self.own_strip = self.columns.own_strip(frame)
        self._positions = Positions(in_memory_order(kernel, kernel.owners, kernel.steps))
        self._value = self._positions.flattened(kernel.value)
        # Only updates that apply have an entry, so their guard need not be tested again.
        self.place = ex.Load(kernel.output, kernel.target.at, ex.TRUE)

    def _point_of(self, entry: Value) -> Renderer:
        """It knows its slot, which then need not be loaded and checked again."""
        function, kernel = self.frame.function, self.kernel
        point = self._positions.point_at(self.frame.scope, function.low_word(entry))
        target = self._dealing.target(self._bucket, number_in(function, entry))
        slot = function.convert("zext", target, I64) - point.size(first_target(kernel))
        point.define(kernel.slot, slot)
        return point

    def _row_at(self, point: Renderer, column: Value, lanes: int = 1) -> Row:
        """The `column` counts within the group."""
        function, sharers = self.frame.function, self.kernel.sharers
        column = self._first_column + function.convert("zext", column, I64)
        count = point.size(self.columns.count)
        scope = at_position(point, sharers, function.minimum(column, count - lanes))
        if lanes > 1:
            scope = scope.across(Lanes(sharers[-1], scope.size(sharers[-1]), lanes))
        return Row(scope=scope, exists=column < count)

    def own_rows(self, entry: Value) -> list[Row]:
        """Those of this thread's strip."""
        point, width, lanes = self._point_of(entry), self.columns.width, self.columns.lanes
        return [
            self._row_at(point, self.own_strip * width + x, lanes) for x in range(0, width, lanes)
        ]

    def own_update(self, entry: Value) -> Value:
        return self.joined([row.scope.vector(self._value) for row in self.own_rows(entry)])

    def joined(self, parts: list[Value]) -> Value:
        """A strip, from a value for each of its rows."""
        return parts[0] if len(parts) == 1 else self.frame.function.joined(parts)

    def load_total(self, entry: Value, column: Value) -> Value:
        return self._row_at(self._point_of(entry), column).scope.at([]).load(self.place)

    def store_total(self, total: Value, entry: Value, column: Value) -> None:
        row = self._row_at(self._point_of(entry), column)
        with self.frame.function.when(row.exists):
            row.scope.at([]).store(self.place, total)


class Tile:
    """It has `height` lines of each strip. A thread gathers its own `lines`."""

    def __init__(self, group: Group, address: Value) -> None:
        frame, columns = group.frame, group.columns
        self._group, self._function, self._address = group, frame.function, address
        self.type = type_of(columns.dtype).times(columns.width)
        cells = min(BATCH, _UNPADDED_BYTES // columns.strip_bytes)
        thread, bits = self._function.low_word(frame.thread), columns.strip_bits_in(frame)
        self.height = self._function.constant(I32, cells) >> bits
        self.lines = [thread + first >> bits for first in range(0, cells, frame.threads)]

    def cell(self, strip: Value, line: Value | int) -> Value:
        number = strip * (self.height + _PADDING) + line
        return self._function.offset(self._address, self.type, number * self.type.lanes)

    def store(self, updates: list[Value]) -> None:
        for line, update in zip(self.lines, updates, strict=True):
            cell = self.cell(self._group.own_strip, line)
            self._function.store(update, cell, aligned=self.type.lanes)
