"""Polynomials over symbols, with the proofs that simplify their quotients and extremes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

from lockstep.compiler.ir.interning import Interned, by_digest

if TYPE_CHECKING:
    from lockstep.compiler.ir.expressions import Expr

Size: TypeAlias = "int | Symbolic"
Shape: TypeAlias = "tuple[Size, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"

INT64_MIN, INT64_MAX = -(1 << 63), (1 << 63) - 1
LARGEST_EXTENT = 1 << 48
_PROOF_DEPTH = 8


class Symbolic(Interned):
    """A size that is not known while compiling. `low` and `high` bound its value.

    `length` counts its divisions, remainders and extremes, if it were written out in full.
    """

    terms: Terms
    low: int
    high: int
    length = 0
    leaves: frozenset[Leaf]
    indices: frozenset[Index]

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, int | Symbolic) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, int | Symbolic) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return modulo(self, other)

    def __rmod__(self, other: Size) -> Size:
        return modulo(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"the symbolic size {self} has no truth value")


class Atom(Symbolic):
    """A factor that polynomial arithmetic does not look into."""

    def __init__(self, low: int, high: int) -> None:
        self.terms = (((self,), 1),)
        self.low, self.high = low, high


class Leaf(Atom):
    """An atom that is not made of other sizes."""

    def __init__(self, low: int, high: int) -> None:
        super().__init__(low, high)
        self.leaves = frozenset([self])
        self.indices = frozenset()


class Symbol(Leaf):
    """An integer that the runtime supplies: an input's extent, or a value read back."""

    def __init__(self, name: str, low: int, high: int) -> None:
        super().__init__(low, high)
        self.name = name

    def __repr__(self) -> str:
        return self.name


class FaultSite(Symbol):
    """The address where kernels record a value out of range. Its name is the error's template."""


class Index(Leaf):
    """A loop variable, from 0 up to but excluding `extent`."""

    def __init__(self, name: str, extent: Size) -> None:
        super().__init__(0, max(high(extent) - 1, 0))
        self.name, self.extent = name, extent
        self.indices = frozenset([self])

    def __repr__(self) -> str:
        return self.name


class Computed(Leaf):
    """The value of an int64 scalar expression, such as an index loaded from a tensor."""

    def __init__(self, value: Expr, low: int) -> None:
        super().__init__(low, INT64_MAX)
        self.value = value
        self.indices = value.indices

    def __repr__(self) -> str:
        return f"<{self.value} {self.digest:x}>"


class Operation(Atom):
    """`left // right`, `left % right`, or their minimum or maximum.

    Division rounds down, and a divisor below one counts as one, so that it can never trap.
    """

    def __init__(self, name: str, left: Size, right: Size) -> None:
        super().__init__(*_operation_range(name, left, right))
        self.name, self.left, self.right = name, left, right
        self.length = 1 + length_of(left) + length_of(right)
        self.leaves = leaves_of(left) | leaves_of(right)
        self.indices = indices_of(left) | indices_of(right)

    def __repr__(self) -> str:
        if self.name in ("min", "max"):
            return f"{self.name}({self.left}, {self.right})"
        left, right = (f"({x})" if isinstance(x, Sum) else x for x in (self.left, self.right))
        return f"({left} {self.name} {right})"


class Sum(Symbolic):
    """A polynomial that is neither a constant nor a lone atom."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        atoms = [atom for monomial, _ in terms for atom in monomial]
        self.leaves = frozenset().union(*[atom.leaves for atom in atoms])
        self.indices = frozenset().union(*[atom.indices for atom in atoms])
        self.length = sum([atom.length for atom in atoms])
        self.low, self.high = map(sum, zip(*map(_term_range, terms), strict=True))

    def __repr__(self) -> str:
        products = (
            "*".join(map(str, monomial if monomial and factor == 1 else (factor, *monomial)))
            for monomial, factor in self.terms
        )
        return " + ".join(products).replace("+ -", "- ")


def extent_symbol(name: str) -> Symbol:
    return Symbol(name, 0, LARGEST_EXTENT)


def low(size: Size) -> int:
    return size if isinstance(size, int) else size.low


def high(size: Size) -> int:
    return size if isinstance(size, int) else size.high


def length_of(size: Size) -> int:
    return 0 if isinstance(size, int) else size.length


def leaves_of(size: Size) -> frozenset[Leaf]:
    return frozenset() if isinstance(size, int) else size.leaves


def indices_of(size: Size) -> frozenset[Index]:
    return frozenset() if isinstance(size, int) else size.indices


def terms_of(size: Size) -> Terms:
    if isinstance(size, int):
        return (((), size),) if size else ()
    return size.terms


def atoms_of(size: Size) -> list[Atom]:
    return list(dict.fromkeys(atom for monomial, _ in terms_of(size) for atom in monomial))


def fits(size: Size, bits: int) -> bool:
    """Whether a signed integer of so many bits holds `size`.

    Extents have no useful bound, so products of them are taken to fit, as the tensors that they
    describe must. That does not go for an arbitrary 64-bit value, for the factors of a hash, or in
    32 bits for any multiple of a position, which is a tensor's element and has to wrap.
    """
    if -(1 << bits - 1) <= low(size) and high(size) < 1 << bits - 1:
        return True
    assumed, bound = 1 << bits // (2 if indices_of(size) else 4), 0
    is_narrow_element = bits < 64 and bool(indices_of(size))
    for monomial, coefficient in terms_of(size):
        reaches = [max(-atom.low, atom.high) for atom in monomial]
        if is_narrow_element and abs(coefficient) * math.prod(reaches) > LARGEST_EXTENT:
            return False
        is_open = math.prod(reaches) >= 1 << 31 and not any(map(_is_arbitrary, reaches))
        closed_ends = math.prod(min(abs(atom.low), abs(atom.high)) for atom in monomial)
        bound += abs(coefficient) * (assumed + closed_ends if is_open else math.prod(reaches))
    return bound < 1 << bits - 1


def _is_arbitrary(reach: int) -> bool:
    return LARGEST_EXTENT << 12 <= reach <= 1 << 63


def _operation_range(name: str, left: Size, right: Size) -> tuple[int, int]:
    if name == "min":
        return min(low(left), low(right)), min(high(left), high(right))
    if name == "max":
        return max(low(left), low(right)), max(high(left), high(right))
    divisors = max(low(right), 1), max(high(right), 1)
    if name == "%":
        return 0, divisors[1] - 1
    corners = [end // divisor for end in (low(left), high(left)) for divisor in divisors]
    return min(corners), max(corners)


@functools.lru_cache(maxsize=4096)
def _term_range(term: tuple[Monomial, int]) -> tuple[int, int]:
    lowest = highest = term[1]
    for atom in term[0]:
        ends = [end * bound for end in (lowest, highest) for bound in (atom.low, atom.high)]
        lowest, highest = min(ends), max(ends)
    return lowest, highest


@functools.lru_cache(maxsize=4096)
def _term_order(term: tuple[Monomial, int]) -> tuple[int, ...]:
    return -len(term[0]), *[atom.digest for atom in term[0]]


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    if len(kept) > 1:
        return Sum(tuple(sorted(kept, key=_term_order)))
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return Sum(tuple(kept))


@functools.lru_cache(maxsize=4096)
def _add(left: Size, right: Size) -> Size:
    return from_terms(terms_of(left) + terms_of(right))


@functools.lru_cache(maxsize=4096)
def _multiply(left: Size, right: Size) -> Size:
    return from_terms(
        (tuple(sorted(first + second, key=by_digest)), first_factor * second_factor)
        for first, first_factor in terms_of(left)
        for second, second_factor in terms_of(right)
    )


def product(sizes: Iterable[Size]) -> Size:
    result: Size = functools.reduce(operator.mul, sizes, 1)
    return result


def total(sizes: Iterable[Size]) -> Size:
    return from_terms(term for size in sizes for term in terms_of(size))


def content(size: Size) -> int:
    """The greatest common divisor of the coefficients."""
    return math.gcd(*[coefficient for _, coefficient in terms_of(size)])


def split_linear(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """`(slope, rest)` with `size == slope * atom + rest`, unless `atom` occurs squared."""
    slope, rest = [], []
    for monomial, coefficient in terms_of(size):
        if monomial.count(atom) > 1:
            return None
        if atom in monomial:
            slope.append((tuple(factor for factor in monomial if factor is not atom), coefficient))
        else:
            rest.append((monomial, coefficient))
    return from_terms(slope), from_terms(rest)


def stride_along(size: Size, index: Index) -> Size | None:
    """How much `size` grows with each step of `index`, or None if that varies along it."""
    parts = split_linear(size, index)
    if parts is None or any(index in indices_of(part) for part in parts):
        return None
    return parts[0]


def is_nonnegative(size: Size) -> bool:
    """True if `size >= 0` can be proved."""
    return _prove_nonnegative(size, _PROOF_DEPTH)


@functools.lru_cache(maxsize=4096)
def is_less(left: Size, right: Size) -> bool:
    """True if `left < right` can be proved."""
    return is_nonnegative(right - left - 1)


@functools.lru_cache(maxsize=8192)
def _prove_nonnegative(size: Size, depth: int) -> bool:
    if low(size) >= 0:
        return True
    if high(size) < 0 or depth == 0:
        return False
    # Loop variables go first, because their bounds bring in the symbols that have to cancel.
    for atom in sorted(atoms_of(size), key=lambda atom: not atom.indices):
        parts = split_linear(size, atom)
        if parts is not None and (goals := _goals_without(atom, *parts)):
            return any(_prove_nonnegative(goal, depth - 1) for goal in goals)
    return False


def _goals_without(atom: Atom, slope: Size, rest: Size) -> list[Size]:
    """Sizes free of `atom`, any of which being nonnegative makes `slope * atom + rest` so."""
    rising, falling = low(slope) >= 0, high(slope) <= 0
    bounds: list[Size] = []
    match atom:
        case Index() if rising or falling:
            bounds = [0 if rising else atom.extent - 1]
        case Operation(name="%") if rising or (falling and divisor_is_positive(atom)):
            bounds = [0 if rising else atom.right - 1]
        case Operation(name="min") if falling:
            bounds = [atom.left, atom.right]
        case Operation(name="max") if rising:
            bounds = [atom.left, atom.right]
        case Operation(name="//") if isinstance(slope, int) and divisor_is_positive(atom):
            # The goal times the divisor, with the worst remainder, and rounded up to a multiple.
            slack = (atom.right - 1) * (1 - max(slope, 0))
            return [slope * atom.left + rest * atom.right + slack]
    return [slope * bound + rest for bound in bounds]


def divisor_is_positive(atom: Operation) -> bool:
    # An index is only ever divided by extents of a tensor that has the indexed element.
    return low(atom.right) > 0 or bool(indices_of(atom.left))


def _divide_with_remainder(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """Take out of `dividend` the terms that are multiples of the divisor's leading term."""
    leading, leading_factor = terms_of(divisor)[0]
    quotient: Size = 0
    while True:
        for monomial, coefficient in terms_of(dividend):
            if (
                coefficient % leading_factor == 0
                and (rest := _without(monomial, leading)) is not None
            ):
                step = from_terms([(rest, coefficient // leading_factor)])
                quotient, dividend = quotient + step, dividend - step * divisor
                break
        else:
            break
    if isinstance(divisor, int):
        carried = dict(terms_of(dividend)).get((), 0) // divisor
        quotient, dividend = quotient + carried, dividend - carried * divisor
    return quotient, dividend


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _common_factor(dividend: Size, divisor: Size) -> tuple[Size, Size, Size, Size] | None:
    """`(f, a, b, d)` with `dividend == f*a + b`, `divisor == f*d` and `0 <= b < f`."""
    candidates: list[Size] = [math.gcd(c, content(divisor)) for _, c in terms_of(dividend)]
    for index in sorted(indices_of(dividend), key=by_digest):
        stride = stride_along(dividend, index)
        if isinstance(stride, Symbolic) and not stride.indices and stride.low >= 0:
            candidates.append(stride)
    for factor in dict.fromkeys(candidates):
        if factor in (1, divisor):
            continue
        reduced, inexact = _divide_with_remainder(divisor, factor)
        upper, lower = _divide_with_remainder(dividend, factor)
        if inexact == 0 and is_nonnegative(lower) and is_less(lower, factor):
            return factor, upper, lower, reduced
    return None


@functools.lru_cache(maxsize=4096)
def _divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    if high(divisor) <= 1:
        return dividend, 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    quotient, rest = _divide_with_remainder(dividend, divisor)
    if rest == 0 or (is_nonnegative(rest) and is_less(rest, divisor)):
        return quotient, rest
    if parts := _common_factor(rest, divisor):
        factor, upper, lower, reduced = parts
        inner_quotient, inner_rest = _divide(upper, reduced)
        return quotient + inner_quotient, inner_rest * factor + lower
    return quotient + _irreducible_quotient(rest, divisor), Operation("%", rest, divisor)


def _irreducible_quotient(dividend: Size, divisor: Size) -> Size:
    """Merges nested divisions, so that repeated halving of a height has one canonical form."""
    match terms_of(dividend):
        case [((Operation(name="//") as inner,), 1), *others] if all(not m for m, _ in others):
            if divisor_is_positive(inner) and (low(divisor) > 0 or inner.indices):
                shifted = inner.left + from_terms(others) * inner.right
                if fits(shifted, 64) and fits(inner.right * divisor, 64):
                    return floor_divide(shifted, inner.right * divisor)
    return Operation("//", dividend, divisor)


def floor_divide(dividend: Size, divisor: Size) -> Size:
    """The quotient, rounded down. The divisor must be positive wherever the result matters."""
    return _divide(dividend, divisor)[0]


def modulo(dividend: Size, divisor: Size) -> Size:
    return _divide(dividend, divisor)[1]


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    return floor_divide(dividend + divisor - 1, divisor)


def round_up(size: Size, multiple: int) -> Size:
    return ceil_divide(size, multiple) * multiple


def minimum(left: Size, right: Size) -> Size:
    if is_nonnegative(right - left):
        return left
    return right if is_nonnegative(left - right) else Operation("min", *_ordered(left, right))


def maximum(left: Size, right: Size) -> Size:
    if is_nonnegative(right - left):
        return right
    return left if is_nonnegative(left - right) else Operation("max", *_ordered(left, right))


def _ordered(left: Size, right: Size) -> list[Size]:
    return sorted(
        (left, right), key=lambda size: math.inf if isinstance(size, int) else size.digest
    )


def clamp(size: Size, lowest: Size, highest: Size) -> Size:
    return minimum(maximum(size, lowest), highest)


def if_nonempty(count: Size, extent: Size) -> Size:
    """`count`, or 0 where `extent` is."""
    return count * minimum(extent, 1)


def if_negative(size: Size) -> Size:
    """1 where `size < 0`, otherwise 0. It cannot overflow, even for the smallest integer."""
    return -maximum(minimum(size, 0), -1)


OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "//": floor_divide,
    "%": modulo,
    "min": minimum,
    "max": maximum,
}
