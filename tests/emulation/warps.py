"""The part of Gluon that lockstep generates: partitions of warps, shared memory and mbarriers.

Whatever is asynchronous on a GPU happens here at the worst moment. A partition runs until it must
wait, a load overwrites its stage at once, and a product or a store reads as late as it may.
"""

import dataclasses
import threading
import types

import numpy as np

_LAYOUTS = ("BlockedLayout", "SliceLayout", "DotOperandLayout", "NVMMADistributedLayout")


@dataclasses.dataclass
class Barrier:
    arrivals: int = 0
    missing: int = 0
    missing_bytes: int = 0
    phase: int = 0

    def count(self, arrivals=0, nbytes=0):
        self.missing, self.missing_bytes = self.missing - arrivals, self.missing_bytes - nbytes
        assert min(self.missing, self.missing_bytes) >= 0, "a barrier gets more than it expects"
        if self.missing == self.missing_bytes == 0:
            self.missing, self.phase = self.arrivals, self.phase ^ 1


@dataclasses.dataclass
class Shared:
    values: np.ndarray

    def index(self, number):
        assert number >= 0
        return Shared(self.values[int(number)])

    def permute(self, order):
        return Shared(self.values.transpose(order))

    def load(self, layout):
        return self.values.copy()

    def store(self, values):
        self.values[...] = values

    @property
    def barrier(self):
        return self.values.item()


class _Partition(threading.Thread):
    """Only the one that was given its `turn` runs, until it gives way to the scheduler."""

    def __init__(self, function, arguments, scheduler):
        super().__init__(daemon=True)
        self._function, self._arguments, self._scheduler = function, arguments, scheduler
        self.turn, self.may_run, self.failure = threading.Semaphore(0), lambda: True, None
        self.products, self.stores = [], []

    def run(self):
        self.turn.acquire()
        try:
            with np.errstate(all="ignore"):
                self._function(*self._arguments)
            assert not self.products and not self.stores, "a partition ends with work under way"
        except Exception as failure:
            self.failure = failure
        self.may_run = None
        self._scheduler.release()

    def wait_until(self, condition):
        if not condition():
            self.may_run = condition
            self._scheduler.release()
            self.turn.acquire()


def _specialize(calls, warps, registers):
    scheduler = threading.Semaphore(0)
    partitions = [_Partition(*call, scheduler) for call in calls]
    for partition in partitions:
        partition.start()
    while alive := [x for x in partitions if x.may_run]:
        ready = [x for x in alive if x.may_run()]
        assert ready, "all partitions wait for each other"
        ready[-1].turn.release()
        scheduler.acquire()
        if ready[-1].failure:
            raise ready[-1].failure


def _finish_all_but(count, pending):
    while len(pending) > count:
        pending.pop(0)()


def _initialize(place, count):
    place.values[...] = Barrier(arrivals=count, missing=count)


def _wait(place, phase):
    threading.current_thread().wait_until(lambda: place.barrier.phase != phase)


def _expect(place, nbytes, pred=True):
    if pred:
        place.barrier.count(arrivals=1, nbytes=-nbytes)


def _arrive(place, pred=True):
    if pred:
        place.barrier.count(arrivals=1)


def _load(descriptor, corner, place, stage, pred=True):
    if pred:
        stage.store(descriptor.load(corner))
        place.barrier.count(nbytes=stage.values.nbytes)


def _store(descriptor, corner, source):
    threading.current_thread().stores.append(lambda: descriptor.store(corner, source.values))


def _wait_for_products(count, deps):
    _finish_all_but(count, threading.current_thread().products)
    return deps if len(deps) > 1 else deps[0]


def gluon_names(language, tile):
    """The globals of a kernel's module. `language` is plain Triton's, and `tile` makes a tensor."""

    def allocate(kind, shape, layout):
        if layout == "barriers":
            return Shared(np.empty(shape, object))
        return Shared(tile(np.full(shape, -1, f"i{kind.itemsize}").view(kind)))

    def multiply(left, right, addend, use_acc=True, is_async=False):
        # What is read before the wait is no sum yet.
        sums = tile(np.full(addend.shape, -1, np.int32).view(addend.dtype))

        def finish():
            operands = (x.values if isinstance(x, Shared) else x for x in (left, right))
            precision = "tf32" if right.values.dtype == np.float32 else None
            before = addend if use_acc else np.zeros_like(addend)
            sums[...] = language.dot(*operands, before, precision, addend.dtype)

        threading.current_thread().products.append(finish)
        return sums

    own = {
        **dict.fromkeys(_LAYOUTS, lambda *_: None),
        "allocate_shared_memory": allocate,
        "arange": lambda start, stop, layout: language.arange(start, stop),
        "convert_layout": lambda x, layout: x,
        "full": lambda shape, value, kind, layout=None: language.full(shape, value, kind),
        "warp_specialize": _specialize,
    }
    return {
        "tl": types.SimpleNamespace(**vars(language) | own),
        "range": language.range,
        "debug_barrier": lambda: None,
        "NVMMASharedLayout": lambda *_: None,
        "hopper": types.SimpleNamespace(
            fence_async_shared=lambda: None,
            warpgroup_mma=multiply,
            warpgroup_mma_wait=_wait_for_products,
        ),
        "mbarrier": types.SimpleNamespace(
            MBarrierLayout=lambda: "barriers",
            init=_initialize,
            wait=_wait,
            expect=_expect,
            arrive=_arrive,
        ),
        "tma": types.SimpleNamespace(
            async_copy_global_to_shared=_load,
            async_copy_shared_to_global=_store,
            store_wait=lambda count: _finish_all_but(count, threading.current_thread().stores),
        ),
    }
