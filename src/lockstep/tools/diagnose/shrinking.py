"""Makes a model's shapes smaller while its fault remains."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from lockstep.compiler.frontend.protos import stored_tensors
from lockstep.diagnosis.network import HasFault, Piece
from lockstep.diagnosis.searching import least_true
from lockstep.dtypes import Array

# Gives a piece in which some axes of one extent have the given, smaller one.
_Resize = Callable[[int], Piece]


def shrink_shapes(piece: Piece, has_fault: HasFault) -> Piece:
    """Shrinks extents by trial, knowing nothing of operators: invalid attempts just fail."""
    hopeless: set[tuple[object, ...]] = set()
    while True:
        for key, extent, resize in _moves(piece):
            if (*key, extent) in hopeless:
                continue
            size = _smallest(resize, extent, has_fault)
            hopeless.add((*key, size))
            if size < extent:
                piece = resize(size)
                break
        else:
            return piece


def _smallest(resize: _Resize, extent: int, has_fault: HasFault) -> int:
    return least_true(lambda size: has_fault(resize(size)), extent)


def _moves(piece: Piece) -> Iterator[tuple[tuple[object, ...], int, _Resize]]:
    """The ways to shrink: all axes of one extent together, as they may agree, then singly."""
    arrays = {name: x for name, x in piece.feed.items() if isinstance(x, np.ndarray)}
    fed = {extent for array in arrays.values() for extent in array.shape}
    weights = {extent for tensor in stored_tensors(piece.model.graph) for extent in tensor.dims}
    for extent in sorted((fed | weights) - {0, 1}, reverse=True):
        yield ("all",), extent, functools.partial(_everywhere, piece, extent)
        if extent in fed and extent in weights:
            yield ("fed",), extent, functools.partial(_in_feed, piece, extent)
    for name, array in arrays.items():
        for axis, extent in enumerate(array.shape):
            if extent > 1:
                yield (name, axis), extent, functools.partial(_one_axis, piece, name, axis)


def _cropped(array: Array, old: int, new: int) -> Array:
    """An array with one extent shortened. A vector of integers may be a shape, so it follows."""
    array = np.array(array[tuple(slice(new if n == old else n) for n in array.shape)], array.dtype)
    if array.dtype == np.int64 and array.ndim <= 1:
        array[array == old] = new
    return array


def _in_feed(piece: Piece, old: int, new: int) -> Piece:
    result = piece.copy()
    for name, value in piece.feed.items():
        if isinstance(value, np.ndarray):
            result.feed[name] = _cropped(value, old, new)
    graph = result.model.graph
    for info in (*graph.value_info, *graph.output):
        for dimension in info.type.tensor_type.shape.dim:
            if dimension.dim_value == old:
                dimension.dim_value = new
    return _redeclared(result)


def _everywhere(piece: Piece, old: int, new: int) -> Piece:
    result = _in_feed(piece, old, new)
    for tensor in stored_tensors(result.model.graph):
        array = _cropped(numpy_helper.to_array(tensor), old, new)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for node in result.model.graph.node:
        for attribute in node.attribute:
            if attribute.name in ("group", "hidden_size") and attribute.i == old:
                attribute.i = new
    return _redeclared(result)


def _one_axis(piece: Piece, name: str, axis: int, new: int) -> Piece:
    result = piece.copy()
    result.feed[name] = piece.feed[name].take(range(new), axis)
    return _redeclared(result)


def _redeclared(piece: Piece) -> Piece:
    graph: onnx.GraphProto = piece.model.graph
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    shapes |= {name: x.shape for name, x in piece.feed.items() if isinstance(x, np.ndarray)}
    for info in graph.input:
        declared = info.type.tensor_type.shape.dim
        for dimension, extent in zip(declared, shapes.get(info.name, ()), strict=False):
            if dimension.HasField("dim_value") and dimension.dim_value >= 0:
                dimension.dim_value = extent
    return piece
