"""Activations as functions of one scalar, for every family that ends in one."""

from __future__ import annotations

import math
from collections.abc import Callable

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Operand


def clip(x: Expr, lowest: Operand | None, highest: Operand | None) -> Expr:
    """`x` between two bounds. Where they cross, `highest` wins."""
    x = x if lowest is None else ex.apply("max", x, lowest)
    return x if highest is None else ex.apply("min", x, highest)


def relu(x: Expr) -> Expr:
    return ex.apply("max", x, 0)


def leaky_relu(x: Expr, alpha: Operand = 0.01) -> Expr:
    return ex.select(x < 0, x * alpha, x)


def thresholded_relu(x: Expr, alpha: float = 1.0) -> Expr:
    return ex.select(x > alpha, x, 0)


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return ex.select(x < 0, ex.apply("expm1", x) * alpha, x)


def selu(x: Expr, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Expr:
    return elu(x, alpha) * gamma


def celu(x: Expr, alpha: float = 1.0) -> Expr:
    return ex.select(x < 0, ex.apply("expm1", x / alpha) * alpha, x)


def tanh(x: Expr) -> Expr:
    return ex.apply("tanh", x)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + ex.apply("exp", -x))


def hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clip(x * alpha + beta, 0, 1)


def swish(x: Expr, alpha: float = 1.0) -> Expr:
    return x / (1 + ex.apply("exp", x * -alpha))


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, 1 / 6)


def softplus(x: Expr) -> Expr:
    return relu(x) + ex.apply("log1p", ex.apply("exp", -abs(x)))


def softsign(x: Expr) -> Expr:
    return x / (1 + abs(x))


def mish(x: Expr) -> Expr:
    """`x * tanh(softplus(x))` with one exponential. From 20 on, the factor rounds to one."""
    power = ex.apply("exp", ex.apply("min", x, 20))
    square_less_one = power * (power + 2)
    return x * (square_less_one / (square_less_one + 2))


def gelu(x: Expr) -> Expr:
    return x * ex.apply("fma", ex.apply("erf", x * math.sqrt(0.5)), 0.5, 0.5)


def gelu_tanh(x: Expr) -> Expr:
    """GELU's approximation, with `(1 + tanh(u)) / 2` as `sigmoid(2 * u)`, which does not cancel."""
    slope = -2 * math.sqrt(2 / math.pi)
    return x / (1 + ex.apply("exp", x * ex.apply("fma", x * x, slope * 0.044715, slope)))


# The keywords of each function are the attributes of its operator, with the same defaults.
BY_OPERATOR: dict[str, Callable[..., Expr]] = {
    "Relu": relu,
    "LeakyRelu": leaky_relu,
    "ThresholdedRelu": thresholded_relu,
    "Elu": elu,
    "Selu": selu,
    "Celu": celu,
    "Tanh": tanh,
    "Sigmoid": sigmoid,
    "HardSigmoid": hard_sigmoid,
    "Swish": swish,
    "HardSwish": hard_swish,
    "Softplus": softplus,
    "Softsign": softsign,
    "Mish": mish,
}
