"""The native thread pool, and the function that launches a segment's kernels on it.

A kernel's tasks are cut into chunks, and each thread is dealt a run of them. It takes its own from
the front, then other threads' from the back, so that a thread which the system has put aside
delays nothing that it has not begun. No result depends on who ran a task.

Nothing relies on x86's order of stores. A job's fields and its inputs are published by the exchange
of `CHUNKS`, and read after a claim on that word. Results are published by the addition to
`FINISHED`, which the caller awaits before it writes the next job. All of these are sequentially
consistent, as the handshake between `CHUNKS` and `SLEEPING` needs.
"""

from __future__ import annotations

import functools

from lockstep.compiler.codegen.built import Source
from lockstep.compiler.codegen.cpu.frame import NO_TASK
from lockstep.compiler.codegen.llvm import builder as llvm
from lockstep.compiler.codegen.llvm.builder import (
    I32,
    I64,
    POINTER,
    VOID,
    Function,
    Operand,
    Value,
)
from lockstep.compiler.codegen.runtime.support import count_of, record_at, slot_value
from lockstep.program import abi
from lockstep.program.abi import Call, Launcher, Pool, Worker
from lockstep.program.target import CpuTarget

# A chunk should take a few microseconds, which is well above the cost of handing it over.
_CYCLES_IN_A_CHUNK = 8000
_CHUNKS_FOR_A_THREAD = 16
# About a third of a millisecond, after which a worker sleeps.
_SPINS = 20_000
_WHOLE_SYSTEM = 15


@functools.cache
def thread_pool(target: CpuTarget) -> Source:
    module = llvm.Module()
    _emit_worker(module.function(abi.WORKER, VOID, [POINTER, I64]), target)
    _emit_launch(module.function(abi.CPU_LAUNCH, I64, [POINTER]), target)
    return Source("host", abi.CPU_LAUNCH, str(module))


class _Pool:
    def __init__(self, function: Function, address: Value, target: CpuTarget) -> None:
        self._function, self._address, self._target = function, address, target

    def field(self, field: int) -> Value:
        return self._function.offset(self._address, I64, field)

    def get(self, field: int, type: llvm.Type = I64) -> Value:
        return self._function.load(type, self.field(field))

    def worker_field(self, thread: Operand, field: int) -> Value:
        record = record_at(self._function, self.field(Pool.WORDS), thread, Worker.WORDS)
        return self._function.offset(record, I64, field)

    def read(self, address: Value) -> Value:
        return self._function.emit(I64, f"load atomic i64, {address} seq_cst, align 8")

    def update(self, operation: str, address: Value, value: Operand) -> Value:
        """An atomic read, change and write. Returns what was there."""
        operand = value if isinstance(value, Value) else llvm.constant(I64, value)
        return self._function.emit(I64, f"atomicrmw {operation} {address}, {operand} seq_cst")

    def pause(self) -> None:
        if self._target.triple.startswith("x86"):
            self._function.call(VOID, "llvm.x86.sse2.pause")
        else:
            # Most cores take no time for `yield`, and a worker would fall asleep between kernels.
            self._function.call(VOID, "llvm.aarch64.isb", llvm.constant(I32, _WHOLE_SYSTEM))

    def chunks_left(self, thread: Value) -> tuple[Value, Value, Value]:
        """A thread's word, and the first chunk and the end of chunks in it."""
        word = self.read(self.worker_field(thread, Worker.CHUNKS))
        return word, word >> 32, word & 0xFFFF_FFFF

    def has_chunks(self, thread: Value) -> Value:
        _, first, end = self.chunks_left(thread)
        return first < end

    def drain(self, thread: Operand) -> None:
        """Run chunks until none is left. The job is read only after a chunk of it is claimed."""
        function, threads = self._function, self.get(Pool.THREADS)
        with function.loop(0, threads) as distance, function.forever() as emptied:
            owner = (thread + distance) % threads
            word, first, end = self.chunks_left(owner)
            function.leave_if(first >= end, emptied)
            is_own = distance.equals(0)
            shorter = word + function.select(is_own, 1 << 32, -1)
            pair = llvm.Type("{i64, i1}")
            address = self.worker_field(owner, Worker.CHUNKS)
            outcome = function.emit(pair, f"cmpxchg {address}, {word}, {shorter} seq_cst seq_cst")
            with function.when(function.emit(llvm.I1, f"extractvalue {outcome}, 1")):
                self._run_chunk(function.select(is_own, first, end - 1), thread)

    def _run_chunk(self, chunk: Value, thread: Operand) -> None:
        function, tasks, chunks = self._function, self.get(Pool.TASKS), self.get(Pool.CHUNKS)
        first, end = ((chunk + x) * tasks // chunks for x in (0, 1))
        own = thread * self.get(Pool.SCRATCH_STRIDE)
        scratch = self.get(Pool.SCRATCH, POINTER) + own
        kernel, arguments = (self.get(x, POINTER) for x in (Pool.FUNCTION, Pool.ARGUMENTS))
        earlier = self._note_last_task(thread, end - 1)
        function.call(VOID, kernel, arguments, first, end, scratch, earlier)
        self.update("add", self.field(Pool.FINISHED), 1)

    def _note_last_task(self, thread: Operand, task: Value) -> Value:
        """Notes a thread's last task. Returns the one noted before, if that was of the same job."""
        function, job = self._function, self.get(Pool.JOB)
        places = [self.worker_field(thread, x) for x in (Worker.LAST_JOB, Worker.LAST_TASK)]
        last_job, last_task = (function.load(I64, place) for place in places)
        for place, value in zip(places, (job, task), strict=True):
            function.store(value, place)
        return function.select(last_job.equals(job), last_task, NO_TASK)

    def lock_of(self, thread: Value) -> Value:
        return self._function.load(POINTER, self.worker_field(thread, Worker.LOCK))


def _emit_worker(function: Function, target: CpuTarget) -> None:
    address, thread = function.arguments
    pool, spins = _Pool(function, address, target), function.variable(0)
    with function.forever():
        with function.when(pool.has_chunks(thread)):
            pool.drain(thread)
            spins.set(llvm.constant(I64, 0))
        pool.pause()
        spins.set(spins.get() + 1)
        with function.when(spins.get() > _SPINS):
            _emit_sleep(function, pool, thread)
            spins.set(llvm.constant(I64, 0))


def _emit_sleep(function: Function, pool: _Pool, thread: Value) -> None:
    """Puts a worker to sleep on its lock.

    Whoever clears the flag owes the lock one release, and the worker takes exactly that one.
    """
    flag = pool.worker_field(thread, Worker.SLEEPING)
    pool.update("xchg", flag, 1)
    must_wait = function.variable(llvm.constant(llvm.I1, 1))
    with function.when(pool.has_chunks(thread)):
        must_wait.set(pool.update("xchg", flag, 0).equals(0))
    with function.when(must_wait.get()):
        function.call(
            I32, pool.get(Pool.ACQUIRE, POINTER), pool.lock_of(thread), llvm.constant(I32, 1)
        )


def _emit_launch(function: Function, target: CpuTarget) -> None:
    (launcher,) = function.arguments
    calls, scratch, address = (
        function.load(POINTER, launcher, x)
        for x in (Launcher.CALLS, Launcher.SCRATCH, Launcher.POOL)
    )
    pool, is_taken = _Pool(function, address, target), function.variable(1)
    # A lock in Python would stay held for ever if an interrupt came just after it was acquired.
    with function.when(function.load(I64, launcher, Launcher.POOL).differs_from(0)):
        is_taken.set(pool.update("xchg", pool.field(Pool.TAKEN), 1))
    has_pool = is_taken.get().equals(0)
    with function.loop(0, function.load(I64, launcher, Launcher.CALL_COUNT)) as number:
        call = record_at(function, calls, number, Call.WORDS)
        kernel, arguments = (
            function.load(POINTER, call, x) for x in (Call.FUNCTION, Call.ARGUMENTS)
        )
        tasks = count_of(function, call)
        chunks = function.minimum(
            tasks, slot_value(function, call, Call.WORK) // _CYCLES_IN_A_CHUNK
        )
        is_shared = has_pool & (chunks > 1)
        with function.when(is_shared):
            chunks = function.minimum(chunks, pool.get(Pool.THREADS) * _CHUNKS_FOR_A_THREAD)
            stride = function.load(I64, launcher, Launcher.SCRATCH_STRIDE)
            job = {
                Pool.FUNCTION: kernel,
                Pool.ARGUMENTS: arguments,
                Pool.TASKS: tasks,
                Pool.CHUNKS: chunks,
                Pool.SCRATCH: scratch,
                Pool.SCRATCH_STRIDE: stride,
                Pool.JOB: pool.get(Pool.JOB) + 1,
            }
            for field, value in job.items():
                function.store(value, pool.field(field))
            _emit_share(function, pool, chunks)
        with function.when(function.select(is_shared, 0, tasks) > 0):
            function.call(VOID, kernel, arguments, 0, tasks, scratch, NO_TASK)
    with function.when(has_pool):
        pool.update("xchg", pool.field(Pool.TAKEN), 0)


def _emit_share(function: Function, pool: _Pool, chunks: Value) -> None:
    threads = pool.get(Pool.THREADS)
    pool.update("xchg", pool.field(Pool.FINISHED), 0)
    with function.loop(0, threads) as thread:
        first, end = (function.ceil_divide((thread + x) * chunks, threads) for x in (0, 1))
        with function.when(first < end):
            word = (first << 32) | end
            pool.update("xchg", pool.worker_field(thread, Worker.CHUNKS), word)
            was_sleeping = pool.update("xchg", pool.worker_field(thread, Worker.SLEEPING), 0)
            with function.when(was_sleeping.differs_from(0)):
                function.call(VOID, pool.get(Pool.RELEASE, POINTER), pool.lock_of(thread))
    pool.drain(0)
    with function.forever() as finished:
        function.leave_if(pool.read(pool.field(Pool.FINISHED)).equals(chunks), finished)
        pool.pause()
