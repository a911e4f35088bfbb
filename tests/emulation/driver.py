"""A CUDA driver whose kernels do run."""

import ctypes
import functools
import itertools
import traceback

import numpy as np
from support.mock_driver import MockDriver, _store

from emulation import threads, tiles
from lockstep.program.memory import array_at

ELF = b"\x7fELF"
_ALIGNMENT, _POISONED_BYTES = 256, 1 << 24
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_MEMORY = 16, 75, 76, 97
_INVALID_VALUE, _LAUNCH_FAILED = 1, 719


def _words_at(address):
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))


class EmulatedDriver(MockDriver):
    def __init__(self):
        self._images, self._kernels = {}, {}
        super().__init__(cards=[("Emulated H100", 90)], version=12080)

    def _DeviceGetAttribute(self, result, attribute, number):
        values = {_MULTIPROCESSORS: 132, _MAJOR: 9, _MINOR: 0, _SHARED_MEMORY: 227 << 10}
        _store(result, ctypes.c_int, values[attribute])

    def _allocate(self, nbytes):
        raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
        memory = raw[-raw.ctypes.data % _ALIGNMENT :][:nbytes]
        memory[:_POISONED_BYTES] = 0xFF  # What is read before it is written is NaN.
        return memory.ctypes.data, memory

    def _memory_at(self, address, kind):
        """Up to the end of its allocation."""
        for start, memory in self._memory.copy().items():
            if 0 <= address - start < memory.size:
                rest = memory[address - start :]
                return rest[: rest.size - rest.size % kind.itemsize].view(kind)
        return np.zeros(0, kind)

    def _queue(self, work):
        self.calls.clear()
        try:
            work()
        except Exception:
            traceback.print_exc()
            return _LAUNCH_FAILED

    def _copy(self, direction, milliseconds, target, source, nbytes):
        self._queue(functools.partial(ctypes.memmove, target, source, nbytes))

    def _MemcpyDtoDAsync(self, target, source, nbytes, stream):
        self._copy("across", 0, target, source, nbytes)

    def _ModuleLoadData(self, result, image):
        _store(result, ctypes.c_void_p, module := next(self._handles))
        self._images[module] = ctypes.string_at(image)

    def _ModuleGetFunction(self, result, module, name):
        _store(result, ctypes.c_void_p, module)

    def _TensorMapEncodeTiled(self, result, kind, rank, address, extents, strides, *rest):
        (columns, rows), row_bytes = _words_at(extents)[:2], _words_at(strides)[0]
        if address % 16 or row_bytes % 16 or min(columns, rows) < 1:
            return _INVALID_VALUE
        (ctypes.c_int64 * 4).from_address(result)[:] = address, rows, columns, row_bytes
        return 0

    def _kernel(self, image):
        if image not in self._kernels:
            text = image.removeprefix(ELF).decode()
            is_tiled = image.startswith(ELF)
            self._kernels[image] = (
                tiles.Kernel(text, self._memory_at) if is_tiled else threads.Kernel(text)
            )
        return self._kernels[image]

    def _prepare(self, function, geometry, arguments):
        blocks, _, _, size = (ctypes.c_uint * 4).from_address(geometry)
        numbers = itertools.count()

        def read_argument():
            return _words_at(_words_at(arguments)[next(numbers)])

        try:
            return self._kernel(self._images[function]).prepare(blocks, size, read_argument)
        except Exception:
            traceback.print_exc()
            return None

    def _LaunchKernel(self, function, *rest):
        """Only the strided copy is launched this way. It is PTX, so NumPy stands in for it."""
        words = _words_at(_words_at(rest[-2])[0])
        target, source, _, itemsize, rank = words[:5]
        shape, *strides = (
            (*words[5 + i : 5 + 3 * rank : 3], itemsize if i == 0 else 1) for i in range(3)
        )
        to, origin = (
            array_at(x, shape, np.dtype("u1"), y)
            for x, y in zip((target, source), strides, strict=True)
        )
        return self._queue(functools.partial(np.copyto, to, origin))

    def _GraphExecDestroy(self, graph):
        for node in self.graphs.pop(graph):
            node.work = None
