"""Brings the single row of a product into shared memory, and computes its norm on the way."""

from __future__ import annotations

import functools
from collections.abc import Collection

from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.matvec.pairs import PAIR, paired_positions
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.codegen.llvm.builder import FLOAT, HALF, I8, I32, Value
from lockstep.compiler.codegen.llvm.renderer import Lanes, Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import postorder
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.cuda.matvec import run_of, staged_run_bytes
from lockstep.compiler.schedule.kernels import MatVecKernel
from lockstep.program.abi import VECTOR_BYTES

_HALVES_IN_A_VECTOR, _WORDS_IN_A_VECTOR = VECTOR_BYTES // 2, VECTOR_BYTES // 4


def plain_loads(root: Expr) -> list[ex.Load]:
    """Those outside its folds that need no other value, and so can start first."""
    nodes = postorder([root], stop=lambda node: isinstance(node, ex.Fold))
    return [x for x in nodes if isinstance(x, ex.Load) and x.guard is ex.TRUE and not x.computed]


class StagedRow:
    """The row in runs, each in the order in which its weights decode. A run of zeros follows."""

    def __init__(self, frame: Frame, kernel: MatVecKernel, scope: Renderer) -> None:
        self._frame, self._function, self._scope = frame, frame.function, scope
        self._element = legalize(kernel.left.element) if kernel.norm is None else kernel.norm
        format, self._depth = kernel.streamed.format, sizes.high(kernel.depth.extent)
        self._run, self._run_bytes = run_of(format), staged_run_bytes(format)
        self._order = list(range(_HALVES_IN_A_VECTOR))
        if isinstance(format, BlockFormat):
            pairs = paired_positions(format, max(format.codes_in_a_word, _HALVES_IN_A_VECTOR))
            self._order = [position for pair in pairs for position in pair]
        self._lanes, self.zeros = len(self._order), self._depth // self._run
        self._memory = frame.shared(I8, (self.zeros + 1) * self._run_bytes)
        steps = range(0, self._depth, frame.threads * self._lanes)
        self._wanted = [frame.thread * self._lanes + step for step in steps]
        self._vectors = self._across(kernel.depth)

    def _start(self, wanted: Value) -> Value:
        """Past the end, a thread repeats the last vector."""
        if self._depth % (self._frame.threads * self._lanes) == 0:
            return wanted
        return self._function.minimum(wanted, self._depth - self._lanes)

    def _across(self, axis: Index) -> list[Renderer]:
        return [self._scope.across(Lanes(axis, self._start(x), self._lanes)) for x in self._wanted]

    def load_ahead(self, tensors: Collection[Tensor]) -> None:
        """Starts the loads from these tensors."""
        for load in plain_loads(self._element):
            for vector in self._vectors if load.tensor in tensors else ():
                vector.value(load)

    def fill(self) -> None:
        frame, function = self._frame, self._function
        self.load_ahead(self._scope.buffers)
        for fold in (x for x in postorder([self._element]) if isinstance(x, ex.Fold)):
            total = self._sum(fold)
            for scope in (self._scope, *self._vectors):
                scope.define(fold, total)
        for wanted, vector in zip(self._wanted, self._vectors, strict=True):
            halves = function.convert("fptrunc", vector.vector(self._element), HALF)
            start = self._start(wanted)
            place = self._memory + (start // self._run * self._run_bytes + start % self._run * 2)
            ordered = function.shuffle(halves, halves, self._order)
            function.store(ordered, place, aligned=_HALVES_IN_A_VECTOR)
        with function.when(frame.thread < self._run):
            zeros = function.offset(self._memory, I8, self.zeros * self._run_bytes)
            function.store(function.constant(HALF, 0), zeros, frame.thread)
        frame.barrier()

    def _sum(self, fold: ex.Fold) -> Value:
        """All threads of all blocks add in one order, and so agree."""
        frame, function, warps = self._frame, self._function, self._frame.threads // WARP
        total = function.constant(FLOAT, 0)
        for wanted, vector in zip(self._wanted, self._across(fold.over[0]), strict=True):
            terms = function.reduce_lanes(vector.vector(fold.body), Value.__add__)
            total += function.select(wanted < self._depth, terms, 0)
        for bit in range(WARP.bit_length() - 1):
            total += frame.exchange(total, 1 << bit)
        shared = frame.shared(FLOAT, warps)
        with function.when((frame.thread & WARP - 1).equals(0)):
            function.store(total, shared, frame.thread // WARP)
        frame.barrier()
        return functools.reduce(
            Value.__add__, [function.load(FLOAT, shared, x) for x in range(warps)]
        )

    def pairs(self, run: Value) -> list[Value]:
        """The activations of the run with this number."""
        function, type = self._function, I32.times(self._run // 2)
        words = function.load(
            type, self._memory + run * self._run_bytes, aligned=_WORDS_IN_A_VECTOR
        )
        return [function.reinterpret(word, PAIR) for word in function.scalars(words)]
