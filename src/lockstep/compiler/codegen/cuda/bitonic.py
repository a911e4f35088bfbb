"""Bitonic sorting networks of a block."""

from __future__ import annotations

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.llvm.builder import I32, I64, Value

_WARP_LEVELS = WARP.bit_length() - 1


def bitonic_sort(frame: Frame, entry: Value, place: Value, levels: Value, shared: Value) -> Value:
    """Sorts each stretch of `1 << levels` threads, in which this one has the given `place`.

    Partners in one warp trade by shuffles, and others through `shared`, with a slot for each.
    """
    function, own, one = (
        frame.function,
        frame.function.variable(entry),
        frame.function.constant(I32, 1),
    )
    thread, place, levels = (
        function.convert("trunc", x, I32) for x in (frame.thread, place, levels)
    )

    def trade(other: Value, distance: Value | int) -> None:
        takes_less = (place & distance).equals(0) ^ (place & one << level + 1).differs_from(0)
        own.set(function.select((other < own.get()) ^ takes_less, own.get(), other))

    with function.loop(0, levels) as level:
        with function.loop(0, level + 1 - _WARP_LEVELS) as halvings:
            distance = one << level - halvings
            function.store(own.get(), shared, thread)
            frame.barrier()
            trade(function.load(entry.type, shared, thread ^ distance), distance)
            frame.barrier()
        for bit in reversed(range(_WARP_LEVELS)):
            with function.when(level >= bit):
                trade(_exchange(frame, own.get(), 1 << bit), 1 << bit)
    return own.get()


def _exchange(frame: Frame, entry: Value, distance: int) -> Value:
    function = frame.function
    words = function.reinterpret(entry, I64.times(entry.type.bits // 64))
    traded = [frame.exchange(function.lane(words, i), distance) for i in range(words.type.lanes)]
    return function.reinterpret(function.joined(traded), entry.type)


def sort_words(frame: Frame, words: list[Value], table: Value, count: Value) -> None:
    """Sorts the unsigned words of the first warps, which have at least `count`, into the `table`.

    A thread keeps a power of two of neighbours in its registers. The words of a stretch that is to
    descend are inverted meanwhile, so that all comparisons are alike. It ends with a barrier.
    """
    function, network = frame.function, _WordNetwork(frame, words, table)
    network.sort_own()
    for length in (len(words) << level for level in range(1, _WARP_LEVELS + 1)):
        network.turn(length)
        network.merge_in_warp(length)
    stretch = len(words) * WARP
    merged = function.variable(function.constant(I32, stretch))
    with function.forever() as sorted_all:
        function.leave_if(merged.get() >= count, sorted_all)
        distance = function.variable(merged.get())
        merged.set(merged.get() * 2)
        network.turn(merged.get())
        with function.forever() as done:
            network.trade_between_warps(distance.get())
            distance.set(distance.get() >> 1)
            function.leave_if(distance.get() < stretch, done)
        # Stretches beyond the count have nothing to sort.
        with function.when((network.first & 0 - merged.get()) < count):
            network.merge_in_warp(stretch)
    network.store()
    frame.barrier()


class _WordNetwork:
    """This thread's words are those from the `first` on."""

    def __init__(self, frame: Frame, words: list[Value], table: Value) -> None:
        self._frame, self._function, self._table = frame, frame.function, table
        self._words, self._each = list(map(frame.function.variable, words)), len(words)
        self.first = frame.function.low_word(frame.thread) * len(words)
        self._inversion = frame.function.variable(frame.function.constant(I32, 0))

    def sort_own(self) -> None:
        """An odd-even transposition sort. Every other thread's words are to descend."""
        self.turn(self._each)
        for parity in range(self._each):
            for lower in range(parity % 2, self._each - 1, 2):
                self._order(lower, lower + 1)

    def turn(self, length: Value | int) -> None:
        """Every other stretch of this length is to descend."""
        function = self._function
        inversion = function.convert("sext", (self.first & length).differs_from(0), I32)
        for word in self._words:
            word.set(word.get() ^ (inversion ^ self._inversion.get()))
        self._inversion.set(inversion)

    def store(self) -> None:
        words = self._function.joined([word.get() for word in self._words])
        self._function.store(words, self._table, self.first, aligned=self._each)

    def trade_between_warps(self, distance: Value) -> None:
        function, each = self._function, self._each
        self.store()
        self._frame.barrier()
        others = function.load(I32.times(each), self._table, self.first ^ distance, aligned=each)
        self._keep(function.scalars(others), distance)
        self._frame.barrier()

    def merge_in_warp(self, length: int) -> None:
        """Sorts each bitonic stretch of this length."""
        for bit in reversed(range((length // self._each).bit_length() - 1)):
            others = [self._frame.exchange(word.get(), 1 << bit) for word in self._words]
            self._keep(others, self._each << bit)
        for bit in reversed(range(self._each.bit_length() - 1)):
            for lower in (x for x in range(self._each) if not x & 1 << bit):
                self._order(lower, lower + (1 << bit))

    def _keep(self, others: list[Value], distance: Value | int) -> None:
        function, is_lower = self._function, (self.first & distance).equals(0)
        for word, other in zip(self._words, others, strict=True):
            keeps = function.compare("ult", other, word.get()) ^ is_lower
            word.set(function.select(keeps, word.get(), other))

    def _order(self, lower: int, upper: int) -> None:
        pair = self._words[lower].get(), self._words[upper].get()
        self._words[lower].set(self._function.intrinsic("umin", *pair))
        self._words[upper].set(self._function.intrinsic("umax", *pair))
