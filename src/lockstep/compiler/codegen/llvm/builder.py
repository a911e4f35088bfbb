"""A small typed builder of LLVM IR text, with structured control flow."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from lockstep.dtypes import DType

_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
# Those of a multiprocessor.
_GPU_REGISTERS = 1 << 16
_RARELY_TAKEN = ', !prof !{!"branch_weights", i32 1, i32 1000}'


@dataclass(frozen=True)
class Type:
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        """The width of one element."""
        if self.element.startswith("ptr"):
            return 64
        return _FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """The type as it is spelled in the name of an intrinsic."""
        scalar = (
            f"f{self.bits}" if self.is_float else "p0" if self.element == "ptr" else self.element
        )
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"


VOID, POINTER = Type("void"), Type("ptr")
I1, I8, I32, I64 = Type("i1"), Type("i8"), Type("i32"), Type("i64")
HALF, FLOAT, DOUBLE = Type("half"), Type("float"), Type("double")


def type_of(dtype: DType) -> Type:
    if dtype.is_float:
        return {16: HALF, 32: FLOAT, 64: DOUBLE}[dtype.bits]
    return Type(f"i{dtype.bits}")


def _operator(on_integers: str, on_floats: str = "", *, is_reflected: bool = False) -> _Operator:
    def emit(one: Value, other: Operand) -> Value:
        left, right = (other, one) if is_reflected else (one, other)
        opcode = on_floats if one.type.is_float else on_integers
        return _function_of(one, other).binary(opcode, left, right)

    return emit


def _comparison(on_integers: str, on_floats: str) -> _Operator:
    def emit(left: Value, right: Operand) -> Value:
        predicate = on_floats if left.type.is_float else on_integers
        return _function_of(left, right).compare(predicate, left, right)

    return emit


@dataclass(frozen=True)
class Value:
    """An SSA value or a constant. Its operators emit instructions into its `function`.

    Integers compare as signed, while `//`, `%` and `>>` take them as unsigned. A comparison with
    NaN is false. `==` is Python's own, so `equals` and `differs_from` stand for it.
    """

    type: Type
    text: str
    function: Function | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        assert self.type.element != "i1", "a condition is known only when the code runs"
        return True

    def __add__(self, other: Operand) -> Value:
        """A sum, or a pointer moved by so many bytes."""
        function = _function_of(self, other)
        if self.type.element.startswith("ptr"):
            return function.offset(self, I8, other)
        return function.binary("fadd" if self.type.is_float else "add", self, other)

    __radd__ = _operator("add", "fadd", is_reflected=True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", is_reflected=True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", is_reflected=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", is_reflected=True)
    __mod__, __lshift__, __rshift__ = _operator("urem"), _operator("shl"), _operator("lshr")
    __rlshift__ = _operator("shl", is_reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals, differs_from = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return _function_of(self).intrinsic("fabs", self)


Operand: TypeAlias = Value | int
_Operator: TypeAlias = Callable[[Value, Operand], Value]


def _function_of(*operands: Operand) -> Function:
    for operand in operands:
        if isinstance(operand, Value) and operand.function is not None:
            return operand.function
    raise AssertionError("an operator needs a value of a function, such as `function.constant`")


def constant(type: Type, number: float) -> Value:
    """The same number in every lane."""
    if type.is_float:
        # LLVM spells a float as the bits of the double with the same value.
        text = f"0x{struct.unpack('<Q', struct.pack('<d', number))[0]:016X}"
    else:
        half = 1 << type.bits - 1
        text = str((int(number) + half) % (2 * half) - half)
    return Value(type, text if type.lanes == 1 else f"splat ({type.element} {text})")


def vector_of(type: Type, numbers: Sequence[int]) -> Value:
    elements = ", ".join(f"{type} {number}" for number in numbers)
    return Value(type.times(len(numbers)), f"<{elements}>")


def _typed(*operands: Operand) -> list[Value]:
    """Operands as values. A plain number takes the type of the value beside it, or is an i64."""
    like = next((operand.type for operand in operands if isinstance(operand, Value)), I64)
    return [x if isinstance(x, Value) else constant(like, x) for x in operands]


class Module:
    """An LLVM module. With `rounds_to_bfloat16`, its target has an instruction for that."""

    def __init__(self, *, rounds_to_bfloat16: bool = False) -> None:
        self.rounds_to_bfloat16 = rounds_to_bfloat16
        self.declarations: dict[str, str] = {}
        self._functions: list[Function] = []

    def function(
        self, name: str, result: Type, parameters: Sequence[Type], *, gpu_threads: int = 0
    ) -> Function:
        """Adds a function, or with `gpu_threads` a kernel with so many in a block."""
        self._functions.append(Function(self, name, result, parameters, gpu_threads))
        return self._functions[-1]

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self._functions)])


@dataclass(frozen=True, eq=False)
class Variable:
    """A mutable value in memory. One on the stack becomes a register before code is generated."""

    function: Function
    type: Type
    address: Value

    def get(self) -> Value:
        return self.function.load(self.type, self.address)

    def set(self, value: Value) -> None:
        self.function.store(value, self.address)


class Function:
    def __init__(
        self,
        module: Module,
        name: str,
        result: Type,
        parameters: Sequence[Type],
        gpu_threads: int,
    ) -> None:
        self.module, self._result, self._gpu_threads = module, result, gpu_threads
        self.arguments: list[Value] = []
        for type in parameters:
            self.add_argument(type)
        self._name, self._attributes = name, ["nounwind"]
        self._attributes += [f'"nvvm.maxntid"="{gpu_threads}"'] if gpu_threads else []
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        # The label of the innermost branch or loop that is being emitted.
        self.region = "entry"

    def __str__(self) -> str:
        end = "ret void" if self._result == VOID else f"ret {constant(self._result, 0)}"
        signature = f"{self._result} @{self._name}({', '.join(map(str, self.arguments))})"
        kind = "define ptx_kernel" if self._gpu_threads else "define"
        header = " ".join([kind, signature, *self._attributes, "{"])
        return "\n".join([header, "entry:", *self._stack, *self._lines, f"  {end}", "}"])

    def add_argument(self, type: Type) -> Value:
        """No pointer is `noalias`, or a kernel's loads could pass its wait for the one before."""
        self.arguments.append(Value(type, f"%argument{len(self.arguments)}", self))
        return self.arguments[-1]

    def allow_registers(self, count: int) -> None:
        """Lets a GPU thread use so many registers, or `ptxas` saves them by delaying loads."""
        blocks = max(_GPU_REGISTERS // (count * self._gpu_threads), 1)
        self._attributes.append(f'"nvvm.minctasm"="{blocks}"')

    def emit(self, type: Type, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"  {instruction}" if type == VOID else f"  {name} = {instruction}")
        return Value(type, name, self)

    # Arithmetic

    def constant(self, type: Type, number: float) -> Value:
        """A constant that belongs to this function, so that operators can start from it."""
        return Value(type, constant(type, number).text, self)

    def binary(self, opcode: str, left: Operand, right: Operand) -> Value:
        left, right = _typed(left, right)
        return self.emit(left.type, f"{opcode} {left}, {right.text}")

    def ceil_divide(self, dividend: Operand, divisor: Operand) -> Value:
        """The quotient rounded up, of a dividend that is not negative and a positive divisor."""
        return (self.binary("add", dividend, divisor) - 1) // divisor

    def minimum(self, left: Operand, right: Operand) -> Value:
        """The smaller operand. Beside a NaN it is `right`, and so is the maximum."""
        left, right = _typed(left, right)
        is_less = self.compare("olt" if left.type.is_float else "slt", left, right)
        return self.select(is_less, left, right)

    def maximum(self, left: Operand, right: Operand) -> Value:
        left, right = _typed(left, right)
        is_greater = self.compare("ogt" if left.type.is_float else "sgt", left, right)
        return self.select(is_greater, left, right)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        if addend.type.is_float:
            return self.intrinsic("fma", left, right, addend)
        return left * right + addend

    def compare(self, predicate: str, left: Operand, right: Operand) -> Value:
        left, right = _typed(left, right)
        opcode = "fcmp" if left.type.is_float else "icmp"
        return self.emit(I1.times(left.type.lanes), f"{opcode} {predicate} {left}, {right.text}")

    def select(self, condition: Value, chosen: Operand, other: Operand) -> Value:
        chosen, other = _typed(chosen, other)
        return self.emit(chosen.type, f"select {condition}, {chosen}, {other}")

    def convert(self, opcode: str, value: Value, element: Type) -> Value:
        type = element.times(value.type.lanes)
        return value if type == value.type else self.emit(type, f"{opcode} {value} to {type}")

    def low_word(self, number: Value) -> Value:
        """An integer's lowest 32 bits."""
        return self.convert("trunc", number, I32)

    def reinterpret(self, value: Value, type: Type) -> Value:
        """The same bits, in any number of lanes."""
        return value if type == value.type else self.emit(type, f"bitcast {value} to {type}")

    def call(self, result: Type, callee: str | Value, *arguments: Operand) -> Value:
        """Call a function by its name, which declares it, or through a pointer."""
        values = [_typed(argument)[0] for argument in arguments]
        if isinstance(callee, str):
            types = ", ".join(str(value.type) for value in values)
            self.module.declarations[callee] = f"declare {result} @{callee}({types})"
        target = f"@{callee}" if isinstance(callee, str) else callee.text
        return self.emit(result, f"call {result} {target}({', '.join(map(str, values))})")

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """Calls an intrinsic whose operands and result all have one type."""
        type = operands[0].type
        return self.call(type, f"llvm.{name}.{type.suffix}", *operands)

    # Vectors

    def splat(self, value: Value, lanes: int) -> Value:
        if value.type.lanes == lanes:
            return value
        type = value.type.times(lanes)
        first = self.emit(type, f"insertelement {type} poison, {value}, i32 0")
        return self.emit(
            type, f"shufflevector {first}, {type} poison, {I32.times(lanes)} zeroinitializer"
        )

    def shuffle(self, first: Value, second: Value, picks: Sequence[int]) -> Value:
        if len(picks) == 1:
            return self.lane(first, picks[0])
        type = first.type.times(len(picks))
        return self.emit(type, f"shufflevector {first}, {second}, {vector_of(I32, picks)}")

    def joined(self, lanes: Sequence[Value]) -> Value:
        vector = self.splat(lanes[0], len(lanes))
        for number, lane in enumerate(lanes[1:], 1):
            vector = self.emit(vector.type, f"insertelement {vector}, {lane}, i32 {number}")
        return vector

    def bits_of(self, mask: Value) -> Value:
        """An integer with a bit for each lane."""
        return self.reinterpret(mask, Type(f"i{mask.type.lanes}"))

    def any_lane(self, mask: Value) -> Value:
        return self.bits_of(mask).differs_from(0)

    def reduce_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """A horizontal reduction, by halves, of a number of lanes that is a power of two."""
        while (half := vector.type.lanes // 2) > 0:
            low, high = (self.shuffle(vector, vector, range(x, x + half)) for x in (0, half))
            vector = combine(low, high)
        return vector

    def lane(self, vector: Value, number: Operand) -> Value:
        if vector.type.lanes == 1:
            return vector
        return self.emit(vector.type.times(1), f"extractelement {vector}, {_typed(number)[0]}")

    def scalars(self, vector: Value) -> list[Value]:
        return [self.lane(vector, lane) for lane in range(vector.type.lanes)]

    # Memory

    def stack(self, type: Type, count: int = 1) -> Value:
        name = f"%v{next(self._numbers)}"
        alignment = 64 if count > 1 else 1 << (max(type.bits * type.lanes // 8, 1) - 1).bit_length()
        self._stack.append(f"  {name} = alloca {type}, i32 {count}, align {alignment}")
        return Value(POINTER, name, self)

    def variable(self, initial: Operand) -> Variable:
        (initial,) = _typed(initial)
        self.store(initial, address := self.stack(initial.type))
        return Variable(self, initial.type, address)

    def offset(self, pointer: Value, element: Type, count: Operand) -> Value:
        (count,) = _typed(count)
        type = pointer.type.times(count.type.lanes)
        return self.emit(type, f"getelementptr {element.times(1)}, {pointer}, {count}")

    def load(
        self, type: Type, pointer: Value, at: Operand | None = None, *, aligned: int = 1
    ) -> Value:
        """Loads from `at` elements on, an address that is a multiple of `aligned` elements."""
        pointer = pointer if at is None else self.offset(pointer, type, at)
        return self.emit(type, f"load {type}, {pointer}, align {max(type.bits // 8, 1) * aligned}")

    def store(
        self, value: Operand, pointer: Value, at: Operand | None = None, *, aligned: int = 1
    ) -> None:
        (value,) = _typed(value)
        pointer = pointer if at is None else self.offset(pointer, value.type, at)
        self.emit(VOID, f"store {value}, {pointer}, align {max(value.type.bits // 8, 1) * aligned}")

    def assembly(self, text: str, constraints: str, *arguments: Value) -> None:
        """Inline assembly that has no result, and stays where it is."""
        listed = ", ".join(map(str, arguments))
        self.emit(VOID, f'call void asm sideeffect "{text}", "{constraints}"({listed})')

    def pinned(self, vector: Value) -> Value:
        """The same x86 vector, computed here and in a register. LLVM cannot reassociate it."""
        return self.emit(vector.type, f'call {vector.type} asm sideeffect "", "=v,0"({vector})')

    def prefetch(self, pointer: Value, *, is_soon: bool = False) -> None:
        """Prefetches any address into the second-level cache, or the first if it `is_soon` used."""
        for_reading, locality, of_data = (constant(I32, x) for x in (0, 3 if is_soon else 2, 1))
        self.call(VOID, "llvm.prefetch.p0", pointer, for_reading, locality, of_data)

    # Control flow

    def _label(self, purpose: str) -> str:
        return f"{purpose}{next(self._numbers)}"

    def _enter(self, label: str) -> None:
        self._lines.append(f"{label}:")

    @contextlib.contextmanager
    def _body(self, label: str) -> Iterator[None]:
        self._enter(label)
        outer, self.region = self.region, label
        yield
        self.region = outer

    def _branch(self, condition: Value, taken: str, otherwise: str, hint: str = "") -> None:
        self.emit(VOID, f"br {condition}, label %{taken}, label %{otherwise}{hint}")

    def finish(self, result: Operand | None = None) -> None:
        self.emit(VOID, "ret void" if result is None else f"ret {_typed(result)[0]}")
        self._enter(self._label("unreached"))

    @contextlib.contextmanager
    def when(self, condition: Value, *, is_rare: bool = False) -> Iterator[None]:
        """What `is_rare` lies out of the way, so that the usual path takes no jump."""
        body, end = self._label("then"), self._label("end")
        self._branch(condition, body, end, _RARELY_TAKEN if is_rare else "")
        with self._body(body):
            yield
        self.emit(VOID, f"br label %{end}")
        self._enter(end)

    @contextlib.contextmanager
    def forever(self) -> Iterator[str]:
        """An endless loop. It yields the label that `leave_if` takes."""
        body, end = self._label("repeat"), self._label("end")
        self.emit(VOID, f"br label %{body}")
        with self._body(body):
            yield end
        self.emit(VOID, f"br label %{body}")
        self._enter(end)

    def leave_if(self, condition: Value, label: str) -> None:
        onward = self._label("onward")
        self._branch(condition, label, onward)
        self._enter(onward)

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        start, stop, step = _typed(start, stop, step)
        counter, body, end = self.variable(start), self._label("loop"), self._label("end")
        self._branch(self.compare("slt", start, stop), body, end)
        with self._body(body):
            index = counter.get()
            yield index
        following = self.binary("add nsw", index, step)
        counter.set(following)
        self._branch(following < stop, body, end)
        self._enter(end)
