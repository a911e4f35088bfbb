"""The CPU's table of products, and the panels in which its microkernels read weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Load
from lockstep.compiler.ir.sizes import Index, Leaf, Shape, Size
from lockstep.compiler.ir.traversal import guarded, substitute
from lockstep.compiler.schedule import formats
from lockstep.compiler.schedule.cpu.integers import copied_into
from lockstep.compiler.schedule.cpu.saturating_pairs import (
    LARGEST_PAIR,
    with_few_large_pairs,
    with_lists,
)
from lockstep.compiler.schedule.cpu.tiles import AMX_SIDE, amx_panel_width, lanes_of, panel_width
from lockstep.compiler.schedule.formats import BFLOAT16_BITS, INT8, INT16, UINT8, Contents, Operand
from lockstep.compiler.schedule.kernels import (
    Axes,
    ContractionKernel,
    MatVecKernel,
    has_many_rows,
    is_at_most,
    volume,
)
from lockstep.compiler.schedule.operands import Drafts, as_stored, padded
from lockstep.compiler.schedule.products import Product, Site, first_fit
from lockstep.compiler.schedule.ranges import holds, limits_of
from lockstep.dtypes import Array, DType
from lockstep.program.target import CpuTarget

# vpmaddubsw adds two products in 16 bits, with saturation. These weights cannot reach it.
_UNSATURATING = LARGEST_PAIR // 2
_SMALL_INT8 = formats.integers(DType.INT8, (-_UNSATURATING, _UNSATURATING))
_AMX, _VNNI = ("amx-tile",), ("avx512vnni", "avxvnni")
_AVX512, _AVX2 = ("avx512bw",), ("avx2",)
# For more rows, packing a fed matrix first takes less time: if its depth is contiguous, so that
# the rows share each column in the cache, and if its columns are, so that they share its lines.
_FEW_ROWS_ALONG, _FEW_ROWS_ACROSS = 8, 4
# Padding so few columns to a panel takes more rows to pay.
_FEW_COLUMNS_ALONG, _ROWS_FOR_FEW_COLUMNS = 4, 32
DEEPEST_IN_A_TASK = 4096
_ROWS_AND_DEPTHS_IN_A_TASK = (48, 1024), (16, DEEPEST_IN_A_TASK)
# In pixels of the result, and in channels. A shallow tap takes no longer than its test.
_WIDE_PADDING, _DEEP_TAP = 3, 32
_STREAMED_TYPES = (DType.FLOAT32, DType.FLOAT64, DType.FLOAT16)

_bfloat16 = functools.partial(
    Product, right=BFLOAT16_BITS, accumulator=DType.FLOAT32, precision="bf16"
)
# Sums that are too short for AMX take no longer in float32, where they need no rounding.
_pairs = functools.partial(_bfloat16, left=BFLOAT16_BITS, depth_multiple=2, useless_with=_AMX)
_halves = functools.partial(
    Product, left=formats.FLOAT32, right=formats.FLOAT16, accumulator=DType.FLOAT32
)
_integers = functools.partial(Product, accumulator=DType.INT32, rule="narrow_integers")
_bytes = functools.partial(_integers, left=UINT8, depth_multiple=4)
_listing = functools.partial(_bytes, instruction="vpmaddubsw", has_lists=True)
_words = functools.partial(_integers, left=INT16, depth_multiple=2)

_ARM_DOT_PRODUCTS = [
    _pairs(name="neon-bf16", instruction="bfdot", needs=("bf16",)),
    _bytes(name="neon-u8-i8", right=INT8, instruction="usdot", needs=("i8mm",)),
    _bytes(name="neon-i8-i8", left=INT8, right=INT8, instruction="sdot", needs=("dotprod",)),
]
WORD_PAIRS = _words(name="avx2-i16-i16", right=INT16, instruction="vpmaddwd", needs=_AVX2)
# For constant weights, the best first.
PRODUCTS = [
    *_ARM_DOT_PRODUCTS,
    _bfloat16(
        name="amx-bf16",
        left=formats.BFLOAT16,
        instruction="tdpbf16ps",
        unit="amx",
        needs=_AMX,
        shortest_sum=16,
    ),
    _pairs(name="avx512-bf16", instruction="vdpbf16ps", needs=("avx512bf16",)),
    _pairs(name="widened-bf16", instruction="two fmas"),
    _halves(name="f16c-weights", instruction="vcvtph2ps", needs=("f16c",)),
    _halves(name="neon-f16-weights", instruction="fcvtl", needs=("neon",)),
    _bytes(name="amx-u8-i8", right=INT8, instruction="tdpbusd", unit="amx", needs=_AMX),
    _bytes(name="vnni-u8-i8", right=INT8, instruction="vpdpbusd", needs=_VNNI),
    _bytes(name="avx2-u8-i7", right=_SMALL_INT8, instruction="vpmaddubsw", needs=_AVX2),
    _listing(name="avx512-u8-i8", right=with_few_large_pairs(16), needs=_AVX512),
    _listing(name="avx2-u8-i8", right=with_few_large_pairs(8), needs=_AVX2, useless_with=_AVX512),
    _words(name="vnni-i16-i8", right=INT8, instruction="vpdpwssd", needs=_VNNI),
    _words(name="vnni-i16-i16", right=INT16, instruction="vpdpwssd", needs=_VNNI),
    _words(name="avx2-i16-i8", right=INT8, instruction="vpmaddwd", needs=_AVX2),
    WORD_PAIRS,
]


def group_of(product: Product) -> int:
    """The neighbours along the depth that share a lane."""
    return product.accumulator.itemsize // product.left.itemsize


def with_product(
    kernel: ContractionKernel, drafts: Drafts, table: Iterable[Product]
) -> ContractionKernel:
    """The kernel with the first product that fits, and its operands where that reads them."""
    target, product, origins = drafts.target, kernel.product, kernel.origins
    assert isinstance(target, CpuTarget)
    left, right, depths = kernel.left.element, kernel.right.element, (*kernel.taps, kernel.depth)
    values = drafts.constant_values(right, (*kernel.batch, kernel.column, *depths))
    if values is not None and isinstance(left, Load):
        product = first_fit(table, _site(kernel, left, values, drafts), drafts.context)
    elif kernel.name == "matmul" and has_word_pairs(left, right, kernel.depth.extent, drafts):
        words = Contents(DType.INT32, limits=DType.INT16.limits)
        site = Site(
            left=words,
            right=(words,),
            terms=sizes.high(kernel.depth.extent),
            depth=kernel.depth.extent,
            precision=drafts.context.precision,
            origins=origins,
        )
        product = first_fit(table, site, drafts.context)
    # AMX rounds floats as it gathers their rows.
    is_copied = product.left not in (kernel.product.left, formats.BFLOAT16)
    if is_copied:
        left = copied_into(product.left, kernel.left.load, drafts, origins)
    read = drafts.strided(left, kernel.walk, origins)
    if product.unit == "amx":
        panel = amx_panel_width(kernel.column.extent)
    else:
        grouped = "dot product" if product.accumulator.is_float else "integers"
        purpose = kernel.name if group_of(product) == 1 else grouped
        panel = panel_width(target, product.accumulator, kernel.column.extent, purpose)
    placed = Operand(product.left, (read,)) if is_copied else Operand.of(read)
    kernel = replace(kernel, product=product, left=placed, panel=panel)
    if values is None:
        return _with_variable_matrix(kernel, drafts)
    weights = packed_in_panels(values, product, kernel.batch, kernel.column, depths, panel, drafts)
    # An infinite weight has to meet the zeros.
    skips = _has_wide_padding(kernel) and bool(np.isfinite(values).all())
    return replace(kernel, right=weights, skips_padding=skips)


def _has_wide_padding(kernel: ContractionKernel) -> bool:
    """As a ConvTranspose without a stride has it, or a dilated window."""
    if not kernel.product.accumulator.is_float or sizes.high(kernel.depth.extent) < _DEEP_TAP:
        return False
    near_a_corner: dict[Leaf, Size] = dict.fromkeys(kernel.rows, _WIDE_PADDING - 1)
    near_a_corner.update(dict.fromkeys(kernel.taps, 0))
    return substitute(kernel.left.load.guard, near_a_corner) is ex.FALSE


def has_word_pairs(left: Expr, right: Expr, depth: Size, drafts: Drafts) -> bool:
    """Whether two variable operands suit a dot product of words, which doubles the float rate."""
    if left.dtype is not DType.INT32 or not WORD_PAIRS.runs_on(drafts.target):
        return False
    are_words = (
        isinstance(x, Load) and holds(DType.INT16, limits_of(x, drafts)) for x in (left, right)
    )
    return sizes.modulo(depth, WORD_PAIRS.depth_multiple) == 0 and all(are_words)


def _with_variable_matrix(kernel: ContractionKernel, drafts: Drafts) -> ContractionKernel:
    source = drafts.input_behind(kernel.right.element) if kernel.name == "matmul" else None
    if source is not None and source.tensor.dtype in _STREAMED_TYPES:
        offset, streamed = drafts.layouts.offset(source), Operand.of(source)
        is_along = sizes.stride_along(offset, kernel.depth) == 1
        few = _FEW_ROWS_ALONG if is_along else _FEW_ROWS_ACROSS
        matvec = MatVecKernel(**vars(kernel), streamed=streamed, few_rows=few)
        packs = needs_panels(matvec, offset)
        if packs != 1 and drafts.ledger.allow("matvec", kernel.origins):
            right = streamed if packs == 0 else _packed_while_running(kernel, packs, drafts)
            return replace(matvec, right=right)
    return replace(kernel, right=_packed_while_running(kernel, 1, drafts))


def needs_panels(kernel: MatVecKernel, offset: Size) -> Size:
    """1 where another kernel packs the matrix, whose elements lie at this `offset`. Otherwise 0."""
    return (1 - is_streamed(kernel, offset)) * (1 - is_packed_in_tasks(kernel, offset))


def is_streamed(kernel: MatVecKernel, offset: Size) -> Size:
    """1 where the matrix is not worth packing at all, otherwise 0."""
    is_worth_it, columns = has_many_rows(kernel, kernel.few_rows), kernel.column.extent
    if sizes.stride_along(offset, kernel.depth) == 1:
        has_many_columns = 1 - is_at_most(kernel.column, _FEW_COLUMNS_ALONG)
        is_worth_it *= sizes.maximum(has_many_columns, has_many_rows(kernel, _ROWS_FOR_FEW_COLUMNS))
    else:
        is_worth_it = sizes.maximum(
            is_worth_it, has_many_rows(kernel, 1) * is_packed_in_tasks(kernel, offset)
        )
    if not isinstance(columns, int):
        is_worth_it *= sizes.clamp(columns - 1, 0, 1)
    return 1 - is_worth_it


def is_packed_in_tasks(kernel: MatVecKernel, offset: Size) -> Size:
    """1 where one task is all that reads a panel, and can copy it in whole vectors. Otherwise 0."""
    if sizes.stride_along(offset, kernel.column) != 1:
        return 0
    fits = [
        (1 - has_many_rows(kernel, rows)) * is_at_most(kernel.depth, depth)
        for rows, depth in _ROWS_AND_DEPTHS_IN_A_TASK
    ]
    return functools.reduce(sizes.maximum, fits)


def _site(kernel: ContractionKernel, left: Load, values: Array, drafts: Drafts) -> Site:
    depth, dtype = kernel.depth, left.dtype
    steps = [sizes.stride_along(x, depth) for x in left.at if depth in sizes.indices_of(x)]
    if len(steps) > 1 and not dtype.is_float:
        steps = [sizes.stride_along(drafts.layouts.offset(left), depth)]
    limits = None if dtype.is_float else (int(values.min(initial=0)), int(values.max(initial=0)))
    return Site(
        left=Contents(dtype, limits=None if dtype.is_float else _with_fill(kernel, left, drafts)),
        right=(Contents(kernel.right.format.planes[0], limits=limits, values=values),),
        terms=sizes.high(volume((*kernel.taps, depth))),
        depth=depth.extent if steps == [1] else 1,
        precision=drafts.context.precision,
        origins=kernel.origins,
    )


def _with_fill(kernel: ContractionKernel, left: Load, drafts: Drafts) -> tuple[int, int]:
    lowest, highest = limits_of(left, drafts)
    return min(lowest, kernel.fill), max(highest, kernel.fill)


def packed_in_panels(
    values: Array,
    product: Product,
    batch: Axes,
    column: Index,
    depths: Shape,
    panel: int,
    drafts: Drafts,
) -> Operand:
    """Zero-padded panels of columns, in which the depths of one lane lie side by side."""
    group, axis = group_of(product), len(batch)
    if product.unit == "amx":
        # To AMX the taps and the depth are one sum, in whole steps.
        depths = (sizes.flatten_index(depths, values.shape[axis + 1 :]),)
        values = padded(values.reshape(*values.shape[: axis + 1], -1), -1, AMX_SIDE * group)
    values = padded(values, axis, panel)
    shape = (*values.shape[:axis], -1, panel, *values.shape[axis + 1 : -1])
    panels = np.moveaxis(values.reshape(*shape, values.shape[-1] // group, group), axis + 1, -2)
    *taps, depth = depths
    at = (*batch, column // panel, *taps, depth // group, column % panel, depth % group)
    if product.has_lists:
        assert isinstance(drafts.target, CpuTarget)
        outer, inner = panels.shape[: axis + 1], panels.shape[axis + 1 :]
        each = panels.reshape(math.prod(outer), -1, *inner[-3:])
        panels = with_lists(each, lanes_of(drafts.target, product.accumulator)).reshape(*outer, -1)
        at = (*at[: axis + 1], sizes.flatten_index(at[axis + 1 :], inner))
    return drafts.packed(product.right, panels, at)


def _packed_while_running(kernel: ContractionKernel, is_needed: Size, drafts: Drafts) -> Operand:
    """The layout of `packed_in_panels`, by a kernel."""
    read, batch, column, panel = kernel.right.element, kernel.batch, kernel.column, kernel.panel
    taps, depth, format = kernel.taps, kernel.depth, kernel.product.right
    group = group_of(kernel.product)

    def body(*at: Size) -> Expr:
        number, *own_taps, step, lane, member = at[len(batch) :]
        position = number * panel + lane
        values = (*at[: len(batch)], *own_taps, step * group + member, position)
        element = substitute(read, sizes.bind_indices((*batch, *taps, depth, column), values))
        return format.encode(guarded(as_stored(element), ex.less(position, column.extent)))

    leading, inner = ([axis.extent for axis in axes] for axes in (batch, taps))
    count = sizes.ceil_divide(column.extent, panel) * is_needed
    shape = (*leading, count, *inner, depth.extent // group, panel, group)
    panels = drafts.define("panels", format.planes[0], shape, body, kernel.origins)
    drafts.operands.add(panels)
    at = (*batch, column // panel, *taps, depth // group, column % panel, depth % group)
    return Operand(format, (Load(panels, at, ex.TRUE),))
