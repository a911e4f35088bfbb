"""`OrtDevice`: onnxruntime's name for the host or for one GPU."""

from __future__ import annotations

import operator

from lockstep.errors import InvalidArgument
from lockstep.runtime.cuda.card import usable_card

_CPU, _GPU = 0, 1
_TYPES = {"cpu": _CPU, "cuda": _GPU, "gpu": _GPU}
_NVIDIA = 0x10DE


class OrtDevice:
    """The host or one GPU, for any call that takes `device_type` and `device_id`. It opens no GPU.

    The constructor is that of onnxruntime's native class, where a vendor may precede the id.
    """

    def __init__(self, device_type: int, memory_type: int, *vendor_and_id: int) -> None:
        *vendor, device_id = map(operator.index, vendor_and_id)
        if device_type not in (_CPU, _GPU) or memory_type != self.default_memory():
            raise InvalidArgument(
                f"lockstep has no device of the type {device_type} with the memory type "
                f"{memory_type}. Use OrtDevice.make('cpu', 0) or OrtDevice.make('cuda', 0)."
            )
        if device_type == _GPU and vendor and vendor[0] not in (-1, 0, _NVIDIA):
            raise InvalidArgument(f"A GPU's vendor must be NVIDIA ({_NVIDIA}), not {vendor[0]}.")
        self._type, self._id = device_type, device_id

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if ort_device_name not in _TYPES:
            raise InvalidArgument(
                f"The device type must be 'cpu' or 'cuda', not {ort_device_name!r}."
            )
        return cls(_TYPES[ort_device_name], cls.default_memory(), vendor_id, device_id)

    @staticmethod
    def cpu() -> int:
        return _CPU

    @staticmethod
    def cuda() -> int:
        return _GPU

    gpu = cuda

    @staticmethod
    def default_memory() -> int:
        return 0

    def device_type(self) -> int:
        return self._type

    def device_id(self) -> int:
        return self._id

    def device_vendor_id(self) -> int:
        return _NVIDIA if self._type == _GPU else 0

    def device_mem_type(self) -> int:
        return self.default_memory()

    vendor_id, mem_type = device_vendor_id, device_mem_type

    def _get_c_device(self) -> OrtDevice:
        """Programs call onnxruntime's private method of this name."""
        return self


def gpu_number(device: str | OrtDevice, device_id: int, vendor_id: int = -1) -> int | None:
    """The number of a GPU that works, or None for the host."""
    if not isinstance(device, OrtDevice):
        device = OrtDevice.make(device, device_id, vendor_id)
    return None if device.device_type() == _CPU else usable_card(device.device_id()).ordinal
