"""Sizes as indices: substitution, and positions in row-major order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from lockstep.compiler.ir.sizes.algebra import (
    OPERATIONS,
    Atom,
    Index,
    Leaf,
    Operation,
    Shape,
    Size,
    atoms_of,
    divisor_is_positive,
    floor_divide,
    modulo,
    product,
    split_linear,
    total,
)


def substitute(size: Size, replacements: Mapping[Leaf, Size]) -> Size:
    """Replace leaves, all at once, and simplify the result."""
    return _substitute(size, replacements, {})


def _substitute(size: Size, replacements: Mapping[Leaf, Size], done: dict[Atom, Size]) -> Size:
    if isinstance(size, int) or replacements.keys().isdisjoint(size.leaves):
        return size
    if isinstance(size, Leaf):
        return replacements[size]
    if isinstance(size, Operation):
        if size not in done:
            operands = [_substitute(x, replacements, done) for x in (size.left, size.right)]
            done[size] = OPERATIONS[size.name](*operands)
        return done[size]
    return recombine(
        total(
            coefficient * product(_substitute(atom, replacements, done) for atom in monomial)
            for monomial, coefficient in size.terms
        )
    )


def recombine(size: Size) -> Size:
    """Undo a split into digits: `(x // n) * n + x % n` becomes `x`."""
    atoms = atoms_of(size)
    for atom in atoms:
        if isinstance(atom, Operation) and atom.name == "%" and divisor_is_positive(atom):
            parts = split_linear(size, atom)
            quotient = floor_divide(atom.left, atom.right)
            if parts is not None and not set(atoms_of(quotient)).isdisjoint(atoms):
                merged = parts[0] * (atom.left - quotient * atom.right) + parts[1]
                if set(atoms_of(merged)).isdisjoint(atoms_of(quotient)):
                    return recombine(merged)
    return size


def flatten_index(indices: Iterable[Size], extents: Iterable[Size]) -> Size:
    """The row-major position of an element."""
    position: Size = 0
    for index, extent in zip(indices, extents, strict=True):
        position = position * extent + index
    return recombine(position)


def unflatten_index(position: Size, extents: Shape) -> Shape:
    """The indices of the element at a row-major position."""
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(modulo(position, extent))
        position = floor_divide(position, extent)
    return (position, *reversed(indices)) if extents else ()


def loop_indices(extents: Iterable[Size], prefix: str = "i") -> Shape:
    """The canonical loop variables over a shape. An axis of one element has the index 0."""
    return tuple(
        0 if extent == 1 else Index(f"{prefix}{axis}", extent)
        for axis, extent in enumerate(extents)
    )


def bind_indices(variables: Shape, values: Shape) -> dict[Leaf, Size]:
    """The replacements that evaluate a loop body at `values`."""
    return {
        variable: value
        for variable, value in zip(variables, values, strict=True)
        if isinstance(variable, Index) and variable is not value
    }
