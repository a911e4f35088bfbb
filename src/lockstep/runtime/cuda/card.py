"""One GPU with its primary context, and the driver's objects that live in it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lockstep.errors import DeviceError, InvalidArgument, OutOfMemory
from lockstep.program.cards import CARDS
from lockstep.runtime.capacity import describe_bytes
from lockstep.runtime.cuda.driver import OLDEST_DRIVER, Driver, load_driver, spell_version

OLDEST_CAPABILITY = 50
TARGET_VARIABLE = "LOCKSTEP_GPU_TARGET"
# From here on, Triton's PTX is for one generation alone.
_FIRST_WITHOUT_STAND_IN = 90
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_MEMORY_OPT_IN = 16, 75, 76, 97
_OUT_OF_MEMORY = 2
_POINTER_DEVICE = 9
_UNTIMED = 2


@dataclass(frozen=True)
class Gpu:
    """What the driver says of a card. `capability` is 61 for 6.1, and memory is in bytes."""

    ordinal: int
    name: str
    capability: int
    memory: int
    multiprocessors: int
    shared_memory: int


def identify(driver: Driver, ordinal: int) -> Gpu:
    """Needs no context, and works for a card or a driver that lockstep cannot use."""
    device = driver.integer("cuDeviceGet", ordinal)
    name = ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), device)
    multiprocessors, major, minor, shared_memory = (
        driver.integer("cuDeviceGetAttribute", attribute, device)
        for attribute in (_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_MEMORY_OPT_IN)
    )
    memory = driver.handle("cuDeviceTotalMem_v2", device)
    capability = 10 * major + minor
    return Gpu(ordinal, name.value.decode(), capability, memory, multiprocessors, shared_memory)


def spell_capability(capability: int) -> str:
    return f"{capability // 10}.{capability % 10}"


def shortcoming(gpu: Gpu, driver_version: int) -> tuple[str, str] | None:
    """Why lockstep cannot use the card, and the fix. No new driver helps a card that is too old."""
    if gpu.capability < OLDEST_CAPABILITY:
        return (
            f"the {gpu.name} has compute capability {spell_capability(gpu.capability)}, and "
            f"lockstep needs {spell_capability(OLDEST_CAPABILITY)} (Maxwell) or newer",
            "Use another GPU, or the CPU",
        )
    if driver_version < OLDEST_DRIVER:
        return (
            f"the driver of the {gpu.name} is for CUDA {spell_version(driver_version)}, and "
            f"lockstep needs {spell_version(OLDEST_DRIVER)}",
            "Install driver 525 or newer",
        )
    return None


def _as_targeted(gpu: Gpu) -> Gpu:
    """The older card that this one is to stand in for, which is how code for those is tested."""
    name = os.environ.get(TARGET_VARIABLE)
    if not name or name == f"sm_{gpu.capability}":
        return gpu
    older = {f"sm_{x}": x for x in CARDS if x < min(gpu.capability, _FIRST_WITHOUT_STAND_IN)}
    if name not in older:
        raise InvalidArgument(
            f"{TARGET_VARIABLE} is {name!r}, but the {gpu.name} can stand in only for "
            f"{', '.join([*older, f'sm_{gpu.capability}'])}. Choose one of those, or unset it."
        )
    shared_memory = min(gpu.shared_memory, CARDS[older[name]].shared_memory)
    return replace(gpu, capability=older[name], shared_memory=shared_memory)


class Card:
    def __init__(self, ordinal: int) -> None:
        self.driver = driver = load_driver()
        count = driver.integer("cuDeviceGetCount")
        if not 0 <= ordinal < count:
            raise DeviceError(
                f"device_id is {ordinal}, but {count} GPU(s) are visible. Choose one of them"
            )
        gpu = identify(driver, ordinal)
        if refusal := shortcoming(gpu, driver.version):
            raise DeviceError(". ".join(refusal))
        self.true_capability, gpu = gpu.capability, _as_targeted(gpu)
        self.ordinal, self.name, self.capability = ordinal, gpu.name, gpu.capability
        self.memory, self.shared_memory = gpu.memory, gpu.shared_memory
        self.multiprocessors = gpu.multiprocessors
        device = driver.integer("cuDeviceGet", ordinal)
        self._process = os.getpid()
        self.context = driver.handle("cuDevicePrimaryCtxRetain", device)
        self._get_context, self._query = map(driver.function, ("cuCtxGetCurrent", "cuStreamQuery"))

    def current_context(self, cell: ctypes.Array[ctypes.c_void_p] | None = None) -> int | None:
        """The calling thread's, which may be another library's. The driver writes it to `cell`."""
        cell = (ctypes.c_void_p * 1)() if cell is None else cell
        if status := self._get_context(cell):
            raise self._refusal("cuCtxGetCurrent", status)
        context: int | None = cell[0]
        return context

    def enter(self) -> None:
        if status := self.driver.attempt("cuCtxSetCurrent", self.context):
            raise self._refusal("cuCtxSetCurrent", status)

    def return_to(self, context: int | None) -> None:
        """Unlike a pop, this does no harm if an interrupt causes it twice or before `enter`."""
        if context != self.context:
            self.driver.attempt("cuCtxSetCurrent", context)

    def _refusal(self, function: str, status: int) -> DeviceError:
        if os.getpid() == self._process:
            return self.driver.error(function, status)
        return DeviceError(
            "CUDA cannot be used after a fork. Start processes with the method 'spawn'."
        )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        previous = self.current_context()
        try:
            self.enter()
            yield
            self.return_to(previous)
        except BaseException:
            self.return_to(previous)
            raise

    def synchronize(self) -> None:
        with self.entered():
            self.driver.call("cuCtxSynchronize")

    def new_event(self, *, is_timed: bool = False) -> Owned:
        handle = self.driver.handle("cuEventCreate", 0 if is_timed else _UNTIMED)
        return self.own(handle, "cuEventDestroy_v2")

    def order(self, first: int, then: int, event: Owned) -> None:
        """Makes the stream `then` wait for all that is queued on the stream `first`."""
        # A wait between streams gives the GPU away to other processes, even if it is for nothing.
        if self._query(first) == 0:
            return
        self.driver.call("cuEventRecord", event.handle, first)
        self.driver.call("cuStreamWaitEvent", then, event.handle, 0)

    def own(self, handle: int, destructor: str) -> Owned:
        owned = Owned(handle)
        weakref.finalize(owned, self._destroy, destructor, handle).atexit = False
        return owned

    def _destroy(self, destructor: str, handle: int) -> None:
        with contextlib.suppress(DeviceError), self.entered():
            self.driver.attempt(destructor, handle)

    def allocate(self, nbytes: int) -> Owned:
        address = ctypes.c_void_p()
        status = _OUT_OF_MEMORY
        if nbytes <= self.memory:
            status = self.driver.attempt("cuMemAlloc_v2", ctypes.byref(address), max(nbytes, 1))
        if status == _OUT_OF_MEMORY:
            raise OutOfMemory(
                f"The {self.name} has no room for another {describe_bytes(nbytes)}. "
                "Use smaller inputs, or free memory that other programs hold."
            )
        if status:
            raise self.driver.error("cuMemAlloc", status)
        return self.own(address.value or 0, "cuMemFree_v2")

    def allocate_pinned(self, nbytes: int) -> Owned:
        """Host memory that the GPU reads and writes directly."""
        mapped_for_devices = 2
        return self.own(
            self.driver.handle("cuMemHostAlloc", max(nbytes, 1), mapped_for_devices),
            "cuMemFreeHost",
        )


class Owned:
    """A handle or an address, released when this object goes."""

    def __init__(self, handle: int) -> None:
        self.handle = handle


def gpu_at(address: int) -> int | None:
    """The number of the GPU that the address belongs to, if any. Asking needs no context."""
    gpu = ctypes.c_int()
    arguments = ctypes.byref(gpu), _POINTER_DEVICE, address
    return None if load_driver().attempt("cuPointerGetAttribute", *arguments) else gpu.value


open_card = functools.cache(Card)


def usable_card(ordinal: int) -> Card:
    try:
        return open_card(ordinal)
    except DeviceError as error:
        raise DeviceError(f"The device 'cuda' cannot be used: {error}.") from error
