"""Moves with windows and products, and the patterns that the rewrites look for."""

import math

import numpy as np

from fuzzing.moving import reshape, reshaped, slice_, transpose, transposed
from fuzzing.pointwise import (
    WIDE_NUMBERS,
    activation,
    arithmetic,
    broadcast_shape,
    choice,
    combined,
    conversion,
    scaled,
)
from fuzzing.sketch import BOOL, F32, FLOATS, Value, each, fixed, is_fixed, need

_WIDTHS = (8, 16, 1, 3, 5, 24, 32, 40, 48, 50, 64, 72, 100)


def product(s, left, right):
    leading = [Value("", left.dtype, x.shape[:-2]) for x in (left, right)]
    columns = right.shape[-1:] if right.rank > 1 else ()
    shape = (*broadcast_shape(*leading), *left.shape[-2:-1], *columns)
    return s.node("MatMul", [left, right], shape)


def epilogue(s, x):
    """What often follows a product, and may or may not map one to one onto it."""
    for _ in range(s.between(0, 3)):
        move = s.choose(
            arithmetic, arithmetic, activation, transpose, reshape, slice_, choice, conversion
        )
        x = s.attempt(move, x) or x
    return x


def _matrix(s, leading, depth, width, dtype):
    scale = max(*depth, 1) ** -0.5
    if s.chance(0.25):
        order = [*range(len(leading)), len(leading) + 1, len(leading)]
        return transposed(s, s.operand((*leading, width, depth), dtype, scale), order)
    return s.operand((*leading, depth, width), dtype, scale)


def matmul(s, x):
    need(x.rank)
    x = s.cast(x, *WIDE_NUMBERS)
    width = s.extent() if s.chance(0.4) else fixed(s.choose(*_WIDTHS))[0]
    leading = tuple(s.choose(n, n, fixed(1)[0]) for n in x.shape[:-2]) if s.chance(0.4) else ()
    if x.rank >= 2 and s.chance(0.2):
        return epilogue(s, product(s, _matrix(s, leading, width, x.shape[-2], x.dtype), x))
    if s.chance(0.08):
        return epilogue(s, product(s, x, s.operand(x.shape[-1:], x.dtype)))
    return epilogue(s, product(s, x, _matrix(s, leading, x.shape[-1], width, x.dtype)))


def long_product(s, x):
    """Few sums of many terms, which an engine must split to keep them accurate."""
    depth = s.choose(600, 2049, 4100, 20_000)
    x = s.input(fixed(s.choose(1, 3, 14), depth), x.dtype if x.dtype in FLOATS else F32)
    x = activation(s, x) if s.chance(0.3) else x
    width = fixed(s.choose(1, 3, 12, 50))[0]
    return product(s, x, _matrix(s, (), x.shape[-1], width, x.dtype))


def gemm(s, x):
    need(x.rank == 2)
    x, flips = s.cast(x, *FLOATS), {"transA": s.between(0, 1), "transB": s.between(0, 1)}
    (rows, depth), width = x.shape[:: -1 if flips["transA"] else 1], s.extent()
    right = s.operand((depth, width)[:: -1 if flips["transB"] else 1], x.dtype)
    bias = s.operand(s.choose((width,), (rows, width), fixed(rows, 1), ()), x.dtype)
    factors = {"alpha": s.choose(1.0, 0.5), "beta": s.choose(1.0, 2.0)}
    return epilogue(s, s.node("Gemm", [x, right, bias], (rows, width), **flips, **factors))


def siblings(s, x):
    need(x.rank >= 2 and is_fixed(x.shape[-1]))
    x, results = s.cast(x, *FLOATS), []
    for _ in range(s.between(2, 3)):
        width = s.choose(8, 8, 16, 16, 24, 32, 12)
        y = product(s, x, s.weight(fixed(x.shape[-1], width), x.dtype, 0.3))
        if s.chance(0.7):
            shape = s.choose(*[fixed(width)] * 3, fixed(1, width), fixed(1), fixed(y.shape[-2], 1))
            bias = s.operand(shape, x.dtype)
            bias = (s.attempt(_reversed, bias) or bias) if s.chance(0.15) else bias
            y = combined(s, s.choose("Add", "Add", "Add", "Sub"), [y, bias][:: s.choose(1, -1)])
        results.append(y)
    if results[0].shape == results[1].shape and s.chance(0.5):
        return combined(s, "Mul", [activation(s, results[0]), results[1]])
    return epilogue(s, results[0])


def _reversed(s, x):
    return s.node("Slice", [x, *[s.constant([n]) for n in (-1, -(2**63), -1, -1)]])


def _heads(s, source, heads, head, order):
    flat = product(s, source, s.weight(fixed(source.shape[-1], heads * head), source.dtype, 0.2))
    return transposed(s, reshaped(s, flat, fixed(*source.shape[:2], heads, head)), order)


def _attention_operands(s, x):
    head = s.choose(8, 16, 1, 5, 32, 40, 64)
    if x.rank == 3 and is_fixed(x.shape[-1]):
        heads = s.between(1, 3)
        return [_heads(s, x, heads, head, [0, 2, *order]) for order in ([1, 3], [3, 1], [1, 3])]
    if not 2 <= x.rank <= 4 or s.chance(0.5):
        leading = [fixed(s.between(1, 3))[0], s.extent()][: s.between(0, 2)]
        x = s.input(fixed(*leading, s.extent(), head), x.dtype)
    leading, length = tuple(s.choose(n, n, n, fixed(1)[0]) for n in x.shape[:-2]), s.extent()
    length = x.shape[-2] if s.chance(0.4) else length
    key = _matrix(s, leading, x.shape[-1], length, x.dtype)
    return x, key, _matrix(s, leading, length, fixed(s.choose(head, 24))[0], x.dtype)


def _masked(s, scores):
    lowest = s.constant(s.choose(-1e4, -np.inf), scores.dtype)
    kept = s.broadcast_operand(scores, BOOL)
    kept = s.node("Trilu", [kept], upper=0) if kept.rank >= 2 and s.chance(0.4) else kept
    return combined(s, "Where", [kept, scores, lowest], scores.dtype)


def _flipped_sum(s, scores):
    need(scores.shape[-1] == scores.shape[-2])
    order = [*range(scores.rank - 2), scores.rank - 1, scores.rank - 2]
    return combined(s, "Add", [scores, transposed(s, scores, order)])


def attention(s, x):
    query, key, value = _attention_operands(s, s.cast(x, *FLOATS))
    query, key = (
        scaled(s, "Mul", y, s.choose(0.3, -0.5)) if s.chance(0.3) else y for y in (query, key)
    )
    scores = product(s, query, key)
    shape = scores.shape
    for _ in range(s.between(0, 3)):
        if s.chance(0.4):
            scores = scaled(s, s.choose("Mul", "Div"), scores, s.choose(0.25, 3))
        else:
            move = s.choose(
                _masked, _masked, arithmetic, arithmetic, activation, _flipped_sum, _reversed
            )
            scores = s.attempt(move, scores) or scores
    need(scores.shape == shape)
    weights = s.node("Softmax", [scores], axis=-2 if s.chance(0.08) else -1)
    weights = s.choose(_reversed, activation)(s, weights) if s.chance(0.08) else weights
    return epilogue(s, product(s, weights, value))


def _image(s, x, channels=None, rank=None):
    if 3 <= x.rank <= 5 and is_fixed(x.shape[1]) and 0 < x.shape[1][0] <= 64 and not channels:
        return s.cast(x, *FLOATS)
    rank = rank or s.choose(2, 2, 2, 1, 3)
    spatial = [
        each(lambda n: n % {1: 150, 2: 34, 3: 9}[rank] or 1, s.extent(1)) for _ in range(rank)
    ]
    batch = each(lambda n: n % 4, s.extent()) if s.chance(0.3) else 1
    shape = fixed(batch, channels or s.choose(3, 1, 2, 4, 6, 8, 16, 20), *spatial)
    return s.input(shape, x.dtype if x.dtype in FLOATS else F32)


def _windows(s, x, *, is_pool=False, sizes=(3, 1, 2, 3, 5), strides=(1, 1, 2, 3)):
    """The attributes of a sliding window, and the extents of its result."""
    attributes, extents = {"kernel_shape": [], "strides": [], "dilations": [], "pads": []}, []
    for extent in x.shape[2:]:
        size, stride, gap = s.choose(*sizes), s.choose(*strides), 1 + s.chance(0.15)
        pads = [s.between(0, size - is_pool) if s.chance(0.3) else size // 2 for _ in range(2)]
        need(min(extent) and min(extent) + sum(pads) > (size - 1) * gap)
        need(not is_pool or gap == 1 or min(extent) > 2)
        spare = sum(pads) - (size - 1) * gap - 1
        extents.append(each(lambda n, more, step: (n + more) // step + 1, extent, spare, stride))
        for values, value in zip(attributes.values(), (size, stride, gap, pads), strict=True):
            values.append(value)
    return attributes | {"pads": np.transpose(attributes["pads"]).ravel().tolist()}, extents


def _convolved(s, x, filters, groups, attributes, extents):
    shape = filters, x.shape[1][0] // groups, *attributes["kernel_shape"]
    source = s.operand if s.chance(0.2) else s.weight
    weights = source(fixed(*shape), x.dtype, math.prod(shape[1:]) ** -0.5)
    operands = [x, weights, *([s.operand(fixed(filters), x.dtype)] if s.chance(0.6) else [])]
    result = fixed(x.shape[0], filters, *extents)
    return epilogue(s, s.node("Conv", operands, result, group=groups, **attributes))


def convolution(s, x):
    x = _image(s, x)
    channels = x.shape[1][0]
    groups = s.choose(1, 1, 1, channels, *[n for n in (2, 3) if channels % n == 0])
    filters = groups * s.choose(*((1, 1, 2, 5) if groups > 1 else _WIDTHS))
    return _convolved(s, x, filters, groups, *_windows(s, x))


def wide_convolution(s, x):
    """With enough channels and filters for the fastest kernels."""
    is_wide = x.rank in (3, 4) and x.shape[1] in fixed(16, 32, 48, 64)
    fits = is_wide and 0 not in sum(x.shape[2:], ())
    x = s.cast(x, F32) if fits else _image(s, x, s.choose(16, 32, 48), s.choose(2, 2, 1))
    attributes, extents = _windows(s, x, sizes=(3, 3, 3, 1, 2, 4, 5, 7), strides=(1,))
    return _convolved(s, x, s.choose(16, 32, 33, 48, 70), 1, attributes, extents)


def transposed_convolution(s, x):
    x = _image(s, x)
    need(0 not in sum(x.shape[2:], ()))
    window, strides = ([s.between(1, 3) for _ in x.shape[2:]] for _ in range(2))
    filters = s.choose(1, 4, 9)
    axes = zip(x.shape[2:], window, strides, strict=True)
    extents = [each(lambda n, size, step: (n - 1) * step + size, *axis) for axis in axes]
    operands = [x, s.weight(fixed(x.shape[1], filters, *window), x.dtype)]
    shape = fixed(x.shape[0], filters, *extents)
    return epilogue(s, s.node("ConvTranspose", operands, shape, strides=strides))


def pool(s, x):
    x = _image(s, x)
    if s.chance(0.2):
        return s.node("GlobalAveragePool", [x], x.shape[:2] + fixed(*[1] * (x.rank - 2)))
    attributes, extents = _windows(s, x, is_pool=True)
    if s.chance(0.5):
        return s.node("MaxPool", [x], (*x.shape[:2], *extents), **attributes)
    attributes["count_include_pad"] = s.between(0, 1)
    return s.node("AveragePool", [x], (*x.shape[:2], *extents), **attributes)


MOVES = {
    matmul: 5,
    gemm: 2,
    siblings: 3,
    attention: 3,
    convolution: 5,
    wide_convolution: 3,
    long_product: 1,
    transposed_convolution: 1,
    pool: 2,
}
