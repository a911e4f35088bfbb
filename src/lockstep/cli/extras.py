"""Says which extra is missing, before an import would fail."""

import importlib.util

from lockstep import system
from lockstep.errors import InvalidArgument

_SERVE = (
    "filelock",
    "grpc",
    "httptools",
    "prometheus_client",
    "pyarrow",
    "starlette",
    "uvicorn",
    *system.EVENT_LOOP_PACKAGES,
)
_MODULES = {"serve": _SERVE, "ray": ("ray", *_SERVE)}


def require_extra(extra: str) -> None:
    if missing := [name for name in _MODULES[extra] if importlib.util.find_spec(name) is None]:
        raise InvalidArgument(
            f"This needs {missing[0]}. Install lockstep with the extra [{extra}]."
        )
