"""How block-quantized weights lie in memory: codes in words of 32 bits, beside their scales."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.block_matrix import LARGEST_ACTIVATION_CODE, BlockMatrix
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size, loop_indices
from lockstep.compiler.schedule.formats import Format
from lockstep.dtypes import Array, DType

WORD_BITS = 32
_Plane = TypeVar("_Plane")


class Planes(NamedTuple, Generic[_Plane]):
    """Something for each plane of a format, such as its load or its address."""

    words: _Plane
    scales: _Plane
    zero_points: _Plane | None
    offsets: _Plane | None


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockFormat(Format):
    """That of a `BlockMatrix`. A word holds several elements, so kernels decode it themselves.

    `zero_point` is None if each block has its own.
    """

    bits: int
    block: int
    zero_point: int | None
    has_offsets: bool
    codebook: tuple[float, ...] | None

    @property
    def codes_in_a_word(self) -> int:
        return WORD_BITS // self.bits

    @property
    def bytes_of_a_weight(self) -> float:
        """With its share of its block's scale and zero point."""
        return self.bits / 8 + sum(plane.itemsize for plane in self.planes[1:]) / self.block

    def named(self, planes: Sequence[_Plane]) -> Planes[_Plane]:
        zero_points = planes[2] if self.zero_point is None else None
        return Planes(planes[0], planes[1], zero_points, planes[-1] if self.has_offsets else None)

    def positions(self, depth: Size) -> list[Size]:
        """Where a row of each plane has what belongs to the weight at this depth."""
        return [depth // self.codes_in_a_word, *[depth // self.block] * (len(self.planes) - 1)]


# Equal formats are one object, so that equal kernels compile once.
_block_format = functools.cache(BlockFormat)


def planes_of(matrix: BlockMatrix) -> tuple[BlockFormat, list[Array]]:
    """Each plane has a row for each of the matrix. The words are a view of its codes."""
    zero_point = matrix.zero_points if isinstance(matrix.zero_points, int) else None
    per_block = [matrix.scales, matrix.zero_points, matrix.offsets]
    planes = [np.ascontiguousarray(matrix.codes).view("<i4")]
    planes += [_narrowed(x) for x in per_block if isinstance(x, np.ndarray)]
    format = _block_format(
        f"{matrix.bits} bits in blocks of {matrix.block}",
        planes=tuple(DType.of(plane.dtype) for plane in planes),
        bits=matrix.bits,
        block=matrix.block,
        zero_point=zero_point,
        has_offsets=matrix.offsets is not None,
        codebook=matrix.codebook,
    )
    return format, planes


def _narrowed(values: Array) -> Array:
    """In float16 if that changes none, as with the scales of weights that once were halves."""
    if values.dtype == np.float16:
        return values
    with np.errstate(all="ignore"):
        # The first row settles most matrices that do not fit.
        for part in (values[:1], values):
            if not np.array_equal(halves := part.astype(np.float16), part):
                return values.astype(np.float32, copy=False)
    return halves


def with_quantized_left(step: prim.BlockMatMul) -> list[prim.Compute]:
    """The rounding of the activations spelled out, for a target that multiplies them as floats."""
    left, block, origins = step.left, step.weights.block, step.origins
    name, rows, blocks = step.output.name, left.shape[:-1], step.weights.shape[1] // block
    largest = Tensor(f"{name}.largest", DType.FLOAT32, (*rows, blocks))
    rounded = Tensor(f"{name}.rounded", left.dtype, (*rows, blocks, block))
    joined = Tensor(f"{name}.joined", left.dtype, left.shape)
    *row, number, within = loop_indices(rounded.shape)
    (term,), depth = loop_indices([block], "r"), loop_indices(left.shape)[-1]
    fraction = left[*row, number * block + within] / largest[*row, number]
    code = ex.select(ex.is_nan(fraction), 0, ex.apply("rint", fraction * LARGEST_ACTIVATION_CODE))
    magnitude = abs(left[*row, number * block + term])
    return [
        prim.Reduce(largest, "max", (block,), magnitude, origins=origins),
        prim.Map(
            rounded, code * (largest[*row, number] / LARGEST_ACTIVATION_CODE), origins=origins
        ),
        prim.Map(joined, rounded[*row, depth // block, depth % block], origins=origins),
        replace(step, left=joined, quantizes_left=False),
    ]
