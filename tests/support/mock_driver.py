"""A CUDA driver without a GPU. Its memory is the host's, and its kernels compute nothing.

Its clock moves by a fixed time for each copy and each kernel, so that events can be checked.
"""

import ctypes
import dataclasses
import itertools
import sys
import threading
import types

# Those that take `open_card` are imported first, or they would keep its replacement for good.
from lockstep.api import binding  # noqa: F401
from lockstep.models import dlpack  # noqa: F401
from lockstep.runtime.cuda import card, copying, device, driver  # noqa: F401

UPLOAD_MS, KERNEL_MS, DOWNLOAD_MS = 0.5, 2.0, 0.25
PASCAL = ("Quadro P6000", 61)
_INVALID_VALUE, _INVALID_CONTEXT, _INVALID_HANDLE = 1, 201, 400
_FIRST_CONTEXT, _CLUSTER_SHAPE = 1000, 4


def _store(address, kind, value):
    kind.from_address(address).value = value


def _word(address):
    return ctypes.c_int64.from_address(address).value


@dataclasses.dataclass
class Node:
    """`edges` pair an earlier node with the bytes of the edge's data."""

    work: object
    edges: list
    cluster: tuple = (1, 1, 1)


class _Thread(threading.local):
    gpu = None


class MockDriver:
    """`cards` are pairs of a name and a capability. `calls` lists the functions called so far.

    `opened` are the cards that have a context, and `thread.gpu` is the one whose context is
    current. `graphs` holds each graph's nodes, and `allocated` each address's card and bytes.
    """

    def __init__(self, cards=(PASCAL,), version=12040, status=0, lacks=()):
        self.cards, self.version, self.status = cards, version, status
        self.calls, self.copies, self.clock = [], [], 0.0
        self.opened, self.thread, self.graphs, self.allocated = set(), _Thread(), {}, {}
        self._handles, self._memory, self._events, self._nodes = itertools.count(16), {}, {}, {}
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
        needs_context = name.startswith(
            ("cuMem", "cuEvent", "cuStream", "cuModule", "cuLaunch", "cuGraph")
        )
        body = getattr(self, "_" + name.removeprefix("cu").removesuffix("_v2"), None)

        def call(*arguments):
            self.calls.append(name)
            if needs_context and self.thread.gpu is None:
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

    def _DevicePrimaryCtxRetain(self, result, number):
        self.opened.add(number)
        _store(result, ctypes.c_void_p, _FIRST_CONTEXT + number)

    def _CtxGetCurrent(self, result):
        gpu = self.thread.gpu
        _store(result, ctypes.c_void_p, None if gpu is None else _FIRST_CONTEXT + gpu)

    def _CtxSetCurrent(self, context):
        self.thread.gpu = context and context - _FIRST_CONTEXT

    def _allocate(self, nbytes):
        """The address, and what keeps the memory alive."""
        memory = ctypes.create_string_buffer(nbytes)
        return ctypes.addressof(memory), memory

    def _MemHostAlloc(self, result, nbytes, flags):
        address, memory = self._allocate(nbytes)
        self._memory[address] = memory
        _store(result, ctypes.c_void_p, address)

    def _MemFreeHost(self, address):
        del self._memory[address]

    def _MemAlloc(self, result, nbytes):
        self._MemHostAlloc(result, nbytes, 0)
        self.allocated[_word(result)] = self.thread.gpu, nbytes

    def _MemFree(self, address):
        del self._memory[address], self.allocated[address]

    def _PointerGetAttribute(self, result, attribute, address):
        for start, (gpu, nbytes) in self.allocated.copy().items():
            if 0 <= (address or 0) - start < nbytes:
                return _store(result, ctypes.c_int, gpu)
        return _INVALID_VALUE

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

    def _prepare(self, function, geometry, arguments):
        """A function that runs the kernel, with the values that its arguments have now."""

        def run():
            self.clock += KERNEL_MS

        return run

    def _queue(self, work):
        work()

    def _LaunchKernelEx(self, configuration, function, arguments, extra):
        work = self._prepare(function, configuration, arguments)
        return self._queue(work) if work else _INVALID_VALUE

    def _prepare_node(self, parameters):
        return self._prepare(_word(parameters), parameters + 8, _word(parameters + 40))

    def _GraphCreate(self, result, flags):
        _store(result, ctypes.c_void_p, graph := next(self._handles))
        self.graphs[graph] = []

    def _GraphAddKernelNode(self, result, graph, earlier, count, parameters):
        edges = [(self._nodes[_word(earlier + 8 * i)], bytes(8)) for i in range(count)]
        _store(result, ctypes.c_void_p, handle := next(self._handles))
        self._nodes[handle] = node = Node(self._prepare_node(parameters), edges)
        self.graphs[graph].append(node)
        return 0 if node.work else _INVALID_VALUE

    def _GraphKernelNodeSetAttribute(self, node, attribute, value):
        self._nodes[node].cluster = tuple((ctypes.c_uint * 3).from_address(value))
        return 0 if attribute == _CLUSTER_SHAPE else _INVALID_VALUE

    def _GraphAddDependencies(self, graph, first, then, data, count):
        self._nodes[_word(then)].edges.append(
            (self._nodes[_word(first)], ctypes.string_at(data, 8))
        )

    def _GraphInstantiateWithFlags(self, result, graph, flags):
        """Refuses all but a chain, since the kernels rely on the order of a stream."""
        nodes = self.graphs[graph]
        for first, then in itertools.pairwise(nodes):
            if [id(node) for node, _ in then.edges] != [id(first)]:
                return _INVALID_VALUE
        return _store(result, ctypes.c_void_p, graph)

    def _GraphExecKernelNodeSetParams(self, graph, handle, parameters):
        node = self._nodes[handle]
        node.work = self._prepare_node(parameters)
        return 0 if node.work and any(x is node for x in self.graphs[graph]) else _INVALID_VALUE

    def _GraphLaunch(self, graph, stream):
        return next(filter(None, (self._queue(node.work) for node in self.graphs[graph])), 0)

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
    monkeypatch.delenv("LOCKSTEP_GPU_TARGET", raising=False)
    monkeypatch.setattr(driver, "ctypes", _ctypes_with(mock))
    # The real driver and its cards stay in their caches, for the tests that follow.
    monkeypatch.setattr(card, "load_driver", driver.load_driver.__wrapped__)
    real = card.open_card
    for module in [x for name, x in sys.modules.items() if name.startswith("lockstep")]:
        if vars(module).get("open_card") is real:
            monkeypatch.setattr(module, "open_card", card.Card)
    made = "None" if is_absent else f"mock.MockDriver(**{description!r})"
    (folder / "sitecustomize.py").write_text(
        f"import support.mock_driver as mock\nmock.driver.ctypes = mock._ctypes_with({made})\n"
    )
    monkeypatch.syspath_prepend(folder)
    return mock
