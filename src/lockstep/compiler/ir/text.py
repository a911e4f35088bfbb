"""A readable text form of graphs, for people."""

from __future__ import annotations

import dataclasses
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.traversal import postorder

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<="}
_INFIX |= {"eq": "==", "ne": "!=", "and": "&", "or": "|"}


def format_graph(graph: prim.Graph, labels: Sequence[str]) -> str:
    lines = [f"input {_declaration(tensor)}" for tensor in graph.inputs]
    for primitive in graph.primitives:
        nodes = "; ".join(labels[origin] for origin in sorted(primitive.origins))
        lines.append(f"{_primitive(primitive)}  # {nodes}")
        for inner in prim.subgraphs(primitive):
            lines.append(textwrap.indent(format_graph(inner, labels), "    "))
    return "\n".join([*lines, f"return {', '.join(map(str, graph.outputs))}"])


def format_expression(root: Expr) -> str:
    """An expression as text, with names for shared parts, so it stays as small as the DAG."""
    nodes = postorder([root])
    readers = Counter(child for node in nodes for child in node.children)
    texts: dict[Expr, str] = {}
    shared: list[str] = []
    for node in nodes:
        texts[node] = _node(node, texts)
        if readers[node] > 1 and isinstance(node, ex.Apply | ex.Fold):
            shared.append(f"v{len(shared)} = {texts[node]}")
            texts[node] = f"v{len(shared) - 1}"
    return texts[root] + (f" where {', '.join(shared)}" if shared else "")


def _node(node: Expr, texts: dict[Expr, str]) -> str:
    operands = [texts[operand] for operand in node.operands]
    own = [str(size) for size in node.sizes]
    for leaf in node.computed:
        own = [text.replace(str(leaf), texts[leaf.value]) for text in own]
    match node:
        case ex.Const():
            return str(node.array)
        case ex.SizeValue():
            return own[0]
        case ex.Load():
            element = f"{node.tensor}[{', '.join(own)}]"
            return element if node.guard is ex.TRUE else f"({element} if {operands[0]})"
        case ex.Checked():
            return f"checked({operands[0]}, {own[0]})"
        case ex.Fold():
            return f"{node.operation} over {list(node.over)} of {operands[0]}"
        case ex.Apply(name=name) if name in _INFIX:
            return f"({operands[0]} {_INFIX[name]} {operands[1]})"
        case ex.Apply(name=name):
            return f"{node.dtype if name == 'cast' else name}({', '.join(operands)})"
    return "accumulator"


def _declaration(tensor: Tensor) -> str:
    return f"{tensor}: {tensor.dtype}{list(tensor.shape)}"


def _primitive(primitive: prim.Primitive) -> str:
    hidden = (
        "origins",
        "output",
        "results",
        "binds",
        "branches",
        "message",
        "values",
        "attributes",
    )
    values = {x.name: getattr(primitive, x.name) for x in dataclasses.fields(primitive)}
    shown = [
        _field(name, value)
        for name, value in values.items()
        if name not in hidden and not isinstance(value, prim.Graph)
    ]
    kind = type(primitive).__name__.lower()
    if isinstance(primitive, prim.Condition):
        kind = "guard" if primitive.message is None else "check"
    defines = ", ".join(map(_declaration, primitive.outputs))
    return f"{defines}{' = ' if defines else ''}{kind} {', '.join(shown)}"


def _field(name: str, value: Any) -> str:
    return format_expression(value) if isinstance(value, Expr) else f"{name}={value}"
