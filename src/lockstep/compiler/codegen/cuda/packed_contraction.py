"""The generic contraction of operands that stay in whole vectors on their way to an instruction.

A step of the sum takes 64 bytes of each row and column, which four threads load. Shared memory
holds two steps, so that one barrier suffices for each. The sums leave through the same memory, a
slab of rows at a time, so that neighbouring threads store neighbouring results.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.contraction import carry_after
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import choose_by
from lockstep.compiler.codegen.cuda.padding import taps_inside
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm import memory
from lockstep.compiler.codegen.llvm.builder import I8, I32, Type, Value, Variable
from lockstep.compiler.codegen.llvm.folds import at_position, unflatten
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load
from lockstep.compiler.ir.sizes import Index, Size, Symbol
from lockstep.compiler.ir.traversal import postorder
from lockstep.compiler.schedule.addressing import merge_loops
from lockstep.compiler.schedule.formats import Format, Operand
from lockstep.compiler.schedule.kernels import (
    Axes,
    ContractionKernel,
    LoopKernel,
    flat_position,
    volume,
)
from lockstep.dtypes import DType
from lockstep.program.abi import VECTOR_BYTES

THREADS, STEP_BYTES, SLAB_ROWS = 256, 64, 32
WORDS_IN_A_RUN = VECTOR_BYTES // DType.INT32.itemsize
_THREADS_IN_A_LINE = STEP_BYTES // VECTOR_BYTES
_LINES_AT_ONCE = THREADS // _THREADS_IN_A_LINE
_SMALL_SIDE, _LARGE_SIDE = 64, 128
# Two blocks share a multiprocessor.
_REGISTERS = 128
# It moves the rows of a slab to different banks.
_SLAB_PADDING = 8
# So many of a thread's results have the loads of their epilogue in flight together.
_RESULTS_AT_ONCE = 4
# What a line works out once: the start of its elements, and the taps that are inside the image.
_START = Symbol("start", sizes.INT64_MIN, sizes.INT64_MAX)
_TAPS_INSIDE = ex.load(ex.Tensor("inside", DType.INT32, ()), ())


@dataclass(frozen=True)
class Sum:
    """One of a thread's results, with its place in a slab."""

    slab: int
    row: Value
    column: Value
    total: Variable


@dataclass(frozen=True)
class _Source:
    """An operand's rows or columns that this thread loads, `width` elements at a time.

    Where the `guard` fails, the elements have the bits of `fill`.
    """

    element: Expr
    guard: Expr
    fill: int
    dtype: DType
    width: int
    lines: list[Renderer]
    loaded: list[list[Variable]]


def build_packed(
    request: Request, kernel: ContractionKernel, method: type[PackedContraction]
) -> list[Built]:
    """Large tiles where they fill the GPU, and else small ones."""
    is_thin = sizes.high(kernel.column.extent) <= _SMALL_SIDE
    large = _LARGE_SIDE, _SMALL_SIDE if is_thin else _LARGE_SIDE
    if method.adds_in_blocks:
        # The registers have no room for two sets of a large tile's sums.
        large = _SMALL_SIDE, _SMALL_SIDE
    few = [(request.target.multiprocessors, (_SMALL_SIDE, _SMALL_SIDE))]
    built = []
    for chosen, tile in choose_by(sizes.product(_grid(kernel, *large)), few, large):
        frame = Frame(request, THREADS)
        frame.function.allow_registers(_REGISTERS)
        built.append(frame.built(method(frame, kernel, *tile).emit() * chosen))
    return built


def _grid(kernel: ContractionKernel, rows: int, columns: int) -> list[Size]:
    down = sizes.ceil_divide(volume(kernel.rows), rows)
    across = sizes.ceil_divide(kernel.column.extent, columns)
    return [*(axis.extent for axis in kernel.batch), down, across]


class PackedContraction(abc.ABC):
    """A block computes a tile of `rows` by `columns`. Its lines lie `pitch` bytes apart."""

    pitch = STEP_BYTES
    # Sums of bytes are exact, and those of float16 have bits to spare.
    adds_in_blocks = False

    def __init__(self, frame: Frame, kernel: ContractionKernel, rows: int, columns: int) -> None:
        self.frame, self.function, self.kernel = frame, frame.function, kernel
        self.rows, self.columns = rows, columns
        self.type = llvm.type_of(kernel.product.accumulator)
        self._run = VECTOR_BYTES // kernel.product.left.itemsize
        self._line = frame.thread // _THREADS_IN_A_LINE
        self.member = frame.thread & _THREADS_IN_A_LINE - 1
        self._stage_bytes = (rows + columns) * self.pitch
        slab_bytes = SLAB_ROWS * (columns + _SLAB_PADDING) * self.type.bits // 8
        self._memory = frame.shared(I8, max(2 * self._stage_bytes, slab_bytes))

    @abc.abstractmethod
    def places(self) -> Iterator[tuple[int, Value, Value]]:
        """The slab, the row in it and the column of each of this thread's sums."""

    @abc.abstractmethod
    def add_products(self, totals: list[Variable], left: Value, right: Value) -> None:
        """Those of one step, whose tiles are in shared memory."""

    def place_of(self, line: Value, run: Value) -> Value:
        """The offset in a tile of one of a line's runs of 16 bytes."""
        return line * self.pitch + run * VECTOR_BYTES

    def run_at(self, address: Value) -> list[Value]:
        """The words of 16 bytes in shared memory."""
        run = self.function.load(I32.times(WORDS_IN_A_RUN), address, aligned=WORDS_IN_A_RUN)
        return [self.function.lane(run, word) for word in range(WORDS_IN_A_RUN)]

    def emit(self) -> Size:
        frame, kernel, zero = self.frame, self.kernel, llvm.constant(self.type, 0)
        extents, product = _grid(kernel, self.rows, self.columns), kernel.product
        with frame.pieces(sizes.product(extents)) as piece:
            *batch, down, across = unflatten(frame.scope, piece, extents)
            scope = frame.scope.at(zip(kernel.batch, batch, strict=True))
            row, column = down * self.rows, across * self.columns
            rows = self._lines(scope, kernel.rows, row, self.rows)
            columns = self._lines(scope, (kernel.column,), column, self.columns)
            left = self._source(kernel.left, product.left, rows, kernel.fill)
            right = self._source(kernel.right, product.right, columns, 0)
            sums = [Sum(*place, self.function.variable(zero)) for place in self.places()]
            self._multiply(scope, left, right, [x.total for x in sums])
            self._finish(scope, row, column, sums)
        return sizes.product(extents)

    def _lines(self, scope: Renderer, axes: Axes, first: Value, count: int) -> list[Renderer]:
        """Past the last row or column, it repeats."""
        last = scope.size(volume(axes) - 1)
        positions = [first + self._line + x for x in range(0, count, _LINES_AT_ONCE)]
        return [at_position(scope, axes, self.function.minimum(x, last)) for x in positions]

    def _source(
        self, operand: Operand, format: Format, lines: list[Renderer], fill: int
    ) -> _Source:
        (read,), (dtype,) = operand.loads, format.planes
        guard: Expr = ex.TRUE
        if isinstance(read, Load):
            read, guard = Load(read.tensor, read.at, ex.TRUE), read.guard
        width = self._width_along(self.kernel.depth, self._run, [read, guard])
        if isinstance(read, Load) and not read.computed:
            read = self._from_its_start(read, lines)
        if (word := taps_inside(self.kernel, guard)) is not None:
            for line in lines:
                line.define(_TAPS_INSIDE, line.value(legalize(word)))
            tap = flat_position(self.kernel.taps)
            guard = ex.equal(_TAPS_INSIDE >> ex.scalar(tap, DType.INT32) & 1, 1)
        nothing = llvm.constant(_carrier(dtype, width), 0)
        return _Source(
            element=legalize(format.encode(operand.format.decode(read))),
            guard=guard,
            fill=fill,
            dtype=dtype,
            width=width,
            lines=lines,
            loaded=[
                [self.function.variable(nothing) for _ in range(self._run // width)] for _ in lines
            ],
        )

    def _from_its_start(self, load: Load, lines: list[Renderer]) -> Load:
        """The main loop then adds to each line's start what is the same for all lines."""
        summed, (offset,) = {*self.kernel.taps, self.kernel.depth}, load.at
        terms = sizes.terms_of(offset)
        fixed = sizes.from_terms(
            x for x in terms if all(y.indices.isdisjoint(summed) for y in x[0])
        )
        # The factor shows the alignment.
        if (factor := sizes.content(fixed)) == 0:
            return load
        for line in lines:
            line.define(_START, line.size(fixed // factor))
        return Load(load.tensor, (offset - fixed + _START * factor,), load.guard)

    def _width_along(self, axis: Index, most: int, roots: list[Expr]) -> int:
        """The lanes that can go together: they are all there, and are aligned in all tensors."""
        width = math.gcd(sizes.content(axis.extent), most)
        for node in postorder(roots):
            if isinstance(node, ex.Checked) or (isinstance(node, Load) and node.computed):
                return 1
            if isinstance(node, Load) and axis in node.indices:
                is_plain = node.tensor in self.frame.scope.aligned and node.dtype is not DType.BOOL
                if sizes.stride_along(node.at[0], axis) != 1 or not is_plain:
                    return 1
                width = math.gcd(width, sizes.content(node.at[0] - axis))
            elif any(axis in sizes.indices_of(size) for size in node.sizes):
                return 1
        return width

    def _multiply(
        self, scope: Renderer, left: _Source, right: _Source, totals: list[Variable]
    ) -> None:
        """A step is loaded while the one before it is multiplied."""
        function, kernel, depth = self.function, self.kernel, self._run * _THREADS_IN_A_LINE
        extents = [*(x.extent for x in kernel.taps), sizes.ceil_divide(kernel.depth.extent, depth)]
        steps, right_start = scope.size(sizes.product(extents)), self.rows * self.pitch
        # It changes no step's number, but lets the divisions be short ones.
        mask = min((1 << sizes.high(sizes.product(extents)).bit_length()) - 1, sizes.INT64_MAX)
        blocks = [function.variable(x.get()) for x in totals] if self.adds_in_blocks else totals
        with function.loop(0, steps + 1) as step:
            with function.when(step < steps):
                *taps, piece = unflatten(scope, step & mask, extents)
                for source in (left, right):
                    self._load(source, taps, piece * depth + self.member * self._run)
            with function.when(step > 0):
                ready = self._memory + (~step & 1) * self._stage_bytes
                self.add_products(blocks, ready, ready + right_start)
            if self.adds_in_blocks:
                carry_after(function, step, depth, kernel, blocks, totals)
            vacant = self._memory + (step & 1) * self._stage_bytes
            self._share(left, vacant)
            self._share(right, vacant + right_start)
            self.frame.barrier()
        if self.adds_in_blocks:
            for total, block in zip(totals, blocks, strict=True):
                total.set(total.get() + block.get())

    def _load(self, source: _Source, taps: list[Value], first: Value) -> None:
        function, kernel, carrier = self.function, self.kernel, _carrier(source.dtype, source.width)
        fill = sum(source.fill << shift for shift in range(0, carrier.bits, source.dtype.bits))
        for line, pieces in zip(source.lines, source.loaded, strict=True):
            tap = line.at(zip(kernel.taps, taps, strict=True))
            for number, piece in enumerate(pieces):
                start = first + number * source.width
                piece.set(llvm.constant(carrier, fill))
                with function.when(start < tap.size(kernel.depth.extent)):
                    run = tap.across(Lanes(kernel.depth, start, source.width))
                    with function.when(run.value(source.guard)):
                        bits = memory.encoded(function, source.dtype, run.vector(source.element))
                        piece.set(function.reinterpret(bits, carrier))

    def _share(self, source: _Source, tile: Value) -> None:
        own = tile + self.place_of(self._line, self.member)
        for line, pieces in enumerate(source.loaded):
            for number, piece in enumerate(pieces):
                place = line * _LINES_AT_ONCE * self.pitch + number * VECTOR_BYTES // len(pieces)
                value = piece.get()
                self.function.store(value, own + place, aligned=value.type.lanes)

    def _finish(
        self, scope: Renderer, first_row: Value, first_column: Value, sums: list[Sum]
    ) -> None:
        """Loops, rather than a copy of the epilogue for each sum."""
        frame, function, kernel = self.frame, self.function, self.kernel
        most = VECTOR_BYTES // kernel.product.accumulator.itemsize
        width = self._width_along(kernel.column, most, [kernel.target, kernel.value])
        if any(x.dtype.is_integer and x.dtype.bits == 16 for x in postorder([kernel.value])):
            width = 1  # The GPU has no vectors of those.
        pitch, slabs = self.columns + _SLAB_PADDING, self.rows // SLAB_ROWS
        # A thread keeps its columns, and takes rows that are `spacing` apart.
        top, across = frame.thread * width // self.columns, frame.thread * width & self.columns - 1
        spacing = THREADS * width // self.columns
        onward = range(0, SLAB_ROWS, spacing)[:_RESULTS_AT_ONCE]
        with function.loop(0, slabs) as slab:
            for number in range(slabs):
                with function.when(slab.equals(number)):
                    for own in (x for x in sums if x.slab == number):
                        function.store(own.total.get(), self._memory, own.row * pitch + own.column)
            frame.barrier()
            with function.loop(0, SLAB_ROWS, len(onward) * spacing) as start:
                lines = [top + start + x for x in onward]
                places = [
                    self._memory + (x * pitch + across) * (self.type.bits // 8) for x in lines
                ]
                totals = [function.load(self.type.times(width), x, aligned=width) for x in places]
                rows = [first_row + slab * SLAB_ROWS + x for x in lines]
                self._store(scope, rows, first_column + across, totals)
            frame.barrier()

    def _store(
        self, scope: Renderer, rows: list[Value], column: Value, totals: list[Value]
    ) -> None:
        """The rows rise. Those past the end repeat the first one, with its sums."""
        function, kernel = self.function, self.kernel
        # Rows that only the window keeps apart need no division here.
        epilogue = merge_loops(LoopKernel(kernel.place, kernel.value, kernel.rows))
        assert isinstance(epilogue, LoopKernel)
        count, columns = scope.size(volume(kernel.rows)), scope.size(kernel.column.extent)
        with function.when((rows[0] < count) & (column < columns)):
            results = []
            for row, total in zip(rows, totals, strict=True):
                result = at_position(
                    scope, epilogue.rows, function.select(row < count, row, rows[0])
                )
                result = result.across(Lanes(kernel.column, column, total.type.lanes))
                own = function.select(row < count, total, totals[0])
                results.append(result.given(own, kernel.product.accumulator))
            values = [result.value(epilogue.value) for result in results]
            for result, value in zip(results, values, strict=True):
                result.store(epilogue.target, value)


def _carrier(dtype: DType, count: int) -> Type:
    """The integers that so many elements travel in: whole words, where they fill one."""
    bits = dtype.bits * count
    return I32.times(bits // I32.bits) if bits >= I32.bits else Type(f"i{bits}")
