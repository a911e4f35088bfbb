"""Linear attention. A team of threads keeps one column of a head's state in its registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from lockstep.compiler.codegen.built import Built
from lockstep.compiler.codegen.cuda.frame import Frame
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.folds import at_position
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.schedule.kernels import RecurrenceKernel, volume

_THREADS, _ROWS_OF_A_THREAD = 128, 8


def build_recurrence(request: Request, kernel: RecurrenceKernel) -> Built:
    return _Recurrence(Frame(request, _THREADS), kernel).build()


class _Recurrence:
    def __init__(self, frame: Frame, kernel: RecurrenceKernel) -> None:
        self._frame, self._function, self._kernel = frame, frame.function, kernel
        self._depth = sizes.high(kernel.depth.extent)
        members = math.ceil(self._depth / _ROWS_OF_A_THREAD)
        self._team = min(1 << (members - 1).bit_length(), WARP)
        self._member = frame.thread & (self._team - 1)
        self._rows = [self._member + first for first in range(0, self._depth, self._team)]

    def build(self) -> Built:
        frame, function, kernel = self._frame, self._function, self._kernel
        axes, teams = (*kernel.heads, kernel.column), _THREADS // self._team
        blocks, count = sizes.ceil_divide(volume(axes), teams), sizes.high(kernel.reader.extent)
        with frame.pieces(blocks) as block:
            # Teams past the end repeat the last column, as every thread has to take part.
            position, end = (
                block * teams + frame.thread // self._team,
                frame.scope.size(volume(axes)),
            )
            scope = at_position(frame.scope, axes, function.minimum(position, end - 1))
            state = list(map(function.variable, self._own(scope, kernel.value)))
            with function.loop(0, scope.size(kernel.token.extent)) as token:
                now = scope.at([(kernel.token, token)])
                queries = [
                    self._own(now.at([(kernel.reader, i)]), kernel.query) for i in range(count)
                ]
                after = self._advance(now, [x.get() for x in state])
                for variable, value in zip(state, after, strict=True):
                    variable.set(value)
                for reader, query in enumerate(queries):
                    result, row = self._dot(query, after), token * count + (self._depth + reader)
                    with function.when((position < end) & self._member.equals(0)):
                        scope.at([(kernel.row, row)]).store(kernel.target, result)
            for row, variable in zip(self._rows, state, strict=True):
                with function.when((position < end) & (row < self._depth)):
                    scope.at([(kernel.row, row)]).store(kernel.target, variable.get())
        return frame.built(blocks)

    def _own(self, scope: Renderer, element: Expr) -> list[Value]:
        """At this thread's rows. Those past the end repeat the last one."""
        rows = [self._function.minimum(row, self._depth - 1) for row in self._rows]
        scope.hoist(element)
        return [scope.at([(self._kernel.depth, row)]).value(element) for row in rows]

    def _dot(self, left: Sequence[Value], right: Sequence[Value]) -> Value:
        terms = [x * y for x, y in zip(left, right, strict=True)]
        terms[-1] = self._function.select(self._rows[-1] < self._depth, terms[-1], 0)
        total = functools.reduce(Value.__add__, terms)
        for bit in range(self._team.bit_length() - 1):
            total += self._frame.exchange(total, 1 << bit)
        return total

    def _advance(self, scope: Renderer, state: Sequence[Value]) -> list[Value]:
        kernel = self._kernel
        keys, update = self._own(scope, kernel.key), scope.value(kernel.update)
        decayed = [x * y for x, y in zip(state, self._own(scope, kernel.decay), strict=True)]
        if kernel.rate is not None:
            update = scope.value(kernel.rate) * (update - self._dot(keys, decayed))
        return [
            self._function.multiply_add(x, update, y) for x, y in zip(keys, decayed, strict=True)
        ]
