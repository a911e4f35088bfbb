"""The CUDA driver's functions, called through ctypes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from lockstep import system
from lockstep.errors import DeviceError
from lockstep.store.folder import is_cache_off

OLDEST_DRIVER = 12000  # CUDA 12.0, which driver 525 brought.
LIBRARY = system.CUDA_DRIVER
# The legacy default stream, under the number that the driver, DLPack and CUDA arrays all give it.
DEFAULT_STREAM = 1
_NO_CACHE = "CUDA_CACHE_DISABLE"
_OUT = POINTER(c_void_p)

# Each function with the types of its arguments. Handles and device addresses are pointers.
_FUNCTIONS: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDeviceTotalMem_v2": [_OUT, c_int],
    "cuCtxSynchronize": [],
    "cuDevicePrimaryCtxRetain": [_OUT, c_int],
    "cuCtxGetCurrent": [_OUT],
    "cuCtxSetCurrent": [c_void_p],
    "cuModuleLoadData": [_OUT, c_char_p],
    "cuModuleUnload": [c_void_p],
    "cuModuleGetFunction": [_OUT, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuLaunchKernelEx": [c_void_p] * 4,
    "cuTensorMapEncodeTiled": [c_void_p, c_int, c_uint, *[c_void_p] * 5, *[c_int] * 4],
    "cuPointerGetAttribute": [POINTER(c_int), c_int, c_void_p],
    "cuMemAlloc_v2": [_OUT, c_size_t],
    "cuMemFree_v2": [c_void_p],
    "cuMemHostAlloc": [_OUT, c_size_t, c_uint],
    "cuMemFreeHost": [c_void_p],
    "cuMemHostGetDevicePointer_v2": [_OUT, c_void_p, c_uint],
    "cuMemcpyHtoDAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoDAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuEventCreate": [_OUT, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventElapsedTime": [POINTER(ctypes.c_float), c_void_p, c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuStreamCreate": [_OUT, c_uint],
    "cuStreamDestroy_v2": [c_void_p],
    "cuStreamQuery": [c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuGraphCreate": [_OUT, c_uint],
    "cuGraphAddKernelNode": [_OUT, c_void_p, c_void_p, c_size_t, c_void_p],
    "cuGraphKernelNodeSetAttribute": [c_void_p, c_int, c_void_p],
    "cuGraphAddDependencies_v2": [*[c_void_p] * 4, c_size_t],
    "cuGraphInstantiateWithFlags": [_OUT, c_void_p, ctypes.c_uint64],
    "cuGraphExecKernelNodeSetParams": [c_void_p, c_void_p, c_void_p],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
}


class Driver:
    """Of any age, and not yet started. A `Card` checks that it is new enough."""

    def __init__(self) -> None:
        try:
            library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise DeviceError(
                f"the NVIDIA driver is not installed ({LIBRARY} cannot be loaded). Install driver "
                "525 or newer; in a container, start it with access to the GPU"
            ) from error
        # An old driver lacks some functions, but can still name its cards for the refusal.
        self._functions = {name: library[name] for name in _FUNCTIONS if hasattr(library, name)}
        for name, function in self._functions.items():
            function.argtypes = _FUNCTIONS[name]
        self.launch_address, self.encode_address = (
            ctypes.cast(self._functions.get(name, 0), c_void_p).value
            for name in ("cuLaunchKernelEx", "cuTensorMapEncodeTiled")
        )
        version = c_int()
        self.attempt("cuDriverGetVersion", byref(version))
        # 12040 stands for CUDA 12.4. The toolkit's stub of this library gives no version.
        self.version = version.value

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise self.error(name, status)

    def function(self, name: str) -> Callable[..., int]:
        """The bare function, which returns its status."""
        return self._functions[name]

    def attempt(self, name: str, *arguments: Any) -> int:
        """For where a failure is no error, such as freeing memory while the process ends."""
        return int(self._functions[name](*arguments))

    def handle(self, name: str, *arguments: Any) -> int:
        """Call a function that writes a handle or an address to its first argument."""
        result = c_void_p()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    def start(self) -> int:
        """The status of `cuInit`. Where lockstep's cache is switched off, so is the driver's."""
        with without_code_cache() if is_cache_off() else contextlib.nullcontext():
            return self.attempt("cuInit", 0)

    def integer(self, name: str, *arguments: Any) -> int:
        result = c_int()
        self.call(name, byref(result), *arguments)
        return result.value

    def error(self, name: str, status: int) -> DeviceError:
        code, text = c_char_p(), c_char_p()
        self.attempt("cuGetErrorName", status, byref(code))
        self.attempt("cuGetErrorString", status, byref(text))
        described = [(x.value or b"unknown").decode() for x in (code, text)]
        return DeviceError(f"{name} failed with {described[0]} ({described[1]})")


def spell_version(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


@functools.cache
def load_driver() -> Driver:
    driver = Driver()
    if status := driver.start():
        error = driver.error("cuInit", status)
        raise DeviceError(f"the NVIDIA driver did not start: {error}. `lockstep doctor` tells why")
    return driver


@contextlib.contextmanager
def without_code_cache() -> Iterator[None]:
    """A driver that starts in this context never writes the PTX that it compiles to a disk.

    It reads the variable only as it starts, and no call or option of a module has that effect.
    """
    if load_driver.cache_info().currsize or _NO_CACHE in os.environ:
        yield
        return
    os.environ[_NO_CACHE] = "1"
    try:
        yield
    finally:
        os.environ.pop(_NO_CACHE, None)
