"""Decodes tiles of block-quantized weights to float16, in the registers that tensor cores read.

Hopper's products take only their left operand from registers. So the weights come first, and the
sums are transposed.
"""

from __future__ import annotations

from lockstep.compiler.codegen.cuda.tensor_cores.loading import within_step
from lockstep.compiler.codegen.cuda.tensor_cores.scope import Scope
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import Tile
from lockstep.compiler.codegen.cuda.tensor_cores.writer import ACROSS, DOWN
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.kernels import ContractionKernel
from lockstep.dtypes import DType

# Under the high byte of one of these float16 powers of two, a code that starts at bit 0, 2, 4 or 6
# of its byte counts as a whole number.
_HIGH_BYTES = 0x4C545C64
_FIRST_HIGH_BYTE = 4
_ADD_ZERO_POINT = "{ .reg .b32 twice; mov.b32 twice, {$2, $2}; add.rn.f16x2 $0, $1, twice; }"
# From a word, a selector, a mask, what the zero point reads, and a scale, to a pair of weights.
_DECODE_PAIR = (
    "{ .reg .b32 pair, twice; "
    f"prmt.b32 pair, $2, {_HIGH_BYTES:#x}, $3; and.b32 pair, pair, $4; "
    "sub.rn.f16x2 pair, pair, $5; "
    "mov.b32 twice, {$6, $6}; mul.rn.f16x2 pair, pair, twice; mov.b32 {$0, $1}, pair; }"
)


class TileDecoder:
    """The weights of the tile that starts at `column`. Their levels are exact.

    Each value on the way is a tile by column, word, and pair of that word.
    """

    def __init__(self, scope: Scope, kernel: ContractionKernel, tile: Tile, column: str) -> None:
        format = kernel.right.format
        assert isinstance(format, BlockFormat)
        self._kernel, self._format, self._tile = kernel, format, tile
        self._let, self._planes = scope.writer.let, format.named(kernel.right.planes)
        self._piece = Index("piece", sizes.ceil_divide(kernel.depth.extent, tile.depth))
        self._scope = scope.over([kernel.column], column, tile.columns, DOWN)
        pair = Index("pair", pairs := format.codes_in_a_word // 2)
        pair_scope = scope.over([pair], 0, pairs, "[None, None, :]")
        constants = _pair_constants(pair, format.bits)
        self._selector, self._mask, self._origin = map(pair_scope.value, constants)

    def weights(self, step: str) -> str:
        """With a row for each of the result's columns."""
        scope, planes, tile = self._scope.at([self._piece], step), self._planes, self._tile
        words = self._load(scope, planes.words, self._format.codes_in_a_word)
        zero_points = f"tl.full((), {self._format.zero_point}, tl.float16)"
        if planes.zero_points is not None:
            zero_points = self._load_for_blocks(scope, planes.zero_points)
        origin = self._assembly(_ADD_ZERO_POINT, "=r,r,h", [self._origin, zero_points], "tl.int32")
        scales = self._load_for_blocks(scope, planes.scales)
        operands = [words, self._selector, self._mask, origin, scales]
        pair = self._assembly(_DECODE_PAIR, "=h,=h,r,r,r,r,h", operands, "(tl.float16, tl.float16)")
        return self._let(f"tl.reshape(tl.join({pair}[0], {pair}[1]), {tile.columns, tile.depth})")

    def _assembly(self, text: str, constraints: str, operands: list[str], types: str) -> str:
        listed = ", ".join(operands)
        return self._let(
            f'tl.inline_asm_elementwise("{text}", "{constraints}", [{listed}], {types}, True, 1)'
        )

    def _load(self, scope: Scope, plane: Load, codes: int) -> str:
        """A plane that has an entry for so many `codes`."""
        tile = self._tile
        entry = Index("entry", count := tile.depth // codes)
        position = self._piece * tile.depth + entry * codes
        load = within_step(plane, self._kernel.depth, position, tile.depth)
        loaded = scope.over([entry], 0, count, ACROSS).load(load, (tile.columns, count))
        return f"{loaded}[:, :, None]"

    def _load_for_blocks(self, scope: Scope, plane: Load) -> str:
        """Each entry is repeated for the words of its block."""
        tile, in_a_word = self._tile, self._format.codes_in_a_word
        block = min(self._format.block, tile.depth)
        by_block = tile.columns, tile.depth // block, block // in_a_word
        repeated = f"tl.broadcast_to({self._load(scope, plane, block)}, {by_block})"
        by_word = tile.columns, tile.depth // in_a_word
        return self._let(f"tl.reshape({repeated}, {by_word})[:, :, None]", "repeated")


def _pair_constants(pair: Index, bits: int) -> list[Expr]:
    """Which bytes make up a pair of float16, which bits of them count, and what a code 0 reads."""
    selector = mask = origin = ex.scalar(0, DType.INT32)
    field, high_bytes = (ex.scalar(x, DType.INT32) for x in ((1 << bits) - 1, _HIGH_BYTES))
    for half in range(2):
        start = (2 * ex.scalar(pair, DType.INT32) + half) * bits
        byte, shift = start >> 3, start & 7
        selector |= (byte | (_FIRST_HIGH_BYTE + (shift >> 1)) << 4) << 8 * half
        mask |= (field << shift | 0xFF00) << 16 * half
        origin |= (high_bytes >> 4 * shift & 0xFF) << (16 * half + 8)
    return [selector, mask, origin]
