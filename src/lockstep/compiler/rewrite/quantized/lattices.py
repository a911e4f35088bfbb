"""Finds the codes and the scale of each output channel in weights that lowering has dequantized.

The values tell, whichever constant nodes have transposed, reshaped or split them on the way.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lockstep.dtypes import Array, DType

# Of a byte less its zero point.
_LARGEST_CODE = 255
# Four float32 roundings: of a weight, of its channel's largest, of the step and of their quotient.
_TOLERANCE = np.float32(2.0**-22)
_SAMPLED_WEIGHTS = 16
_SMALLEST_PEAK = 2.0**-100
# So many weights are tested at a time, which keeps NumPy's temporaries in the cache.
_STRETCH = 1 << 16
# One for each mantissa.
_LARGEST_E4M3 = (448, 416, 384, 352, 320, 288, 256, 240)
# The bits of a float32's mantissa that E4M3 lacks, and the last places that four roundings add.
_DROPPED_BITS, _E4M3_SLACK = 20, 4


@dataclass(frozen=True)
class Lattice:
    """Each row of the weights is its `codes` times its float64 entry in `scales`."""

    codes: Array
    scales: Array


def lattice_of(rows: Array) -> Lattice | None:
    """Each row takes the coarsest scale that fits it, so one that is a power of two stays one."""
    if rows.size == 0 or rows.dtype != np.float32:
        return None
    lattice = Lattice(np.zeros_like(rows, np.int16), np.zeros(len(rows)))
    peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    if not np.isfinite(peaks).all() or np.any((peaks > 0) & (peaks < _SMALLEST_PEAK)):
        return None
    pending = np.flatnonzero(peaks)
    while len(pending):
        if (levels := _fewest_levels(rows[pending[0]], peaks[pending[0]])) is None:
            return None
        # Most rows that have other levels show it in their first weights.
        steps = peaks[pending, None] / np.float32(levels)
        likely = pending[_fit(rows[pending, :_SAMPLED_WEIGHTS], steps)[1]]
        for part in np.array_split(likely, min(len(likely), 1 + rows.size // _STRETCH)):
            codes, fits = _fit(rows[part], peaks[part, None] / np.float32(levels))
            found, whole = part[fits], codes[fits].astype(np.int16)
            factors = _divide_by_common_factors(whole)
            lattice.codes[found] = whole
            lattice.scales[found] = peaks[found].astype(np.float64) / (levels // factors)
        pending = pending[lattice.scales[pending] == 0]
    return lattice


def e4m3_lattice_of(rows: Array) -> Lattice | None:
    """A code times a power of two is a code, so each row's peak is taken for one of the largest.

    The one with the peak's own mantissa comes first, so a scale that is a power of two stays one.
    """
    if rows.dtype != np.float32:
        return None
    peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    if not np.isfinite(peaks).all() or np.any((peaks > 0) & (peaks < _SMALLEST_PEAK)):
        return None
    rows, bits, scales = np.ascontiguousarray(rows), np.zeros(rows.shape, np.uint8), peaks * 0.0
    mantissas = np.frexp(peaks)[0]
    own = [(x, mantissas == np.frexp(x)[0]) for x in _LARGEST_E4M3]
    for largest, is_tried in (*own, *((x, peaks > 0) for x in _LARGEST_E4M3)):
        pending = np.flatnonzero(is_tried & (scales == 0))
        for part in np.array_split(pending, 1 + len(pending) * rows.shape[1] // _STRETCH):
            steps = peaks[part] / np.float32(largest)
            bits[part], fits = _fit_e4m3(rows[part] / steps[:, None])
            scales[part[fits]] = steps[fits]
    codes = bits.view(DType.FLOAT8_E4M3FN.numpy)
    return Lattice(codes, scales.astype(np.float64)) if scales[peaks > 0].all() else None


def _fit_e4m3(quotients: Array) -> tuple[Array, Array]:
    """The bits of the nearest codes, and whether they are all exact in a row.

    A float32 that is so much smaller has the exponent's field of E4M3, also if it is subnormal.
    """
    words = (quotients * np.float32(2.0**-120)).view(np.uint32) + np.uint32(_E4M3_SLACK)
    fits = (words & np.uint32((1 << _DROPPED_BITS) - 1) <= 2 * _E4M3_SLACK).all(axis=1)
    return (words >> 24 & 0x80 | words >> _DROPPED_BITS & 0x7F).astype(np.uint8), np.asarray(fits)


def _divide_by_common_factors(codes: Array) -> Array:
    """In place. Returns each row's factor, which its first codes mostly show to be 1."""
    factors: Array = np.gcd.reduce(codes[:, :_SAMPLED_WEIGHTS], axis=1)
    unsettled = factors != 1
    factors[unsettled] = np.gcd.reduce(codes[unsettled], axis=1)
    codes[unsettled] //= factors[unsettled, None]
    return factors


def _fewest_levels(row: Array, peak: Array) -> int | None:
    """The code of the row's largest weight."""
    steps = peak / np.arange(1, _LARGEST_CODE + 1, dtype=np.float32)[:, None]
    likely = np.flatnonzero(_fit(row[:_SAMPLED_WEIGHTS], steps)[1])
    return next((int(x) + 1 for x in likely if _fit(row, steps[x])[1]), None)


def _fit(rows: Array, steps: Array) -> tuple[Array, Array]:
    """The nearest codes, and whether they are all exact in a row."""
    quotients = rows / steps
    codes = np.rint(quotients)
    is_exact = np.abs(quotients - codes) <= _TOLERANCE * np.abs(codes)
    return codes, np.asarray(is_exact.all(axis=-1))
