"""The activation operators. Their formulas are in `ops/shared/activations.py`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import activations, views
from lockstep.compiler.ops.shared.attributes import require_choice, require_known
from lockstep.compiler.ops.shared.broadcasting import stretch
from lockstep.compiler.ops.shared.operands import numeric, require_one_type
from lockstep.dtypes import DType

_GELUS = {"none": activations.gelu, "tanh": activations.gelu_tanh}


def lowering_of(function: Callable[..., Expr]) -> Callable[..., Tensor]:
    _, *keywords = inspect.signature(function).parameters

    def lower(b: Builder, x: Tensor, **attributes: float) -> Tensor:
        require_known(b, attributes, *keywords)
        return numeric(b, functools.partial(function, **attributes), x)

    return lower


for _name, _function in activations.BY_OPERATOR.items():
    operator(_name)(lowering_of(_function))


@operator("PRelu", since=7)
def parametric_relu(b: Builder, x: Tensor, slope: Tensor) -> Tensor:
    return numeric(b, activations.leaky_relu, x, stretch(b, slope, x.shape))


@operator("PRelu")
def parametric_relu_by_channel(b: Builder, x: Tensor, slope: Tensor) -> Tensor:
    """PRelu before opset 7, where a vector has a slope for each channel."""
    if slope.rank == 1:
        slope = views.reshape(b, slope, (*slope.shape, *[1] * (x.rank - 2)))
    return parametric_relu(b, x, slope)


@operator("Gelu")
def gelu(b: Builder, x: Tensor, *, approximate: str = "none") -> Tensor:
    require_choice(b, "approximate", approximate, _GELUS)
    return numeric(b, _GELUS[approximate], x)


@operator("Shrink")
def shrink(b: Builder, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    def shrunk(value: Expr) -> Expr:
        real = value if value.dtype.is_float else ex.cast(value, DType.FLOAT64)
        result = ex.select(real < -lambd, real + bias, ex.select(real > lambd, real - bias, 0))
        return ex.cast(result, value.dtype)

    return numeric(b, shrunk, x)


@operator("Clip")
def clip_to_attributes(
    b: Builder, x: Tensor, *, min: float | None = None, max: float | None = None
) -> Tensor:
    return numeric(b, lambda value: activations.clip(value, min, max), x)


@operator("Clip", since=11)
def clip(
    b: Builder, x: Tensor, lowest: Tensor | None = None, highest: Tensor | None = None
) -> Tensor:
    require_one_type(x, *filter(None, (lowest, highest)))
    low = b.single_value(lowest, "min") if lowest else None
    high = b.single_value(highest, "max") if highest else None
    return numeric(b, lambda value: activations.clip(value, low, high), x)
