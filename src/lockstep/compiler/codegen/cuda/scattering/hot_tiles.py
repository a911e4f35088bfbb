"""A tile of one target's updates in shared memory, which a thread for each column adds up."""

from __future__ import annotations

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.scattering.tiles import STRIP_BYTES, Columns
from lockstep.compiler.codegen.llvm.builder import I1, I8, I32, Value, Variable, type_of
from lockstep.compiler.ir.scalar_ops import neutral_element
from lockstep.compiler.schedule.kernels import ScatterKernel

# Wide rows need more producers, to be gathered as fast as they are added.
_PRODUCERS, _PRODUCERS_OF_STRIPS, _LINES_OF_A_THREAD = 256, 384, 4
# Between the columns, so that neighbouring threads use different banks.
_PADDING = 8
MOST_LINES = _PRODUCERS_OF_STRIPS * _LINES_OF_A_THREAD
MOST_TILE_BYTES = (_PRODUCERS_OF_STRIPS + _PADDING) * _LINES_OF_A_THREAD * STRIP_BYTES


class HotTile:
    """It has `height` lines, column by column. Its `frame` has the producers.

    A producer has some `lines` of its `own_strip`, and a consumer its `own_column`.
    """

    def __init__(self, frame: Frame, kernel: ScatterKernel, address: Value) -> None:
        assert kernel.operation is not None
        function, columns = frame.function, Columns(kernel)
        self._function, self._address = function, address
        self._operation, self._dtype = kernel.operation, columns.dtype
        self._bits, self.own_strip = columns.strip_bits_in(frame), columns.own_strip(frame)
        self._type = type_of(columns.dtype)
        self._stored = (I8 if self._type == I1 else self._type).times(_LINES_OF_A_THREAD)
        self._producers = _PRODUCERS if columns.width == 1 else _PRODUCERS_OF_STRIPS
        self.frame = frame.specialized(self._producers)
        thread = function.low_word(self.frame.thread)
        self.is_producer = thread < self._producers
        # Their warp has a scheduler to itself, as another's instructions would delay each addition.
        lane = thread - (frame.threads - WARP)
        self.is_consumer = function.compare("ult", lane, columns.width << self._bits)
        self._own_place = (thread >> self._bits) % columns.width
        self.own_column = self.own_strip * columns.width + self._own_place
        # The lines of one warp.
        self.stretch = function.constant(I32, WARP * _LINES_OF_A_THREAD) >> self._bits
        self.height = self.stretch * (self._producers // WARP)
        first = (thread >> self._bits) * _LINES_OF_A_THREAD
        self.lines = [first + line for line in range(_LINES_OF_A_THREAD)]

    def terms(self, updates: list[Value], are_hits: list[Value]) -> list[Value]:
        """A vector for each column. Other lines get neutral terms, which spares a compaction."""
        function, operation = self._function, self._operation
        # Only a negative zero leaves every sum as it is.
        number = -0.0 if operation == "add" else neutral_element(operation, self._dtype)
        neutral = function.constant(updates[0].type, number)
        strips = [function.select(x, y, neutral) for x, y in zip(are_hits, updates, strict=True)]
        columns = zip(*map(function.scalars, strips), strict=True)
        return [function.convert("zext", function.joined(x), self._stored) for x in columns]

    def store(self, terms: list[Value]) -> None:
        for place, vector in enumerate(terms):
            column = self._column(self._function.constant(I32, place))
            self._function.store(vector, column, self.lines[0], aligned=_LINES_OF_A_THREAD)

    def fold(self, count: Value, total: Variable) -> None:
        function, scope = self._function, self.frame.scope
        terms = self._column(self._own_place)
        # A loop's first load holds up its additions, so its body is as long as the lowest tile.
        with function.loop(0, count, self._producers) as line:
            self.frame.forbid_unrolling()
            first = function.offset(terms, self._stored, line)
            for place in range(0, self._producers, _LINES_OF_A_THREAD):
                vector = function.load(self._stored, first, place, aligned=_LINES_OF_A_THREAD)
                for term in function.scalars(function.convert("trunc", vector, self._type)):
                    total.set(scope.combine(self._operation, total.get(), term, self._dtype))

    def _column(self, place: Value) -> Value:
        """That at a place in this thread's strip."""
        start = ((place << self._bits) + self.own_strip) * (self.height + _PADDING)
        start += place % 2 * _LINES_OF_A_THREAD
        return self._function.offset(self._address, self._stored, start)
