"""Key-value caches `[batch, heads, rows, depth]`, which can be updated where they lie."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.operands import require_one_type
from lockstep.compiler.ops.shared.quantization import as_real, nearest_code
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.views import replaced
from lockstep.dtypes import DType

# As the row to write to, it keeps a run that is about to fail from overwriting a cache.
NOWHERE = sizes.LARGEST_EXTENT
_NIBBLE_LIMIT = 8


def require_past(b: Builder, past: Tensor, new: Tensor) -> None:
    require_one_type(past, new)
    require_rank(b, past, 4, "the past")
    require_shape(b, past, replaced(new.shape, 2, past.shape[2]), "the past")


def rows_before(b: Builder, past: Tensor, ends: Tensor, capacity: Size) -> Tensor:
    """Each sequence's rows up to its end, and then zeros."""

    def body(*at: Size) -> Expr:
        return ex.load(past, at, ex.less(at[2], ends[at[0]]) & ex.less(at[2], past.shape[2]))

    return b.map(past.dtype, replaced(past.shape, 2, capacity), body)


def with_rows(
    b: Builder, base: Tensor, new: Tensor, starts: Tensor, reuses: Tensor | None = None
) -> Tensor:
    """`base` with those of the new rows that fit, from each sequence's start on."""
    if 0 in new.shape:
        return base
    over = sizes.loop_indices(new.shape, "r")
    row = ex.to_size(starts[over[0]]) + over[2]
    return scattered(b, base, new, replaced(over, 2, row), ex.within(row, base.shape[2]), reuses)


def scattered(
    b: Builder, base: Tensor, new: Tensor, at: Shape, guard: Expr, reuses: Tensor | None
) -> Tensor:
    """`base` with `new` written at `at`.

    `at` and `guard` are over the loops `r` of the new elements.
    """
    update = prim.Scatter(
        b.tensor(base.dtype, base.shape),
        base=base,
        extents=new.shape,
        at=at,
        value=new[sizes.loop_indices(new.shape, "r")],
        guard=guard,
        operation=None,
        is_injective=True,
        reuses=reuses,
    )
    return b.compute(update)


@dataclass(frozen=True)
class Coding:
    """How a quantized cache of this type stores an element. Four bits share a byte, low first."""

    dtype: DType
    scale: Tensor
    heads: Size
    depth: Size
    is_packed: bool

    @staticmethod
    def of(
        b: Builder, new: Tensor, past: Tensor | None, scale: Tensor | None, mode: str, bits: int
    ) -> Coding | None:
        require_choice(b, "a quantization type", mode, ("NONE", "PER_TENSOR", "PER_CHANNEL"))
        if mode == "NONE":
            return None
        require_choice(b, "kv_cache_bit_width", bits, (4, 8))
        dtypes = (DType.UINT8,) if bits == 4 else (DType.INT8, DType.FLOAT8_E4M3FN)
        if past is None or scale is None or past.dtype not in dtypes:
            types = " or ".join(map(str, dtypes))
            raise b.invalid(f"a cache of {bits} bits needs its scales, and a past of {types}")
        channels = 1 if mode == "PER_TENSOR" else new.shape[1] * new.shape[3]
        b.require_equal(scale.size, channels, "the numbers of a cache's scales and its channels")
        return Coding(
            past.dtype, scale, heads=new.shape[1], depth=new.shape[3], is_packed=bits == 4
        )

    def _step(self, at: Shape) -> Expr:
        channel = 0 if self.scale.size == 1 else at[1] * self.depth + at[3]
        return as_real(self.scale[sizes.unflatten_index(channel, self.scale.shape)])

    def _step_of_query(self, at: Shape, query: Tensor) -> Expr:
        return self._step(replaced(at, 1, at[1] // (query.shape[1] // self.heads)))

    @property
    def _bytes(self) -> Size:
        """The bytes in a row of four-bit elements."""
        return sizes.ceil_divide(self.depth, 2)

    def encode(self, b: Builder, x: Tensor) -> Tensor:
        depth = self.depth

        def code(at: Shape, dtype: DType) -> Expr:
            steps = as_real(x[at]) / self._step(at)
            return nearest_code(steps, ex.const(0, DType.INT32), dtype)

        def nibble(at: Shape) -> Expr:
            inside = replaced(at, 3, sizes.minimum(at[3], depth - 1))
            signed = ex.select(ex.less(at[3], depth), code(inside, DType.INT4), 0)
            return ex.cast(signed + _NIBBLE_LIMIT, DType.UINT8)

        def pair(*at: Size) -> Expr:
            low, high = (nibble(replaced(at, 3, 2 * at[3] + half)) for half in (0, 1))
            return low | high << 4

        if self.is_packed:
            return b.map(self.dtype, replaced(x.shape, 3, self._bytes), pair)
        return b.map(self.dtype, x.shape, lambda *at: code(at, self.dtype))

    def steps(self, b: Builder, codes: Tensor) -> Tensor:
        """The elements in units of their scales. Attention reads these where they lie.

        A row of four bits has all low nibbles first, so that neighbours lie in neighbouring bytes.
        """

        def body(*at: Size) -> Expr:
            if not self.is_packed:
                return as_real(codes[at])
            byte = ex.cast(codes[replaced(at, 3, at[3] % self._bytes)], DType.INT32)
            nibble = ex.select(ex.less(at[3], self._bytes), byte & 0xF, byte >> 4)
            return as_real(nibble - _NIBBLE_LIMIT)

        return b.map(DType.FLOAT32, replaced(codes.shape, 3, self.depth), body)

    def for_keys(self, b: Builder, query: Tensor) -> Tensor:
        """The query with the scales that `steps` leaves out, and in its order."""

        def body(*at: Size) -> Expr:
            if self.is_packed:
                channel = at[3] % self._bytes * 2 + at[3] // self._bytes
                at = replaced(at, 3, sizes.minimum(channel, self.depth - 1))
            return as_real(query[at]) * self._step_of_query(at, query)

        return b.map(DType.FLOAT32, query.shape, body)

    def from_values(self, b: Builder, mean: Tensor, dtype: DType) -> Tensor:
        """A mean of `steps` with its scales, and in the order of the channels."""

        def body(*at: Size) -> Expr:
            place = at[3] % 2 * self._bytes + at[3] // 2 if self.is_packed else at[3]
            inside = replaced(at, 3, sizes.minimum(place, self.depth - 1))
            return as_real(mean[inside]) * self._step_of_query(at, mean)

        return b.map(dtype, mean.shape, body)
