"""Users' own operators, as they are defined and as a run finds their NumPy functions."""

from __future__ import annotations

import itertools
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from lockstep.errors import InvalidArgument, OperatorError
from lockstep.text import harmless

Function = Callable[..., Any]
# What a user's code may end in. `sys.exit` would silently end a worker's thread.
USER_ERRORS = Exception, SystemExit


@dataclass(frozen=True)
class Definition:
    """A lowering, or a NumPy function with the function that declares its `outputs`."""

    name: str
    function: Function
    is_numpy: bool = False
    outputs: Function | None = None

    def failure(self, label: str, problem: BaseException | str) -> OperatorError:
        kind = "NumPy function" if self.is_numpy else "lowering"
        text = problem if isinstance(problem, str) else f"raised {describe_error(problem)}"
        return OperatorError(
            f"{label}: the {kind} that was added for {self.name} {harmless(text).rstrip('.')}. "
            "Correct that definition; the model is not to blame."
        )


@dataclass
class Operators:
    """Definitions by their domain and name. They take the place of lockstep's own."""

    definitions: dict[tuple[str, str], Definition] = field(default_factory=dict)

    def add_operator(self, domain: str, name: str, lowering: Function, /) -> None:
        self._add(domain, name, lowering, is_numpy=False, outputs=None)

    def add_numpy_operator(
        self, domain: str, name: str, function: Function, /, outputs: Function | None = None
    ) -> None:
        self._add(domain, name, function, is_numpy=True, outputs=outputs)

    def _add(
        self, domain: str, name: str, function: Function, is_numpy: bool, outputs: Function | None
    ) -> None:
        has_names = isinstance(domain, str) and isinstance(name, str)
        if not (has_names and callable(function) and (outputs is None or callable(outputs))):
            raise InvalidArgument(
                f"An operator takes a domain, a name and a function, not {domain!r}, {name!r} and "
                f"{function!r}. The standard's domain is ''."
            )
        domain = "" if domain == "ai.onnx" else domain
        full_name = f"{domain}.{name}" if domain else name
        self.definitions[domain, name] = Definition(full_name, function, is_numpy, outputs)


def describe_error(error: BaseException) -> str:
    """With the line of the user's own code that led to it."""
    package = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not x.filename.startswith((package, "<"))]
    place = f", from line {own[0].lineno} of {own[0].filename!r}" if own else ""
    return f"{type(error).__name__}: {str(error).rstrip('.')}{place}"


@dataclass(frozen=True, eq=False)
class LiveDefinition:
    """A definition that a loaded model uses. A Program, being plain data, calls it by `key`."""

    key: str
    definition: Definition


_live: WeakValueDictionary[str, LiveDefinition] = WeakValueDictionary()
_choosing_a_key = threading.Lock()


def live_definition(key: str) -> Definition:
    return _live[key].definition


def make_live(definition: Definition) -> LiveDefinition:
    """Sessions may define one name differently, so a key is numbered."""
    with _choosing_a_key:
        for number in itertools.count():
            key = f"{definition.name} {number}"
            live = _live.setdefault(key, LiveDefinition(key, definition))
            if live.definition == definition:
                break
    return live
