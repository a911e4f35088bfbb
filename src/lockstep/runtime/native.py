"""Links a Program's object code into this process."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterable
from typing import Any

from lockstep import system
from lockstep.errors import CompilerError, DeviceError
from lockstep.runtime.linking.elf import LinkError
from lockstep.runtime.linking.image import Image

# Calls through these release the GIL.
_RECORD_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
# One type for all sizes, as ctypes keeps something of each array type that it has made.
_LARGEST_IMAGE = ctypes.c_char * (1 << 31)


class Library:
    """Linked code that must define the `names`. It stays mapped while this object lives."""

    def __init__(self, objects: Iterable[bytes], names: Iterable[str]) -> None:
        try:
            self._load(Image(objects))
            if missing := set(names) - self._offsets.keys():
                raise LinkError(f"{min(missing)} is not defined")
        except LinkError as error:
            raise CompilerError(
                f"Generated code did not link. Please report this: {error}"
            ) from None
        except OSError as error:
            raise DeviceError(
                f"The system gives no memory for generated code ({error.strerror}). Free some, or "
                "lift the policy that keeps this process from making memory executable."
            ) from None

    def _load(self, image: Image) -> None:
        self._pages, self._offsets = system.CodePages(image.size), image.offsets
        memory = memoryview(_LARGEST_IMAGE.from_address(self._pages.address)).cast("B")
        image.write(memory[: image.size], self._pages.address, _c_function)
        self._pages.make_executable(image.executable_size)

    def defines(self, name: str) -> bool:
        return name in self._offsets

    def address(self, name: str) -> int:
        return self._pages.address + self._offsets[name]

    def function(self, name: str) -> Callable[[Any], int]:
        """A native function that takes a record and returns a status."""
        return _RECORD_FUNCTION(self.address(name))


def _c_function(name: str) -> int:
    for library in system.c_libraries():
        with contextlib.suppress(AttributeError):
            return ctypes.c_void_p.from_buffer(library[name]).value or 0
    raise LinkError(f"{name} is not defined")


def python_function(name: str) -> int:
    """The address of a function of Python's C interface."""
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def words(count: int) -> Any:
    """A zeroed record."""
    return (ctypes.c_int64 * count)()


def word_address(record: Any, position: int = 0) -> int:
    return ctypes.addressof(record) + 8 * position
