"""Finds on the card whether a scatter's adjacent rows have equal indices, as in a graph network.

They are then grouped once for all. Either method gives the same result.
"""

from __future__ import annotations

import functools
import operator

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import CHOICE_BYTES, Frame
from lockstep.compiler.codegen.cuda.geometry import none_is_positive
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.scattering.positions import Positions
from lockstep.compiler.codegen.cuda.scattering.targets import in_memory_order
from lockstep.compiler.codegen.llvm.builder import I32, Value
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Leaf, Size
from lockstep.compiler.ir.traversal import loads_in, replace, substitute
from lockstep.compiler.schedule.kernels import ScatterKernel, map_expressions, volume

SHARED, OWN = range(2)
# For fewer updates the test takes longer than it saves.
_FEWEST_UPDATES = 1 << 17
# In few rows, very many updates are faster with indices of their own, unless they crowd.
_FEW_ROWS, _MOST_IN_FEW_ROWS, _FEWEST_FOR_AN_ELEMENT = 3, 1 << 21, 8
_LOADS = 4


class SharedIndices:
    """`kernel` is the scatter as it is if the loads of its indices are those of its first row."""

    def __init__(self, original: ScatterKernel) -> None:
        self._original = original
        self._firsts: dict[Expr, Expr] = {}
        if original.has_adjacent_rows:
            last = original.rows[-1]
            self._firsts = {
                load: substitute(load, {last: 0})
                for load in loads_in(original.slot, original.target.guard)
                if last in load.indices and load.dtype.is_integer and not load.computed
            }
        self.kernel = map_expressions(original, lambda root: replace(root, self._firsts))

    @property
    def is_worth_a_test(self) -> Size:
        """1 or 0."""
        if self.kernel.owners == self._original.owners:
            return 0
        updates, rows = volume(self.kernel.axes), self.kernel.rows[-1].extent
        sparseness = _FEWEST_FOR_AN_ELEMENT * self.kernel.elements.extent - updates
        against = functools.reduce(
            sizes.minimum, (_FEW_ROWS + 1 - rows, updates - _MOST_IN_FEW_ROWS, sparseness)
        )
        return none_is_positive(_FEWEST_UPDATES - updates, 2 - rows, against)

    def sample(self, request: Request, chosen: Size, is_tested: Size) -> Built:
        """A block makes the first choice, which spares most other indices the test."""
        frame, kernel = Frame(request, is_pass=True), self._original
        function, size = frame.function, frame.scope.size
        last = size(volume(kernel.axes) - 1)
        differs = self._differs(frame, last - frame.thread * last // frame.threads)
        is_own = (frame.count_threads(differs) > 0) | size(is_tested).equals(0)
        with function.when(frame.thread.equals(0)):
            method = function.convert("trunc", function.select(is_own, OWN, SHARED), I32)
            function.store(method, frame.scratch)
        return frame.built(sizes.if_nonempty(chosen, volume(kernel.axes)), scratch=CHOICE_BYTES)

    def test(self, request: Request, is_tested: Size) -> Built:
        """It runs as a pass of the `SHARED` method, and revokes that if any index differs."""
        frame, count = Frame(request, is_pass=True), volume(self._original.axes)
        function, span = frame.function, frame.threads * _LOADS
        pieces = sizes.ceil_divide(count, span)
        with frame.pieces(pieces) as piece:
            places = [piece * span + frame.thread + x for x in range(0, span, frame.threads)]
            last = frame.scope.size(count - 1)
            tests = [self._differs(frame, function.minimum(x, last)) for x in places]
            with function.when(functools.reduce(operator.or_, tests)):
                function.store(function.constant(I32, OWN), frame.scratch + -CHOICE_BYTES)
        return frame.built(pieces * is_tested)

    def _differs(self, frame: Frame, position: Value) -> Value:
        """Whether an index at this position differs from that of the first row."""
        kernel, last = self._original, self._original.rows[-1]
        positions = Positions(in_memory_order(kernel, kernel.rows, kernel.steps))
        point = positions.point_at(frame.scope, frame.function.low_word(position))
        to_the_first: dict[Leaf, Size] = {last: 0, positions.index: positions.index - last}
        tests = (
            point.value(load).differs_from(point.value(substitute(load, to_the_first)))
            for load in map(positions.flattened, self._firsts)
        )
        return functools.reduce(operator.or_, tests)
