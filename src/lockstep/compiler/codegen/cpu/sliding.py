"""Sliding windows: how one is recognized in a fold, and how a block of neighbours shares loads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from lockstep.compiler.codegen.cpu.vectors import store_in_turns
from lockstep.compiler.codegen.llvm.builder import Value
from lockstep.compiler.codegen.llvm.folds import Running
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import cost_of, loads_in, postorder, replace
from lockstep.compiler.schedule.kernels import LoopKernel, volume

# One axis of the window is unrolled for each output of a block.
WIDEST_WINDOW = 52
_MOST_TAPS, _COSTLIEST_TERM = WIDEST_WINDOW**2, 8

Uses = Sequence[Sequence[tuple[int, int]]]
"""For each load along the unrolled axis, the outputs of the block and their taps that use it."""


@dataclass(frozen=True)
class Window:
    """A fold whose `term` has an accumulator in the place of its one load of a `pixel`.

    Where that load's guard fails, the accumulator is `padding`.
    """

    fold: ex.Fold
    pixel: ex.Load
    padding: Expr
    term: Expr


@dataclass(frozen=True)
class Slide:
    """A window's motion along one axis: it reads at `position * stride + tap * dilation`."""

    position: Index
    tap: Index
    stride: int
    dilation: int

    def reach(self, outputs: int) -> int:
        """The pixels that so many neighbouring windows span."""
        return (outputs - 1) * self.stride + (sizes.high(self.tap.extent) - 1) * self.dilation + 1


def window_moving_with(kernel: LoopKernel, position: Index) -> Window | None:
    """A kernel's one fold of a fixed length, if just one load in it depends on the position."""
    if len(kernel.folds) != 1 or kernel.inner:
        return None
    (fold,) = kernel.folds
    taps, moving = volume(fold.over), [x for x in loads_in(fold.body) if position in x.indices]
    if not isinstance(taps, int) or not 0 < taps <= _MOST_TAPS or len(moving) != 1:
        return None
    if any(isinstance(x, ex.Checked) or x.computed for x in postorder([fold.body])):
        return None
    window = _with_padding(fold, moving[0])
    return window if cost_of(window.term) <= _COSTLIEST_TERM else None


def slide_along(window: Window, position: Index, taps: Sequence[Index]) -> Slide | None:
    """The slide, if the pixel's address and guard see the position and a tap only as a sum.

    The stride or the dilation is then 1, the windows leave no gap, and the guard is an interval.
    """
    indices = [size for node in postorder([window.pixel]) for size in node.sizes]
    tests = [
        x for x in postorder([window.pixel.guard]) if not isinstance(x, ex.Const | ex.SizeValue)
    ]
    if not all(isinstance(x, ex.Apply) and x.name in ("and", "lt", "le") for x in tests):
        return None
    for tap in reversed(taps):
        steps = [[sizes.stride_along(x, axis) for axis in (position, tap)] for x in indices]
        of_position, of_tap = steps[-1]
        if of_position is None or of_tap is None or 0 in (of_position, of_tap):
            continue
        ratio = Fraction(sizes.content(of_position), sizes.content(of_tap))
        slide = Slide(position, tap, stride=ratio.numerator, dilation=ratio.denominator)
        is_sum = all(
            a is not None and b is not None and a * slide.dilation == b * slide.stride
            for a, b in steps
        )
        is_dense = slide.stride == 1 or (slide.dilation == 1 and slide.stride <= slide.reach(1))
        if is_sum and is_dense and sizes.high(tap.extent) <= WIDEST_WINDOW:
            return slide
    return None


def _with_padding(fold: ex.Fold, pixel: ex.Load) -> Window:
    element = ex.Accumulator(pixel.dtype)
    # Codes are padded with their zero point, before they are widened and multiplied.
    for node in postorder([fold.body]) if pixel.dtype.bits == 8 else [fold.body]:
        match node:
            case ex.Apply(name="select", operands=(inside, chosen, ex.Const() as padding)) if (
                inside is pixel.guard and chosen is pixel
            ):
                term = replace(fold.body, {node: element})
                if pixel not in postorder([term]):
                    return Window(fold, pixel, padding, term)
    return Window(fold, pixel, ex.const(0, pixel.dtype), replace(fold.body, {pixel: element}))


class BlockFold:
    """The folds of a block of outputs at neighbouring `positions`, with the axis `tap` unrolled.

    A pooling window is separable: each load has a fold of its own, which the outputs then share.
    """

    def __init__(
        self, scope: Renderer, window: Window, axes: tuple[Index, Index], uses: Uses, lanes: int
    ) -> None:
        self._window, (self._position, self._tap), self._uses = window, axes, uses
        self._outputs, fold = 1 + max(x for users in uses for x, _ in users), window.fold
        self._is_separable = window.term.indices.isdisjoint(axes)
        self._totals = [
            Running(scope, fold.operation, fold.dtype, volume(fold.over), lanes)
            for _ in range(len(uses) if self._is_separable else self._outputs)
        ]

    def include(
        self, scope: Renderer, positions: Sequence[Value], read: Callable[[int], Value]
    ) -> None:
        """One point of the fold's other loops, at which `read` gives a load by its number."""
        term, dtype = self._window.term, self._window.pixel.dtype
        taps = [scope.at([(self._tap, tap)]) for tap in range(sizes.high(self._tap.extent))]
        for number, users in enumerate(self._uses):
            pixel = read(number)
            if self._is_separable:
                self._totals[number].include(scope.given(pixel, dtype), term)
                continue
            for output, tap in users:
                taps[tap].hoist(term)
                at_output = taps[tap].at([(self._position, positions[output])])
                self._totals[output].include(at_output.given(pixel, dtype), term)

    def results(self) -> list[Value]:
        totals = [total.result() for total in self._totals]
        if not self._is_separable:
            return totals
        parts: list[list[Value]] = [[] for _ in range(self._outputs)]
        for total, users in zip(totals, self._uses, strict=True):
            for output, _ in users:
                parts[output].append(total)
        return [functools.reduce(self._totals[0].merge, values) for values in parts]


def store_block(
    scope: Renderer,
    kernel: LoopKernel,
    position: Index,
    span: tuple[Value, Value],
    results: Sequence[Value],
) -> None:
    """Stores the kernel's value over a span of positions, given its fold's result at each."""
    function, (fold,), (start, stop), vector = scope.function, kernel.folds, span, results[0].type
    spilled = function.stack(vector, len(results))
    for number, result in enumerate(results):
        function.store(result, spilled, number * vector.lanes)
    value = replace(kernel.value, {fold: ex.Accumulator(fold.dtype)})
    scope.hoist(value)

    def output_at(number: Value) -> Renderer:
        result = function.load(vector, spilled, number * vector.lanes)
        return scope.at([(position, start + number)]).given(result, fold.dtype)

    registers = 1 if scope.tail is None else None
    store_in_turns(scope, kernel.target, value, stop - start, output_at, registers)
