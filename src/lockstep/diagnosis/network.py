"""A model as a list of nodes, from which pieces can be cut that run on their own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from lockstep.compiler.frontend.convert import names_read
from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.frontend.model import Node
from lockstep.compiler.frontend.protos import whole_proto
from lockstep.diagnosis.running import Execute, RunFailed, Values, attempt, stored
from lockstep.dtypes import Array, DType
from lockstep.store.source import Source

_RANDOM = ("Random", "Bernoulli", "Multinomial")
# Shape inference reads the values of no larger weights.
_MOST_ELEMENTS_OF_A_SHAPE = 64


@dataclass(frozen=True, eq=False)
class Step:
    """A node of the main graph. One that `is_constant` depends on weights alone."""

    proto: onnx.NodeProto
    label: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    is_random: bool
    is_constant: bool


@dataclass(frozen=True)
class Piece:
    """A model cut out of another, with its feed. `steps` are positions in that other one."""

    model: onnx.ModelProto
    feed: dict[str, Any]
    steps: tuple[int, ...] = ()

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.model.graph.output]

    def run(self, execute: Execute) -> dict[str, Any] | RunFailed:
        with stored(self.model) as source:
            return attempt(execute, source, self.outputs, self.feed)

    def copy(self) -> Piece:
        return Piece(deepcopy(self.model), dict(self.feed))


# Whether an edited piece still has the fault of the original.
HasFault = Callable[[Piece], bool]


class Network:
    """A model's `steps`, in an order in which they can run. Constant nodes count as weights."""

    def __init__(self, source: Source | Path | bytes, feed: Values) -> None:
        loaded = load_model(source)
        self.source, self.feed, self.signature = source, dict(feed), loaded.signature
        self.model = whole_proto(loaded)
        self.outputs = [port.name for port in loaded.body.outputs]
        annotated = (*self.model.graph.value_info, *self.model.graph.output)
        self._annotations: dict[str, onnx.ValueInfoProto] = {x.name: x for x in annotated}
        protos = {name: node for node in self.model.graph.node for name in node.output}
        constants = set(loaded.body.initializers) - set(feed)
        self._literals: dict[str, onnx.NodeProto] = {}
        self.steps: list[Step] = []
        for node in _needed(loaded.body.nodes, self.outputs):
            reads, writes = tuple(sorted(names_read(node))), tuple(filter(None, node.outputs))
            is_random = _is_random(node)
            is_constant = constants.issuperset(reads) and not is_random
            constants.update(writes if is_constant else ())
            proto, label = protos[writes[0]], loaded.labels[node.origin]
            if node.op_type == "Constant":
                self._literals[writes[0]] = proto
            else:
                self.steps.append(Step(proto, label, reads, writes, is_random, is_constant))
        self.writer = {name: at for at, step in enumerate(self.steps) for name in step.writes}
        self.readers: dict[str, list[int]] = {}
        for position, step in enumerate(self.steps):
            for name in step.reads:
                self.readers.setdefault(name, []).append(position)

    def trace(self, execute: Execute) -> dict[str, Any] | RunFailed:
        """Every value. That hides faults of fusion, so it is for the trusted side only."""
        return self.cut(range(len(self.steps)), list(self.writer), {}).run(execute)

    def leaving(self, kept: Collection[int]) -> list[str]:
        """What these steps write for the model's outputs, or for other steps."""
        return [
            name
            for position in sorted(kept)
            for name in self.steps[position].writes
            if name in self.outputs or any(x not in kept for x in self.readers.get(name, ()))
        ]

    def cut(self, kept: Collection[int], outputs: Sequence[str], values: Values) -> Piece:
        """A piece with those `kept` steps that the outputs need. The rest is fed from `values`.

        Steps are added for what cannot be fed: constants, which optimizers treat differently from
        inputs, and whatever is no tensor in `values`.
        """
        positions: set[int] = set()
        needed, waiting, fed = set(outputs), list(outputs), {}
        while waiting:
            name = waiting.pop()
            if (position := self.writer.get(name)) is None:
                continue
            step = self.steps[position]
            if position in kept or step.is_constant or not self._can_feed(step, values):
                positions.add(position)
                waiting += [x for x in step.reads if x not in needed]
                needed.update(step.reads)
            else:
                fed[name] = values[name]
        model = self._assemble(sorted(positions), needed)
        model.graph.input.extend(self._declare(name, fed[name]) for name in sorted(fed))
        model.graph.output.extend(self._declare_output(x, values.get(x)) for x in outputs)
        inner = {x for position in positions for x in self.steps[position].writes} - set(outputs)
        model.graph.value_info.extend(x for x in self.model.graph.value_info if x.name in inner)
        feed = {name: value for name, value in self.feed.items() if name in needed} | fed
        return Piece(model, feed, tuple(sorted(positions)))

    def _can_feed(self, step: Step, values: Values) -> bool:
        return all(isinstance(values.get(name), np.ndarray) for name in step.writes)

    def _assemble(self, positions: Iterable[int], needed: set[str]) -> onnx.ModelProto:
        whole = self.model
        model = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import)
        model.functions.extend(whole.functions)
        graph = model.graph
        graph.name = whole.graph.name or "piece"
        graph.node.extend(node for name, node in self._literals.items() if name in needed)
        graph.node.extend(self.steps[position].proto for position in positions)
        graph.input.extend(x for x in whole.graph.input if x.name in needed)
        graph.initializer.extend(x for x in whole.graph.initializer if x.name in needed)
        sparse = whole.graph.sparse_initializer
        graph.sparse_initializer.extend(x for x in sparse if x.values.name in needed)
        return model

    def _declare(self, name: str, value: Array) -> onnx.ValueInfoProto:
        """An input for a value. Dynamic axes of the model stay so, as that selects code."""
        shape: list[int | str | None] = list(value.shape)
        inferred = self._inferred.get(name, ())
        for axis, dimension in enumerate(inferred if len(inferred) == value.ndim else ()):
            if not dimension.HasField("dim_value"):
                shape[axis] = dimension.dim_param or None
        return helper.make_tensor_value_info(name, DType.of(value.dtype).value, shape)

    def _declare_output(self, name: str, value: Any) -> onnx.ValueInfoProto:
        if name in self._annotations:
            return self._annotations[name]
        if not isinstance(value, np.ndarray):
            return onnx.ValueInfoProto(name=name)
        return helper.make_tensor_value_info(name, DType.of(value.dtype).value, [None] * value.ndim)

    @functools.cached_property
    def _inferred(self) -> dict[str, Sequence[onnx.TensorShapeProto.Dimension]]:
        weights = self.model.graph.initializer
        large = [x for x in weights if math.prod(x.dims) > _MOST_ELEMENTS_OF_A_SHAPE]
        needed = {*self.readers, *self.outputs} - {x.name for x in large}
        light = self._assemble(range(len(self.steps)), needed)
        light.graph.input.extend(
            helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in large
        )
        light.graph.value_info.extend(
            x for x in self._annotations.values() if x.name in self.writer
        )
        try:
            infos = onnx.shape_inference.infer_shapes(light).graph.value_info
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return {}
        return {info.name: info.type.tensor_type.shape.dim for info in infos}


def _needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted |= names_read(node)
    return kept[::-1]


def _is_random(node: Node) -> bool:
    inner = (x for body in node.bodies for x in body.all_nodes())
    return any(x.op_type.startswith(_RANDOM) for x in (node, *inner))
