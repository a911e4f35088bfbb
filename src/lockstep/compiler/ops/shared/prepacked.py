"""Puts codes that are laid out for onnxruntime's CUDA kernels back into rows along the depth."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lockstep.compiler.ir.block_matrix import pack_fields, unpack_fields
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.dtypes import Array, DType

# Ampere's layout interleaves stretches of so many codes from several rows.
_STRETCH = 64
# An `mma` instruction deals 16 bytes of a row to four threads, in pairs of codes.
_FRAGMENT_BITS, _THREADS, _PAIR = 128, 4, 2


def from_mixed_gemm(
    b: Builder, codes: Tensor, shape: tuple[int, int], bits: int, *, is_for_hopper: bool = False
) -> Tensor:
    """Matrices of the `shape` from CUTLASS's layout for mixed inputs, as `[matrix, row, byte]`.

    Each word has the pairs of one thread: first their first codes, then their second ones.
    """
    (rows, depth), fragment = shape, _FRAGMENT_BITS // bits
    together, stretch = (1, fragment) if is_for_hopper else (16 // bits, _STRETCH)
    if rows % together or depth % stretch:
        raise b.invalid(
            f"prepacked weights have multiples of {together} rows and of {stretch} columns, but "
            f"these have {rows} and {depth}"
        )
    within = stretch // fragment, _THREADS, _PAIR, fragment // (_THREADS * _PAIR)

    def in_rows(fields: Array) -> Array:
        stored = fields.reshape(rows // together, depth // stretch, together, *within)
        return stored.transpose(0, 2, 1, 3, 6, 4, 5)

    return _rearranged(b, codes, shape, bits, in_rows)


def from_columns(b: Builder, codes: Tensor, shape: tuple[int, int], bits: int) -> Tensor:
    """Likewise, for matrices that are stored transposed."""
    return _rearranged(b, codes, shape, bits, lambda fields: fields.reshape(shape[::-1]).T)


def _rearranged(
    b: Builder, codes: Tensor, shape: tuple[int, int], bits: int, in_rows: Callable[[Array], Array]
) -> Tensor:
    """One matrix at a time, as its codes take a byte each on the way."""
    if codes.data is None:
        raise b.unsupported("a prepacked weight that is no constant")
    rows, row_bytes = shape[0], shape[1] * bits // 8
    if (
        codes.dtype is not DType.UINT8
        or not rows * row_bytes
        or codes.data.size % (rows * row_bytes)
    ):
        raise b.invalid(f"its prepacked codes are no matrices of {rows} times {row_bytes} uint8")
    stored = codes.data.reshape(-1, rows * row_bytes)
    result = np.empty((len(stored), rows, row_bytes), np.uint8)
    for matrix, source in zip(result, stored, strict=True):
        matrix[:] = pack_fields(in_rows(unpack_fields(source, bits)).reshape(shape), bits)
    return b.constant(result)
