"""`OrtValue`: a tensor on the host or on a GPU, or a container, as onnxruntime wraps one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.api.devices import OrtDevice, gpu_number
from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument
from lockstep.models import dlpack
from lockstep.models.feeds import Wrapped
from lockstep.models.interchange import checked_shape, element_type, gpu_tensor_of
from lockstep.program.memory import address_of
from lockstep.program.signature import ValueType
from lockstep.runtime.cuda.copying import assign, clone, new_tensor
from lockstep.runtime.cuda.memory import Lease
from lockstep.runtime.tensors import GpuTensor, Tensor, dtype_of, gpu_of

_SUBJECT = "The OrtValue"


class OrtValue(Wrapped):
    """A value for or from a run. `content` is what a feed would hold."""

    def __init__(self, content: Any, declared: ValueType | None = None) -> None:
        self.content, self._declared = content, declared

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: Array,
        /,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Wraps an array on the CPU, or copies it to a GPU."""
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidArgument(f"{_SUBJECT} needs an array, not a {type(numpy_obj).__name__}.")
        gpu = gpu_number(device_type, device_id, vendor_id)
        if gpu is not None or numpy_obj.dtype.kind not in "OSU":
            element_type(numpy_obj.dtype, _SUBJECT)
        return cls(np.asarray(numpy_obj).view() if gpu is None else clone(numpy_obj, gpu))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits as another type of the same width."""
        dtype = element_type(onnx_element_type, _SUBJECT)
        if dtype.itemsize != data.itemsize or 1 < dtype.bits < 8:
            raise InvalidArgument(f"{data.dtype} and {dtype} differ in width. Convert the array.")
        return cls(data.view(dtype.numpy))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """A new tensor, whose contents are undefined."""
        gpu = gpu_number(device_type, device_id, vendor_id)
        return cls(_uninitialized(shape, element_type, gpu))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Shares the memory of a DLPack producer or capsule, or of a CUDA array."""
        if isinstance(data, np.ndarray):
            return cls.ortvalue_from_numpy(data)
        return cls(gpu_tensor_of(data, _SUBJECT) or dlpack.from_dlpack(data, _SUBJECT))

    @property
    def tensor(self) -> Tensor:
        if not isinstance(self.content, np.ndarray | GpuTensor):
            raise InvalidArgument(f"{_SUBJECT} holds no tensor. Read its `content` instead.")
        return self.content

    def has_value(self) -> bool:
        return self.content is not None

    def is_tensor(self) -> bool:
        return isinstance(self.content, np.ndarray | GpuTensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.content, list) and all(type(x) is np.ndarray for x in self.content)

    def is_sparse_tensor(self) -> bool:
        return False

    def device_name(self) -> str:
        return "cuda" if isinstance(self.content, GpuTensor) else "cpu"

    def data_ptr(self) -> int:
        tensor = self.tensor
        return tensor.address if isinstance(tensor, GpuTensor) else address_of(tensor)

    def shape(self) -> list[int]:
        return list(self.tensor.shape)

    def data_type(self) -> str:
        """The type as onnxruntime spells it, such as `tensor(float)`."""
        if self._declared is not None and not self.is_tensor():
            return str(self._declared)
        return str(ValueType("tensor", dtype_of(self.tensor)))

    def element_type(self) -> int:
        return int(dtype_of(self.tensor).value)

    def tensor_size_in_bytes(self) -> int:
        return self.tensor.nbytes

    def numpy(self) -> Array:
        """The memory itself on the CPU, and a copy from a GPU."""
        tensor = self.tensor
        array: Array = clone(tensor, None) if isinstance(tensor, GpuTensor) else tensor.view()
        return array

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Copies new contents in, so that a binding to this value stays as it is."""
        source = (data if isinstance(data, OrtValue) else OrtValue.from_dlpack(data)).tensor
        target = writable(self.tensor, _SUBJECT)
        if (source.shape, dtype_of(source)) != (target.shape, dtype_of(target)):
            raise InvalidArgument(
                f"{_SUBJECT} is {dtype_of(target)} of the shape {list(target.shape)}, but the new "
                f"contents are {dtype_of(source)} of the shape {list(source.shape)}."
            )
        assign(target, source)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and isinstance(self.content, GpuTensor):
            raise ValueError("A tensor on a GPU becomes an array only by a copy.")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self.tensor)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports the tensor. No `stream` has to wait, as work is complete when calls return."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"{_SUBJECT} is exported only on its own device.")
        tensor = clone(self.tensor, gpu_of(self.tensor)) if copy else self._shared()
        return dlpack.to_dlpack(tensor, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        tensor = self.content
        if not (isinstance(tensor, GpuTensor) and hasattr(np, tensor.dtype.label)):
            raise AttributeError("Only a tensor on a GPU, of a type of NumPy, is a CUDA array.")
        self._shared()
        return {
            "version": 3,
            "shape": tensor.shape,
            "typestr": tensor.dtype.numpy.str,
            "data": (tensor.address if tensor.nbytes else 0, not tensor.is_writable),
            "strides": None if tensor.is_dense else tensor.strides,
            "stream": None,
        }

    def _shared(self) -> Tensor:
        if isinstance(tensor := self.tensor, GpuTensor) and isinstance(tensor.owner, Lease):
            tensor.owner.retire()
        return tensor


def _uninitialized(shape: Sequence[int], given_type: Any, gpu: int | None) -> Tensor:
    dtype = element_type(given_type, _SUBJECT)
    return new_tensor(checked_shape(shape, dtype, _SUBJECT), dtype, gpu)


def writable(tensor: Tensor, subject: str) -> Tensor:
    if not (tensor.is_writable if isinstance(tensor, GpuTensor) else tensor.flags.writeable):
        raise InvalidArgument(f"{subject} is read-only. Give it memory that may be written.")
    if dtype_of(tensor) is DType.STRING:
        raise InvalidArgument(f"{subject} holds strings, which cannot be written in place.")
    return tensor
