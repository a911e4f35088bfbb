"""The arithmetic of quantization: scales and zero points from ranges, and weights as codes."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from lockstep.dtypes import Array

# The first opset that has each type in the form that is written.
OPSETS = {"int8": 13, "fp8": 21, "int4": 21}
BLOCK_SIZE = 32

_FP8 = ml_dtypes.float8_e4m3fn
_LARGEST = {"int8": 127, "fp8": 448}
_LARGEST_NIBBLE = 15
# The product of two such scales is still a normal float32.
_LEAST_SCALE = 2.0**-60
# It leaves half of an int32 to the sum that the bias is added to.
_LARGEST_BIAS = 2**30
# The shares of a block's range that are tried as the span of its codes.
_SPANS = (1.0, 0.95, 0.9, 0.85, 0.8)
_BLOCKS_AT_A_TIME = 1 << 12


@dataclass(frozen=True, eq=False)
class Range:
    """What calibration has learnt of a value. It includes 0.

    The others are for a layer's input, with an element for each of its channels. The range is
    that of the value times its `damping`. `energy` is the mean square, and `shift` is what rounding
    adds to the mean.
    """

    low: float
    high: float
    damping: Array | None = None
    mean: Array | None = None
    energy: Array | None = None
    shift: Array | None = None


@dataclass(frozen=True, eq=False)
class Grid:
    """A code stands for `(code - zero) * scale`, and has the type of `zero`."""

    scale: Array
    zero: Array


def activation_grid(span: Range, to: str) -> Grid:
    if to == "fp8":
        return Grid(_scales(max(-span.low, span.high) / _LARGEST[to]), np.zeros((), _FP8))
    scale = _scales((span.high - span.low) / 255)
    return Grid(scale, np.array(round(-span.low / float(scale)), np.uint8))


def rounded_to_bytes(values: Array, span: Range) -> Array:
    """What a layer in int8 sees of its input. Only a matrix product's is damped."""
    grid = activation_grid(span, "int8")
    step, zero = grid.scale / (1 if span.damping is None else span.damping), int(grid.zero)
    rounded: Array = np.clip(np.rint(values / step), -zero, 255 - zero) * step
    return rounded


def channel_codes(weight: Array, axis: int, to: str, least_scale: Array) -> tuple[Array, Grid]:
    """Symmetric codes for a weight, with a scale for each index of the `axis`."""
    others = tuple(x for x in range(weight.ndim) if x != axis)
    scale = _scales(np.maximum(np.abs(weight).max(others) / _LARGEST[to], least_scale))
    scaled = np.clip(weight / np.expand_dims(scale, others), -_LARGEST[to], _LARGEST[to])
    codes = scaled.astype(_FP8) if to == "fp8" else _balanced(scaled).astype(np.int8)
    return codes, Grid(scale, np.zeros(scale.shape, codes.dtype))


def decoded(codes: Array, grid: Grid, axis: int) -> Array:
    """What the result of `channel_codes` stands for."""
    others = tuple(x for x in range(codes.ndim) if x != axis)
    weight: Array = codes.astype(np.float32) * np.expand_dims(grid.scale, others)
    return weight


def _balanced(scaled: Array) -> Array:
    """Whole numbers whose errors cancel within each window of a convolution, as in SQuant.

    Neighbouring pixels are alike, so a window's errors act through their sum. Those weights round
    the other way for which that costs the least.
    """
    nearest: Array = np.rint(scaled)
    if scaled.ndim < 3:
        return nearest
    errors = (nearest - scaled).reshape(*scaled.shape[:2], -1)
    surplus = np.rint(errors.sum(-1, keepdims=True))
    ranks = (-np.sign(surplus) * errors).argsort(-1, kind="stable").argsort(-1)
    flips: Array = np.sign(surplus) * (ranks < np.abs(surplus))
    return nearest - flips.reshape(scaled.shape)


def least_weight_scale(bias: Array, input_scale: Array, channels: int) -> Array:
    """The least weight scale with which the bias fits int32. Groups of channels may share one."""
    largest: Array = np.abs(bias.astype(np.float64)).reshape(-1, channels).max(0)
    return largest / (float(input_scale) * _LARGEST_BIAS)


def bias_codes(bias: Array, input_scale: Array, weight_scale: Array) -> tuple[Array, Grid]:
    scale = input_scale * np.resize(weight_scale, bias.shape)
    codes = np.rint(bias.astype(np.float64) / scale).astype(np.int32)
    return codes, Grid(scale, np.zeros(scale.shape, np.int32))


def block_codes(weight: Array, inner_axis: int, energy: Array | None) -> tuple[Array, Grid]:
    """Codes of 4 bits, in blocks along the inner axis of a matrix.

    Each block takes the span with the least squared error, weighted by the input's `energy`.
    """
    rows = np.moveaxis(weight, inner_axis, 1)
    count, depth = rows.shape
    padding = -depth % BLOCK_SIZE
    blocks = np.pad(rows, [(0, 0), (0, padding)]).reshape(count, -1, BLOCK_SIZE)
    # A channel that was silent in calibration may not always be.
    importance = np.ones(depth) if energy is None else energy / (energy.mean() or 1) + 0.1
    importance = np.pad(importance, (0, padding)).astype(np.float32).reshape(-1, BLOCK_SIZE)
    step = max(_BLOCKS_AT_A_TIME // blocks.shape[1], 1)
    parts = [_best_blocks(blocks[at : at + step], importance) for at in range(0, count, step)]
    codes, scale, zero = (
        np.moveaxis(np.concatenate(arrays).reshape(count, -1)[:, :depth], 1, inner_axis)
        for arrays in zip(*parts, strict=True)
    )
    return codes.astype(ml_dtypes.uint4), Grid(scale, zero.astype(ml_dtypes.uint4))


def _best_blocks(blocks: Array, importance: Array) -> tuple[Array, Array, Array]:
    low = blocks.min(-1, keepdims=True, initial=0)
    high = blocks.max(-1, keepdims=True, initial=0)
    shares = np.array(_SPANS, np.float32).reshape(-1, 1, 1, 1)
    scale = _scales(shares * (high - low) / _LARGEST_NIBBLE)
    zero = np.clip(np.rint(-shares * low / scale), 0, _LARGEST_NIBBLE)
    codes = np.clip(np.rint(blocks / scale) + zero, 0, _LARGEST_NIBBLE)
    errors = (np.square((codes - zero) * scale - blocks) * importance).sum(-1, keepdims=True)
    best = errors.argmin(0, keepdims=True)
    codes, scale, zero = (np.take_along_axis(x, best, 0)[0] for x in (codes, scale, zero))
    return codes.astype(np.uint8), scale, zero.astype(np.uint8)


def _scales(values: Array | float) -> Array:
    return np.asarray(np.maximum(values, _LEAST_SCALE), np.float32)
