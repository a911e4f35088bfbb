"""Separable interpolation: one weighted sum along each axis that is resized."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared import resampling
from lockstep.compiler.ops.shared.resampling import Ratio, ResizedAxis
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType

_Pixels = Callable[[Shape], Expr]

# An output reads at most so many pixels at once, as a bicubic one does.
_MOST_DIRECT_TAPS = 16


@dataclass(frozen=True)
class Filter:
    """An interpolation kernel, whose `weight(distance)` is zero from `radius` on."""

    radius: int
    weight: Callable[[Expr], Expr]
    antialias: bool = False
    exclude_outside: bool = False


@dataclass(frozen=True)
class _Pass:
    """The taps along the axis `number`. `weights` is `[tap, resized position]`."""

    number: int
    axis: ResizedAxis
    source: Callable[[Size, Size], Size]
    weights: Tensor

    def term(self, pixels: _Pixels, at: Shape, tap: Size) -> Expr:
        index = at[self.number]
        source = self.axis.clamped(self.source(index, tap))
        return pixels(replaced(at, self.number, source)) * self.weights[tap, index]

    def applied_to(self, pixels: _Pixels) -> _Pixels:
        taps = range(sizes.high(self.weights.shape[0]))
        return lambda at: resampling.sum_of(self.term(pixels, at, tap) for tap in taps)


def interpolate(
    b: Builder, x: Tensor, changed: Mapping[int, ResizedAxis], kernel: Filter
) -> Tensor:
    if not (x.dtype.is_float or x.dtype.is_integer):
        raise ex.TypeMismatch("only numbers can be interpolated")
    if not changed:
        return x
    wide = resampling.interpolation_type(x.dtype)
    passes = [_pass_along(b, number, axis, kernel, wide) for number, axis in changed.items()]
    apply = _with_wide_taps if kernel.antialias else _with_few_taps
    result = apply(b, x.shape, lambda at: ex.cast(x[at], wide), passes)

    def narrowed(*at: Size) -> Expr:
        return result[at] if x.dtype.is_float else ex.cast(ex.apply("rint", result[at]), x.dtype)

    return b.map(x.dtype, result.shape, narrowed)


def _step_of(axis: ResizedAxis) -> float | None:
    """The original pixels for each resized one, if that is known."""
    step = axis.step
    if (
        isinstance(step, Ratio)
        and isinstance(step.numerator, int)
        and isinstance(step.denominator, int)
    ):
        return step.numerator / max(step.denominator, 1)
    return None


def _with_few_taps(b: Builder, shape: Shape, pixels: _Pixels, passes: list[_Pass]) -> Tensor:
    """Applies passes from the innermost axis on, storing no line that the next one skips."""
    dtype, taps = passes[0].weights.dtype, sizes.high(passes[0].weights.shape[0])

    def stored(values: _Pixels) -> Tensor:
        return b.map(dtype, shape, lambda *at: values(at))

    reads = 1
    for current in reversed(passes):
        step = _step_of(current.axis)
        if reads > 1 and step is None:
            pixels, reads = _through_stored_lines(b, shape, pixels, current), taps
        else:
            if reads > 1 and not ((step or 0) > taps / 2 and reads * taps <= _MOST_DIRECT_TAPS):
                pixels, reads = stored(pixels).__getitem__, 1
            pixels, reads = current.applied_to(pixels), reads * taps
        shape = replaced(shape, current.number, current.axis.resized)
    return stored(pixels)


def _through_stored_lines(b: Builder, shape: Shape, pixels: _Pixels, along: _Pass) -> _Pixels:
    """A pass whose step only a run knows. It stores all lines, or one for each tap if fewer."""
    axis, number, taps = along.axis, along.number, sizes.high(along.weights.shape[0])
    skips = ex.less(taps * axis.resized, axis.original)
    count = sizes.minimum(axis.original, taps * axis.resized)

    def line(*at: Size) -> Expr:
        tapped = ex.scalar(along.source(at[number] // taps, at[number] % taps))
        source = ex.to_size(ex.select(skips, tapped, ex.scalar(at[number])))
        return pixels(replaced(at, number, axis.clamped(source)))

    lines = b.map(along.weights.dtype, replaced(shape, number, count), line)

    def term(at: Shape, tap: int) -> Expr:
        index = at[number]
        own, shared = ex.scalar(index * taps + tap), ex.scalar(along.source(index, tap))
        source = sizes.clamp(ex.to_size(ex.select(skips, own, shared)), 0, count - 1)
        return lines[replaced(at, number, source)] * along.weights[tap, index]

    return lambda at: resampling.sum_of(term(at, tap) for tap in range(taps))


def _with_wide_taps(b: Builder, shape: Shape, pixels: _Pixels, passes: list[_Pass]) -> Tensor:
    """Applies passes as reductions, with the slow innermost one where the image is smallest."""
    growing = [x for x in passes if (_step_of(x.axis) or 1) < 1]
    for current in [x for x in passes if x not in growing] + growing[::-1]:
        shape = replaced(shape, current.number, current.axis.resized)
        result = _summed(b, shape, pixels, current)
        pixels = result.__getitem__
    return result


def _summed(b: Builder, shape: Shape, pixels: _Pixels, along: _Pass) -> Tensor:
    dtype, taps = along.weights.dtype, along.weights.shape[:1]
    return b.reduce("add", dtype, shape, taps, lambda at, tap: along.term(pixels, at, tap[0]))


def _pass_along(b: Builder, number: int, axis: ResizedAxis, kernel: Filter, dtype: DType) -> _Pass:
    """A weighted sum of the `reach` pixels on either side of each position."""
    reach: Size = kernel.radius
    if kernel.antialias:
        reach = reach * sizes.clamp(axis.step.rounded("ceil"), 1, sizes.LARGEST_EXTENT)

    def source(index: Size, tap: Size) -> Size:
        return axis.interpolated_position(index, dtype).rounded("floor") + tap + 1 - reach

    def weight(tap: Size, index: Size) -> Expr:
        distance = axis.interpolated_position(index, dtype).fraction(dtype) - (tap + 1 - reach)
        if kernel.antialias:
            distance *= ex.apply("min", axis.scale.value(dtype), 1)
        counts = ex.within(source(index, tap), axis.original) if kernel.exclude_outside else ex.TRUE
        return ex.select(counts, kernel.weight(distance), 0)

    weights = b.map(dtype, (2 * reach, axis.resized), weight)
    if kernel.antialias or kernel.exclude_outside:
        weights = _normalized_columns(b, weights)
    return _Pass(number=number, axis=axis, source=source, weights=weights)


def _normalized_columns(b: Builder, weights: Tensor) -> Tensor:
    taps, columns = weights.shape
    totals = b.reduce("add", weights.dtype, [columns], [taps], lambda at, tap: weights[tap + at])

    def share(tap: Size, column: Size) -> Expr:
        return weights[tap, column] / ex.select(ex.equal(totals[column], 0), 1, totals[column])

    return b.map(weights.dtype, weights.shape, share)
