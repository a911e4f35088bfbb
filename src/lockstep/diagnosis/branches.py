"""Opens up If nodes, since some models keep their whole network in a branch."""

from __future__ import annotations

from copy import deepcopy

import onnx
from onnx import helper

from lockstep.diagnosis.running import Values


def with_taken_branches(model: onnx.ModelProto, values: Values) -> onnx.ModelProto | None:
    """Each If whose condition is in `values` gives way to its branch. None if there is no such."""
    if not any(_is_decided(node, values) for node in model.graph.node):
        return None
    result = deepcopy(model)
    graph = result.graph
    del graph.node[:]
    for node in model.graph.node:
        if not _is_decided(node, values):
            graph.node.append(node)
            continue
        taken = "then_branch" if values[node.input[0]].item() else "else_branch"
        branch = next(x.g for x in node.attribute if x.name == taken)
        graph.node.extend(branch.node)
        graph.initializer.extend(branch.initializer)
        graph.sparse_initializer.extend(branch.sparse_initializer)
        graph.value_info.extend(branch.value_info)
        for inner, outer in zip(branch.output, node.output, strict=True):
            if outer not in ("", inner.name):
                graph.node.append(helper.make_node("Identity", [inner.name], [outer]))
    return result


def _is_decided(node: onnx.NodeProto, values: Values) -> bool:
    return node.op_type == "If" and node.input[0] in values
