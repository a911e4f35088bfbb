"""Einstein summation, as a chain of matrix products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Shape, Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.broadcasting import (
    broadcast_shapes,
    elementwise,
    read_broadcast,
)
from lockstep.compiler.ops.shared.operands import require_one_type
from lockstep.compiler.ops.shared.products import matrix_product
from lockstep.dtypes import DType

Labels = Sequence[str]


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: Labels


def _parse(b: Builder, equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], Labels]:
    """The terms, and the output's labels.

    The axes under an ellipsis get the labels `.0`, `.1` and so on, counted from its end.
    """
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise b.invalid(f"{equation!r} names {len(texts)} operands, but there are {len(operands)}")
    terms = [
        _Term(x, _labels(b, text, x.rank - len(text.replace("...", ""))))
        for x, text in zip(operands, texts, strict=True)
    ]
    if any(len(labels) != x.rank for x, labels in terms):
        raise b.invalid(f"{equation!r} does not fit the ranks {[x.rank for x in operands]}")
    uses = Counter(label for term in terms for label in term.labels)
    once = sorted(label for label, count in uses.items() if count == 1 and label.isalpha())
    hidden = sum(not label.isalpha() for label in uses)
    output = _labels(b, right if arrow else "..." + "".join(once), hidden)
    if len(set(output)) < len(output) or not uses.keys() >= set(output):
        raise b.invalid(f"the output of {equation!r} repeats a label, or has one that no input has")
    return terms, output


def _labels(b: Builder, text: str, hidden: int) -> Labels:
    head, ellipsis, tail = text.partition("...")
    if not all(map(str.isalpha, head + tail)):
        raise b.invalid(f"the term {text!r} may hold only letters and one ellipsis")
    return [*head, *[f".{n}" for n in reversed(range(hidden if ellipsis else 0))], *tail]


@dataclass(frozen=True)
class _Contraction:
    """The steps of one equation. `dtype` is the type that operands are multiplied in."""

    b: Builder
    extents: Mapping[str, Size]
    dtype: DType

    def shape(self, labels: Labels) -> Shape:
        return tuple(self.extents[label] for label in labels)

    def read(self, term: _Term, at: Mapping[str, Size]) -> Expr:
        indices = tuple(at[label] for label in term.labels)
        return read_broadcast(self.b, term.tensor, indices, self.shape(term.labels))

    def arrange(self, term: _Term, labels: Labels, dtype: DType) -> Tensor:
        """Take diagonals, sum over the labels that are not wanted, and order the others."""
        summed = [label for label in dict.fromkeys(term.labels) if label not in labels]

        def body(at: Shape, over: Shape) -> Expr:
            return self.read(term, dict(zip([*labels, *summed], at + over, strict=True)))

        return self.b.reduce("add", dtype, self.shape(labels), self.shape(summed), body)

    def matrices(self, term: _Term, batch: Labels, rows: Labels, columns: Labels) -> Tensor:
        arranged = self.arrange(term, [*batch, *rows, *columns], self.dtype)
        merged = [sizes.product(self.shape(group)) for group in (rows, columns)]
        return views.reshape(self.b, arranged, [*self.shape(batch), *merged])

    def multiply(self, left: _Term, right: _Term, needed: Labels) -> _Term:
        """The product of two terms, summed over every label that is not `needed` later."""
        shared = [label for label in dict.fromkeys(left.labels) if label in right.labels]
        batch = [label for label in needed if label in shared]
        inner = [label for label in shared if label not in needed]
        rows, columns = (
            [label for label in needed if label in term.labels and label not in shared]
            for term in (left, right)
        )
        first = self.matrices(left, batch, rows, inner)
        second = self.matrices(right, batch, inner, columns)
        if inner and not rows and not columns and self.dtype.is_float:
            # A dot product for each element of the batch would fill one lane of a matrix kernel.
            def term(at: Shape, over: Shape) -> Expr:
                return first[*at[:-1], *over] * second[*at[:-2], *over, 0]

            shape = (*self.shape(batch), 1, 1)
            product = self.b.reduce("add", self.dtype.computed, shape, first.shape[-1:], term)
        elif inner:
            product = matrix_product(self.b, first, second, self.dtype.computed)
        else:
            product = elementwise(self.b, Expr.__mul__, first, second, dtype=self.dtype.computed)
        labels = [*batch, *rows, *columns]
        return _Term(views.reshape(self.b, product, self.shape(labels)), labels)


@operator("Einsum")
def einsum(b: Builder, first: Tensor, *others: Tensor, equation: str) -> Tensor:
    require_one_type(first, *others)
    terms, output = _parse(b, equation, [first, *others])
    extents: dict[str, Size] = {}
    for x, labels in terms:
        for label, extent in zip(labels, x.shape, strict=True):
            [extents[label]] = broadcast_shapes(b, (extents.get(label, 1),), (extent,))
    # Narrow floats are multiplied as they are, unless a partial sum would have to be rounded.
    is_one_product = len(terms) == 2 and set(terms[0].labels) ^ set(terms[1].labels) <= set(output)
    contraction = _Contraction(b, extents, first.dtype if is_one_product else first.dtype.computed)
    result = terms[0]
    for position, term in enumerate(terms[1:], 2):
        later = [label for other in terms[position:] for label in other.labels]
        result = contraction.multiply(result, term, list(dict.fromkeys([*output, *later])))
    return contraction.arrange(result, output, first.dtype)
