"""Reads the little-endian fields of one block. Integers come out as int32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow, sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.dtypes import DType


@dataclass(frozen=True)
class Block:
    """The row `number` of the payload."""

    builder: Builder
    payload: Tensor
    number: Size

    def byte(self, offset: Size) -> Expr:
        return ex.cast(self.payload[self.number, offset], DType.INT32)

    def signed_byte(self, offset: Size) -> Expr:
        return ex.cast(ex.cast(self.byte(offset), DType.INT8), DType.INT32)

    def word(self, offset: Size, length: int = 2) -> Expr:
        return functools.reduce(
            Expr.__or__, [self.byte(offset + n) << 8 * n for n in range(length)]
        )

    def half(self, offset: Size = 0) -> Expr:
        return narrow.from_bits(self.word(offset), DType.FLOAT16)

    def field(self, offset: Size, bits: int, position: Size, run: int = 1) -> Expr:
        """One of the fields of `bits` bits that start at `offset`.

        They fill the lowest bits of `run` bytes, then the next bits of the same bytes, and so on.
        """
        count = 8 // bits
        byte = self.byte(offset + position // (run * count) * run + position % run)
        return bit_range(byte, position // run % count * bits, bits)

    def look_up(self, table: ArrayLike, position: Expr) -> Expr:
        values = self.builder.constant(np.ravel(table), DType.FLOAT32)
        return values[sizes.clamp(ex.to_size(position), 0, values.size - 1)]


@dataclass(frozen=True)
class Format:
    """A block of `size` bytes holds `elements` values. `decode` gives one of them, as float32."""

    elements: int
    size: int
    decode: Callable[[Block, Size], Expr]


def bit_range(word: Expr, first: Size, count: int) -> Expr:
    return (word >> first) & (1 << count) - 1
