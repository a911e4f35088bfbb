"""Attention over blocks of keys, with a softmax that is rescaled as larger scores appear."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lockstep.compiler.codegen.built import Built, Settings
from lockstep.compiler.codegen.cuda.approximations import rough_exp, with_fused_products
from lockstep.compiler.codegen.cuda.decoding import build_decoding
from lockstep.compiler.codegen.cuda.geometry import choose_by, exceeds
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.tensor_cores.products import accurate_dot, converted, dot
from lockstep.compiler.codegen.cuda.tensor_cores.scope import Scope
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import SMALLEST_SIDE, side_for
from lockstep.compiler.codegen.cuda.tensor_cores.writer import ACROSS, BLOCK, DOWN, Writer
from lockstep.compiler.codegen.legalize import legalize
from lockstep.compiler.codegen.llvm.decoding import LOWEST_PEAK
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Index, Size
from lockstep.compiler.ir.visibility import within_span
from lockstep.compiler.schedule.cuda.score_operands import MOST_KEYS_AT_ONCE, values_of_a_key
from lockstep.compiler.schedule.formats import FLOAT16, TF32, Operand
from lockstep.compiler.schedule.kernels import AttentionKernel, is_decoding, volume
from lockstep.dtypes import DType

_WHOLE_AXIS = 1 << 30
_NEGATIVE_INFINITY = 'float("-inf")'
_WARPS = 4
# Wider heads leave no registers for the sums of many queries.
_WIDEST_HEAD_BYTES = 512
# Up to here, three stages of keys and values leave room for several blocks on a multiprocessor.
_NARROW_HEAD_BYTES = 128


@dataclass(frozen=True)
class _Blocks:
    queries: int
    keys: int
    stages: int


def build_attention(request: Request, kernel: AttentionKernel) -> list[Built]:
    is_single = is_decoding(kernel)
    built = build_decoding(request, kernel, is_single) if is_single != 0 else []
    for chosen, blocks in _choose(request, kernel) if is_single != 1 else ():
        built.append(_Attention(request, kernel, blocks).build(chosen * (1 - is_single)))
    return built


def _choose(request: Request, kernel: AttentionKernel) -> list[tuple[Size, _Blocks]]:
    """While the GPU is not full, few steps over the keys count. Then several blocks at once do."""
    head = max(side_for(axis.extent, _WHOLE_AXIS) for axis in (kernel.depth, kernel.column))
    head_bytes = head * kernel.product.left.itemsize

    def blocks(queries: int, key_bytes: int, most_keys: int, stages: int) -> _Blocks:
        queries = queries if head_bytes <= _WIDEST_HEAD_BYTES else SMALLEST_SIDE
        keys = min(max(key_bytes // head_bytes, SMALLEST_SIDE), most_keys)
        return _Blocks(
            side_for(kernel.row.extent, queries), side_for(kernel.position.extent, keys), stages
        )

    count = request.target.multiprocessors
    is_narrow = head_bytes < head * DType.FLOAT32.itemsize
    few, many = blocks(16, 16 << 10, MOST_KEYS_AT_ONCE, 2), blocks(64, 16 << 10, 64, 3)
    shallow = replace(many, stages=2)
    # Few queries take the smallest block however many sequences there are.
    queries = volume(kernel.batch) * (kernel.row.extent - SMALLEST_SIDE)
    if kernel.product.left is TF32 and 2 * head_bytes <= _WIDEST_HEAD_BYTES:
        larger = choose_by(queries, [(256 * count, shallow)], blocks(128, 16 << 10, 64, 2))
    elif head_bytes > _NARROW_HEAD_BYTES:
        larger = [(1, shallow)]
    else:
        # A third stage pays only where there is a third step.
        larger = choose_by(kernel.position.extent, [(2 * many.keys, shallow)], many)
    is_many = exceeds(queries, (14 if is_narrow else 32) * count)
    ways = [(1 - is_many, few), *((is_many * factor, x) for factor, x in larger)]
    return [(factor, x) for factor, x in ways if factor != 0]


@dataclass(frozen=True, kw_only=True)
class _Span:
    """The keys that each query of a block sees, and those that all of them see."""

    first: str
    end: str
    shared_first: str
    shared_end: str


class _Attention:
    def __init__(self, request: Request, kernel: AttentionKernel, blocks: _Blocks) -> None:
        self._kernel, self._rows, self._keys = kernel, blocks.queries, blocks.keys
        self._depth, self._columns = (
            side_for(x.extent, _WHOLE_AXIS) for x in (kernel.depth, kernel.column)
        )
        self._rounds = rounds = request.precision != "fp32"
        score, self._bounds = kernel.score, None
        if kernel.end_key is not None:
            score, self._bounds = within_span(score, kernel.position)
        self._score = with_fused_products(score) if rounds else score
        self._writer = Writer(request, Settings(_WARPS, blocks.stages))
        self._outer, self._let = Scope(self._writer), self._writer.let
        self._end: str | None = None
        self._span: _Span | None = None

    def build(self, chosen: Size) -> Built:
        kernel, writer, let, rows = self._kernel, self._writer, self._let, self._rows
        extents = [volume(kernel.batch), sizes.ceil_divide(kernel.row.extent, rows)]
        batch, row_tile = self._outer.unflatten(let(BLOCK, "block"), extents)
        if kernel.end_key is not None:
            # Later queries see more keys, so they start first.
            row_tile = f"({self._outer.narrow(extents[1])} - 1 - {row_tile})"
        scope = self._outer.at(kernel.batch, batch).over(
            [kernel.row], f"{row_tile} * {rows}", rows, DOWN
        )
        writer.take_over()
        queries = scope.over([kernel.depth], 0, self._depth, ACROSS)
        query = self._operand(queries, kernel.query, (rows, self._depth), kernel.depth)
        peak = let(f"tl.full(({rows}, 1), {_NEGATIVE_INFINITY}, tl.float32)", "peak")
        total = let(f"tl.zeros(({rows}, 1), tl.float32)", "total")
        sums = let(f"tl.zeros({(rows, self._columns)}, tl.float32)", "sums")
        length = self._outer.narrow(kernel.position.extent)
        start, self._end = self._keys_seen(scope)
        self._span = self._bounds and self._span_in(scope, *self._bounds)
        with writer.loop(start, self._end or length, self._keys) as first:
            self._include(scope, first, self._scores(scope, first, query), peak, total, sums)
        if kernel.sink is not None:
            shift = f"tl.maximum({peak}, {LOWEST_PEAK!r})"
            sink = self._exponential(f"{scope.value(kernel.sink)} - {shift}")
            total = let(f"{total} + ({total} == 0) + {sink}", "total")
        result = scope.over([kernel.column], 0, self._columns, ACROSS).given(
            self._mean(sums, total, length)
        )
        result.store(kernel.target, kernel.value, (rows, self._columns))
        return writer.built(sizes.product(extents) * chosen)

    def _keys_seen(self, scope: Scope) -> tuple[str, str | None]:
        """By any of the block's queries: the start of a block of keys, and their end if known."""
        kernel, bounds = self._kernel, []
        if kernel.first_key is None or kernel.end_key is None:
            return "0", None
        for extreme, bound in (("min", kernel.first_key), ("max", kernel.end_key)):
            value = scope.value(bound)
            value = f"tl.{extreme}({value})" if kernel.row in bound.indices else value
            bounds.append(self._let(f"tl.minimum({value}, {_WHOLE_AXIS}).to(tl.int32)", "bound"))
        return self._let(f"{bounds[0]} // {self._keys} * {self._keys}", "start"), bounds[1]

    def _span_in(self, scope: Scope, first: Expr, end: Expr) -> _Span:
        def for_each_query(bound: Expr) -> str:
            key = f"tl.minimum({scope.value(legalize(bound))}, {self._end}).to(tl.int32)"
            return self._let(f"{key} + tl.zeros(({self._rows}, 1), tl.int32)", "keys")

        firsts, ends = for_each_query(first), for_each_query(end)
        return _Span(
            first=firsts,
            end=ends,
            shared_first=self._let(f"tl.max({firsts})", "shared"),
            shared_end=self._let(f"tl.min({ends})", "shared"),
        )

    def _keys_from(self, scope: Scope, first: str, shaping: str) -> Scope:
        """Rows of a cache that are not in use are never read."""
        block = scope.over([self._kernel.position], first, self._keys, shaping)
        return block if self._end is None else block.up_to(self._kernel.position, self._end)

    def _operand(
        self, scope: Scope, operand: Operand, shape: tuple[int, int], summed: Index
    ) -> str:
        tile = scope.load(operand.load, shape, [summed])
        if not operand.format.planes[0].is_float:
            tile = scope.knowing(operand.load, tile).value(operand.element)
        return converted(self._writer, self._kernel.product, tile, operand.format)

    def _scores(self, scope: Scope, first: str, query: str) -> str:
        kernel, let = self._kernel, self._let
        across = self._keys_from(scope, first, ACROSS)
        block = across.over([kernel.depth], 0, self._depth, DOWN)
        key = self._operand(block, kernel.key, (self._depth, self._keys), kernel.depth)
        if kernel.padded is not None and kernel.padded in kernel.score.indices:
            across = across.over([kernel.padded], first, self._keys, ACROSS)
        for part in values_of_a_key(kernel):
            across = across.knowing(part, self._for_each_key(first, part, scope))
        across.load_ahead(kernel.score, [kernel.row])
        scores = across.given(
            let(dot(self._writer, kernel.product, query, [key], None), "products")
        ).value(self._score)
        if self._span is not None:
            self._mask_the_edges(self._span, first, scores)
        elif across.existing(frozenset([kernel.position])):
            self._mask_the_last_block(scope, first, scores)
        return scores

    def _mask_the_edges(self, span: _Span, first: str, scores: str) -> None:
        """Most blocks of a long prompt lie below the diagonal, and need no mask."""
        writer, keys = self._writer, self._keys
        is_at_an_edge = f"({first} < {span.shared_first}) | ({first} + {keys} > {span.shared_end})"
        with writer.when(is_at_an_edge):
            positions = f"({first} + tl.arange(0, {keys})){ACROSS}"
            is_seen = f"({positions} >= {span.first}) & ({positions} < {span.end})"
            writer.line(f"{scores} = tl.where({is_seen}, {scores}, {_NEGATIVE_INFINITY})")

    def _mask_the_last_block(self, scope: Scope, first: str, scores: str) -> None:
        """The loop is bound by its instructions, of which the mask would be an eighth."""
        position, writer = self._kernel.position, self._writer
        length = scope.at((), "").narrow(position.extent)
        with writer.when(f"{first} + {self._keys} > {length}"):
            exists = f"({first} + tl.arange(0, {self._keys})){ACROSS} < {length}"
            writer.line(f"{scores} = tl.where({exists}, {scores}, {_NEGATIVE_INFINITY})")

    def _for_each_key(self, first: str, value: Expr, scope: Scope) -> str:
        """Triton has every warp load a short vector whole, but shares out one twice as long."""
        twice = f"{DOWN} + tl.zeros((1, 2), tl.int32)"
        pairs = scope.over([self._kernel.position], first, self._keys, twice).value(value)
        return self._let(f"tl.split({pairs})[0]{ACROSS}", "keyed")

    def _include(
        self, scope: Scope, first: str, scores: str, peak: str, total: str, sums: str
    ) -> None:
        kernel, writer, let = self._kernel, self._writer, self._let
        higher = let(f"tl.maximum({peak}, tl.max({scores}, 1)[:, None])", "higher")
        # While every key so far is masked out, the weights must be zeros rather than NaN.
        shift = let(f"tl.where({higher} == {_NEGATIVE_INFINITY}, 0.0, {higher})", "shift")
        weights, decay = (self._exponential(f"{x} - {shift}") for x in (scores, peak))
        writer.line(f"{total} = {total} * {decay} + tl.sum({weights}, 1)[:, None]")
        if kernel.clears_nan:
            # The larger of NaN and zero is zero.
            weights, decay = (let(f"tl.maximum({x}, 0.0)", "cleared") for x in (weights, decay))
        down = self._keys_from(scope, first, DOWN).over([kernel.column], 0, self._columns, ACROSS)
        values = self._operand(down, kernel.values, (self._keys, self._columns), kernel.position)
        product, decayed = kernel.product, f"{sums} * {decay}"
        if product.left is FLOAT16 and not self._rounds:
            writer.line(f"{sums} = {accurate_dot(writer, product, weights, values, decayed)}")
        else:
            weights = converted(writer, product, weights)
            writer.line(f"{sums} = {dot(writer, product, weights, [values], decayed)}")
        writer.line(f"{peak} = {higher}")

    def _exponential(self, argument: str) -> str:
        """Its error is that of rounding the argument, and the largest weights have the least."""
        return self._outer.given(self._let(argument)).value(
            rough_exp(ex.Accumulator(DType.FLOAT32))
        )

    def _mean(self, sums: str, total: str, length: str) -> str:
        if self._kernel.clears_nan:
            # A total of NaN or zero makes every weight NaN, and so zero.
            factor = f"tl.where({total} > 0, tl.div_rn(1.0, {total}), 0.0)"
        elif self._kernel.allows_empty_rows:
            factor = f"tl.div_rn(1.0, {total} + ({total} == 0))"
        else:
            # With no keys at all, the mean is 0.
            factor = f"tl.div_rn(1.0, {total} + ({length} == 0))"
        return self._let(f"{sums} * {factor}", "mean")
