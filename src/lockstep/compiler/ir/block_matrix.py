"""Block-quantized weights: a constant matrix that stays packed from the file to the kernel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lockstep.dtypes import Array

# A block is a power of two within these bounds, so that kernels unroll it and its integer sums
# are exact in float32.
SHORTEST_BLOCK, LONGEST_BLOCK = 16, 256
# Activations are quantized symmetrically, to codes of at most this magnitude.
LARGEST_ACTIVATION_CODE = 127


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class BlockMatrix:
    """A block-quantized matrix, with one row for each column of a product's result.

    `weight = level * scale + offset`. `codes` are bytes of unsigned fields of 2, 4 or 8 `bits`, the
    first one lowest. A level is a code less its integer zero point, or else its entry in a
    `codebook` of 16. `scales`, `offsets` and an array of `zero_points` have an entry for each
    `block` of a row.
    """

    codes: Array
    bits: int
    block: int
    scales: Array
    zero_points: Array | int = 0
    offsets: Array | None = None
    codebook: tuple[float, ...] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scales), self.scales.shape[1] * self.block

    def dequantized(self) -> Array:
        scales = self.scales[:, :, None].astype(np.float32)
        codes = unpack_fields(self.codes, self.bits).reshape(len(scales), -1, self.block)
        if self.codebook is not None:
            levels = np.array(self.codebook, np.float32)[codes]
        else:
            zero_points = np.broadcast_to(self.zero_points, self.scales.shape)
            levels = codes.astype(np.float32) - zero_points[:, :, None].astype(np.float32)
        weights: Array = levels * scales
        if self.offsets is not None:
            weights += self.offsets[:, :, None]
        return weights.reshape(len(scales), -1)

    def __repr__(self) -> str:
        return f"{list(self.shape)} of {self.bits} bits in blocks of {self.block}"


def unpack_fields(packed: Array, bits: int) -> Array:
    """Unpacks the bit fields along the last axis, to a byte for each."""
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*packed.shape[:-1], -1)


def pack_fields(codes: Array, bits: int) -> Array:
    count = 8 // bits
    packed = np.array(codes[..., ::count], np.uint8, order="C")
    for field in range(1, count):
        packed |= codes[..., field::count].astype(np.uint8) << field * bits
    return packed


def with_quantized_blocks(activations: Array, block: int) -> Array:
    """Each block along the last axis, rounded to 8-bit multiples of its largest magnitude.

    A block with an infinity or a NaN becomes NaN.
    """
    *leading, depth = activations.shape
    blocks = activations.astype(np.float32).reshape(*leading, depth // block, block)
    largest, limit = np.abs(blocks).max(axis=-1, keepdims=True), LARGEST_ACTIVATION_CODE
    codes = np.nan_to_num(np.rint(blocks / largest * np.float32(limit)))
    return np.reshape(codes * (largest / np.float32(limit)), activations.shape)
