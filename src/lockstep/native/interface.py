"""The structures and functions that cross between C and Python, as `c/*.h` declares them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from ctypes import (
    CFUNCTYPE,
    POINTER,
    PYFUNCTYPE,
    Structure,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_void_p,
)
from typing import Any

# Places that are not a GPU's number.
HOST, NOWHERE = -1, -2
NOTHING, TENSOR, SEQUENCE, MAP, OPTIONAL = 0, 1, 2, 3, 6
INPUT, INITIALIZER, OUTPUT = range(3)
FIELD, ENTRY, PROVIDER = "field", "entry", "provider"


class Value(Structure):
    _fields_ = (
        ("serial", c_int64),
        ("kind", c_int64),
        ("element_type", c_int64),
        ("place", c_int64),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("data", c_size_t),
        ("count", c_size_t),
    )


class Text(Structure):
    _fields_ = (("bytes", c_size_t), ("length", c_size_t))


class Setting(Structure):
    _fields_ = (("group", c_char_p), ("key", c_char_p), ("text", c_char_p), ("tensor", c_size_t))


class Settings(Structure):
    _fields_ = (("items", POINTER(Setting)), ("count", c_size_t))


class RunOptions(Structure):
    _fields_ = (("terminate", c_int64), ("settings", Settings))


class Request(Structure):
    _fields_ = (
        ("inputs", POINTER(c_size_t)),
        ("outputs", POINTER(c_size_t)),
        ("places", POINTER(c_int64)),
        ("options", c_size_t),
        ("binding", c_int64),
        ("is_plain", c_int64),
        ("is_entangled", c_int64),
        ("recording", c_size_t),
    )


class Layout(Structure):
    _fields_ = (("rank", c_int64), ("shape", POINTER(c_int64)), ("element_type", c_int64))


class Patch(Structure):
    _fields_ = (("word", c_size_t), ("tensor", c_size_t))


class Stage(Structure):
    _fields_ = (
        ("launch", c_size_t),
        ("launcher", c_size_t),
        ("condition", c_size_t),
        ("outcome", c_int64),
    )


class Extent(Structure):
    _fields_ = (("slot", c_size_t), ("tensor", c_size_t), ("axis", c_size_t))


class Plan(Structure):
    _fields_ = (
        ("function", c_size_t),
        ("table", c_size_t),
        ("extents", POINTER(Extent)),
        ("extent_count", c_size_t),
        ("updates", POINTER(c_int64)),
        ("arena_slot", c_size_t),
        ("scratch_slot", c_size_t),
        ("arena_bytes", c_int64),
        ("scratch_bytes", c_int64),
        ("least_demand", c_int64),
        ("most_demand", c_int64),
    )


class Recording(Structure):
    _fields_ = (
        ("loan", c_int64),
        ("layouts", POINTER(Layout)),
        ("patches", POINTER(Patch)),
        ("patch_count", c_size_t),
        ("stages", POINTER(Stage)),
        ("stage_count", c_size_t),
        ("fault_words", POINTER(c_int64)),
        ("fault_word_count", c_size_t),
        ("plan", POINTER(Plan)),
    )


_Address, _Status = c_void_p, c_size_t


class Services(Structure):
    """What Python calls. Only logging gives up the GIL, as it runs the host's code."""

    _fields_ = (
        ("new_status", PYFUNCTYPE(_Status, c_int, c_char_p)),
        ("log", CFUNCTYPE(None, c_int, c_char_p)),
        ("add_setting", PYFUNCTYPE(None, _Address, c_char_p, c_char_p, c_char_p, _Address)),
        ("new_type", PYFUNCTYPE(_Address, c_int, c_int, _Address, _Address, c_int64, _Address)),
        ("add_port", PYFUNCTYPE(None, _Address, c_int, c_char_p, _Address)),
        (
            "adopt_tensor",
            PYFUNCTYPE(_Address, c_int, _Address, c_size_t, c_int64, _Address, c_int64),
        ),
        ("adopt_items", PYFUNCTYPE(_Address, c_int, _Address, c_size_t)),
        ("new_strings", PYFUNCTYPE(_Status, _Address, c_size_t, _Address)),
        ("set_string", PYFUNCTYPE(_Status, _Address, c_size_t, c_char_p, c_size_t)),
        ("release_value", PYFUNCTYPE(None, _Address)),
    )


class Entries(Structure):
    """What C calls."""

    _fields_ = (
        ("load", CFUNCTYPE(_Status, c_char_p, _Address, c_size_t, *[_Address] * 4)),
        ("run", CFUNCTYPE(_Status, c_int64, _Address)),
        ("explain_fault", CFUNCTYPE(_Status, c_int64)),
        ("end_profiling", CFUNCTYPE(_Status, c_int64, _Address)),
        ("list_providers", CFUNCTYPE(_Status, _Address)),
        ("check_provider", CFUNCTYPE(_Status, c_char_p, _Address)),
        ("allocate", CFUNCTYPE(_Status, c_int64, c_size_t, _Address)),
        ("copy", CFUNCTYPE(_Status, _Address, _Address)),
        ("synchronize", CFUNCTYPE(_Status, c_int64)),
        ("release", CFUNCTYPE(_Status, POINTER(c_int64), c_size_t)),
        ("finish", CFUNCTYPE(_Status)),
    )


class Failure(Exception):
    """A function in C has failed. Its `status` goes back as it is."""

    def __init__(self, status: int) -> None:
        self.status = status


def check(status: int) -> None:
    if status:
        raise Failure(status)


class Host:
    """One loaded copy of the library: its functions, and the objects that it holds by handles."""

    def __init__(self, services: int) -> None:
        self.call = Services.from_address(services)
        self.held: dict[int, Any] = {}
        self._farewells: dict[int, Callable[[], object]] = {}
        self._handles = itertools.count(1)

    def hold(self, thing: object, on_release: Callable[[], object] | None = None) -> int:
        self.held[handle := next(self._handles)] = thing
        if on_release is not None:
            self._farewells[handle] = on_release
        return handle

    def release(self, handle: int) -> None:
        self.held.pop(handle, None)
        if (farewell := self._farewells.pop(handle, None)) is not None:
            farewell()

    def add_setting(self, settings: int, group: str, key: str, text: object = "") -> None:
        self.call.add_setting(settings, encoded(group), encoded(key), encoded(str(text)), None)


def encoded(text: str) -> bytes:
    """Bytes that are not UTF-8 come back as they were given."""
    return text.encode(errors="surrogateescape")


def decoded(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def array_of(kind: Any, items: Any) -> Any:
    return (kind * len(items))(*items)
