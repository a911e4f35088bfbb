"""Lays out codes for onnxruntime's CUDA kernels, by computing where each one goes."""

import numpy as np

from lockstep.compiler.ir.block_matrix import pack_fields, unpack_fields


def for_mixed_gemm(codes, bits, is_for_hopper=False):
    """`codes` has a row of bytes for each column of the product. The result is flat."""
    fields = unpack_fields(codes, bits)
    (row, k), word = np.indices(fields.shape), 32 // bits
    fragment, within = divmod(k, 4 * word)
    k = (4 * fragment + within // 2 % 4) * word + within % 2 * (word // 2) + within // 8
    together, depth = 1 if is_for_hopper else 16 // bits, fields.shape[1]
    place = row // together * together * depth + (k // 64 * together + row % together) * 64 + k % 64
    stored = np.empty(fields.size, np.uint8)
    stored[place] = fields
    return pack_fields(stored, bits)
