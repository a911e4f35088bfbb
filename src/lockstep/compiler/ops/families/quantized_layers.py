"""onnxruntime's quantized layers, each an ordinary operator on dequantized operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import Lowering, operator
from lockstep.compiler.ops.families.activation import lowering_of
from lockstep.compiler.ops.families.fused_layers import embed_layer_normalization
from lockstep.compiler.ops.families.logic import where
from lockstep.compiler.ops.families.pooling import average_pool, max_pool
from lockstep.compiler.ops.families.quantized_products import channels_to_back, channels_to_front
from lockstep.compiler.ops.families.recurrent import lstm
from lockstep.compiler.ops.families.reductions import global_average_pool
from lockstep.compiler.ops.families.shaping import concat
from lockstep.compiler.ops.shared import activations, views
from lockstep.compiler.ops.shared.broadcasting import elementwise
from lockstep.compiler.ops.shared.quantization import Quantized, dequantize, quantize
from lockstep.compiler.ops.shared.requirements import require_rank
from lockstep.compiler.ops.shared.softmax import softmax_over

_DOMAIN = "com.microsoft"


def _real_operands(b: Builder, triples: tuple[Tensor | None, ...]) -> list[Tensor]:
    """Dequantizes operands that each come as codes, a scale and perhaps a zero point."""
    if not triples or len(triples) % 3:
        raise b.invalid("each of its operands must come with a scale and a zero point")
    operands = []
    for start in range(0, len(triples), 3):
        codes, scale, zero_point = triples[start : start + 3]
        if codes is None or scale is None:
            raise b.invalid("one of its operands or scales is missing")
        operands.append(dequantize(b, Quantized(codes, scale, zero_point)))
    return operands


def _between_codes(arity: int, compute: Callable[..., Tensor]) -> Lowering:
    """A lowering that dequantizes `arity` operands, computes, and quantizes by the next inputs."""

    def lower(b: Builder, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        scale, zero_point, *_ = *inputs[3 * arity :], None, None
        if scale is None or inputs[0] is None:
            raise b.invalid(f"it needs {3 * arity + 1} inputs, up to the scale of its result")
        result = compute(b, *_real_operands(b, inputs[: 3 * arity]), **attributes)
        return quantize(b, result, scale, zero_point, inputs[0].dtype)

    return lower


def _in_either_layout(pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower(b: Builder, x: Tensor, *, channels_last: int = 0, **attributes: Any) -> Tensor:
        if not channels_last:
            return pool(b, x, **attributes)
        return channels_to_back(b, pool(b, channels_to_front(b, x), **attributes))

    return lower


def _softmax(b: Builder, x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    """A softmax as in the `opset` of the node that this replaced."""
    axis = b.axis(axis, x.rank)
    return softmax_over(b, x, range(axis, x.rank) if opset < 13 else [axis])


_LAYERS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "QLinearAdd": (2, lambda b, x, y: elementwise(b, Expr.__add__, x, y)),
    "QLinearMul": (2, lambda b, x, y: elementwise(b, Expr.__mul__, x, y)),
    "QLinearSigmoid": (1, lambda b, x: elementwise(b, activations.sigmoid, x)),
    "QLinearLeakyRelu": (1, lowering_of(activations.leaky_relu)),
    "QLinearSoftmax": (1, _softmax),
    "QLinearAveragePool": (1, _in_either_layout(average_pool)),
    "QLinearGlobalAveragePool": (1, _in_either_layout(global_average_pool)),
}

for _name, _layer in _LAYERS.items():
    operator(_name, domain=_DOMAIN)(_between_codes(*_layer))


@operator("QLinearWhere", domain=_DOMAIN)
def qlinear_where(b: Builder, condition: Tensor, *inputs: Tensor | None) -> Any:
    return _between_codes(2, lambda b, x, y: where(b, condition, x, y))(b, *inputs)


@operator("QLinearConcat", domain=_DOMAIN)
def qlinear_concat(
    b: Builder, scale: Tensor, zero_point: Tensor, *inputs: Tensor | None, axis: int
) -> Tensor:
    joined = concat(b, *_real_operands(b, inputs), axis=axis)
    return quantize(b, joined, scale, zero_point, zero_point.dtype)


@operator("NhwcMaxPool", domain=_DOMAIN)
def channels_last_max_pool(b: Builder, x: Tensor, **geometry: Any) -> Tensor:
    return channels_to_back(b, max_pool(b, channels_to_front(b, x), **geometry)[0])


@operator("QEmbedLayerNormalization", domain=_DOMAIN)
def quantized_embedding(
    b: Builder,
    tokens: Tensor,
    segments: Tensor | None,
    *inputs: Tensor | None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    """After five weights come the mask, the weights' scales, and their zero points."""
    if len(inputs) != 16:
        raise b.invalid(f"it has {len(inputs) + 2} inputs instead of 18")
    triples = list(zip(inputs[:5], inputs[6:11], inputs[11:], strict=True))
    segment_table = triples.pop(2)
    words, positions, scale, shift = _real_operands(b, sum(triples, ()))
    kinds = _real_operands(b, segment_table)[0] if segments else None
    return embed_layer_normalization(
        b, tokens, segments, words, positions, kinds, scale, shift, inputs[5], epsilon=epsilon
    )[:2]


def _gate_weights(b: Builder, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Dequantizes an LSTM's weights, which are transposed, with scales by direction or column."""
    require_rank(b, codes, 3, "a weight")
    scale, zero_point = (
        views.reshape(b, x, (x.shape[0], 1, x.shape[1])) if x.rank == 2 else x
        for x in (scale, zero_point)
    )
    return views.swap_last_axes(b, dequantize(b, Quantized(codes, scale, zero_point, axis=0)))


@operator("DynamicQuantizeLSTM", domain=_DOMAIN)
def lstm_with_quantized_weights(
    b: Builder, x: Tensor, w: Tensor, r: Tensor, *inputs: Tensor | None, **options: Any
) -> list[Tensor]:
    """The activations stay in float32, where onnxruntime rounds them to eight bits at each step."""
    parameters = [parameter for parameter in inputs[5:] if parameter]
    if len(parameters) != 4:
        raise b.invalid("W and R must each come with a scale and a zero point")
    weights = _gate_weights(b, w, *parameters[:2]), _gate_weights(b, r, *parameters[2:])
    return lstm(b, x, *weights, *inputs[:5], **options)
