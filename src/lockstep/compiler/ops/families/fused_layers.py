"""The norms, activations and products that onnxruntime's optimizers fuse."""

from __future__ import annotations

import functools
import inspect

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Operand, Tensor
from lockstep.compiler.ir.sizes import Shape
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.products import gemm
from lockstep.compiler.ops.shared import activations, views
from lockstep.compiler.ops.shared import normalization as normalizing
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.broadcasting import elementwise, stretch
from lockstep.compiler.ops.shared.indexing import take
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.compiler.ops.shared.requirements import require_rank, require_shape
from lockstep.compiler.ops.shared.resampling import sum_of
from lockstep.dtypes import DType


def _wide_sum(b: Builder, first: Tensor, *others: Tensor | None) -> Tensor:
    """A sum in the shape of `first`, which narrow floats cannot overflow."""
    terms = [first, *[stretch(b, other, first.shape) for other in others if other]]
    return b.map(first.dtype.computed, first.shape, lambda *at: sum_of(x[at] for x in terms))


@operator("SkipLayerNormalization", domain="com.microsoft")
def skip_layer_normalization(
    b: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _wide_sum(b, x, skip, bias)
    values, mean, factor = normalizing.standardize(b, total, [b.axis(-1, x.rank)], epsilon)
    result = normalizing.scale_and_shift(b, values, scale, shift, x.dtype)
    return [result, mean, factor, views.converted(b, total, x.dtype)]


@operator("SkipSimplifiedLayerNormalization", domain="com.microsoft")
def skip_rms_normalization(
    b: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total, axes = _wide_sum(b, x, skip, bias), [b.axis(-1, x.rank)]
    values, factor = normalizing.divide_by_root_mean_square(b, total, axes, epsilon)
    result = normalizing.scale_and_shift(b, values, scale, None, x.dtype)
    mean = b.map(factor.dtype, factor.shape, lambda *at: 0)
    return [result, mean, factor, views.converted(b, total, x.dtype)]


@operator("EmbedLayerNormalization", domain="com.microsoft")
def embed_layer_normalization(
    b: Builder,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    require_rank(b, tokens, 2, "input_ids")
    (batch, length), dtype = tokens.shape, token_table.dtype
    positions = positions or b.map(DType.INT64, [length], lambda position: position)
    lookups = [(token_table, tokens), (position_table, positions), (segment_table, segments)]
    if segments and not segment_table:
        raise b.invalid("it has segment_ids, but no segment_embedding")
    rows = [take(b, table, ids, 0, from_end=False) for table, ids in lookups if table and ids]
    total = _wide_sum(b, *rows)
    values = normalizing.standardize(b, total, [total.rank - 1], epsilon).values
    require_shape(b, mask, tokens.shape, "mask")

    def is_token(at: Shape, over: Shape) -> Operand:
        return ex.cast(ex.equal(mask[at + over], 1), DType.INT32) if mask else 0

    return [
        normalizing.scale_and_shift(b, values, scale, shift, dtype),
        b.reduce("add", DType.INT32, [batch], [length], is_token),
        views.converted(b, total, dtype),
    ]


@operator("Gelu", domain="com.microsoft")
@operator("BiasGelu", domain="com.microsoft")
def bias_gelu(b: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return elementwise(b, activations.gelu, _wide_sum(b, x, bias), dtype=x.dtype)


@operator("FastGelu", domain="com.microsoft")
def fast_gelu(b: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return elementwise(b, activations.gelu_tanh, _wide_sum(b, x, bias), dtype=x.dtype)


@operator("QuickGelu", domain="com.microsoft")
def quick_gelu(b: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return elementwise(b, lambda value: activations.swish(value, alpha), x)


def _as_matrices(b: Builder, x: Tensor, rows_first: int, transposed: int) -> Tensor:
    """An operand with its matrix last. With `rows_first`, its rows come before the batch's axes."""
    if rows_first and x.rank > 2:
        x = views.transpose(b, x, [*range(1, x.rank - 1), 0, x.rank - 1])
    return views.swap_last_axes(b, x) if transposed and x.rank > 1 else x


@operator("FusedMatMul", domain="com.microsoft")
@operator("TransposeMatMul", domain="com.microsoft")
def fused_matmul(
    b: Builder,
    left: Tensor,
    right: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    left, right = (
        _as_matrices(b, left, transBatchA, transA),
        _as_matrices(b, right, transBatchB, transB),
    )
    product = matrix_product(b, left, right, left.dtype.computed)
    return elementwise(b, lambda value: value * alpha, product, dtype=left.dtype)


@operator("FusedGemm", domain="com.microsoft")
def fused_gemm(
    b: Builder,
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    *,
    activation: str,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    **prefixed: float,
) -> Tensor:
    """The activation's own attributes have the prefix `activation_`."""
    require_choice(b, "activation", activation, activations.BY_OPERATOR)
    function = activations.BY_OPERATOR[activation]
    names = list(inspect.signature(function).parameters)[1:]
    given = {name: prefixed[key] for name in names if (key := f"activation_{name}") in prefixed}
    product = gemm(b, left, right, addend, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return elementwise(b, functools.partial(function, **given), product)
