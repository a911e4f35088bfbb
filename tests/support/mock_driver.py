"""A CUDA driver without a GPU. Its memory is the host's, and its kernels compute nothing.

Its clock moves by a fixed time for each copy and each kernel, so that events can be checked.
"""

import ctypes
import itertools
import sys
import types

# `device` is imported so that its `open_card` is there to be replaced.
from lockstep.runtime.cuda import card, device, driver  # noqa: F401

UPLOAD_MS, KERNEL_MS, DOWNLOAD_MS = 0.5, 2.0, 0.25
PASCAL = ("Quadro P6000", 61)
_INVALID_CONTEXT, _INVALID_HANDLE = 201, 400


def _store(address, kind, value):
    kind.from_address(address).value = value


class MockDriver:
    """`cards` are pairs of a name and a capability. `calls` lists the functions called so far."""

    def __init__(self, cards=(PASCAL,), version=12040, status=0, lacks=()):
        self.cards, self.version, self.status = cards, version, status
        self.calls, self.copies, self.clock = [], [], 0.0
        self._handles, self._memory, self._events = itertools.count(16), [], {}
        self._depth, self._captured, self._graphs = 0, None, {}
        self._functions = {x: self._export(x) for x in driver._FUNCTIONS if x not in lacks}

    def __getattr__(self, name):
        if name not in vars(self).get("_functions", ()):
            raise AttributeError(name)
        return self._functions[name]

    def __getitem__(self, name):
        return getattr(self, name)

    def _export(self, name):
        declared = driver._FUNCTIONS[name]
        numbers = (ctypes.c_int, ctypes.c_uint, ctypes.c_size_t)
        kinds = [kind if kind in numbers else ctypes.c_void_p for kind in declared]
        needs_context = name.startswith(("cuMem", "cuEvent", "cuStream", "cuModule", "cuLaunch"))
        body = getattr(self, "_" + name.removeprefix("cu").removesuffix("_v2"), None)

        def call(*arguments):
            self.calls.append(name)
            if needs_context and not self._depth:
                return _INVALID_CONTEXT
            if body is not None:
                return body(*arguments) or 0
            if declared and declared[0] is driver._OUT:
                _store(arguments[0], ctypes.c_void_p, next(self._handles))
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(call)

    def _Init(self, flags):
        return self.status

    def _DriverGetVersion(self, result):
        _store(result, ctypes.c_int, self.version)

    def _DeviceGetCount(self, result):
        _store(result, ctypes.c_int, len(self.cards))

    def _DeviceGet(self, result, ordinal):
        _store(result, ctypes.c_int, ordinal)

    def _DeviceGetName(self, result, size, number):
        _store(result, ctypes.c_char * size, self.cards[number][0].encode())

    def _DeviceGetAttribute(self, result, attribute, number):
        major, minor = divmod(self.cards[number][1], 10)
        _store(result, ctypes.c_int, {16: 30, 75: major, 76: minor, 97: 48 << 10}[attribute])

    def _DeviceTotalMem(self, result, number):
        _store(result, ctypes.c_size_t, 24 << 30)

    def _CtxPushCurrent(self, context):
        self._depth += 1

    def _CtxPopCurrent(self, result):
        self._depth -= 1

    def _MemAlloc(self, result, nbytes, flags=0):
        self._memory.append(ctypes.create_string_buffer(nbytes))
        _store(result, ctypes.c_void_p, ctypes.addressof(self._memory[-1]))

    _MemHostAlloc = _MemAlloc

    def _MemHostGetDevicePointer(self, result, address, flags):
        _store(result, ctypes.c_void_p, address)

    def _MemcpyHtoDAsync(self, target, source, nbytes, stream):
        self._copy("up", UPLOAD_MS, target, source, nbytes)

    def _MemcpyDtoHAsync(self, target, source, nbytes, stream):
        self._copy("down", DOWNLOAD_MS, target, source, nbytes)

    def _copy(self, direction, milliseconds, target, source, nbytes):
        ctypes.memmove(target, source, nbytes)
        self.copies.append((direction, ctypes.string_at(source, nbytes)))
        self.clock += milliseconds

    def _LaunchKernelEx(self, *arguments):
        if self._captured is None:
            self.clock += KERNEL_MS
        else:
            self._captured += KERNEL_MS

    def _StreamBeginCapture(self, stream, mode):
        self._captured = 0.0

    def _StreamEndCapture(self, stream, result):
        _store(result, ctypes.c_void_p, graph := next(self._handles))
        self._graphs[graph], self._captured = self._captured, None

    def _GraphInstantiateWithFlags(self, result, graph, flags):
        _store(result, ctypes.c_void_p, graph)

    def _GraphLaunch(self, graph, stream):
        self.clock += self._graphs[graph]

    def _EventRecord(self, event, stream):
        self._events[event] = self.clock

    def _EventElapsedTime(self, result, first, last):
        if first not in self._events or last not in self._events:
            return _INVALID_HANDLE
        return _store(result, ctypes.c_float, self._events[last] - self._events[first])


def _ctypes_with(mock):
    def load(name):
        if mock is None:
            raise OSError(f"{name}: cannot open shared object file")
        return mock

    return types.SimpleNamespace(**vars(ctypes) | {"CDLL": load})


def use_driver(monkeypatch, folder, *, is_absent=False, **description):
    """Until the test ends, in this process and in the doctor's children. Gives the mock."""
    mock = None if is_absent else MockDriver(**description)
    monkeypatch.setattr(driver, "ctypes", _ctypes_with(mock))
    # The real driver and its cards stay in their caches, for the tests that follow.
    monkeypatch.setattr(card, "load_driver", driver.load_driver.__wrapped__)
    real = card.open_card
    for module in [x for name, x in sys.modules.items() if name.startswith("lockstep")]:
        if vars(module).get("open_card") is real and module is not card:
            monkeypatch.setattr(module, "open_card", card.Card)
    made = "None" if is_absent else f"mock.MockDriver(**{description!r})"
    (folder / "sitecustomize.py").write_text(
        f"import support.mock_driver as mock\nmock.driver.ctypes = mock._ctypes_with({made})\n"
    )
    monkeypatch.syspath_prepend(folder)
    return mock
