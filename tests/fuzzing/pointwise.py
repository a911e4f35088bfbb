"""Moves that compute element by element. A move takes a sketch and a value, and gives a value."""

import numpy as np

from fuzzing.sketch import (
    BOOL,
    F32,
    FLOATS,
    I32,
    I64,
    INTEGERS,
    TYPES,
    each,
    fixed,
    need,
    onnx_type,
)

NUMBERS = (*FLOATS, *INTEGERS)
WIDE_NUMBERS = (*FLOATS, I32, I64, np.dtype(np.uint32), np.dtype(np.uint64))


def broadcast_shape(*values):
    rank = max(x.rank for x in values)
    shapes = [fixed(*[1] * (rank - x.rank)) + x.shape for x in values]
    return tuple(
        each(lambda *numbers: np.broadcast_shapes(*zip(numbers))[0], *extents)
        for extents in zip(*shapes, strict=True)
    )


def combined(s, operator, operands, dtype=None, **attributes):
    return s.node(operator, operands, broadcast_shape(*operands), dtype, **attributes)


def scaled(s, operator, x, number):
    return s.node(operator, [x, s.constant(number, x.dtype)])


def activation(s, x):
    operators = "Relu Relu Sigmoid Tanh Erf Neg Abs LeakyRelu HardSigmoid HardSwish Softplus Elu"
    others = "Exp Sin Cos Atan Softsign Gelu Mish Selu Floor Ceil Round Sign Reciprocal"
    names = (others if s.chance(0.3) else operators).split()
    return s.node(s.choose(*names), [s.cast(x, *FLOATS)])


def of_positive(s, x):
    x = s.cast(x, *FLOATS)
    x = x if s.chance(0.1) else scaled(s, "Add", s.node("Abs", [x]), 0.5)
    if s.chance(0.4):
        return scaled(s, "Pow", x, s.choose(2, 0.5, -1, 3, 1.5))
    return s.node(s.choose("Sqrt", "Log"), [x])


def arithmetic(s, x):
    x = s.cast(x, *NUMBERS)
    other = s.broadcast_operand(x)
    if s.chance(0.1):
        grown = [s.extent() if extent == fixed(1)[0] else extent for extent in x.shape]
        other = s.operand((*[s.extent()] * s.chance(0.4), *grown), x.dtype)
    operator = s.choose("Add", "Add", "Mul", "Mul", "Sub", "Max", "Min", "Div", "Mod")
    attributes = {"fmod": int(x.dtype in FLOATS or s.chance(0.5))} if operator == "Mod" else {}
    left, right = [x, other][:: s.choose(1, -1)]
    if x.dtype in INTEGERS and operator in ("Div", "Mod"):
        s.is_portable, right = False, _without_zeros(s, right)
    return combined(s, operator, [left, right], **attributes)


def _without_zeros(s, x):
    is_zero = s.helper("Equal", [x, s.constant(0, x.dtype)], dtype=BOOL)
    return s.helper("Where", [is_zero, s.constant(3, x.dtype), x], dtype=x.dtype)


def choice(s, x):
    x = s.cast(x, *NUMBERS)
    operator = s.choose("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual")
    holds = combined(s, operator, [x, s.broadcast_operand(x)], BOOL)
    if s.chance(0.3):
        holds = combined(s, s.choose("And", "Or", "Xor"), [holds, s.broadcast_operand(x, BOOL)])
    holds = s.node("Not", [holds]) if s.chance(0.2) else holds
    if s.chance(0.2):
        return holds
    return combined(s, "Where", [holds, *[x, s.broadcast_operand(x)][:: s.choose(1, -1)]], x.dtype)


def bits(s, x):
    need(x.dtype in INTEGERS)
    if x.dtype.kind == "u" and s.chance(0.5):
        s.is_portable = False
        direction = s.choose("LEFT", "RIGHT")
        return combined(s, "BitShift", [x, s.broadcast_operand(x)], direction=direction)
    if s.chance(0.3):
        return s.node(s.choose("BitwiseNot", "Abs", "Sign"), [x])
    operator = s.choose("BitwiseAnd", "BitwiseOr", "BitwiseXor")
    return combined(s, operator, [x, s.broadcast_operand(x)])


def conversion(s, x):
    dtype = s.choose(*TYPES[12:])
    if s.chance(0.8):
        return s.cast(x, dtype)
    s.is_portable = False
    return s.node("Cast", [x], dtype=dtype, to=onnx_type(dtype))


def quantization(s, x):
    dtype = np.dtype(s.choose("uint8", "int8"))
    grid = [s.constant(s.choose(0.05, 0.25), F32), s.constant(s.between(0, 9), dtype)]
    codes = s.node("QuantizeLinear", [s.cast(x, F32), *grid], dtype=dtype)
    return s.node("DequantizeLinear", [codes, *grid], dtype=F32)


def size_arithmetic(s, x):
    """Extents as data, which the compiler carries as symbols."""
    need(x.rank)
    size = s.helper("Shape", [x], fixed(x.rank), I64)
    size = s.helper("Gather", [size, s.constant(s.axis(x))], ())
    for _ in range(s.between(0, 4)):
        if s.chance(0.2):
            size = s.cast(size, s.choose(I32, I64))
        operator = s.choose("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
        size = s.helper(operator, [size, s.constant(s.choose(2, 1, 3, -2, 7, -1), size.dtype)])
    x = s.cast(x, *NUMBERS)
    return combined(s, s.choose("Add", "Mul"), [x, s.cast(size, x.dtype)])


MOVES = {
    activation: 10,
    arithmetic: 14,
    of_positive: 2,
    choice: 3,
    bits: 3,
    conversion: 3,
    quantization: 1,
    size_arithmetic: 1,
}
