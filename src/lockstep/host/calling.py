"""The registry of host functions, and how they are called."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from lockstep.errors import InvalidArgument
from lockstep.text import harmless

Function = TypeVar("Function", bound=Callable[..., Any])

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def host_function(function: Function) -> Function:
    """Register a function under its name.

    It takes arrays (of objects, for strings) and containers, then its attributes as keywords,
    and returns one result or a tuple. Its strings are `str`. It must not write to its arguments.
    A `ValueError` from it reaches the user behind the node's name.
    """
    _FUNCTIONS[function.__name__] = function
    return function


class HostFunction:
    """A host function with a node's attributes. `label` names that node.

    A `native` function takes the place of the registered one.
    """

    def __init__(
        self,
        name: str,
        attributes: Mapping[str, Any],
        label: str,
        native: Callable[..., Any] | None = None,
    ) -> None:
        self._function = functools.partial(native or _FUNCTIONS[name], **attributes)
        self._label = label

    def apply(self, values: Iterable[Any]) -> tuple[Any, ...]:
        """Strings and containers take the place of their handles."""
        try:
            results = self._function(*values)
        except ValueError as error:
            raise InvalidArgument(f"{self._label}: {harmless(str(error))}") from error
        return results if isinstance(results, tuple) else (results,)
