"""How two tiles are multiplied in each precision."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.compiler.codegen.cuda.tensor_cores.writer import Writer, instruction
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Expr, Load
from lockstep.compiler.schedule.splitting import HALF_TF32_PLACE, TF32_BITS
from lockstep.compiler.schedule.storage import nudged_load_in
from lockstep.dtypes import DType

_NARROW_TYPES = {"fp16": "tl.float16", "bf16": "tl.bfloat16"}
# From here on, rounding to TF32 could overflow.
_HUGE = 2.0**127
_LEAST_FLOAT16 = 2.0**-24


@dataclass(frozen=True)
class Operand:
    """One load, or the high and the low half of a weight. If nudged, it needs no rounding."""

    loads: tuple[Load, ...]
    is_nudged: bool = False

    @staticmethod
    def of(element: Expr) -> Operand:
        match element:
            case Load():
                return Operand((element,))
            case ex.Apply(name="add", operands=(Load() as upper, Load() as lower)):
                return Operand((upper, lower))
        load = nudged_load_in(element)
        assert load is not None, "an operand is not in memory"
        return Operand((load,), is_nudged=True)

    @property
    def itemsize(self) -> int:
        return sum(load.tensor.dtype.itemsize for load in self.loads)


@dataclass(frozen=True)
class Products:
    """`mode` is `fp16`, `bf16`, `tf32`, or `tf32x3`, three products of high and low halves."""

    mode: str
    may_round: bool

    @staticmethod
    def of(precision: str, *operands: Operand) -> Products:
        """Products of float16 operands are exact in float32, so they need no wider mode."""
        halves = all(x.tensor.dtype is DType.FLOAT16 for y in operands for x in y.loads)
        mode = "fp16" if halves else {"fp32": "tf32x3"}.get(precision, precision)
        return Products(mode, may_round=precision != "fp32")

    @property
    def itemsize(self) -> int:
        return 2 if self.mode in _NARROW_TYPES else 4

    @property
    def effort(self) -> int:
        """The tensor cores' time, in that of a float16 product."""
        return {"tf32": 2, "tf32x3": 6}.get(self.mode, 1)

    def converted(self, writer: Writer, tile: str, is_nudged: bool = False) -> str:
        tile = f"{tile}.to({_NARROW_TYPES.get(self.mode, 'tl.float32')})"
        if self.mode == "tf32" and not is_nudged:
            # The tensor cores would cut the low bits off, which biases every product towards zero.
            tile = instruction("cvt.rna.tf32.f32").format(tile)
        return writer.let(tile, "operand")

    def wide_dot(self, writer: Writer, left: str, right: str, addend: str) -> str:
        """`left` is float32 from 0 to 1. Beside float16, it keeps its accuracy as two halves."""
        if self.mode != "fp16" or self.may_round:
            return self.dot(self.converted(writer, left), right, addend)
        # Infinities must come from the high half alone, so that is zero only where `left` is.
        high = self.converted(
            writer, f"tl.where({left} > 0, tl.maximum({left}, {_LEAST_FLOAT16}), {left})"
        )
        rest = writer.let(self.dot(self.converted(writer, f"({left} - {high})"), right), "rest")
        finite_rest = f'tl.where(tl.abs({rest}) < float("inf"), {rest}, 0.0)'
        return self.dot(high, right, f"{addend} + {finite_rest}")

    def dot(self, left: str, right: str, addend: str | None = None) -> str:
        precision = "" if self.mode in _NARROW_TYPES else f', input_precision="{self.mode}"'
        return f"tl.dot({left}, {right}, {addend}{precision})"


def dot_with_halves(writer: Writer, left: str, upper: str, lower: str, addend: str) -> str:
    """`tf32x3` with a right operand that is split already."""
    let, single = writer.let, Products("tf32", may_round=False)
    bits, size = let(f"{left}.to(tl.int32, bitcast=True)", "bits"), let(f"tl.abs({left})", "size")
    rounded = f"tl.where({size} < {_HUGE}, {bits} + {HALF_TF32_PLACE}, {bits})"
    high = let(f"({rounded} & {TF32_BITS}).to(tl.float32, bitcast=True)", "high")
    low = let(f'tl.where({size} == float("inf"), 0.0, {left} - {high})', "low")
    step = single.dot(high, upper, single.dot(low, upper, single.dot(high, lower)))
    # Tensor cores round their sums towards zero, which would add up over a long sum. Triton would
    # move a plain addition back into them.
    return f"tl.fma({let(step, 'products')}, 1.0, {addend})"
