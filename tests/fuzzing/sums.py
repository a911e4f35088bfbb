"""The error bounds of sums, products, extremes and sorts, each from an element's own terms."""

import functools
import math

import numpy as np

from fuzzing.intervals import Interval, where, wider_type


def sum_roundoffs(count):
    """The error of a sum of `count` terms, in unit roundoffs of the sum of their magnitudes.

    Rounding errors that do not pile up in one direction grow with the root of their number.
    """
    return 8 + 4 * np.sqrt(count)


def worst_sum_roundoffs(count):
    """The same for any order and any terms, such as equal ones that are added one by one."""
    return 8 + count


def _centre_and_radius(x, wide):
    """An element that is not certainly finite has the radius 0."""
    low, high = x.low.astype(wide), x.high.astype(wide)
    radius = (high - low) / 2
    return (low + high) / 2, np.where(np.isfinite(radius), radius, 0)


def _finite(values):
    return np.where(np.isfinite(values), values, 0)


def _replacing(values, position, value):
    return [*values[:position], value, *values[position + 1 :]]


def bound_sum(total, factors, roundoffs):
    """The results of `total`, which sums the products of one or two `factors`.

    A sum is exact if all its terms are whole numbers, zero included, and their magnitudes add up to
    no more than the type can count to, for then no order of the terms rounds anything.
    """
    dtype = factors[0].dtype
    wide = wider_type(dtype)
    centres, radii = zip(*[_centre_and_radius(x, wide) for x in factors], strict=True)
    sizes = [np.abs(_finite(x)) + radius for x, radius in zip(centres, radii, strict=True)]
    centre, magnitude = total(*centres), total(*sizes)

    def with_each(parts):
        terms = (total(*_replacing(sizes, i, x)) for i, x in enumerate(parts) if x.any())
        return sum(terms, np.zeros_like(magnitude))

    if dtype.kind != "f":
        radius, limits = with_each(radii), np.iinfo(dtype)
        low, high = np.floor(centre - radius), np.ceil(centre + radius)
        wraps = (low < limits.min) | (high > limits.max) | (magnitude > 2**52)
        return Interval(low.astype(dtype), high.astype(dtype)).unless(wraps)

    limits = np.finfo(dtype)
    fractions = [(_finite(x) % 1 != 0) | (r > 0) for x, r in zip(centres, radii, strict=True)]
    is_exact = (with_each([x.astype(wide) for x in fractions]) == 0) & (magnitude <= 2 / limits.eps)
    # Underflow may cost a factor, or a term, as much as the smallest normal number.
    radii = [r + x * wide(limits.tiny) for r, x in zip(radii, fractions, strict=True)]
    rounding = roundoffs * (wide(limits.eps) / 2 * magnitude + wide(limits.tiny))
    radius = with_each(radii) + np.where(is_exact, 0, rounding)
    result = Interval((centre - radius).astype(dtype), (centre + radius).astype(dtype))
    result = where(np.isnan(centre), Interval.of(dtype.type(np.nan)), result)
    return result.unless(_is_undecided(total, factors) | (magnitude > limits.max / 2))


def _is_undecided(total, factors):
    """Where a term may or may not be finite, or may be an infinity of either sign."""
    if all(np.isfinite(x.magnitude).all() and not x.may_be_nan.any() for x in factors):
        return np.False_
    unsure = [~x.is_single & (x.may_be_nan | np.isinf(x.magnitude)) for x in factors]
    # NaN marks every sum that it enters, even times a zero of the padding.
    undecided = np.isnan(total(*[np.where(x, np.nan, 0) for x in unsure]))
    for i, x in enumerate(factors if len(factors) > 1 else []):
        infinities = [np.isinf(y.magnitude) * 1.0 for y in factors]
        undecided |= total(*_replacing(infinities, i, (x.admits(0) & ~x.is_single) * 1.0)) > 0
    return undecided


def bound_product(product, factors, count):
    """The results of `product`, which multiplies `count` of the float `factors` in any order."""
    dtype = factors.dtype
    wide, limits = wider_type(dtype), np.finfo(dtype)
    centres, radii = _centre_and_radius(factors, wide)
    centre, magnitude = product(centres), product(np.abs(centres) + radii)
    largest_part = product(np.maximum(factors.magnitude.astype(wide), 1))
    rounding = count * (limits.eps / 2 * magnitude + limits.tiny * largest_part)
    result = Interval.of(centre).widened(magnitude - np.abs(centre) + rounding).converted(dtype)
    may_be_nan = product(np.where(factors.may_be_nan, np.nan, 1))
    is_nan = np.isnan(product(np.where(factors.is_nan, np.nan, 1)))
    result = result.unless(~(largest_part < limits.max) | np.isnan(may_be_nan))
    return where(is_nan, Interval.of(dtype.type(np.nan)), result)


def bound_extreme(values, is_largest):
    """The largest or the smallest along the last axis, which is not empty."""
    pick, find = (np.max, np.argmax) if is_largest else (np.min, np.argmin)
    low, high, may_be_nan, origins = np.broadcast_arrays(*values.parts)
    worst, best = (low, high) if is_largest else (high, low)
    winner = find(worst, -1, keepdims=True)
    origin, least = (np.take_along_axis(x, winner, -1) for x in (origins, worst))
    may_win = (best > least if is_largest else best < least) & (origins != origin)
    is_decided = ~(may_win | may_be_nan).any(-1)
    origin = np.where(is_decided, origin[..., 0], 0)
    return Interval(pick(low, -1), np.array(pick(high, -1)), may_be_nan.any(-1), origin)


def bound_order(keys):
    """The positions that a stable sort gives. One is open where its key overlaps another."""
    length = keys.low.shape[-1]
    # Ranking both ends together breaks ties by position, as the sort does.
    ends = np.stack([keys.low, keys.high], -1).reshape(*keys.low.shape[:-1], 2 * length)
    ranks = np.argsort(np.argsort(ends, axis=-1, kind="stable"), axis=-1)
    order = np.argsort(ranks[..., ::2], axis=-1)
    low, high = (np.take_along_axis(ranks[..., end::2], order, -1) for end in (0, 1))
    is_decided = (low == 2 * np.arange(length)) & (high == low + 1)
    return Interval(np.where(is_decided, order, 0), np.where(is_decided, order, length - 1))


def summing(combine):
    """A `total` for `bound_sum`, in which `combine` adds up the elementwise products."""
    return lambda *factors: np.asarray(combine(functools.reduce(np.multiply, factors)))


def last_axes_as_one(values, kept):
    return values.reshape(*values.shape[:kept], math.prod(values.shape[kept:]))
