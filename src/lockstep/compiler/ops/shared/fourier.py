"""The discrete Fourier transform, as products with small matrices of roots of unity.

Signals are tensors `[rows, samples, parts]`, with one part if real and two if complex.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.interpreter import fold_constant
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.branching import branch
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.contents import is_static
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.dtypes import DType

_LONGEST_DIRECT = 512
_ALWAYS_DIRECT, _TABLE_PER_SAMPLE = 32, 4


@dataclass(frozen=True)
class Complex:
    real: Expr
    imag: Expr

    @staticmethod
    def load(signal: Tensor, row: Size, index: Size) -> Complex:
        """A sample of a signal, which is zero beyond its end."""
        inside = ex.less(index, signal.shape[1])
        real, imag = (inside & ex.less(part, signal.shape[2]) for part in (0, 1))
        return Complex(
            ex.load(signal, (row, index, 0), real), ex.load(signal, (row, index, 1), imag)
        )

    @staticmethod
    def root(power: Size, order: Size, dtype: DType) -> Complex:
        """`exp(-2 pi i power / order)`. The angle is reduced in integers, which loses nothing."""
        angle = ex.scalar(power % order, DType.FLOAT64) / order * -math.tau
        return Complex(*[ex.cast(ex.apply(name, angle), dtype) for name in ("cos", "sin")])

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def part(self, which: Size) -> Expr:
        return ex.select(ex.equal(which, 0), self.real, self.imag)


def complex_map(b: Builder, dtype: DType, shape: Shape, body: Callable[..., Complex]) -> Tensor:
    return b.map(dtype, (*shape, 2), lambda *at: body(*at[:-1]).part(at[-1]))


def fourier_transform(b: Builder, signal: Tensor, length: Size, bins: Size) -> Tensor:
    """The first `bins` frequencies of a signal cut or padded to `length`, as wide floats."""
    if not isinstance(length, int):
        return _of_any_length(b, signal, length, bins)
    most = min(math.isqrt(length), _LONGEST_DIRECT)
    factor = max(n for n in range(1, most + 1) if length % n == 0)
    if length * sizes.high(signal.shape[2]) <= _LONGEST_DIRECT:
        return _direct(b, signal, length, bins)
    if factor > 1:
        return _factored(b, signal, (factor, length // factor), bins, fourier_transform)
    return (_direct if length <= _LONGEST_DIRECT else _chirp)(b, signal, length, bins)


def _of_any_length(b: Builder, signal: Tensor, length: Size, bins: Size) -> Tensor:
    """The transform for a length that only a run knows.

    A run splits its length into three factors, and takes the chirp if one of them is large.
    """
    first = ex.to_size(_largest_divisor(b, length, power=3)[()])
    second = ex.to_size(_largest_divisor(b, length // first, power=2)[()])
    symbols = tuple(b.symbol(low=1, role="f") for _ in range(3))
    found = b.vector([first, second, length // first // second])
    b.emit(prim.ReadBack((), frozenset(), found, symbols))
    outer, middle, inner = symbols

    def rest(b: Builder, signal: Tensor, length: Size, bins: Size) -> Tensor:
        if length is outer:
            return _direct(b, signal, length, bins)
        return _factored(b, signal, (middle, inner), bins, _direct)

    # The table for the last factor must not cost more than the three transforms of a chirp.
    is_smooth = ex.at_most(inner, _LONGEST_DIRECT)
    is_smooth &= ex.at_most(inner, _TABLE_PER_SAMPLE * outer * middle + _ALWAYS_DIRECT)
    (result,) = branch(
        b,
        b.map(DType.BOOL, (), lambda: is_smooth),
        lambda: [_factored(b, signal, (outer, middle * inner), bins, rest)],
        lambda: [views.converted(b, _chirp(b, signal, length, bins), signal.dtype.computed)],
    )
    return result


def _largest_divisor(b: Builder, number: Size, power: int) -> Tensor:
    """The largest divisor up to `_LONGEST_DIRECT` of which this power is at most the number."""

    def candidate(_: Shape, over: Shape) -> Expr:
        divisor = over[0] + 1
        fits = ex.equal(number % divisor, 0) & ex.at_most(sizes.product([divisor] * power), number)
        return ex.select(fits, divisor, 1)

    return b.reduce("max", DType.INT64, (), [_LONGEST_DIRECT], candidate)


def _table(
    b: Builder, dtype: DType, shape: Shape, order: Size, body: Callable[..., Complex]
) -> Tensor:
    """A `complex_map` of roots of unity, computed while compiling if their `order` is known."""
    shape = (*shape, 2)
    at = sizes.loop_indices(shape)
    table = prim.Map(b.tensor(dtype, shape), body(*at[:-1]).part(at[-1]))
    return (
        b.constant(fold_constant(table), dtype) if is_static((*shape, order)) else b.compute(table)
    )


def _direct(b: Builder, signal: Tensor, length: Size, bins: Size) -> Tensor:
    (rows, _, parts), dtype = signal.shape, signal.dtype.computed

    def factor(index: Size, part: Size, frequency: Size) -> Complex:
        # An imaginary part is a quarter turn ahead.
        return Complex.root(4 * index * frequency - part * length, 4 * length, dtype)

    def sample(*at: Size) -> Expr:
        return ex.load(signal, at, ex.less(at[1], signal.shape[1]))

    samples = views.reshape(b, b.map(dtype, (rows, length, parts), sample), (rows, length * parts))
    roots = _table(b, dtype, (length, parts, bins), length, factor)
    sums = matrix_product(b, samples, views.reshape(b, roots, (length * parts, bins * 2)))
    return views.reshape(b, sums, (rows, bins, 2))


def _factored(
    b: Builder,
    signal: Tensor,
    factors: tuple[Size, Size],
    bins: Size,
    transform: Callable[[Builder, Tensor, Size, Size], Tensor],
) -> Tensor:
    """Cooley and Tukey's step: transforms of every `inner`-th sample, then across those."""
    (rows, _, parts), (outer, inner), dtype = signal.shape, factors, signal.dtype.computed

    def strided(row: Size, offset: Size, step: Size, part: Size) -> Expr:
        index = step * inner + offset
        return ex.load(signal, (row, index, part), ex.less(index, signal.shape[1]))

    columns = b.map(dtype, (rows, inner, outer, parts), strided)
    first = transform(b, views.reshape(b, columns, (rows * inner, outer, parts)), outer, outer)
    length = outer * inner
    twiddles = _table(b, dtype, factors, length, lambda k, n: Complex.root(k * n, length, dtype))

    def twiddled(row: Size, low: Size, offset: Size) -> Complex:
        return Complex.load(first, row * inner + offset, low) * Complex.load(twiddles, low, offset)

    across = complex_map(b, dtype, (rows, outer, inner), twiddled)
    highs = sizes.ceil_divide(bins, outer)
    second = transform(b, views.reshape(b, across, (rows * outer, inner, 2)), inner, highs)
    second = views.converted(b, second, dtype)
    return b.map(
        dtype,
        (rows, bins, 2),
        lambda row, k, part: second[row * outer + k % outer, k // outer, part],
    )


def _chirp(b: Builder, signal: Tensor, length: Size, bins: Size) -> Tensor:
    """Bluestein's algorithm, for a length that is prime or not known.

    The transform becomes a circular convolution with a chirp, whose length is free to be a square.
    Three transforms add up their errors, so they are done in float64.
    """
    rows, wide = signal.shape[0], DType.FLOAT64
    root = ex.to_size(ex.apply("ceil", ex.apply("sqrt", ex.scalar(2 * length, wide))))
    side = sizes.clamp(root, 1, math.isqrt(sizes.LARGEST_EXTENT))
    period = side * side
    chirp = _table(b, wide, (1, length), length, lambda _, n: Complex.root(n * n, 2 * length, wide))
    samples = views.converted(b, signal, wide)

    def modulated(row: Size, index: Size) -> Complex:
        return Complex.load(samples, row, index) * Complex.load(chirp, 0, index)

    def response(row: Size, index: Size) -> Complex:
        return Complex.load(chirp, 0, sizes.minimum(index, period - index)).conjugate()

    def spectrum(shape: Shape, body: Callable[..., Complex], count: Size) -> Tensor:
        return _factored(b, complex_map(b, wide, shape, body), (side, side), count, _direct)

    left, right = (
        spectrum((rows, length), modulated, period),
        spectrum((1, period), response, period),
    )

    def product(row: Size, index: Size) -> Complex:
        return (Complex.load(left, row, index) * Complex.load(right, 0, index)).conjugate()

    convolved = spectrum((rows, period), product, bins)

    def demodulated(row: Size, index: Size, part: Size) -> Expr:
        value = Complex.load(convolved, row, index).conjugate() * Complex.load(chirp, 0, index)
        return value.part(part) / period

    return b.map(wide, (rows, bins, 2), demodulated)
