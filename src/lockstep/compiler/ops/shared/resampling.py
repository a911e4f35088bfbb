"""Where the pixels of a resized axis lie in the original one, and filters to interpolate with."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Size
from lockstep.dtypes import DType

TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@dataclass(frozen=True)
class Ratio:
    """An exact rational number, so that no tie is decided by rounding error."""

    numerator: Size
    denominator: Size

    @staticmethod
    def reduced(numerator: Size, denominator: Size) -> Ratio:
        """A ratio, in lowest terms if it is a constant, as `2 * height / height` is."""
        above, below = sizes.content(numerator), sizes.content(denominator)
        if above and below and numerator * below == denominator * above:
            common = math.gcd(above, below)
            return Ratio(above // common, below // common)
        return Ratio(numerator, denominator)

    def rounded(self, rounding: str) -> Size:
        numerator, denominator = self.numerator, self.denominator
        if rounding.startswith("round"):
            tie_down = rounding == "round_prefer_floor"
            return (2 * numerator + denominator - int(tie_down)) // (2 * denominator)
        return (numerator + (denominator - 1 if rounding == "ceil" else 0)) // denominator

    def value(self, dtype: DType) -> Expr:
        return ex.scalar(self.numerator, dtype) / sizes.maximum(self.denominator, 1)

    def fraction(self, dtype: DType) -> Expr:
        return Ratio(self.numerator % self.denominator, self.denominator).value(dtype)


@dataclass(frozen=True)
class Real:
    """A number that is known only as a float. It has the methods of `Ratio`."""

    number: Expr

    def rounded(self, rounding: str) -> Size:
        number = self.number
        if rounding.startswith("round"):
            tie_down = rounding == "round_prefer_floor"
            number, rounding = (number - 0.5, "ceil") if tie_down else (number + 0.5, "floor")
        whole = ex.to_size(ex.apply(rounding, number))
        return sizes.clamp(whole, -sizes.LARGEST_EXTENT, sizes.LARGEST_EXTENT)

    def value(self, dtype: DType) -> Expr:
        return ex.cast(self.number, dtype)

    def fraction(self, dtype: DType) -> Expr:
        return ex.cast(self.number - ex.apply("floor", self.number), dtype)


@dataclass(frozen=True)
class ResizedAxis:
    """An axis that goes from `original` to `resized` pixels. `crop` is in fractions of it."""

    original: Size
    resized: Size
    scale: Ratio | Real
    transform: str
    crop: tuple[Expr, Expr] | None = None

    @property
    def is_unchanged(self) -> bool:
        exact = isinstance(self.scale, Ratio) and self.scale.numerator == self.scale.denominator
        return exact and self.crop is None

    @property
    def step(self) -> Ratio | Real:
        """The distance between two resized pixels, in original ones."""
        if isinstance(self.scale, Ratio):
            return Ratio(self.scale.denominator, self.scale.numerator)
        return Real(1 / self.scale.number)

    def position(self, index: Size) -> Ratio | Real:
        """Where the resized pixel `index` lies."""
        if self.crop is not None:
            return Real(self._cropped_position(index, *self.crop))
        if self.transform == "align_corners":
            return Ratio(index * (self.original - 1), sizes.maximum(self.resized - 1, 1))
        if isinstance(self.scale, Ratio):
            return Ratio(*self._quotient(index, self.scale.numerator, self.scale.denominator))
        numerator, denominator = self._quotient(index, self.scale.value(DType.FLOAT64), 1)
        # Rounding to the scale's own precision keeps a scale of one third on every third pixel.
        return Real(ex.cast(numerator / denominator, DType.FLOAT32))

    def interpolated_position(self, index: Size, dtype: DType) -> Ratio | Real:
        """Like `position`, for weights of the type `dtype`.

        Frameworks compute positions in float32, which is off by 1e-5 pixels at pixel 200. Models
        are trained and checked with that error, and deep ones amplify it, so it is reproduced.
        """
        if dtype is not DType.FLOAT32 or self.crop is not None or self._is_exact_in_floats:
            return self.position(index)
        return Real(self._float32_position(ex.scalar(index, dtype)))

    @property
    def _is_exact_in_floats(self) -> bool:
        if self.transform == "align_corners" or isinstance(self.scale, Real):
            return False
        terms = self.scale.numerator, self.scale.denominator
        return all(isinstance(term, int) and term.bit_count() == 1 for term in terms)

    def _float32_position(self, index: Expr) -> Expr:
        """A pixel's position in float32, in onnxruntime's order of operations."""
        if self.transform == "align_corners":
            return index * (self.original - 1) / sizes.maximum(self.resized - 1, 1)
        scale = self.scale.value(DType.FLOAT32)
        if self.transform == "asymmetric":
            return index / scale
        if self.transform == "half_pixel_symmetric":
            original = ex.scalar(self.original, DType.FLOAT32)
            offset = original / 2 * (1 - self.resized / (scale * original))
            offset, index, scale = (ex.cast(x, DType.FLOAT64) for x in (offset, index, scale))
            return ex.cast(offset + (index + 0.5) / scale - 0.5, DType.FLOAT32)
        centre = (index + 0.5) / scale
        if self.transform == "tf_half_pixel_for_nn":
            return centre
        if self.transform == "pytorch_half_pixel":
            return ex.select(ex.less(1, self.resized), centre - 0.5, 0)
        return centre - 0.5

    def covers(self, index: Size) -> Expr:
        """Whether the pixel lies within the original. Only a crop can reach outside."""
        if self.crop is None:
            return ex.TRUE
        position = self._cropped_position(index, *self.crop)
        return (position >= 0) & (position <= self.original - 1)

    def clamped(self, index: Size) -> Size:
        return sizes.clamp(index, 0, self.original - 1)

    def _quotient(self, index: Size, above: Any, below: Size) -> tuple[Any, Any]:
        """The position's numerator and denominator, at the scale `above / below`."""
        if self.transform == "asymmetric":
            return index * below, above
        centre = (2 * index + 1) * below
        if self.transform == "tf_half_pixel_for_nn":
            return centre, 2 * above
        numerator = centre - above
        if self.transform == "half_pixel_symmetric":
            numerator = numerator + (above * self.original - self.resized * below)
        if self.transform == "pytorch_half_pixel":
            numerator = numerator * sizes.clamp(self.resized - 1, 0, 1)
        return numerator, 2 * above

    def _cropped_position(self, index: Size, start: Expr, end: Expr) -> Expr:
        last = self.original - 1
        along = (end - start) * index * last / sizes.maximum(self.resized - 1, 1)
        return ex.select(ex.less(1, self.resized), start * last + along, (start + end) * 0.5 * last)


def interpolation_type(dtype: DType) -> DType:
    """The narrowest computed float type that holds pixels of type `dtype`."""
    if dtype.is_float:
        return dtype.computed
    return DType.FLOAT64 if dtype.bits > 16 else DType.FLOAT32


def linear_filter(distance: Expr) -> Expr:
    return ex.apply("max", 1 - abs(distance), 0)


def cubic_filter(distance: Expr, sharpness: float = -0.75) -> Expr:
    """Keys's cubic convolution kernel, whose parameter `a` is `sharpness`."""
    d = abs(distance)
    near = ((sharpness + 2) * d - (sharpness + 3)) * d * d + 1
    far = sharpness * (d - 1) * (d - 2) * (d - 2)
    return ex.select(d <= 1, near, ex.select(d < 2, far, 0))


def sum_of(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__add__, terms)
