"""The tensors that pass between the steps of a Program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lockstep.dtypes import Array, DType
from lockstep.host.objects import ObjectTable


@dataclass(slots=True, eq=False, repr=False)
class Value:
    """A dense row-major tensor on the host, on the device, or on both. Nothing changes it.

    `owner` keeps the memory at `address` alive. It `is_fresh` if no one else holds that memory.
    """

    shape: tuple[int, ...]
    dtype: DType
    host: Array | None = None
    address: int | None = None
    owner: Any = None
    is_fresh: bool = False


class HostObject(Value):
    """Strings or a container. Its handles are made only if a kernel asks for them as `host`."""

    __slots__ = ("_handles", "_objects", "content")

    def __init__(self, content: Any, dtype: DType, objects: ObjectTable) -> None:
        self.content, self.dtype, self._objects = content, dtype, objects
        self.shape = content.shape if dtype is DType.STRING else ()
        self.address, self.owner, self.is_fresh = None, None, False
        self._handles: Array | None = None

    @property
    def host(self) -> Array:  # type: ignore[override]
        if self._handles is None:
            self._handles = self._objects.handles_of(self.content, self.dtype)
        return self._handles
