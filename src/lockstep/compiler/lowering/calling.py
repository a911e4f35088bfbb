"""Calls a lowering, whose signature says which inputs and attributes its operator takes."""

from __future__ import annotations

import functools
import inspect
import reprlib
from collections.abc import Collection, Sequence
from typing import Any

from lockstep.compiler.frontend.names import printable
from lockstep.compiler.frontend.schemas import (
    TAKES_ANY_ATTRIBUTE,
    find_schema,
    mistyped_attribute,
    takes_more_than_numbers,
)
from lockstep.compiler.ir.expressions import Tensor, TypeMismatch
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import CONVERSION_ADVICE, OLDEST_OPSET, Lowering
from lockstep.dtypes import DType
from lockstep.errors import InvalidGraph, UnsupportedModel

# Of the operators for which the standard has no schema.
_TAKES_STRINGS = frozenset([("com.microsoft", "Tokenizer")])

_signature_of = functools.cache(inspect.signature)


def _is_needed(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return parameter.kind is not parameter.VAR_POSITIONAL and parameter.default is not None
    return bool(parameter.annotation == "Tensor")


def _is_outdated(b: Builder, unknown: Collection[str]) -> bool:
    """Whether an opset before the oldest defines attributes that are `unknown` to the lowering."""
    if b.node.domain or b.opset >= OLDEST_OPSET:
        return False
    schema = find_schema("", b.node.op_type, b.opset)
    return schema is not None and any(name in schema.attributes for name in unknown)


def call_lowering(b: Builder, lowering: Lowering, inputs: Sequence[Tensor | None]) -> Any:
    signature = _signature_of(lowering)
    attributes = {name: x for name, x in b.node.attributes.items() if not name.startswith("_")}
    if b.node.op_type in TAKES_ANY_ATTRIBUTE:
        attributes = {name: x for name, x in attributes.items() if name in signature.parameters}
    try:
        bound = signature.bind(b, *inputs, **attributes)
    except TypeError as error:
        if _is_outdated(b, attributes.keys() - signature.parameters.keys()):
            raise UnsupportedModel(
                f"{b.label}: its opset {b.opset} is too old ({error}): {CONVERSION_ADVICE}."
            ) from None
        raise b.invalid(f"its inputs and attributes do not fit opset {b.opset} ({error})") from None
    for name, value in bound.arguments.items():
        is_left_out = None in value if isinstance(value, tuple) else value is None
        if is_left_out and _is_needed(signature.parameters[name]):
            raise b.invalid("an input that it needs is left out")
    return lowering(b, *inputs, **attributes)


def check_node(b: Builder, inputs: Sequence[Tensor | None]) -> None:
    """Checks attribute types, and refuses handles that a lowering would take for integers."""
    if problem := mistyped_attribute(b.node, b.opset):
        raise b.invalid(problem)
    for position, x in enumerate(inputs):
        if x is not None and x.dtype.is_handle:
            strings = x.dtype is DType.STRING
            is_listed = strings and (b.node.domain, b.node.op_type) in _TAKES_STRINGS
            if not (is_listed or takes_more_than_numbers(b.node, b.opset, position, strings)):
                kind = "strings" if strings else "a sequence, a map or an optional"
                name = printable(b.node.inputs[position])
                raise TypeMismatch(f"its input {name} cannot be {kind}")


def explain_failure(b: Builder, inputs: Sequence[Tensor | None], error: Exception) -> InvalidGraph:
    """The error for inputs and attributes that no check of the lowering foresaw."""
    given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in inputs if x is not None) or "none"
    if isinstance(error, TypeMismatch):
        return b.invalid(f"{error} (its inputs are {given})")
    attributes = reprlib.repr(dict(b.node.attributes))
    return b.invalid(
        f"its inputs ({given}) and attributes ({attributes}) do not fit together "
        f"({type(error).__name__}: {error}). If the node is valid, please report this"
    )
