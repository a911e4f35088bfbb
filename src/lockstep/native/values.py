"""The C library's values as feeds, and results as such values. Numbers are not copied."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from lockstep.api.devices import gpu_number
from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument, UnsupportedModel
from lockstep.models.interchange import at_pointer
from lockstep.native import interface as c
from lockstep.native.elements import dtype_numbered, is_packed, number_of, pack, packed_size, unpack
from lockstep.program.memory import address_of, array_at
from lockstep.program.signature import ValueType
from lockstep.runtime.cuda.copying import assign
from lockstep.runtime.tensors import GpuTensor, Tensor, dtype_of

_BYTE = np.dtype(np.uint8)


def shape_of(value: c.Value) -> tuple[int, ...]:
    return tuple(value.shape[: value.rank])


def is_viewable(value: c.Value) -> bool:
    """Whether `read` gives the value's own memory."""
    if value.kind != c.TENSOR:
        return False
    dtype = dtype_numbered(value.element_type)
    return dtype is not DType.STRING and not is_packed(dtype)


def read(value: c.Value) -> Any:
    if value.kind == c.TENSOR:
        return _read_tensor(value)
    if value.kind == c.NOTHING:
        return None
    addresses = (ctypes.c_size_t * value.count).from_address(value.data)
    items = [read(c.Value.from_address(address)) for address in addresses]
    if value.kind == c.SEQUENCE:
        return items
    return dict(zip(*(tensor.ravel().tolist() for tensor in items), strict=True))


def _read_tensor(value: c.Value) -> Tensor:
    shape, dtype = shape_of(value), dtype_numbered(value.element_type)
    if value.place != c.HOST:
        _require_whole_bytes(dtype)
        gpu = gpu_number("cuda", value.place)
        return at_pointer("A tensor", gpu, dtype.value, shape, value.data)
    if dtype is DType.STRING:
        texts = (c.Text * value.count).from_address(value.data)
        strings = [c.decoded(ctypes.string_at(text.bytes, text.length)) for text in texts]
        return np.array(strings, object).reshape(shape)
    if is_packed(dtype):
        return unpack(_packed_bytes(value, dtype), shape, dtype)
    return array_at(value.data, shape, dtype.numpy)


def _packed_bytes(value: c.Value, dtype: DType) -> Array:
    return array_at(value.data, (packed_size(shape_of(value), dtype),), _BYTE)


def _require_whole_bytes(dtype: DType) -> None:
    if is_packed(dtype):
        raise UnsupportedModel(f"A tensor of {dtype} cannot be on a GPU. Put it on the host.")


def write(host: c.Host, target: c.Value, result: Tensor, subject: str) -> None:
    """Copies a tensor into the caller's."""
    shape, dtype = shape_of(target), dtype_numbered(target.element_type)
    if (result.shape, dtype_of(result)) != (shape, dtype):
        raise InvalidArgument(
            f"{subject} is {dtype_of(result)} of the shape {list(result.shape)}, but its buffer is "
            f"{dtype} of the shape {list(shape)}. Give it one that fits."
        )
    if is_viewable(target):
        assign(read(target), result)
        return
    if target.place != c.HOST or isinstance(result, GpuTensor):
        _require_whole_bytes(dtype)
    assert isinstance(result, np.ndarray)
    if is_packed(dtype):
        _packed_bytes(target, dtype)[:] = pack(result, dtype)
        return
    for index, text in enumerate(map(c.encoded, result.flat)):
        c.check(host.call.set_string(ctypes.addressof(target), index, text, len(text)))


def new_value(host: c.Host, result: Any, declared: ValueType | None) -> int:
    """The address of a value that holds the result, with one reference."""
    if isinstance(result, np.ndarray | GpuTensor):
        return _new_tensor(host, result)
    if result is None:
        return _new_container(host, c.NOTHING, ())
    if declared is not None and declared.kind == "optional":
        declared = declared.element
    content = None if declared is None else declared.element
    if isinstance(result, list):
        # An item may be a view of an input or of a weight.
        items = (np.array(x, order="C") if isinstance(x, np.ndarray) else x for x in result)
        return _new_container(host, c.SEQUENCE, (new_value(host, x, content) for x in items))
    columns = _column(result.keys(), declared), _column(result.values(), content)
    return _new_container(host, c.MAP, (_new_tensor(host, column) for column in columns))


def _column(scalars: Iterable[Any], declared: ValueType | None) -> Array:
    dtype = None if declared is None else declared.dtype
    if dtype is None:
        return np.array(list(scalars))
    return np.array(list(scalars), object if dtype is DType.STRING else dtype.numpy)


def _new_container(host: c.Host, kind: int, items: Iterable[int]) -> int:
    made: list[int] = []
    try:
        made.extend(items)
    except BaseException:
        for item in made:
            host.call.release_value(item)
        raise
    return int(host.call.adopt_items(kind, c.array_of(ctypes.c_size_t, made), len(made)))


def _new_tensor(host: c.Host, tensor: Tensor) -> int:
    dtype, rank = dtype_of(tensor), len(tensor.shape)
    number, shape = number_of(dtype), c.array_of(ctypes.c_int64, tensor.shape)
    if dtype is DType.STRING:
        return _new_strings(host, tensor, shape)
    if isinstance(tensor, GpuTensor):
        _require_whole_bytes(dtype)
        place, data = tensor.gpu, tensor.address
    else:
        tensor = pack(tensor, dtype) if is_packed(dtype) else tensor
        place, data = c.HOST, address_of(tensor)
    return int(host.call.adopt_tensor(number, shape, rank, place, data, host.hold(tensor)))


def _new_strings(host: c.Host, strings: Tensor, shape: Any) -> int:
    made = ctypes.c_size_t()
    c.check(host.call.new_strings(shape, len(shape), ctypes.byref(made)))
    try:
        write(host, c.Value.from_address(made.value), strings, "A tensor")
    except BaseException:
        host.call.release_value(made.value)
        raise
    return made.value
