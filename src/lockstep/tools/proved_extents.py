"""Finds the extents that a model declares as open, although its nodes take only one value."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.lowering.walk import lower_model
from lockstep.program.signature import Port, Signature


def with_proved_extents(path: Path) -> Signature:
    """The model's signature, with a number for each input dimension that lowering solves for."""
    model = load_model(path)
    pairs = zip(model.signature.inputs, lower_model(model, {}).inputs, strict=True)
    return replace(model.signature, inputs=tuple(_completed(*pair) for pair in pairs))


def _completed(port: Port, tensor: Tensor | None) -> Port:
    if tensor is None or port.type.kind != "tensor" or port.type.shape is None:
        return port
    pairs = zip(port.type.shape, tensor.shape, strict=True)
    shape = tuple(proved if isinstance(proved, int) else declared for declared, proved in pairs)
    return replace(port, type=replace(port.type, shape=shape))
