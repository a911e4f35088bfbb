"""Keeps symbolic sizes shallow, however many nodes have had a hand in them.

Proofs, substitutions and generated code walk a size from the top. Without a limit, a chain of
slices or of shape arithmetic would cost quadratic time, and then the whole Python stack.
"""

from __future__ import annotations

import functools

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Expr
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.ir.traversal import postorder

MOST_DEPTH = 48


def is_too_deep(value: Size | Expr) -> bool:
    return (_expression_depth(value) if isinstance(value, Expr) else _depth(value)) > MOST_DEPTH


@functools.lru_cache(maxsize=4096)
def _depth(size: Size) -> int:
    """How deeply a size nests. Each further factor counts, which limits a polynomial's degree."""
    match size:
        case sizes.Operation():
            return 1 + max(_depth(size.left), _depth(size.right))
        case sizes.Computed():
            return 1 + _expression_depth(size.value)
        case sizes.Sum():
            return max(len(term) - 1 + max(map(_depth, term)) for term, _ in size.terms if term)
    return 0


def _expression_depth(value: Expr) -> int:
    depths: dict[Expr, int] = {}
    for node in postorder([value]):
        below = [1 + depths[operand] for operand in node.operands]
        depths[node] = max([0, *below, *map(_depth, node.sizes)])
    return depths[value]
