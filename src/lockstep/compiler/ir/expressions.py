"""Tensors, and the scalar expressions that define their elements.

Expressions have only the computed types (`DType.computed`): a load widens a narrow element and a
store rounds it. Build them with the functions here, which fold constants and check types.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.interning import Interned, by_digest, digest_of
from lockstep.compiler.ir.scalar_ops import SCALAR_OPS, evaluate_op, kind_of
from lockstep.compiler.ir.sizes import Computed, Index, Shape, Size, Symbolic
from lockstep.dtypes import Array, DType

Operand: TypeAlias = "Expr | Size | float"


class TypeMismatch(TypeError):
    """An operation was given operands of types that it does not take."""


@dataclass(eq=False, repr=False)
class Tensor:
    """A value in a graph. It has a logical shape and no layout; a constant also has `data`."""

    name: str
    dtype: DType
    shape: Shape
    data: Array | None = None
    digest: int = field(init=False)

    def __post_init__(self) -> None:
        self.digest = digest_of(self.name)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    def __getitem__(self, indices: Size | Shape) -> Expr:
        return load(self, indices if isinstance(indices, tuple) else (indices,))

    def __iter__(self) -> Any:
        raise TypeError("a tensor is not iterable")

    def __repr__(self) -> str:
        return self.name


def _operator(name: str, *, is_reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    if is_reflected:
        return lambda right, left: apply(name, left, right)
    return lambda left, right: apply(name, left, right)


class Expr(Interned):
    """A scalar. `children` are the expressions it needs, `indices` its free loop variables.

    Python's operators build expressions, except `==`, which is identity: use `equal`.
    """

    __array_ufunc__ = None  # Makes NumPy scalars defer to the reflected operators.

    def __init__(self, dtype: DType, operands: tuple[Expr, ...], own_sizes: Shape = ()) -> None:
        self.dtype, self.operands, self.sizes = dtype, operands, own_sizes
        computed: set[Computed] = set()
        indices: frozenset[Index] = frozenset()
        for size in own_sizes:
            if not isinstance(size, int):
                indices |= size.indices
                computed.update([x for x in size.leaves if isinstance(x, Computed)])
        for operand in operands:
            # Most nodes can share one operand's set.
            indices = operand.indices if indices <= operand.indices else indices | operand.indices
        self.indices: frozenset[Index] = indices
        self.computed, self.children = sorted(computed, key=by_digest), operands
        if computed:
            self.children += tuple([leaf.value for leaf in self.computed])
        self.may_fault: bool = True in [child.may_fault for child in self.children]

    __add__, __radd__ = _operator("add"), _operator("add", is_reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", is_reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", is_reflected=True)
    __and__, __xor__ = _operator("and"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", is_reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", is_reflected=True)

    def __or__(self, other: Operand) -> Expr:  # mypy takes an assigned one for `type.__or__`.
        return apply("or", self, other)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; use select, & or |")

    def __repr__(self) -> str:
        return f"{type(self).__name__}:{self.dtype}"


class Const(Expr):
    """A scalar constant, keyed by its bytes so that the zeros of either sign stay apart."""

    def __init__(self, dtype: DType, raw: bytes) -> None:
        super().__init__(dtype, ())
        self.array: Array = np.frombuffer(raw, dtype.numpy).reshape(())
        self.value: Any = self.array.item()


class SizeValue(Expr):
    """A symbolic size as an int64 or int32 scalar."""

    def __init__(self, dtype: DType, size: Symbolic) -> None:
        super().__init__(dtype, (), (size,))
        self.size = size


class Load(Expr):
    """An element of a tensor. Where `guard` is false it is zero, and memory is not touched."""

    def __init__(self, tensor: Tensor, at: Shape, guard: Expr) -> None:
        super().__init__(tensor.dtype.computed, (guard,), at)
        self.tensor, self.at, self.guard = tensor, at, guard


class Apply(Expr):
    """An entry of `SCALAR_OPS`, or `select`, `cast` or `bitcast`."""

    def __init__(self, name: str, dtype: DType, operands: tuple[Expr, ...]) -> None:
        super().__init__(dtype, operands)
        self.name = name


class Checked(Expr):
    """An index that came from data, counted from the end if negative.

    Outside `-extent` to `extent - 1` it gives 0 and, where `guard` holds, records a fault.
    """

    def __init__(self, value: Expr, extent: Size, guard: Expr, site: Size) -> None:
        super().__init__(DType.INT64, (value, guard), (extent, site))
        self.value, self.extent, self.guard, self.site = value, extent, guard, site
        self.may_fault = True


class Fold(Expr):
    """`body` combined by `operation` over all values of the variables `over`."""

    def __init__(self, operation: str, over: tuple[Index, ...], body: Expr) -> None:
        super().__init__(body.dtype, (body,))
        self.operation, self.over, self.body = operation, over, body
        self.indices = body.indices.difference(over)


class Accumulator(Expr):
    """The sum of products that a contraction hands to the expression around it."""

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype, ())


def const(value: Any, dtype: DType) -> Const:
    """A constant of the computed type of `dtype`, to which integers wrap and floats round."""
    return _integer(value, dtype) if isinstance(value, int) else _const(value, dtype)


def _const(value: Any, dtype: DType) -> Const:
    dtype = dtype.computed
    if isinstance(value, int) and dtype.is_integer:
        value = np.uint64(value % (1 << 64))
    with np.errstate(all="ignore"):
        return Const(dtype, np.asarray(value).astype(dtype.numpy).tobytes())


_integer = functools.lru_cache(maxsize=4096)(_const)
TRUE, FALSE = const(True, DType.BOOL), const(False, DType.BOOL)


def scalar(value: Operand, dtype: DType = DType.INT64) -> Expr:
    """A number or a size as an expression of type `dtype`. An expression is left as it is."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, Symbolic):
        whole = value.value if isinstance(value, Computed) else SizeValue(DType.INT64, value)
        return cast(whole, dtype)
    return const(value, dtype)


def exact_size(value: Expr) -> Size | None:
    """The size that an integer expression plainly is, if any."""
    if isinstance(value, SizeValue):
        return value.size
    if isinstance(value, Const) and value.dtype in (DType.INT64, DType.INT32):
        return int(value.value)
    return None


def to_size(value: Expr) -> Size:
    """An expression as a size. Nothing bounds it: clamp or check it before indexing with it."""
    value = cast(value, DType.INT64)
    size = exact_size(value)
    if size is None:
        return Computed(value, 0 if isinstance(value, Checked) else sizes.INT64_MIN)
    return size


def load(tensor: Tensor, at: Shape, guard: Expr = TRUE) -> Expr:
    if len(at) != tensor.rank:
        raise TypeMismatch(f"a tensor of rank {tensor.rank} was given {len(at)} indices")
    if guard is FALSE or 0 in tensor.shape:
        return const(0, tensor.dtype)
    for index, extent in zip(at, tensor.shape, strict=True):
        if extent == 1 and not isinstance(index, int):
            guard &= keeping_checks(index)
    at = tuple([0 if n == 1 else index for index, n in zip(at, tensor.shape, strict=True)])
    if tensor.data is not None:
        fixed = [index for index in at if isinstance(index, int)]
        if len(fixed) == len(at):
            inside = all(0 <= i < n for i, n in zip(fixed, tensor.data.shape, strict=True))
            element = tensor.data[tuple(fixed)] if inside else 0
            return select(guard, const(element, tensor.dtype), 0)
    return Load(tensor, at, guard)


def keeping_checks(index: Size) -> Expr:
    """A condition that always holds, and makes the checks in an index that is otherwise unused."""
    computed = sorted((x for x in sizes.leaves_of(index) if isinstance(x, Computed)), key=by_digest)
    return all_of(equal(x.value, x.value) for x in computed if x.value.may_fault)


def _unify(operands: Iterable[Operand]) -> tuple[Expr, ...]:
    """Give plain numbers the type of the expressions beside them."""
    operands = list(operands)
    dtypes = list(dict.fromkeys(x.dtype for x in operands if isinstance(x, Expr)))
    if len(dtypes) > 1:
        raise TypeMismatch(f"the operands' types differ: {' and '.join(map(str, dtypes))}")
    dtype = dtypes[0] if dtypes else DType.INT64
    if not dtype.is_float and any(isinstance(x, float) and x % 1 for x in operands):
        raise TypeMismatch(f"a fractional constant cannot be used with {dtype}")
    return tuple(scalar(operand, dtype) for operand in operands)


def _build(name: str, dtype: DType, operands: tuple[Expr, ...]) -> Expr:
    constants = [operand.array for operand in operands if isinstance(operand, Const)]
    if len(constants) == len(operands):
        return Const(dtype, evaluate_op(name, dtype, constants).tobytes())
    return Apply(name, dtype, operands)


def apply(name: str, *arguments: Operand) -> Expr:
    """An operation of `SCALAR_OPS` on operands of one type."""
    operation, operands = SCALAR_OPS[name], _unify(arguments)
    dtype = operands[0].dtype
    if kind_of(dtype) not in operation.kinds:
        raise TypeMismatch(f"'{name}' is not defined for {dtype}")
    if len(operands) == 2:
        for simplify in (_simplify_sizes, _simplify_identity):
            if (simpler := simplify(name, *operands)) is not None:
                return simpler
    return _build(name, DType.BOOL if operation.compares else operation.result or dtype, operands)


def _simplify_identity(name: str, left: Expr, right: Expr) -> Expr | None:
    """Applies the identities that hold for every value, NaN and signed zeros included."""
    for one, other in ((right, left), (left, right)):
        if not isinstance(one, Const):
            continue
        if one.dtype is DType.BOOL and name in ("and", "or"):
            return other if one.value == (name == "and") else one
        if one.value == 1 and (name == "mul" or (name == "div" and one is right)):
            return other
        if one.value == 0 and name == "add" and one.dtype.is_integer:
            return other
    return left if left is right and name in ("and", "or") else None


def _simplify_sizes(name: str, left: Expr, right: Expr) -> Expr | None:
    """Keeps arithmetic on sizes in the form that range analysis understands."""
    if not (isinstance(left, SizeValue) or isinstance(right, SizeValue)):
        return None
    a, b = exact_size(left), exact_size(right)
    if a is None or b is None:
        return None
    if SCALAR_OPS[name].compares:
        return _compare_sizes(name, a, b)
    if name in ("min", "max"):
        return scalar(sizes.OPERATIONS[name](a, b), left.dtype)
    if name in ("add", "sub", "mul"):
        result = a + b if name == "add" else a - b if name == "sub" else a * b
        return scalar(result, left.dtype) if sizes.fits(result, left.dtype.bits) else None
    if name in ("div", "rem") and sizes.is_nonnegative(a) and _can_divide(a, b):
        return scalar(a // b if name == "div" else a % b, left.dtype)
    return None


def _can_divide(dividend: Size, divisor: Size) -> bool:
    """Whether a quotient can stay a symbolic size.

    Shapes are divided by extents that may be zero, but the elements of a tensor must be exact.
    """
    if sizes.indices_of(dividend) or sizes.indices_of(divisor) or isinstance(divisor, int):
        return sizes.is_less(0, divisor)
    return sizes.is_nonnegative(divisor)


@functools.lru_cache(maxsize=4096)
def _compare_sizes(name: str, left: Size, right: Size) -> Expr | None:
    if name in ("eq", "ne"):
        if left == right or sizes.is_less(left, right) or sizes.is_less(right, left):
            return TRUE if (left == right) == (name == "eq") else FALSE
        return None
    slack = right - left - (name == "lt")
    if sizes.is_nonnegative(slack):
        return TRUE
    return FALSE if sizes.is_less(slack, 0) else None


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """A choice between two values.

    Both are evaluated, so a load that may be out of range needs a guard of its own.
    """
    chosen, other = _unify((if_true, if_false))
    if condition.dtype is not DType.BOOL:
        raise TypeMismatch(f"a condition must be bool, not {condition.dtype}")
    if isinstance(condition, Const) or (chosen is other and not condition.may_fault):
        return other if condition is FALSE else chosen
    if isinstance(chosen, Load) and chosen.guard is condition and other is const(0, other.dtype):
        return chosen
    return Apply("select", chosen.dtype, (condition, chosen, other))


def cast(value: Expr, dtype: DType) -> Expr:
    """Convert to the computed type of `dtype`. To round to a narrow type, see `narrow.py`."""
    dtype = dtype.computed
    if value.dtype is dtype:
        return value
    # Exporters do shape arithmetic in int32, which holds any extent that they can mean.
    if isinstance(value, SizeValue) and (
        dtype is DType.INT64 or (dtype is DType.INT32 and sizes.fits(value.size, 32))
    ):
        return SizeValue(dtype, value.size)
    if dtype is DType.BOOL:
        return apply("ne", value, 0)
    return _build("cast", dtype, (value,))


def bitcast(value: Expr, dtype: DType) -> Expr:
    if value.dtype.bits != dtype.bits or dtype is not dtype.computed:
        raise TypeMismatch(f"the bits of {value.dtype} cannot be read as {dtype}")
    return value if value.dtype is dtype else _build("bitcast", dtype, (value,))


def checked(value: Expr, extent: Size, guard: Expr, site: Size) -> Expr:
    if guard is FALSE and extent == 0:
        return const(0, DType.INT64)
    size = exact_size(value)
    if size is not None and sizes.is_nonnegative(size) and sizes.is_less(size, extent):
        return value
    return Checked(value, extent, guard, site)


def fold(operation: str, over: Iterable[Size], body: Expr) -> Expr:
    variables = tuple(variable for variable in over if isinstance(variable, Index))
    return Fold(operation, variables, body) if variables else body


def slack_of(test: Expr) -> Size | None:
    """For a comparison of sizes, the size that is not negative just where it holds."""
    if not (isinstance(test, Apply) and test.name in ("lt", "le")):
        return None
    left, right = map(exact_size, test.operands)
    return None if left is None or right is None else right - left - (test.name == "lt")


def cut_of(test: Expr, index: Index) -> tuple[Size, bool] | None:
    """Where a comparison of sizes changes along a loop, and whether it holds before that."""
    if (slack := slack_of(test)) is None:
        return None
    match sizes.stride_along(slack, index):
        case -1:
            return slack + index + 1, True
        case 1:
            return index - slack, False
    return None


def equal(left: Operand, right: Operand) -> Expr:
    return apply("eq", left, right)


def less(left: Operand, right: Operand) -> Expr:
    return apply("lt", left, right)


def at_most(left: Operand, right: Operand) -> Expr:
    return apply("le", left, right)


def within(index: Size, extent: Size) -> Expr:
    return at_most(0, index) & less(index, extent)


def all_of(conditions: Iterable[Expr]) -> Expr:
    start: Expr = TRUE
    return functools.reduce(Expr.__and__, conditions, start)


def is_nan(value: Expr) -> Expr:
    return apply("ne", value, value)
