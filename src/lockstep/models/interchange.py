"""Tensors from what callers hold: raw pointers, and other libraries' arrays on a GPU."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.dtypes import DType
from lockstep.errors import InvalidArgument
from lockstep.models.dlpack import from_dlpack, is_on_gpu
from lockstep.program.memory import array_at
from lockstep.runtime.cuda.card import gpu_at, usable_card
from lockstep.runtime.cuda.driver import DEFAULT_STREAM
from lockstep.runtime.tensors import GpuTensor, Tensor, bounds_of, dense_strides

_MOST_BYTES = 1 << 62


def element_type(given: Any, subject: str) -> DType:
    """The numeric type that a NumPy type, or ONNX's number for one, stands for."""
    try:
        dtype = DType(given) if isinstance(given, int) else DType.of(np.dtype(given))
        if not dtype.is_handle and given is not None:
            return dtype
    except (TypeError, ValueError, KeyError):
        pass
    raise InvalidArgument(
        f"{subject} needs a numeric type of ONNX, such as numpy.float32, not {given!r}."
    )


def checked_shape(given: Sequence[int], dtype: DType, subject: str) -> tuple[int, ...]:
    shape = tuple(map(operator.index, given))
    nbytes = dtype.itemsize
    for extent in shape:
        nbytes *= extent or 1
        if not 0 < nbytes < _MOST_BYTES:
            raise InvalidArgument(f"{subject} cannot have the shape {list(shape)}. Check it.")
    return shape


def at_pointer(
    subject: str, gpu: int | None, given_type: Any, given_shape: Sequence[int], address: int
) -> Tensor:
    """A tensor over memory that the caller keeps alive."""
    dtype = element_type(given_type, subject)
    shape, address = checked_shape(given_shape, dtype, subject), operator.index(address)
    if 1 < dtype.bits < 8:
        raise InvalidArgument(
            f"{subject} has the type {dtype}, which onnxruntime packs and lockstep does not, so a "
            "pointer is ambiguous. Bind a NumPy array instead."
        )
    if not 0 < address < 1 << 63 and 0 not in shape:
        raise InvalidArgument(f"{subject} has the pointer {address}. Give its buffer's address.")
    if gpu is None:
        return array_at(address, shape, dtype.numpy)
    tensor = GpuTensor.dense(gpu, address, shape, dtype)
    first, end = bounds_of(tensor)
    # A wild access would end every use of the GPU in this process.
    if first < end and not gpu_at(first) == gpu_at(end - 1) == gpu:
        raise InvalidArgument(
            f"{subject} takes {tensor.nbytes:,} bytes from {address:#x}, which are not memory of "
            f"GPU {gpu}. Check the pointer, the shape and the device."
        )
    return tensor


def gpu_tensor_of(value: Any, subject: str) -> GpuTensor | None:
    """Another library's array on a GPU, or else None. Work on its stream precedes any use."""
    if is_on_gpu(value):
        tensor = from_dlpack(value, subject)
        assert isinstance(tensor, GpuTensor)
        return tensor
    if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
        return None
    if interface.get("mask") is not None or not np.dtype(interface["typestr"]).isnative:
        raise InvalidArgument(f"{subject} is masked or byte-swapped. Pass a plain array.")
    dtype, shape = element_type(interface["typestr"], subject), tuple(interface["shape"])
    address, is_read_only = interface["data"]
    gpu = 0 if 0 in shape else gpu_at(address)
    if gpu is None:
        raise InvalidArgument(f"{subject} points to {address:#x}, which is not a GPU's memory.")
    if 0 not in shape and (stream := interface.get("stream")) not in (None, 0, DEFAULT_STREAM):
        card = usable_card(gpu)
        with card.entered():
            card.order(stream, DEFAULT_STREAM, card.new_event())
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype))
    return GpuTensor(gpu, address or 0, shape, dtype, strides, value, not is_read_only)
