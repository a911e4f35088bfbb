"""An ONNX inference engine whose CPU and GPU give the same answer."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from lockstep.api.public import *  # noqa: F403
    from lockstep.api.public import NotImplemented as NotImplemented
else:
    # The interface is imported at its first use, as `lockstep exec` needs neither NumPy nor LLVM.
    def __getattr__(name: str) -> object:
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in (names := _with_interface()):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return names[name]

    def __dir__() -> list[str]:
        return list(_with_interface())

    def _with_interface() -> dict[str, object]:
        from lockstep.api import public

        for name in (*public.__all__, "NotImplemented", "__all__"):
            globals().setdefault(name, getattr(public, name))
        return globals()
