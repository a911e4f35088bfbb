"""Depthwise convolution and pooling, with a strip of pixels for each thread.

Neighbouring windows overlap, so the pixels of a strip share most of their loads.
"""

from __future__ import annotations

from lockstep.compiler.codegen.cuda.vectors import over_lanes
from lockstep.compiler.codegen.llvm.folds import loop_nest, running_fold
from lockstep.compiler.codegen.llvm.renderer import Renderer
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.traversal import substitute
from lockstep.compiler.schedule.kernels import LoopKernel, volume

PIXELS = 4
_MOST_TAPS, _WIDEST_WINDOW = 81, 9


def is_window(kernel: LoopKernel) -> bool:
    """Whether it has one short fold, which slides along the axis before the channels."""
    if len(kernel.folds) != 1 or len(kernel.rows) < 2 or kernel.inner or not kernel.across_rows:
        return False
    (fold,), pixel = kernel.folds, kernel.rows[-2]
    taps, last_tap = volume(fold.over), fold.over[-1]
    if not (isinstance(taps, int) and 0 < taps <= _MOST_TAPS):
        return False
    slides = any({pixel, last_tap} <= load.indices for load in kernel.reads())
    return slides and sizes.high(last_tap.extent) <= _WIDEST_WINDOW


class Strips:
    """For images of at least `PIXELS` in `width`. There is a strip at each point of the `axes`."""

    def __init__(self, kernel: LoopKernel, lane: Index) -> None:
        self._kernel, self._lane = kernel, lane
        *outer, self._pixel, channel = kernel.rows
        self.width = self._pixel.extent
        self._strip = Index("strip", sizes.ceil_divide(self.width, PIXELS))
        self.axes = (*outer, self._strip, channel)

    def emit(self, scope: Renderer) -> None:
        kernel, function, (fold,) = self._kernel, scope.function, self._kernel.folds
        # The last strip overlaps the one before it, and stores the same values again.
        start = Index("start", self.width - PIXELS + 1)
        first = function.minimum(scope.size(self._strip * PIXELS), scope.size(self.width - PIXELS))
        scope = over_lanes(scope.at([(start, first)]), self._lane)
        folds = [running_fold(scope, fold, scope.width_of(fold)) for _ in range(PIXELS)]
        *tap_rows, tap = fold.over
        with loop_nest(scope, tap_rows) as tap_row:
            for step in range(sizes.high(tap.extent)):
                for number, running in enumerate(folds):
                    body = substitute(fold.body, {self._pixel: start + number, tap: step})
                    running.include(tap_row, body)
        pixels = [scope.at([(self._pixel, first + i)]) for i in range(PIXELS)]
        for pixel, running in zip(pixels, folds, strict=True):
            pixel.define(fold, running.result())
            pixel.value(kernel.value)
        for pixel in pixels:
            pixel.store(kernel.target, pixel.value(kernel.value))
