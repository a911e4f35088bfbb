"""Tensors to and from DLPack capsules, without a copy."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import weakref
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_void_p, py_object, pythonapi
from typing import Any

import numpy as np

from lockstep.dtypes import DType
from lockstep.errors import InvalidArgument
from lockstep.program.memory import array_at
from lockstep.runtime.cuda.card import open_card
from lockstep.runtime.cuda.driver import DEFAULT_STREAM
from lockstep.runtime.tensors import GpuTensor, Tensor, dense_strides, dtype_of

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
# A capsule keeps a pointer to its name, so the names live as long as the module.
_UNUSED, _USED = b"dltensor", b"used_dltensor"

_TYPE_CODES = {
    **dict.fromkeys([DType.INT8, DType.INT16, DType.INT32, DType.INT64], 0),
    **dict.fromkeys([DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64], 1),
    **dict.fromkeys([DType.FLOAT16, DType.FLOAT32, DType.FLOAT64], 2),
    DType.BFLOAT16: 4,
    DType.BOOL: 6,
    DType.FLOAT8_E4M3FN: 10,
    DType.FLOAT8_E4M3FNUZ: 11,
    DType.FLOAT8_E5M2: 12,
    DType.FLOAT8_E5M2FNUZ: 13,
    DType.FLOAT8_E8M0FNU: 14,
}
_TYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _TYPE_CODES.items()}


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager", c_void_p),
        ("deleter", ctypes.PYFUNCTYPE(None, c_void_p)),
    )


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, py_object, c_char_p)((f"PyCapsule_{name}", pythonapi))


_is_valid = _capsule_function("IsValid", ctypes.c_int)
_pointer_in = _capsule_function("GetPointer", c_void_p)
_rename = _capsule_function("SetName", ctypes.c_int)


class _Loan:
    """Returns a tensor to its producer when it goes."""

    def __init__(self, capsule: Any, managed: _ManagedTensor) -> None:
        _rename(capsule, _USED)
        if managed.deleter:
            weakref.finalize(self, managed.deleter, ctypes.addressof(managed)).atexit = False


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (_CUDA, _MANAGED)


def _capsule_from_gpu(value: Any) -> Any:
    """Exports a tensor on its own GPU. The producer makes the default stream wait for it."""
    gpu = value.__dlpack_device__()[1]
    # PyTorch keeps a current device of its own, and refuses to export from any other.
    torch = sys.modules.get("torch")
    selected = contextlib.nullcontext()
    if torch is not None and isinstance(value, torch.Tensor):
        selected = torch.cuda.device(gpu)
    with open_card(gpu).entered(), selected:
        return value.__dlpack__(stream=DEFAULT_STREAM)


def from_dlpack(value: Any, subject: str) -> Tensor:
    try:
        if hasattr(value, "__dlpack__"):
            value = _capsule_from_gpu(value) if is_on_gpu(value) else value.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise InvalidArgument(f"{subject} cannot be shared through DLPack: {error}") from error
    if not _is_valid(value, _UNUSED):
        raise InvalidArgument(
            f"{subject} must have a `__dlpack__` method or be an unused DLPack capsule, but is a "
            f"{type(value).__name__}."
        )
    managed = _ManagedTensor.from_address(_pointer_in(value, _UNUSED))
    dtype = _TYPES.get((managed.code, managed.bits, managed.lanes))
    if dtype is None or managed.device_type not in (_CPU, _CUDA, _PINNED, _MANAGED):
        raise InvalidArgument(
            f"{subject} has the DLPack type {managed.code} of {managed.bits} bits on the device "
            f"type {managed.device_type}. Convert it to a type of ONNX, on the CPU or on CUDA."
        )
    shape = tuple([managed.shape[axis] for axis in range(managed.rank)])
    strides = dense_strides(shape, dtype)
    if managed.strides:
        # Wrapped to 64 bits, in case the producer divided a negative stride as an unsigned one.
        strides = tuple([c_int64(x * dtype.itemsize).value for x in managed.strides[: len(shape)]])
    address, loan = (managed.data or 0) + managed.byte_offset, _Loan(value, managed)
    if managed.device_type in (_CPU, _PINNED):
        return array_at(address, shape, dtype.numpy, strides, loan)
    return GpuTensor(managed.device_id, address, shape, dtype, strides, loan)


def device_of(tensor: Tensor) -> tuple[int, int]:
    return (_CUDA, tensor.gpu) if isinstance(tensor, GpuTensor) else (_CPU, 0)


def to_dlpack(tensor: Tensor, max_version: tuple[int, int] | None) -> Any:
    """A tensor as a capsule. NumPy makes it, with a thread-safe deleter, and never reads it."""
    dtype = dtype_of(tensor)
    if dtype not in _TYPE_CODES:
        raise BufferError(f"DLPack cannot hold the type {dtype} as lockstep stores it.")
    if isinstance(tensor, GpuTensor):
        if not tensor.is_writable:
            raise BufferError("A read-only tensor on a GPU cannot be exported. Copy it first.")
        stand_in = array_at(tensor.address, tensor.shape, _bits_of(dtype), tensor.strides, tensor)
    elif hasattr(np, dtype.label):
        return tensor.__dlpack__(max_version=max_version) if max_version else tensor.__dlpack__()
    else:
        stand_in = tensor.view(_bits_of(dtype))
    capsule = stand_in.__dlpack__()
    managed = _ManagedTensor.from_address(_pointer_in(capsule, _UNUSED))
    managed.code = _TYPE_CODES[dtype]
    managed.device_type, managed.device_id = device_of(tensor)
    if isinstance(tensor, GpuTensor):
        managed.data = tensor.address
    return capsule


def _bits_of(dtype: DType) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}")
