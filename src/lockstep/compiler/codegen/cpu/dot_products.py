"""The emitters of products in vectors: a multiply-add or a short dot product in each lane."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import FLOAT, I8, I32, Function, Type, Value
from lockstep.compiler.schedule.cpu.products import group_of
from lockstep.compiler.schedule.products import Product
from lockstep.dtypes import DType
from lockstep.program.target import CpuTarget

_I16 = Type("i16")
# Adds the products of two vectors to a vector of sums.
Step = Callable[[Function, Value, Value, Value], Value]
Conversion = Callable[[Function, Value, Type], Value]


def _converting(opcode: str) -> Conversion:
    return lambda function, weights, element: function.convert(opcode, weights, element)


_SIGN_EXTEND, _EXTEND_FLOATS = _converting("sext"), _converting("fpext")


@dataclass(frozen=True)
class Emitter:
    """The code of a product. `widen` gives weights the left operand's type, once."""

    add: Step
    widen: Conversion = _SIGN_EXTEND
    # The registers that it takes beside its operands.
    temporaries: int = 0


@dataclass(frozen=True)
class DotProduct:
    """A product in a target's vectors. A lane of sums takes a `group` of terms at once."""

    row: Product
    target: CpuTarget

    @property
    def right(self) -> DType:
        return self.row.right.planes[0]

    @property
    def group(self) -> int:
        return group_of(self.row)

    @property
    def emitter(self) -> Emitter:
        return EMITTERS[self.row.instruction]

    @property
    def lane(self) -> Type:
        """The type of one group of the left operand."""
        return llvm.type_of(self.row.accumulator) if self.group == 1 else I32

    def load_weights(self, function: Function, panel: Value, vector: int, lanes: int) -> Value:
        stored = llvm.type_of(self.right).times(lanes * self.group)
        weights = function.load(stored, panel, vector * stored.lanes)
        element = llvm.type_of(self.row.left.planes[0])
        widened = self.emitter.widen(function, weights, element)
        return function.reinterpret(widened, self.lane.times(lanes))


def _split(function: Function, element: Type, group: int, *vectors: Value) -> list[Value]:
    return [function.reinterpret(x, element.times(x.type.lanes * group)) for x in vectors]


def _bits(total: Value) -> int:
    return total.type.bits * total.type.lanes


def _accumulating(intrinsic: str, element: Type, group: int) -> Step:
    """A step that is one intrinsic, whose name may hold the vector's `{bits}`."""

    def add(function: Function, left: Value, right: Value, total: Value) -> Value:
        name = f"llvm.{intrinsic.format(bits=_bits(total))}"
        operands = _split(function, element, group, left, right)
        return function.call(total.type, name, total, *operands)

    return add


def _word_pairs(function: Function, left: Value, right: Value, total: Value) -> Value:
    # Left to itself, LLVM adds the products of several steps first, and spills sums for that.
    return function.pinned(add_word_pairs(function, _split(function, _I16, 2, left, right), total))


def add_word_pairs(function: Function, words: list[Value], total: Value) -> Value:
    name = "avx512.pmaddw.d.512" if _bits(total) == 512 else "avx2.pmadd.wd"
    return total + function.call(total.type, f"llvm.x86.{name}", *words)


def byte_pairs(function: Function, unsigned: Value, signed: Value) -> Value:
    """The sums of neighbouring products of bytes, which saturate at 16 bits."""
    name = "avx512.pmaddubs.w.512" if _bits(signed) == 512 else "avx2.pmadd.ub.sw"
    words = _I16.times(2 * signed.type.lanes)
    return function.call(words, f"llvm.x86.{name}", *_split(function, I8, 4, unsigned, signed))


def _byte_quads(function: Function, left: Value, right: Value, total: Value) -> Value:
    pairs = byte_pairs(function, left, right)
    return function.pinned(add_word_pairs(function, [pairs, llvm.constant(pairs.type, 1)], total))


def _bfloat_pairs(function: Function, left: Value, right: Value, total: Value) -> Value:
    """In the order of the instruction that this stands in for: the upper halves come first."""
    for opcode, operand in (("and", -1 << 16), ("shl", 16)):
        halves = (function.binary(opcode, x, operand) for x in (left, right))
        first, second = (function.convert("bitcast", half, FLOAT) for half in halves)
        total = function.multiply_add(first, second, total)
    return total


EMITTERS = {
    "fma": Emitter(Function.multiply_add),
    "vcvtph2ps": Emitter(Function.multiply_add, widen=_EXTEND_FLOATS),
    "fcvtl": Emitter(Function.multiply_add, widen=_EXTEND_FLOATS),
    "bfdot": Emitter(_accumulating("aarch64.neon.bfdot.v4f32.v8bf16", Type("bfloat"), group=2)),
    "usdot": Emitter(_accumulating("aarch64.neon.usdot.v4i32.v16i8", I8, group=4)),
    "sdot": Emitter(_accumulating("aarch64.neon.sdot.v4i32.v16i8", I8, group=4)),
    "two fmas": Emitter(_bfloat_pairs),
    "vdpbf16ps": Emitter(_accumulating("x86.avx512bf16.dpbf16ps.{bits}", Type("bfloat"), group=2)),
    "vpdpbusd": Emitter(_accumulating("x86.avx512.vpdpbusd.{bits}", I8, group=4)),
    "vpdpwssd": Emitter(_accumulating("x86.avx512.vpdpwssd.{bits}", _I16, group=2)),
    "vpmaddubsw": Emitter(_byte_quads, temporaries=2),
    "vpmaddwd": Emitter(_word_pairs, temporaries=2),
}
