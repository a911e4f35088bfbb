"""Links a Program's object code into this process."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import llvmlite.binding as llvm

from lockstep.errors import CompilerError

# Calls through these release the GIL.
_RECORD_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


def _new_linker() -> Any:
    """One for each library, as a linker keeps some 10 KB of every library that it has unloaded."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants apart, and aborts if they end up over 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """The code stays mapped for as long as this object lives."""

    def __init__(self, objects: Iterable[bytes], names: Iterable[str]) -> None:
        self._linker = _new_linker()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for image in objects:
            builder.add_object_img(image)
        for name in dict.fromkeys(names):
            builder.export_symbol(name)
        try:
            self._linked = builder.link(self._linker, "program")
        except RuntimeError as error:
            raise CompilerError(
                f"Generated code did not link. Please report this: {error}"
            ) from None

    def address(self, name: str) -> int:
        return int(self._linked[name])

    def function(self, name: str) -> Callable[[Any], int]:
        """One that takes a record and returns a status."""
        return _RECORD_FUNCTION(self.address(name))


def words(count: int) -> Any:
    """A zeroed record."""
    return (ctypes.c_int64 * count)()


def word_address(record: Any, position: int = 0) -> int:
    return ctypes.addressof(record) + 8 * position
