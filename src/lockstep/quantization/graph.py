"""A model that can be edited cheaply, whatever its size: its weights lie beside it, as arrays."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from lockstep.compiler.frontend.protos import subgraphs
from lockstep.dtypes import Array, DType
from lockstep.host.definitions import LiveDefinition
from lockstep.store.folder import replacing
from lockstep.store.source import Overrides, Source

# Protocol buffers end at 2 GiB.
MOST_INLINE_BYTES = 1 << 30
# Shape inference has to read the small tensors, so they stay in the file.
LEAST_EXTERNAL_BYTES = 1024
# Tensors start at a page, so that other engines can map them.
_ALIGNMENT = 4096


def kind_of(node: NodeProto) -> str:
    """The operator's name, with its domain unless that is the standard's."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def names_read(node: NodeProto) -> list[str]:
    """A node's inputs, with every name that its subgraphs read."""
    names = list(node.input)
    for graph in subgraphs(node):
        names += [name for inner in graph.node for name in inner.input]
        names += [output.name for output in graph.output]
    return list(filter(None, names))


def rewired(node: NodeProto, inputs: Iterable[str], outputs: Iterable[str] = ()) -> NodeProto:
    """A copy that reads other values, and writes others if any are given."""
    copy = deepcopy(node)
    copy.input[:] = inputs
    copy.output[:] = list(outputs) or node.output
    return copy


@dataclass(frozen=True, eq=False)
class Graph:
    """An editable model. `frame` is all but its main graph's sorted `nodes` and its `weights`."""

    frame: onnx.ModelProto
    nodes: Sequence[NodeProto]
    weights: Mapping[str, Array]
    operators: Mapping[tuple[str, str], LiveDefinition]

    @functools.cached_property
    def inputs(self) -> set[str]:
        return {info.name for info in self.frame.graph.input}

    @functools.cached_property
    def outputs(self) -> list[str]:
        return [info.name for info in self.frame.graph.output]

    @functools.cached_property
    def readers(self) -> Mapping[str, list[NodeProto]]:
        found = collections.defaultdict(list)
        for node in self.nodes:
            for name in names_read(node):
                found[name].append(node)
        return found

    def sole_reader(self, name: str) -> NodeProto | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def constant(self, name: str) -> Array | None:
        """A weight's values, or None, also for an initializer that a feed may replace."""
        return None if name in self.inputs else self.weights.get(name)

    def namer(self) -> Callable[[str], str]:
        """Gives names that no value or node has, each as near to the wish as it can."""
        taken = {*self.weights, *self.inputs}
        inner = [graph for node in self.nodes for graph in subgraphs(node)]
        for node in itertools.chain(self.nodes, *(graph.node for graph in inner)):
            taken.update((node.name, *node.output))
        for graph in inner:
            taken.update(x.name for x in (*graph.input, *graph.initializer))

        def fresh(wish: str) -> str:
            numbered = (f"{wish}_{number}" for number in itertools.count(2))
            name = next(x for x in itertools.chain([wish], numbered) if x not in taken)
            taken.add(name)
            return name

        return fresh

    def with_ports(
        self, inputs: Iterable[onnx.ValueInfoProto] = (), outputs: Iterable[str] = ()
    ) -> Graph:
        """The graph with these inputs and outputs after its own."""
        frame = deepcopy(self.frame)
        frame.graph.input.extend(inputs)
        frame.graph.output.extend(
            onnx.ValueInfoProto(name=name)
            for name in dict.fromkeys(outputs)
            if name not in self.outputs
        )
        return replace(self, frame=frame)

    def pruned(self) -> Graph:
        """The graph without the nodes and the weights that no output needs."""
        needed, kept = {*self.outputs, *self.inputs}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(names_read(node))
        weights = {name: array for name, array in self.weights.items() if name in needed}
        return replace(self, nodes=kept[::-1], weights=weights)

    @property
    def is_large(self) -> bool:
        return sum(array.nbytes for array in self.weights.values()) > MOST_INLINE_BYTES

    def proto(self, store: Callable[[bytes], tuple[str, int]] | None = None) -> onnx.ModelProto:
        """The model as protobuf. `store` takes a large tensor's bytes, and gives their place."""
        model = deepcopy(self.frame)
        model.graph.node.extend(self.nodes)
        for name, array in self.weights.items():
            if store is None or array.nbytes < LEAST_EXTERNAL_BYTES or array.dtype.hasobject:
                model.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
            else:
                content = _stored_bytes(array)
                model.graph.initializer.append(
                    _external(name, array, *store(content), len(content))
                )
        return model

    def source(self) -> Source:
        """The model as a source in memory, so the cache keeps nothing of it."""
        files: dict[str, bytes] = {}

        def store(content: bytes) -> tuple[str, int]:
            files[location := str(len(files))] = content
            return location, 0

        content = self.proto(store if self.is_large else None).SerializeToString()
        source = Source(content, Overrides(files=files))
        source.operators = dict(self.operators)
        return source

    def save(self, path: Path, data: Path | None = None) -> None:
        """Writes the model, with the large tensors in `data`, beside `path`, if that is given."""
        with replacing(path, is_private=False) as file:
            if data is None:
                file.write(self.proto().SerializeToString())
                return
            with replacing(data, is_private=False) as weights:
                model = self.proto(functools.partial(_append, weights, data.name))
                file.write(model.SerializeToString())


def _stored_bytes(array: Array) -> bytes:
    """An array's raw data. Only packed types pass through a message, which cannot hold 2 GiB."""
    is_packed = 1 < DType.of(array.dtype).bits < 8
    return bytes(numpy_helper.from_array(array).raw_data) if is_packed else array.tobytes()


def _external(name: str, array: Array, location: str, offset: int, length: int) -> TensorProto:
    tensor = TensorProto(name=name, dims=array.shape, data_type=DType.of(array.dtype).value)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _append(file: BinaryIO, location: str, content: bytes) -> tuple[str, int]:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    file.write(content)
    return location, offset
