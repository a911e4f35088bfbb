"""Replaces the weights, inputs and names of a model that may not be shared."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from lockstep.compiler.frontend.protos import all_graphs, stored_tensors
from lockstep.diagnosis.network import HasFault, Piece
from lockstep.diagnosis.searching import minimize
from lockstep.dtypes import DType

# A weight of so few integers is a shape, a list of axes or the like.
_MOST_ELEMENTS_OF_STRUCTURE = 8
_SEEDS = 3
_NOTES = (
    "doc_string",
    "metadata_props",
    "quantization_annotation",
    "producer_name",
    "training_info",
)
_DATA_ATTRIBUTES = ("floats", "strings", "sparse_tensor")


def scrub(piece: Piece, has_fault: HasFault) -> tuple[Piece, list[str]]:
    """The piece with made-up names and data, and a list of what is left of the original."""
    left = []
    if has_fault(renamed := _renamed(piece)):
        piece = renamed
    else:
        left.append("the names")
    keys: list[str | int] = [*piece.feed]
    tensors = list(stored_tensors(piece.model.graph))
    keys += [number for number, tensor in enumerate(tensors) if not _is_structure(tensor)]

    @functools.cache
    def surviving(kept: tuple[str | int, ...]) -> Piece | None:
        attempts = (_refilled(piece, set(keys) - set(kept), seed) for seed in range(_SEEDS))
        return next(filter(has_fault, attempts), None)

    needed = minimize(keys, lambda kept: surviving(tuple(kept)) is not None)
    for key in needed:
        name = key if isinstance(key, str) else tensors[key].name
        left.append(f"the values of {name!r}" if name else "the values of a tensor attribute")
    return surviving(tuple(needed)) or piece, left + _untouched(piece.model)


def _is_structure(tensor: onnx.TensorProto) -> bool:
    is_short = len(tensor.dims) <= 1 and max(tensor.dims, default=0) <= _MOST_ELEMENTS_OF_STRUCTURE
    return is_short and DType(tensor.data_type) in (DType.INT64, DType.INT32, DType.BOOL)


def _untouched(model: onnx.ModelProto) -> list[str]:
    graphs = list(all_graphs(model.graph))
    left = [
        f"the attribute {attribute.name} of {node.op_type}"
        for graph in graphs
        for node in graph.node
        for attribute in node.attribute
        if attribute.name == "value_string"
        or any(field.name in _DATA_ATTRIBUTES for field, _ in attribute.ListFields())
    ]
    left += ["the sparse weights"] * any(graph.sparse_initializer for graph in graphs)
    return left + ["the model's functions"] * bool(model.functions)


def _refilled(piece: Piece, keys: Collection[str | int], seed: int) -> Piece:
    """A copy with made-up values for the `keys`: names of inputs, or numbers of stored tensors."""
    result = piece.copy()
    for number, (name, value) in enumerate(piece.feed.items()):
        if name in keys:
            result.feed[name] = _made_up(value, np.random.default_rng([seed, 0, number]))
    for number, tensor in enumerate(stored_tensors(result.model.graph)):
        if number in keys:
            array = _made_up(
                numpy_helper.to_array(tensor), np.random.default_rng([seed, 1, number])
            )
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return result


def _made_up(value: Any, random: np.random.Generator) -> Any:
    """Random values that keep only the order of magnitude, and whether any is negative."""
    dtype = DType.of(value.dtype)
    if dtype is DType.STRING:
        return np.full(value.shape, "text", object)
    numbers = value.astype(np.float64)
    peak = np.abs(numbers[np.isfinite(numbers)]).max(initial=0) or 1
    # Rounded down, so that indices stay in range.
    bound = 2.0 ** np.floor(np.log2(peak))
    drawn = random.uniform(-bound if (numbers < 0).any() else 0, bound, value.shape)
    return np.asarray(drawn if dtype.is_float else np.rint(drawn)).astype(value.dtype)


def _renamed(piece: Piece) -> Piece:
    model = piece.copy().model
    _forget_notes(model)
    values, dimensions = {"": ""}, dict[str, str]()

    def rename(name: str) -> str:
        return values.setdefault(name, f"v{len(values)}")

    for graph in all_graphs(model.graph):
        graph.name = "graph"
        _forget_notes(graph)
        for info in (*graph.input, *graph.output, *graph.value_info):
            info.name = rename(info.name)
            _forget_notes(info)
            declared = info.type
            while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
                declared = getattr(declared, kind).elem_type
            for axis in declared.tensor_type.shape.dim:
                if axis.dim_param:
                    axis.dim_param = dimensions.setdefault(axis.dim_param, f"d{len(dimensions)}")
        for node in graph.node:
            node.ClearField("name")
            node.input[:], node.output[:] = map(rename, node.input), map(rename, node.output)
            _forget_notes(node, *node.attribute)
        for sparse in graph.sparse_initializer:
            sparse.values.name = rename(sparse.values.name)
    for tensor in stored_tensors(model.graph):
        tensor.name = rename(tensor.name)
        _forget_notes(tensor)
    return Piece(model, {rename(name): value for name, value in piece.feed.items()})


def _forget_notes(*messages: Any) -> None:
    """Clears the notes in which exporters put paths and stack traces."""
    for message in messages:
        for field, _ in message.ListFields():
            if field.name in _NOTES:
                message.ClearField(field.name)
