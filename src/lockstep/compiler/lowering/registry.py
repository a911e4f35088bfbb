"""The table of operator lowerings."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

Lowering = Callable[..., Any]
Function = TypeVar("Function", bound=Lowering)

ANY_DOMAIN = "*"
OLDEST_OPSET = 7
CONVERSION_ADVICE = (
    f"lockstep runs opset {OLDEST_OPSET} and later. Export the model again, or convert it with "
    "`onnx.version_converter.convert_version(model, 13)`"
)

_LOWERINGS: dict[tuple[str, str], dict[int, Lowering]] = {}


def operator(name: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    """Register a lowering, in force from the opset `since` until a later one replaces it.

    It takes a `Builder`, the node's inputs (None where left out) and its attributes as keywords,
    and returns a tensor or a sequence of them.
    """

    def register(function: Function) -> Function:
        registered = _LOWERINGS.setdefault((domain, name), {}).setdefault(since, function)
        assert registered is function, f"{name} has two lowerings from opset {since} on"
        return function

    return register


@functools.cache
def all_lowerings() -> dict[tuple[str, str], dict[int, Lowering]]:
    """Every lowering under `families`, by domain and name, then by first opset."""
    families = importlib.import_module("lockstep.compiler.ops.families")
    for module in pkgutil.walk_packages(families.__path__, f"{families.__name__}."):
        importlib.import_module(module.name)
    return _LOWERINGS


def find_lowering(domain: str, name: str, opset: int) -> Lowering | None:
    lowerings = all_lowerings()
    versions = lowerings.get((domain, name)) or lowerings.get((ANY_DOMAIN, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=-1))
