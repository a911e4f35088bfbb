"""Scatters that combine many float32 updates in order, by a radix partition of their targets.

A sort costs several scattered accesses to global memory for each update, and this costs none.
A block sorts a chunk of updates by bucket in shared memory. Then a block for each bucket keeps its
targets there, and applies its share of all chunks in rounds.
"""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.bitonic import count_less
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import exceeds, none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.rounds import Entry, Rounds
from lockstep.compiler.codegen.cuda.targets import in_memory_order
from lockstep.compiler.codegen.llvm.builder import FLOAT, I32, I64, Value
from lockstep.compiler.codegen.llvm.folds import at_position, unflatten
from lockstep.compiler.codegen.llvm.memory import atomic
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.kernels import ScatterKernel, volume
from lockstep.dtypes import DType

# Two blocks share a multiprocessor, and fill each other's waits.
_THREADS, _REGISTERS, _BLOCKS_AT_ONCE = 1024, 32, 2
# A chunk's updates, a batch's entries and the targets that a block keeps are equally many.
_CHUNK_BITS = 12
_CHUNK = 1 << _CHUNK_BITS
# With an update for each of so many targets, a bucket seldom needs a second batch.
_FULL_BUCKET = _CHUNK * 15 // 16
# Few buckets are one wave of blocks. Many take more shared memory than small cards have.
_FEW_BUCKETS, _MOST_BUCKETS, _ROOM_FOR_MANY = 256, 1024, 160 << 10
# Targets are dealt to the buckets in runs: a sector of 32 bytes, or a line if they are many.
_RUN_BITS = {_FEW_BUCKETS: 3, _MOST_BUCKETS: 5}
# A record has the start of a bucket's segment in its chunk, above the segment's length.
_LENGTH_BITS = 16
_ENTRY_BYTES, _RECORD_BYTES = 8, 4
# A sort is faster for fewer updates, for sparser ones, and for more crowded ones.
_FEWEST_UPDATES, _MOST_TARGETS_FOR_AN_UPDATE, _MOST_UPDATES_FOR_A_TARGET = 1 << 18, 4, 32
# The sort reads columns slowly.
_MOST_UPDATES_IN_COLUMNS = 1024
# A bucket with more targets than a block keeps is swept by several, and each reads all its entries.
_MOST_SWEEPS = 8
# Their positions have 32 bits, which divide much faster.
_MOST_UPDATES = 1 << 31


def suits_partitioning(kernel: ScatterKernel) -> Size:
    """1 where there are many updates, each with an index of its own, and otherwise 0."""
    if kernel.output.dtype is not DType.FLOAT32 or kernel.owners != kernel.rows:
        return 0
    updates, targets = volume(kernel.axes), kernel.elements.extent
    most = _MOST_UPDATES_IN_COLUMNS if kernel.has_adjacent_rows else _MOST_UPDATES_FOR_A_TARGET
    # Many targets cost the sort another pass, so half as many updates then suffice.
    sparse = sizes.maximum(_FEWEST_UPDATES // 2 - updates, updates - targets)
    return none_is_positive(
        sizes.minimum(_FEWEST_UPDATES - updates, sparse),
        targets - _MOST_TARGETS_FOR_AN_UPDATE * updates,
        updates - sizes.minimum(most * targets, _MOST_UPDATES),
        targets - _MOST_SWEEPS * _FEW_BUCKETS * _CHUNK,
    )


def build_partitioning(request: Request, kernel: ScatterKernel, chosen: Size) -> list[Built]:
    """Many buckets spare the sweeps. They fill whole waves of blocks, as a part takes as long."""
    wave, targets = _BLOCKS_AT_ONCE * request.target.multiprocessors, kernel.elements.extent
    many = sizes.clamp(sizes.ceil_divide(targets, _FULL_BUCKET * wave) * wave, 1, _MOST_BUCKETS)
    takes_many: Size = 0
    if request.target.shared_memory >= _ROOM_FOR_MANY:
        takes_many = exceeds(targets, _FEW_BUCKETS * _CHUNK) * exceeds(many, _FEW_BUCKETS)
    ways = [(1 - takes_many, _FEW_BUCKETS, _FEW_BUCKETS), (takes_many, many, _MOST_BUCKETS)]
    return [
        kind(request, kernel, buckets, most).build(chosen * suits)
        for suits, buckets, most in ways
        if suits != 0
        for kind in (_Partition, _Application)
    ]


class _Pass:
    """Scratch memory has each chunk's entries, and behind them a record for each bucket.

    An entry is its target's number within the bucket, its position in the chunk, and its value.
    There are at `most` so many `buckets`, a power of two, and a window has as many chunks.
    """

    def __init__(self, request: Request, kernel: ScatterKernel, buckets: Size, most: int) -> None:
        self._frame = frame = Frame(request, _THREADS, is_pass=True)
        self._kernel, self._function = kernel, frame.function
        frame.function.allow_registers(_REGISTERS)
        self._buckets, self._most, self._run_bits = buckets, most, _RUN_BITS[most]
        self._chunk_bytes = _CHUNK * _ENTRY_BYTES + most * _RECORD_BYTES
        self._chunks = sizes.ceil_divide(volume(kernel.axes), _CHUNK)
        self._thread = frame.function.convert("trunc", frame.thread, I32)
        self._places = [self._thread + first for first in range(0, _CHUNK, _THREADS)]

    def _entries_of(self, chunk: Value) -> Value:
        return self._frame.scratch + chunk * self._chunk_bytes

    def _records_of(self, chunk: Value) -> Value:
        return self._entries_of(chunk) + _CHUNK * _ENTRY_BYTES

    def _wide(self, number: Value) -> Value:
        return self._function.convert("zext", number, I64)

    def _narrow(self, number: Value) -> Value:
        return self._function.convert("trunc", number, I32)


@dataclass(frozen=True, kw_only=True)
class _Update:
    is_applied: Value
    bucket: Value
    entry: Value


class _Partition(_Pass):
    """A counting sort of each chunk, which need not be stable."""

    def build(self, chosen: Size) -> Built:
        frame, function = self._frame, self._function
        counts, staged = frame.shared(I32, self._most), frame.shared(I64, _CHUNK)
        with frame.pieces(self._chunks) as chunk:
            updates = [self._update(chunk, place) for place in self._places]
            with function.when(self._thread < self._most):
                function.store(function.constant(I32, 0), counts, self._thread)
            frame.barrier()
            ranks = [self._rank(update, counts) for update in updates]
            frame.barrier()
            self._turn_into_starts(counts, chunk)
            frame.barrier()
            for update, rank in zip(updates, ranks, strict=True):
                with function.when(update.is_applied):
                    start = function.load(I32, counts, update.bucket)
                    function.store(update.entry, staged, start + rank)
            frame.barrier()
            for place in self._places:
                function.store(function.load(I64, staged, place), self._entries_of(chunk), place)
        return frame.built(self._chunks * chosen, scratch=self._chunks * self._chunk_bytes * chosen)

    def _update(self, chunk: Value, place: Value) -> _Update:
        """One past the end repeats the last, so that no branch keeps loads from overlapping."""
        function, kernel = self._function, self._kernel
        position = chunk * _CHUNK + self._wide(place)
        count = self._frame.scope.size(volume(kernel.axes))
        axes = in_memory_order(kernel, kernel.rows, kernel.steps)
        existing = self._narrow(function.minimum(position, count - 1))
        point = at_position(self._frame.scope, axes, existing)
        target = self._narrow(point.size(kernel.target.at[0]))
        run, within = target >> self._run_bits, target % (1 << self._run_bits)
        buckets = self._narrow(point.size(self._buckets))
        number = run // buckets << self._run_bits | within
        bits = function.convert("bitcast", point.value(kernel.value), I32)
        return _Update(
            is_applied=point.value(kernel.target.guard) & (position < count),
            bucket=run % buckets,
            entry=self._wide(number << _CHUNK_BITS | place) << 32 | self._wide(bits),
        )

    def _rank(self, update: _Update, counts: Value) -> Value:
        function = self._function
        counter = function.offset(counts, I32, update.bucket)
        return atomic(function, "add", counter, function.convert("zext", update.is_applied, I32))

    def _turn_into_starts(self, counts: Value, chunk: Value) -> None:
        function, thread = self._function, self._thread
        count = function.variable(function.constant(I32, 0))
        with function.when(thread < self._most):
            count.set(function.load(I32, counts, thread))
        start, _ = self._frame.block_prefix_sum(count.get())
        with function.when(thread < self._most):
            function.store(start, counts, thread)
            function.store(start << _LENGTH_BITS | count.get(), self._records_of(chunk), thread)


class _Application(_Pass):
    """A batch is a bucket's segments of as many successive chunks as fit into the registers."""

    def __init__(self, request: Request, kernel: ScatterKernel, buckets: Size, most: int) -> None:
        super().__init__(request, kernel, buckets, most)
        shared = self._frame.shared
        self._totals = shared(FLOAT, _CHUNK)
        # For each chunk of a window: where its segment ends in the batch, and lies beside that.
        self._ends, self._shifts = shared(I32, self._most), shared(I32, self._most)
        assert kernel.operation is not None
        self._rounds = Rounds(
            self._frame,
            kernel.operation,
            self._totals,
            _CHUNK,
            is_short=True,
            order_bits=_CHUNK_BITS + most.bit_length() - 1,
        )

    def build(self, chosen: Size) -> Built:
        frame, function, elements = self._frame, self._function, self._kernel.elements.extent
        grid = sizes.ceil_divide(elements, self._buckets * _CHUNK), self._buckets
        pieces = sizes.product(grid)
        output = frame.scope.buffers[self._kernel.output]
        with frame.pieces(pieces) as piece:
            sweep, bucket = map(self._narrow, unflatten(frame.scope, self._narrow(piece), grid))
            offsets, end = self._offsets(bucket, sweep), self._narrow(frame.scope.size(elements))
            # No branch separates these loads.
            totals = [function.load(FLOAT, output, function.minimum(x, end - 1)) for x in offsets]
            for place, total in zip(self._places, totals, strict=True):
                function.store(total, self._totals, place)
            first = function.variable(0)
            with function.forever() as done:
                taken = self._apply_batch(bucket, sweep, first.get())
                first.set(first.get() + self._wide(taken))
                function.leave_if(first.get() >= frame.scope.size(self._chunks), done)
            for place, at in zip(self._places, offsets, strict=True):
                with function.when(at < end):
                    function.store(function.load(FLOAT, self._totals, place), output, at)
        return frame.built(pieces * chosen)

    def _offsets(self, bucket: Value, sweep: Value) -> list[Value]:
        """Those in the output of the targets that this thread keeps."""
        buckets, number = (
            self._narrow(self._frame.scope.size(self._buckets)),
            sweep * _CHUNK + self._thread,
        )
        run = (number >> self._run_bits) * buckets + bucket
        first = run << self._run_bits | number % (1 << self._run_bits)
        return [first + buckets * x for x in range(0, _CHUNK, _THREADS)]

    def _apply_batch(self, bucket: Value, sweep: Value, first: Value) -> Value:
        """Returns the number of chunks that it has taken."""
        function = self._function
        self._open_window(bucket, first)
        self._rounds.clear()
        self._frame.barrier()
        taken = self._segments_ending_by(function.constant(I32, _CHUNK))
        count = function.load(I32, self._ends, taken - 1)
        entries = [self._entry(first, sweep, place, count) for place in self._places]
        self._rounds.apply(entries)
        return taken

    def _open_window(self, bucket: Value, first: Value) -> None:
        function, thread = self._function, self._thread
        chunk, record = first + self._wide(thread), function.variable(function.constant(I32, 0))
        with function.when((thread < self._most) & (chunk < self._frame.scope.size(self._chunks))):
            record.set(function.load(I32, self._records_of(chunk), bucket))
        length = record.get() % (1 << _LENGTH_BITS)
        before, _ = self._frame.block_prefix_sum(length)
        with function.when(thread < self._most):
            function.store(before + length, self._ends, thread)
            function.store((record.get() >> _LENGTH_BITS) - before, self._shifts, thread)

    def _segments_ending_by(self, place: Value) -> Value:
        """It never counts the window's last segment."""
        return count_less(self._function, self._ends, self._most, place + 1)

    def _entry(self, first: Value, sweep: Value, place: Value, count: Value) -> Entry:
        """One past the `count` reads the window's first, so that no branch separates the loads."""
        function, found = self._function, self._function.variable(self._function.constant(I32, 0))
        with function.when(place < count):
            found.set(self._segments_ending_by(place))
        segment = found.get()
        at = place + function.load(I32, self._shifts, segment)
        at = function.select(place < count, at, 0)
        entry = function.load(I64, self._entries_of(first + self._wide(segment)), at)
        high, low = (function.convert("trunc", x, I32) for x in (entry >> 32, entry))
        number, position = high >> _CHUNK_BITS, high % _CHUNK
        return Entry(
            waits=function.variable((place < count) & (number >> _CHUNK_BITS).equals(sweep)),
            target=number % _CHUNK,
            order=segment << _CHUNK_BITS | position,
            value=function.convert("bitcast", low, FLOAT),
        )
