"""Multiplies vectors with the small constant matrices of Winograd's method."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import Function, Type, Value
from lockstep.dtypes import Array

# They are told a row-major position.
Load = Callable[[Value], Value]
Store = Callable[[Value, Value], None]

_HALF_SUM_AND_DIFFERENCE = np.array([[0.5, 0.5], [0.5, -0.5]])


def transform(
    function: Function, vector: Type, matrices: Sequence[Array], load: Load, store: Store
) -> None:
    """Applies one matrix to a line of vectors, or two to the columns and the rows of a square."""
    if len(matrices) == 1:
        _transform_lines(function, matrices[0], 1, load, store, is_down=False)
        return
    down, across = matrices
    halfway = function.stack(vector, len(down) * across.shape[1])

    def keep(position: Value, value: Value) -> None:
        function.store(value, halfway, position * vector.lanes)

    def recall(position: Value) -> Value:
        return function.load(vector, halfway, position * vector.lanes)

    _transform_lines(function, down, across.shape[1], load, keep, is_down=True)
    _transform_lines(function, across, len(down), recall, store, is_down=False)


def _transform_lines(
    function: Function, matrix: Array, lines: int, load: Load, store: Store, *, is_down: bool
) -> None:
    with function.loop(0, lines) as line:

        def positions(count: int) -> list[Value]:
            first, step = (line, lines) if is_down else (line * count, 1)
            return [first + i * step for i in range(count)]

        results = _product(function, matrix, list(map(load, positions(matrix.shape[1]))))
        for position, result in zip(positions(len(results)), results, strict=True):
            store(position, result)


def _product(function: Function, matrix: Array, values: list[Value]) -> list[Value]:
    """Two points of opposite signs share their even and their odd terms."""
    matrix = matrix.copy()
    for pair in _mirrored_rows(matrix.T):
        values[pair] = _sum_and_difference(*values[pair])
        matrix[:, pair] = matrix[:, pair] @ _HALF_SUM_AND_DIFFERENCE
    pairs = _mirrored_rows(matrix)
    for pair in pairs:
        matrix[pair] = _HALF_SUM_AND_DIFFERENCE @ matrix[pair]
    results = [_weighted_sum(function, row, values) for row in matrix]
    for pair in pairs:
        results[pair] = _sum_and_difference(*results[pair])
    return results


def _mirrored_rows(matrix: Array) -> list[slice]:
    """The pairs of neighbours that differ only in some of their signs."""
    pairs: list[slice] = []
    for row in range(len(matrix) - 1):
        one, other = matrix[row : row + 2]
        is_mirrored = np.array_equal(abs(one), abs(other)) and any(one + other) and any(one - other)
        if is_mirrored and not (pairs and pairs[-1].stop > row):
            pairs.append(slice(row, row + 2))
    return pairs


def _sum_and_difference(one: Value, other: Value) -> list[Value]:
    return [one + other, one - other]


def _weighted_sum(function: Function, weights: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted((x for x in zip(weights, values, strict=True) if x[0]), key=lambda x: x[0] != 1)
    factors = [llvm.constant(values[0].type, weight) for weight, _ in terms]
    total = terms[0][1] if terms[0][0] == 1 else factors[0] * terms[0][1]
    for factor, (_, value) in zip(factors[1:], terms[1:], strict=True):
        total = function.multiply_add(factor, value, total)
    return total
