"""Measures the most that this CPU's arithmetic and memory can do."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.machine import compile_object
from lockstep.program.target import CpuTarget
from lockstep.runtime.native import Library, words
from lockstep.runtime.processor import host_target

# Enough independent sums to hide the latency of two units, and few enough for AVX2's registers.
_SUMS = 12
_STEPS = 2_000_000
_STREAMED_BYTES = 256 << 20
_TRIES = 5


@dataclass(frozen=True)
class Peaks:
    """The peak rates of all threads together: float32 operations, and bytes from main memory."""

    gflops: float
    gigabytes_per_second: float


def measure_peaks(threads: int) -> Peaks:
    target = host_target()
    library = Library([compile_object(_multiply_adds(target), target)], ["peak"])
    compute = library.function("peak")
    operations = 2 * _STEPS * _SUMS * target.vector_bytes // 4
    computing = _shortest(threads, lambda _: compute(words(_SUMS * target.vector_bytes // 8)))
    shares = np.array_split(np.ones(_STREAMED_BYTES // 4, np.int32), threads)
    reading = _shortest(threads, lambda thread: shares[thread].max())
    return Peaks(threads * operations / computing / 1e9, _STREAMED_BYTES / reading / 1e9)


def _multiply_adds(target: CpuTarget) -> str:
    module, vector = llvm.Module(), llvm.FLOAT.times(target.vector_bytes // 4)
    function = module.function("peak", llvm.I64, [llvm.POINTER])
    (record,) = function.arguments
    starts = [function.load(vector, record, i * vector.lanes) for i in range(_SUMS)]
    sums = [function.variable(start) for start in starts]
    with function.loop(0, _STEPS):
        for total in sums:
            total.set(function.multiply_add(starts[0], starts[1], total.get()))
    for number, total in enumerate(sums):
        function.store(total.get(), record, number * vector.lanes)
    return str(module)


def _shortest(threads: int, work: Callable[[int], object]) -> float:
    """The seconds in which every thread does its `work`, which must release the GIL."""
    with ThreadPoolExecutor(threads) as pool:
        return min(
            timeit.repeat(lambda: [*pool.map(work, range(threads))], repeat=_TRIES, number=1)
        )
