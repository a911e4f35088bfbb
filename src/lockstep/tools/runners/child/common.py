"""What the engines and probes in a child share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.children.serving import Report as Report
else:
    Report = Any  # This Python may not have lockstep.


class Failure(Exception):
    """A failure of another kind than `error`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind_of_failure = kind


def open_by_lines(lines: list[str], path: str | bytes) -> Any:
    """Runs the very lines that the user is given. They read `path`, and set `session`."""
    variables: dict[str, Any] = {"path": path}
    exec("\n".join(lines), variables)
    return variables["session"]
