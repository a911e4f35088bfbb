"""Lowers a node whose operator a user has defined."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.lowering.assumptions import Fork, Undecided
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.user_builder import (
    Standard,
    UserBuilder,
    UserTensor,
    as_dtype,
    as_size,
    tensor_of,
)
from lockstep.errors import LockstepError
from lockstep.host.definitions import USER_ERRORS, Function, LiveDefinition
from lockstep.host.functions.numpy_operators import ANY_EXTENT


class Trace:
    """A digest of all that users' definitions have done in one lowering of a model.

    Their source would not identify them, as a function may depend on any state or file. `keys`
    are those of the NumPy functions, which differ with what else a process has defined.
    """

    def __init__(self) -> None:
        self.digest = self.keys = ""

    def note(self, *facts: object) -> None:
        digest = hashlib.sha256(self.digest.encode())
        for fact in facts:
            is_numeric = isinstance(fact, np.ndarray) and fact.dtype.kind != "O"
            if isinstance(fact, np.ndarray):
                fact = fact.dtype, fact.shape, fact.tobytes() if is_numeric else fact.tolist()
            digest.update(f"{fact!r}\0".encode())
        self.digest = digest.hexdigest()


def lower_user_operator(
    b: Builder,
    live: LiveDefinition,
    inputs: Sequence[Tensor | None],
    standard: Standard,
    trace: Trace,
) -> list[Tensor]:
    definition, label, needed = live.definition, b.label, len(b.node.outputs)
    if b.node.bodies:
        raise b.unsupported("a subgraph in an operator of one's own")
    given = [None if x is None else UserTensor(x, b) for x in inputs]
    arguments = given if definition.is_numpy else [UserBuilder(b, standard, trace.note), *given]
    # TensorRT's exporters add these to every plugin's node.
    attributes = _taken(
        definition.function, b.node.attributes, "plugin_version", "plugin_namespace"
    )
    try:
        _require_fit(definition.function, arguments, attributes)
        if definition.is_numpy:
            results = _host_step(b, live, given, attributes, trace)
        else:
            returned = definition.function(*arguments, **attributes)
            is_list = isinstance(returned, list | tuple)
            results = list(map(tensor_of, returned if is_list else [returned]))
    except (LockstepError, Undecided, Fork, RecursionError):
        raise
    except USER_ERRORS as error:
        raise definition.failure(label, error) from error
    if len(results) < needed and any(b.node.outputs[len(results) :]):
        raise definition.failure(label, f"gives {len(results)} outputs, but the node has {needed}")
    trace.note(b.node.site, results)
    return results


def _taken(function: Function, attributes: Mapping[str, Any], *optional: str) -> dict[str, Any]:
    """The attributes, less the `optional` ones for which the function has no parameter."""
    signature = _signature_of(function)
    named = signature.parameters if signature else ()
    return {name: x for name, x in attributes.items() if name in named or name not in optional}


def _require_fit(function: Function, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Checks a call's arguments at load. A NumPy function would fail only in the first run."""
    if signature := _signature_of(function):
        signature.bind(*arguments, **keywords)


def _signature_of(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # NumPy's ufuncs have none.
        return None


def _host_step(
    b: Builder,
    live: LiveDefinition,
    inputs: Sequence[UserTensor | None],
    attributes: Mapping[str, Any],
    trace: Trace,
) -> list[Tensor]:
    declare: Function = live.definition.outputs or _like_the_first
    declared = [
        (as_dtype(dtype), [None if x is None else as_size(x) for x in shape])
        for shape, dtype in declare(*inputs, **attributes)
    ]
    trace.note(live.definition.name, declared)
    trace.keys += live.key
    arrays = [tensor_of(x) for x in inputs if x is not None]
    positions = [None if x is None else arrays.index(tensor_of(x)) for x in inputs]
    tensors = {name: x for name, x in attributes.items() if isinstance(x, np.ndarray)}
    extents = [ANY_EXTENT if x is None else x for _, shape in declared for x in shape]
    return b.host(
        "call_numpy_operator",
        [b.vector(extents), *arrays, *map(b.constant, tensors.values())],
        declared,
        key=live.key,
        label=b.label,
        inputs=positions,
        attributes={name: x for name, x in attributes.items() if name not in tensors},
        tensor_attributes={name: at for at, name in enumerate(tensors, len(arrays))},
        declared=[(dtype.value, len(shape)) for dtype, shape in declared],
    )


def _like_the_first(first: UserTensor, /, *_: Any, **__: Any) -> list[tuple[Any, Any]]:
    return [(first.shape, first.dtype)]
