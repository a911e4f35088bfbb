"""The GPU's table of products, and the rows in which its kernels read weights."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TypeVar

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Load
from lockstep.compiler.schedule import formats
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.context import Context
from lockstep.compiler.schedule.cpu.integers import copied_into
from lockstep.compiler.schedule.cuda.matvec import always_streams, with_matvec
from lockstep.compiler.schedule.cuda.row_major import with_transposed_copy
from lockstep.compiler.schedule.formats import (
    BFLOAT16,
    E4M3,
    FLOAT16,
    FLOAT32,
    TF32,
    Contents,
    Operand,
)
from lockstep.compiler.schedule.kernels import (
    AttentionKernel,
    ContractionKernel,
    Kernel,
    ProductKernel,
    volume,
)
from lockstep.compiler.schedule.operands import Drafts, padded
from lockstep.compiler.schedule.products import Product, Site, first_fit
from lockstep.compiler.schedule.ranges import limits_of
from lockstep.dtypes import Array, DType
from lockstep.program.target import Target

# Rows of weights start at multiples of this, so that they load as whole vectors.
_ROW_MULTIPLE = 16
_Kernel = TypeVar("_Kernel", bound=ProductKernel)

# In a shorter sum, most of a tensor core's step would be padding.
_mma = functools.partial(
    Product,
    accumulator=DType.FLOAT32,
    unit="tensor cores",
    needs=("tensor cores",),
    shortest_sum=16,
)
_three_products = functools.partial(_mma, left=FLOAT32, effort=6, has_partial_sums=True)
_bytes = functools.partial(
    Product,
    left=formats.UINT8,
    right=formats.INT8,
    accumulator=DType.INT32,
    shortest_sum=16,
    rule="narrow_integers",
)
_FLOAT64 = formats.plain(DType.FLOAT64)
_doubles = functools.partial(
    _mma, left=_FLOAT64, right=_FLOAT64, accumulator=DType.FLOAT64, unit="vectors"
)

# The best comes first. Kernels convert an operand that is stored in another float format.
PRODUCTS = [
    _bytes(name="u8-i8", instruction="bytes", unit="tensor cores", needs=("int8",), effort=0.5),
    _bytes(name="generic-u8-i8", instruction="mma.sync", needs=("mma",)),
    _bytes(name="dp4a-u8-i8", instruction="dp4a", needs=("dp4a",)),
    _mma(
        name="fp8",
        left=E4M3,
        right=E4M3,
        instruction="e4m3",
        needs=("fp8",),
        rule="fp8_cores",
        effort=0.5,
        has_rough_sums=True,
    ),
    _mma(name="fp16", left=FLOAT16, right=FLOAT16, instruction="16 bits", precision="fp16"),
    _mma(name="bf16", left=BFLOAT16, right=BFLOAT16, instruction="16 bits", precision="bf16"),
    _mma(name="tf32", left=TF32, right=TF32, instruction="tf32", precision="tf32", effort=2),
    # Splitting weights beforehand spares the kernel that work, and takes twice the memory.
    _three_products(
        name="split-tf32x3",
        right=formats.TF32_PAIR,
        instruction="split",
        rule="split_weights",
        needs=("fast tf32",),
    ),
    _three_products(name="tf32x3", right=FLOAT32, instruction="tf32x3"),
    _mma(
        name="generic-fp16",
        left=FLOAT16,
        right=FLOAT16,
        instruction="mma.sync",
        unit="vectors",
        needs=("mma",),
        precision="fp16",
    ),
    _doubles(name="wide-fp64", instruction="m16n8k4", needs=("wide fp64 mma",)),
    _doubles(name="fp64", instruction="m8n8k4", needs=("fp64 mma",)),
]


def with_product(kernel: ContractionKernel, drafts: Drafts) -> ContractionKernel:
    """The kernel with the first product that fits, and its operands where that reads them."""
    batch, column, depths = kernel.batch, kernel.column, (*kernel.taps, kernel.depth)
    values = drafts.constant_values(kernel.right.element, (*batch, column, *depths))
    if values is not None and (on_bytes := _on_bytes(kernel, values, drafts)):
        return on_bytes
    if values is not None and (on_e4m3 := _on_e4m3(kernel, values, drafts)):
        return on_e4m3
    left = Operand.of(drafts.strided(kernel.left.element, kernel.walk, kernel.origins))
    if values is None:
        # Many pixels share a filter, so a copy with its channels last soon pays.
        is_filter = bool(kernel.taps)
        walk = (*batch, column, *depths) if is_filter else (*batch, *depths, column)
        right = drafts.strided(kernel.right.element, walk, kernel.origins, contiguous=is_filter)
        kernel = replace(kernel, left=left, right=Operand.of(right))
        kernel = with_matvec(with_product_as_stored(kernel, drafts.context), drafts)
        return with_transposed_copy(kernel, drafts)
    values = padded(values, -1, _ROW_MULTIPLE)
    dtype = drafts.readable_type(kernel.right.format.planes[0])
    site = replace(
        _site(replace(kernel, left=left), drafts.context), right=(Contents(dtype, values=values),)
    )
    # Split weights would only double the bytes that a single row has to wait for.
    table = [x for x in PRODUCTS if not (x.right is formats.TF32_PAIR and always_streams(kernel))]
    product = first_fit(table, site, drafts.context)
    # Rounding waits until fusion has shown which kernels stay wide.
    is_packed = product.precision is None and product.right is not kernel.product.right
    stored = product.right if is_packed else formats.plain(dtype)
    weights = drafts.packed(stored, values, (*batch, column, *depths))
    return with_matvec(replace(kernel, product=product, left=left, right=weights), drafts)


def multiplies_bytes(weights: Array, target: Target) -> bool:
    """Whether a product of bytes is the best for these integers. Triton's float16 beats others."""
    contents, present = _integers(weights), [x for x in PRODUCTS if x.runs_on(target)]
    best = [x for x in present if x.unit == "tensor cores"] or present
    return any(product.right.holds(contents) for product in best)


def _integers(values: Array) -> Contents:
    return Contents(DType.INT32, limits=(int(values.min(initial=0)), int(values.max(initial=0))))


def _on_bytes(kernel: ContractionKernel, values: Array, drafts: Drafts) -> ContractionKernel | None:
    """Both operands in a smaller type, if they are integers that a product can take so."""
    left, origins = kernel.left.element, kernel.origins
    if left.dtype is not DType.INT32 or not isinstance(left, Load):
        return None
    lowest, highest = limits_of(left, drafts)
    codes = Contents(DType.INT32, limits=(lowest, max(highest, kernel.fill)))
    site = replace(_site(kernel, drafts.context), left=codes, right=(_integers(values),))
    if (product := first_fit(PRODUCTS, site, drafts.context)) is kernel.product:
        return None
    read = drafts.strided(copied_into(product.left, left, drafts, origins), kernel.walk, origins)
    at = (*kernel.batch, kernel.column, *kernel.taps, kernel.depth)
    weights = drafts.packed(product.right, padded(values, -1, _ROW_MULTIPLE), at)
    return replace(kernel, product=product, left=Operand(product.left, (read,)), right=weights)


def _on_e4m3(kernel: ContractionKernel, values: Array, drafts: Drafts) -> ContractionKernel | None:
    """Both operands as they are stored, if a product takes that type. Others take float16."""
    dtype, context, origins = DType.FLOAT8_E4M3FN, drafts.context, kernel.origins
    if any(x.format.planes != (dtype,) for x in kernel.operands):
        return None
    site = replace(_site(kernel, context), precision=context.precision_of(origins))
    product = first_fit([x for x in PRODUCTS if x.left is E4M3], site, context)
    if product.left is not E4M3:
        return None
    read = drafts.strided(kernel.left.element, kernel.walk, origins, dtype=dtype)
    at = (*kernel.batch, kernel.column, *kernel.taps, kernel.depth)
    weights = drafts.packed(E4M3, padded(values, -1, _ROW_MULTIPLE), at)
    return replace(kernel, product=product, left=Operand(E4M3, (read,)), right=weights)


def with_product_as_stored(kernel: _Kernel, context: Context) -> _Kernel:
    """The kernel with the first product that fits its operands as they are."""
    return replace(kernel, product=first_fit(PRODUCTS, _site(kernel, context), context))


def kept_wide(kernel: Kernel, context: Context) -> Kernel:
    """A kernel that has taken in one of the wide nodes may not round its operands."""
    if not (isinstance(kernel, ProductKernel) and kernel.product.precision):
        return kernel
    wide = replace(context, precision=context.precision_of(kernel.origins))
    return with_product_as_stored(kernel, wide)


def _site(kernel: ProductKernel, context: Context) -> Site:
    types = [
        DType.FLOAT16 if isinstance(x.format, BlockFormat) else x.format.planes[0]
        for x in kernel.operands
    ]
    if isinstance(kernel, AttentionKernel):
        # It decodes a cache that is stored in integers.
        types = [x if x.is_float else DType.FLOAT32 for x in types]
    left, *right = map(Contents, types)
    # Attention has no generic kernel, so no sum of it is too short.
    terms = sizes.INT64_MAX
    if isinstance(kernel, ContractionKernel):
        terms = sizes.high(volume((*kernel.taps, kernel.depth)))
    return Site(
        left=left,
        right=tuple(right),
        terms=terms,
        precision=context.precision,
        origins=kernel.origins,
    )
