"""Recognizes the maps that quantize to bytes and dequantize them, with constant parameters."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Apply, Const, Expr, Load
from lockstep.compiler.ir.traversal import inline, is_tangled
from lockstep.compiler.rewrite.neighbourhood import Neighbourhood
from lockstep.dtypes import DType

BYTES = (DType.UINT8, DType.INT8)
SIGN_BIT, LARGEST_CODE = 128, 255


def has_codes(graph: prim.Graph) -> bool:
    types = (*BYTES, DType.FLOAT8_E4M3FN)
    return any(x.dtype in types for step in graph.primitives for x in step.inputs + step.outputs)


def flipped(code: Expr) -> Expr:
    """An int8 plus 128 as a uint8, or the reverse."""
    if code.dtype is DType.INT8:
        return ex.bitcast(code, DType.UINT8) ^ SIGN_BIT
    return ex.bitcast(code ^ SIGN_BIT, DType.INT8)


def unflipped(code: Expr) -> Expr | None:
    """What this is `flipped` from."""
    match code:
        case (
            Apply(name="xor", operands=(Apply(name="bitcast", operands=(source,)), _))
            | Apply(name="bitcast", operands=(Apply(name="xor", operands=(source, _)),))
        ) if source.dtype in BYTES and flipped(source) is code:
            return source
    return None


@dataclass(frozen=True)
class Rounding:
    """A uint8 that is `rint(steps) + zero`, saturated. NaN gives 0, or 128 if it `was_signed`."""

    steps: Expr
    zero: int
    was_signed: bool

    @property
    def code(self) -> Expr:
        if self.was_signed:
            return flipped(
                ex.cast(ex.apply("rint", self.steps) + (self.zero - SIGN_BIT), DType.INT8)
            )
        return ex.cast(ex.apply("rint", self.steps) + self.zero, DType.UINT8)

    def of_number(self, steps: Expr) -> Expr:
        """The code of other steps, which are never NaN."""
        return Rounding(steps, self.zero, was_signed=False).code


def rounding_of(code: Expr) -> Rounding | None:
    signed = unflipped(code)
    match code if signed is None else signed:
        case Apply(
            name="cast",
            operands=(
                Apply(name="add", operands=(Apply(name="rint") as nearest, Const() as zero)),
            ),
        ) if code.dtype is DType.UINT8 and nearest.dtype is DType.FLOAT32:
            shifted = zero.value + (0 if signed is None else SIGN_BIT)
            if shifted in range(LARGEST_CODE + 1):
                return Rounding(nearest.operands[0], int(shifted), signed is not None)
    return None


def rounding_in(step: prim.Primitive | None) -> Rounding | None:
    is_map = isinstance(step, prim.Map) and step.output.dtype is DType.UINT8
    return rounding_of(step.body) if is_map and isinstance(step, prim.Map) else None


@dataclass(frozen=True)
class Decoding:
    """The value `(codes - zero) * scale`, which is 0 where the guard of `codes` fails."""

    codes: Load
    zero: int
    scale: float = 1.0

    @property
    def padded(self) -> Expr:
        """The codes, with the zero point where their guard fails."""
        return ex.select(self.codes.guard, self.codes, self.zero)

    @property
    def centered(self) -> Expr:
        wide = ex.cast(self.padded, DType.INT32)
        return wide - self.zero if self.zero else wide

    @property
    def real(self) -> Expr:
        wide = ex.cast(ex.cast(self.padded, DType.INT32), DType.FLOAT32)
        return (wide - self.zero if self.zero else wide) * self.scale


def decoding_of(graph: Neighbourhood, body: Expr) -> Decoding | None:
    """If the body of a map dequantizes bytes to float32, or subtracts their zero point in int32."""
    scale, zero = 1.0, 0
    match body:
        case Apply(name="mul", operands=(scaled, Const(dtype=DType.FLOAT32) as factor)):
            body, scale = scaled, factor.value
    match body:
        case Apply(name="cast", dtype=DType.FLOAT32, operands=(whole,)):
            body = whole
    match body:
        case Apply(name="sub", operands=(wide, Const(dtype=DType.INT32) as shift)):
            body, zero = wide, shift.value
    match body:
        case Apply(name="cast", dtype=DType.INT32, operands=(Load(guard=ex.TRUE) as codes,)):
            dtype = codes.tensor.dtype
            is_code = dtype in BYTES and dtype.limits[0] <= zero <= dtype.limits[1]
            if is_code and codes.tensor.data is None and 0 < scale < math.inf:
                return _from_unsigned(graph, Decoding(codes, zero, scale))
    return None


def _from_unsigned(graph: Neighbourhood, decoding: Decoding) -> Decoding:
    source = graph.through_views(decoding.codes)
    if isinstance(source, Load) and source.guard is ex.TRUE and source.dtype is DType.INT8:
        body = graph.body_of(source.tensor)
        unsigned = None if body is None else unflipped(inline(source, body))
        if isinstance(unsigned, Load) and unsigned.guard is ex.TRUE:
            return Decoding(unsigned, decoding.zero + SIGN_BIT, decoding.scale)
    return decoding


def decoding_behind(graph: Neighbourhood, value: Expr) -> Decoding | None:
    """If this loads, perhaps through views, from a map that has a decoding."""
    load = graph.through_views(value)
    if not isinstance(load, Load) or load.tensor.dtype not in (DType.FLOAT32, DType.INT32):
        return None
    body = graph.body_of(load.tensor)
    if body is None or is_tangled(load) or (decoding := decoding_of(graph, body)) is None:
        return None
    codes = inline(load, decoding.codes)
    return replace(decoding, codes=codes) if isinstance(codes, Load) else None
