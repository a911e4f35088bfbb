"""Signal processing: Fourier transforms and the mel filter bank."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.fourier import Complex, complex_map, fourier_transform
from lockstep.compiler.ops.shared.requirements import require_shape
from lockstep.dtypes import DType


def _count(b: Builder, tensor: Tensor | None, default: Size, name: str, least: int = 1) -> Size:
    """A scalar input that decides an extent."""
    if tensor is not None:
        b.single_value(tensor, name)
    count = default if tensor is None else b.sizes(tensor)[0]
    b.require(ex.at_most(least, count), f"{name} must be at least {least}, but is {{}}", count)
    return sizes.maximum(count, least)


def _parts(b: Builder, signal: Tensor) -> int:
    """1 for a real signal, 2 for a complex one."""
    parts = b.fixed(signal.shape[-1]) if signal.rank >= 2 else 0
    if parts not in (1, 2) or not signal.dtype.is_float:
        raise ex.TypeMismatch("a signal holds floats, in a last axis of length 1 or 2")
    return parts


@operator("DFT", since=17)
def dft_along_attribute(
    b: Builder,
    signal: Tensor,
    dft_length: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    parts, axis = _parts(b, signal), b.axis(axis, signal.rank)
    if axis == signal.rank - 1:
        raise b.invalid("the last axis holds real and imaginary parts, and cannot be transformed")
    given = signal.shape[axis]
    length = _count(b, dft_length, 2 * (given - 1) if inverse and onesided else given, "dft_length")
    order = [*(other for other in range(signal.rank - 1) if other != axis), axis, signal.rank - 1]
    rows = views.transpose(b, signal, order)
    leading = rows.shape[:-2]
    rows = views.reshape(b, rows, (sizes.product(leading), given, parts))
    if inverse:
        result = _inverse_transform(b, rows, length, bool(onesided))
    else:
        result = fourier_transform(b, rows, length, length // 2 + 1 if onesided else length)
    result = views.reshape(b, views.converted(b, result, signal.dtype), leading + result.shape[1:])
    return views.transpose(b, result, [order.index(other) for other in range(signal.rank)])


@operator("DFT", since=20)
def dft(
    b: Builder,
    signal: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    if axis is not None:
        b.single_value(axis, "axis")
    number = -2 if axis is None else b.integers(axis)[0]
    return dft_along_attribute(
        b, signal, dft_length, axis=number, inverse=inverse, onesided=onesided
    )


def _inverse_transform(b: Builder, spectrum: Tensor, length: Size, onesided: bool) -> Tensor:
    """The conjugate of the transform of the conjugate. Half a spectrum gives a real signal."""

    def conjugate(row: Size, index: Size) -> Complex:
        if not onesided:
            return Complex.load(spectrum, row, index).conjugate()
        value = Complex.load(spectrum, row, sizes.minimum(index, length - index))
        return Complex(value.real, ex.select(ex.less(length, 2 * index), value.imag, -value.imag))

    rows = spectrum.shape[0]
    conjugates = complex_map(b, spectrum.dtype.computed, (rows, length), conjugate)
    sums = fourier_transform(b, conjugates, length, length)

    def scaled(row: Size, index: Size, part: Size) -> Expr:
        value = sums[row, index, part] / length
        return ex.select(ex.equal(part, 0), value, -value)

    return b.map(sums.dtype, (rows, length, 1 if onesided else 2), scaled)


@operator("STFT")
def stft(
    b: Builder,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if signal.rank == 2:  # Exporters leave out the last axis of a real signal.
        signal = views.reshape(b, signal, (*signal.shape, 1))
    if signal.rank != 3:
        raise ex.TypeMismatch("the signal must have rank 3")
    (batch, samples, _), parts = signal.shape, _parts(b, signal)
    step = _count(b, frame_step, 1, "frame_step")
    length = _count(b, frame_length, samples if window is None else window.size, "frame_length")
    require_shape(b, window, (length,), "the window")
    problem = "a frame of {} samples does not fit into a signal of {}"
    b.require(ex.at_most(length, samples), problem, length, samples)
    frames = (samples - length) // step + 1

    def framed(n: Size, frame: Size, index: Size, part: Size) -> Expr:
        sample = signal[n, frame * step + index, part]
        return sample if window is None else sample * window[index]

    rows = b.map(signal.dtype.computed, (batch, frames, length, parts), framed)
    rows = views.reshape(b, rows, (batch * frames, length, parts))
    spectra = fourier_transform(b, rows, length, length // 2 + 1 if onesided else length)
    shape: Shape = (batch, frames, *spectra.shape[1:])
    return views.reshape(b, views.converted(b, spectra, signal.dtype), shape)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    b: Builder,
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners lie on whole frequency bins, evenly spaced on the mel scale."""
    numeric = [dtype.value for dtype in DType if dtype.is_float or dtype.is_integer]
    require_choice(b, "output_datatype", output_datatype, numeric)
    dtype, wide = DType(output_datatype), DType.FLOAT64
    filters = _count(b, num_mel_bins, 0, "num_mel_bins", least=0)
    length = _count(b, dft_length, 0, "dft_length")
    rate = ex.cast(b.single_value(sample_rate, "sample_rate"), wide)

    def mel(edge: Tensor) -> Expr:
        """Without the scale's constant factor, which cancels out."""
        hertz = ex.cast(b.single_value(edge, "an edge"), wide)
        frequency = ex.apply("floor", hertz * (length + 1) / rate)
        is_bad = ~((frequency >= 0) & (frequency <= (length + 1) // 2))
        problem = "an edge does not lie between 0 and half the sample rate"
        return ex.apply("log1p", b.checked_value(hertz, is_bad, problem) / 700)

    lowest, highest = mel(lower_edge_hertz), mel(upper_edge_hertz)

    def corner(index: Size) -> Expr:
        hertz = 700 * ex.apply("expm1", lowest + (highest - lowest) / (filters + 2) * index)
        return ex.apply("floor", hertz * (length + 1) / rate)

    corners = b.map(wide, [filters + 2], corner)

    def weight(frequency: Size, index: Size) -> Expr:
        left, centre, right = (corners[index + step] for step in range(3))
        foot = ex.select(centre > frequency, left, right)
        slope = ex.apply("max", (frequency - foot) / (centre - foot), 0)
        slope = ex.select(ex.equal(centre, foot), 0, slope)
        return ex.cast(ex.select(ex.equal(centre, frequency), 1, slope), dtype)

    return b.map(dtype, (length // 2 + 1, filters), weight)
