"""A model's claims about the shapes of its inner values and outputs."""

from __future__ import annotations

from copy import deepcopy

import numpy as np
import onnx

from lockstep.compiler.frontend.protos import all_graphs
from lockstep.diagnosis.running import Values
from lockstep.dtypes import DType


def without_annotations(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without claims about shapes. Outputs keep their rank, which the checker asks for."""
    copy = deepcopy(model)
    for graph in all_graphs(copy.graph):
        del graph.value_info[:]
    for output in copy.graph.output:
        for dimension in output.type.tensor_type.shape.dim:
            dimension.Clear()
    return copy


def wrong_annotations(model: onnx.ModelProto, values: Values) -> list[str]:
    """Describes each claim that the real `values` contradict."""
    found, extents = [], dict[str, int]()
    for info in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        value, tensor = values.get(info.name), info.type.tensor_type
        if not isinstance(value, np.ndarray):
            continue
        if tensor.elem_type not in (0, (dtype := DType.of(value.dtype)).value):
            found.append(f"{info.name!r} is annotated with another type than its {dtype}")
        if not tensor.HasField("shape"):
            continue
        declared = [
            x.dim_value if x.HasField("dim_value") else x.dim_param for x in tensor.shape.dim
        ]
        claimed = [
            (extents.setdefault(x, real) if x else real) if isinstance(x, str) else x
            for x, real in zip(declared, value.shape, strict=False)
        ]
        pairs = zip(claimed, value.shape, strict=False)
        if len(declared) != value.ndim or any(0 <= x != real for x, real in pairs):
            found.append(f"{info.name!r} is annotated as {declared}, but is {list(value.shape)}")
    return found
