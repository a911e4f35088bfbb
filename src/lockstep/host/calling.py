"""The registry of host functions, and how they are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from lockstep.errors import InvalidArgument
from lockstep.text import harmless

Function = TypeVar("Function", bound=Callable[..., Any])

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def host_function(function: Function) -> Function:
    """Register a function under its name.

    It takes arrays (of objects, for strings) and containers, then its attributes as keywords,
    and returns one result or a tuple. It must not write to its arguments. A `ValueError` from it
    reaches the user behind the node's name.
    """
    _FUNCTIONS[function.__name__] = function
    return function


def apply_host_function(
    name: str, values: Sequence[Any], attributes: Mapping[str, Any], label: str
) -> tuple[Any, ...]:
    """Calls a host function. Strings and containers take the place of their handles."""
    try:
        results = _FUNCTIONS[name](*values, **attributes)
    except ValueError as error:
        raise InvalidArgument(f"{label}: {harmless(str(error))}") from error
    return results if isinstance(results, tuple) else (results,)
