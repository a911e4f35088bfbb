"""Microkernels that read a panel of block-quantized weights, and decode it in registers."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lockstep.compiler.codegen.built import PLACEHOLDER, Source, named_source
from lockstep.compiler.codegen.cpu.dot_products import EMITTERS, add_word_pairs, byte_pairs
from lockstep.compiler.codegen.cpu.prefetching import CACHE_LINE
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm import memory
from lockstep.compiler.codegen.llvm.builder import (
    FLOAT,
    I32,
    I64,
    POINTER,
    Function,
    Operand,
    Value,
    Variable,
)
from lockstep.compiler.codegen.llvm.codes import Decoder
from lockstep.compiler.schedule.block_formats import BlockFormat, Planes
from lockstep.compiler.schedule.cpu.tiles import lanes_of
from lockstep.compiler.schedule.products import Product
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

# A block of quantized activations is its codes, then its scale and the codes' negated sum.
SCALE_AT, SUM_AT, TRAILER_BYTES = 0, 4, 8
# The sums in registers, by the number of registers. The rest hold weights.
_MOST_SUMS = {16: 8, 32: 12}
# So many products of a nibble and an activation's code, in pairs, add up within 16 bits.
_RUN = 32
_PREFETCH_BYTES = 4096
_BYTES_IN_A_LANE = 4


@dataclass(frozen=True)
class Panel:
    """A strip of weights, `vectors` wide. Each plane has `[words or blocks][columns]`."""

    format: BlockFormat
    target: CpuTarget
    vectors: int

    @property
    def lanes(self) -> int:
        return lanes_of(self.target, DType.FLOAT32)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def words_in_a_block(self) -> int:
        return self.format.block // self.format.codes_in_a_word

    @property
    def tile_rows(self) -> int:
        return _MOST_SUMS[self.target.vector_registers] // self.vectors

    @property
    def field_bits(self) -> int:
        """The bits of a code that one product takes. Without VNNI, bytes would saturate."""
        has_vnni = self.target.has("avx512vnni") or self.target.has("avxvnni")
        return self.format.bits if has_vnni else min(self.format.bits, 4)


def activation_order(format: BlockFormat) -> list[int]:
    """The order of a block's codes in which four neighbours meet one field of a word's bytes."""
    fields, step = 8 // format.bits, format.codes_in_a_word
    places = itertools.product(range(0, format.block, step), range(fields), range(_BYTES_IN_A_LANE))
    return [first + byte * fields + field for first, field, byte in places]


@functools.cache
def multiplier(panel: Panel, product: Product) -> Source:
    """A microkernel `(height, row pointers, blocks, sums, *planes)`. Sums are `[height][width]`.

    There are pointers for whole tiles. Rows are floats, or blocks of codes for an integer product.
    """
    module = llvm.Module()
    parameters = [I64, POINTER, I64, POINTER, *[POINTER] * len(panel.format.planes)]
    function = module.function(PLACEHOLDER, llvm.VOID, parameters)
    kind = _FloatTile if product.instruction == "fma" else _IntegerTile
    height, pointers, blocks, sums, *planes = function.arguments
    reader, done = _Reader(function, panel, planes), function.variable(0)
    for rows in sorted({panel.tile_rows, 2, 1}, reverse=True):
        with function.loop(done.get(), height - (rows - 1), rows) as first:
            starts = [function.load(POINTER, pointers, first + row) for row in range(rows)]
            output = function.offset(sums, FLOAT, first * panel.width)
            kind(reader, product, starts).emit(blocks, output)
            done.set(first + rows)
    return named_source("host", "block_microkernel", str(module))


@functools.cache
def unpacker(panel: Panel) -> Source:
    """A function `(blocks, floats, *planes)` that unpacks a panel for the ordinary microkernel."""
    module = llvm.Module()
    parameters = [I64, POINTER, *[POINTER] * len(panel.format.planes)]
    function = module.function(PLACEHOLDER, llvm.VOID, parameters)
    blocks, floats, *planes = function.arguments
    reader, step = _Reader(function, panel, planes), panel.format.codes_in_a_word
    with function.loop(0, blocks) as block:
        parameters_of = [reader.parameters(block, vector) for vector in range(panel.vectors)]
        with reader.words_of(block) as number:
            for vector, (decoder, scale, offset) in enumerate(parameters_of):
                first = number * (step * panel.width) + vector * panel.lanes
                for depth, level in enumerate(decoder.levels(reader.word(number, vector))):
                    weight = level * scale if offset is None else level * scale + offset
                    function.store(weight, floats, first + depth * panel.width)
    return named_source("host", "unpack_panel", str(module))


class _Reader:
    def __init__(self, function: Function, panel: Panel, addresses: Sequence[Value]) -> None:
        self.function, self.panel = function, panel
        planes = list(zip(addresses, panel.format.planes, strict=True))
        self.planes: Planes[tuple[Value, DType]] = panel.format.named(planes)

    def read(self, plane: tuple[Value, DType], line: Value, vector: int) -> Value:
        """Asks ahead for what follows, which goes on into the next panel."""
        function, panel, (start, dtype) = self.function, self.panel, plane
        address = (
            start + line * (panel.width * dtype.itemsize) + vector * panel.lanes * dtype.itemsize
        )
        if vector * panel.lanes * dtype.itemsize % CACHE_LINE == 0:
            function.prefetch(address + _PREFETCH_BYTES // (1 if plane is self.planes.words else 4))
        return memory.read(function, dtype, address, panel.lanes, None)

    def word(self, number: Value, vector: int) -> Value:
        return self.read(self.planes.words, number, vector)

    def words_of(self, block: Value) -> contextlib.AbstractContextManager[Value]:
        count = self.panel.words_in_a_block
        return self.function.loop(block * count, block * count + count)

    def parameters(self, block: Value, vector: int) -> tuple[Decoder, Value, Value | None]:
        """A block's decoder, scales and offsets."""
        _, scales, *optional = self.planes
        zero_points, offsets = (x and self.read(x, block, vector) for x in optional)
        decoder = Decoder(self.function, self.panel.format, zero_points, self._look_up)
        return decoder, self.read(scales, block, vector), offsets

    def _look_up(self, codes: Value) -> Value:
        function, panel, codebook = self.function, self.panel, self.panel.format.codebook
        assert codebook is not None
        entries = [function.constant(FLOAT, entry) for entry in codebook]
        if not panel.target.has("avx2"):
            table, indices = function.joined(entries), codes & 15
            lanes = [function.lane(table, function.lane(indices, x)) for x in range(panel.lanes)]
            return function.joined(lanes)
        permute = "avx512.permvar.sf.512" if panel.lanes == len(entries) else "avx2.permps"
        tables = [function.joined(entries[x : x + panel.lanes]) for x in range(0, 16, panel.lanes)]
        found = [function.call(x.type, f"llvm.x86.{permute}", x, codes) for x in tables]
        return found[0] if len(found) == 1 else function.select((codes << 28) < 0, *found[::-1])


class _Tile(abc.ABC):
    """A register tile, which scales each block's sums into its totals."""

    def __init__(self, reader: _Reader, product: Product, rows: Sequence[Value]) -> None:
        self._reader, self._function, self._panel = reader, reader.function, reader.panel
        self._product, self._rows = product, rows
        self._floats = FLOAT.times(self._panel.lanes)
        self._totals = self._variables([self._function.constant(self._floats, 0)] * len(rows))

    def _variables(self, initial: Sequence[Value]) -> list[list[Variable]]:
        return [[self._function.variable(x) for _ in range(self._panel.vectors)] for x in initial]

    def _places(self) -> Iterator[tuple[int, int]]:
        return itertools.product(range(len(self._rows)), range(self._panel.vectors))

    def _broadcast(self, type: llvm.Type, pointer: Value, at: Operand | None = None) -> Value:
        return self._function.splat(self._function.load(type, pointer, at), self._panel.lanes)

    def _add(self, row: int, vector: int, sums: Value, scale: Value) -> None:
        total = self._totals[row][vector]
        total.set(self._function.multiply_add(sums, scale, total.get()))

    def emit(self, blocks: Value, output: Value) -> None:
        with self._function.loop(0, blocks) as block:
            self._add_block(block)
        for number, total in enumerate(itertools.chain(*self._totals)):
            self._function.store(total.get(), output, number * self._panel.lanes)

    @abc.abstractmethod
    def _add_block(self, block: Value) -> None: ...


class _FloatTile(_Tile):
    def _add_block(self, block: Value) -> None:
        function, reader, panel = self._function, self._reader, self._panel
        parameters = [reader.parameters(block, vector) for vector in range(panel.vectors)]
        sums = self._variables([function.constant(self._floats, 0)] * len(self._rows))
        with reader.words_of(block) as number:
            first = number * panel.format.codes_in_a_word
            starts = [function.offset(row, FLOAT, first) for row in self._rows]
            for vector, (decoder, scale, offset) in enumerate(parameters):
                for depth, level in enumerate(decoder.levels(reader.word(number, vector))):
                    weight = level if offset is None else level * scale + offset
                    for start, own in zip(starts, sums, strict=True):
                        left = self._broadcast(FLOAT, start, depth)
                        own[vector].set(function.multiply_add(left, weight, own[vector].get()))
        one = function.constant(self._floats, 1)
        for row, vector in self._places():
            _, scale, offset = parameters[vector]
            self._add(row, vector, sums[row][vector].get(), scale if offset is None else one)


class _IntegerTile(_Tile):
    """A tile over unsigned weight codes. Their zero point times the row's sum is taken off."""

    def _add_block(self, block: Value) -> None:
        function, reader, panel = self._function, self._reader, self._panel
        format = panel.format
        records = [row + block * (format.block + TRAILER_BYTES) for row in self._rows]
        trailers = [record + format.block for record in records]
        corrections = [self._broadcast(I32, trailer + SUM_AT) for trailer in trailers]
        zero = function.constant(I32.times(panel.lanes), 0)
        has_own_zeros = reader.planes.zero_points is not None
        sums = self._variables([zero] * len(records) if has_own_zeros else corrections)
        run = min(format.block, _RUN)
        with function.loop(0, format.block, run) as first:
            number = block * panel.words_in_a_block + first // format.codes_in_a_word
            self._add_run(sums, [record + first for record in records], number, run)
        for vector in range(panel.vectors):
            scale = reader.read(reader.planes.scales, block, vector)
            zeros = reader.planes.zero_points and reader.read(
                reader.planes.zero_points, block, vector
            )
            for row, trailer in enumerate(trailers):
                exact = function.convert("sitofp", sums[row][vector].get(), FLOAT)
                if zeros is not None:
                    correction = function.convert("sitofp", corrections[row], FLOAT)
                    exact = function.multiply_add(zeros, correction, exact)
                self._add(row, vector, exact, scale * self._broadcast(FLOAT, trailer + SCALE_AT))

    def _add_run(
        self, sums: list[list[Variable]], codes: Sequence[Value], number: Value, length: int
    ) -> None:
        function, panel, bits = self._function, self._panel, self._panel.field_bits
        if self._product.instruction == "vpdpbusd":
            add = EMITTERS["vpdpbusd"].add
            for row, vector, right, left in self._terms(codes, number, length, 0):
                sums[row][vector].set(add(function, right, left, sums[row][vector].get()))
            return
        for low_bit in range(0, panel.format.bits, bits):
            pairs: dict[tuple[int, int], Value] = {}
            for row, vector, right, left in self._terms(codes, number, length, low_bit):
                pair, earlier = byte_pairs(function, right, left), pairs.get((row, vector))
                pairs[row, vector] = pair if earlier is None else earlier + pair
            for (row, vector), pair in pairs.items():
                worth, total = function.constant(pair.type, 1 << low_bit), sums[row][vector]
                total.set(add_word_pairs(function, [pair, worth], total.get()))

    def _terms(
        self, codes: Sequence[Value], number: Value, length: int, low_bit: int
    ) -> Iterator[tuple[int, int, Value, Value]]:
        """Each place in the tile with four weights for each lane, and the activations for them."""
        panel, format = self._panel, self._panel.format
        mask = int.from_bytes(bytes([(1 << panel.field_bits) - 1] * _BYTES_IN_A_LANE))
        quads = itertools.count()
        for step in range(length // format.codes_in_a_word):
            words = [self._reader.word(number + step, vector) for vector in range(panel.vectors)]
            for shift, quad in zip(range(low_bit, 8, format.bits), quads, strict=False):
                fields = [word >> shift & mask for word in words]
                for row, start in enumerate(codes):
                    left = self._broadcast(I32, start, quad)
                    yield from ((row, vector, x, left) for vector, x in enumerate(fields))
