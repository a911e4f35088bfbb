"""Registers a plugin the way that TensorRT finds one: by its name alone, in any domain."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import ANY_DOMAIN, Function, operator

# They choose among a library's implementations, whose inputs and results are alike.
_SELECTORS = ("plugin_version", "plugin_namespace")


def plugin(name: str) -> Callable[[Function], Function]:
    """Registers a function as the lowering of a plugin.

    Each keyword of the lowering is an attribute, which is an `int` or a `float`.
    """

    def register(function: Function) -> Function:
        signature = inspect.signature(function)

        def lowering(b: Builder, *inputs: Tensor | None, **attributes: Any) -> Any:
            given = {key: x for key, x in attributes.items() if key not in _SELECTORS}
            try:
                signature.bind(b, *inputs, **given)
            except TypeError as error:
                problem = f"its inputs and attributes do not fit the plugin ({error})"
                raise b.invalid(problem) from None
            if any(x is None for x in inputs):
                raise b.invalid("an input that it needs is left out")
            kinds = signature.parameters
            numbers = {key: _number(b, key, x, kinds[key].annotation) for key, x in given.items()}
            return function(b, *inputs, **numbers)

        lowering.__module__ = function.__module__
        operator(name, domain=ANY_DOMAIN)(lowering)
        return function

    return register


def _number(b: Builder, name: str, value: Any, kind: str) -> float:
    """An attribute as an `int` or a `float`.

    No schema holds exporters to a type, so a number also comes as a list or a tensor of one.
    """
    array = np.asarray(value)
    if array.size == 1 and array.dtype.kind in "biuf":
        number = float(array.item())
        if kind == "float" or number.is_integer():
            return number if kind == "float" else int(array.item())
    raise b.invalid(f"its attribute {name} must be a single {kind}, but is {value!r}")
