"""Compiles Triton sources to cubins, in a pool of processes."""

from __future__ import annotations

import importlib.util
import json
import os
import queue
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lockstep.compiler.codegen.built import Source
from lockstep.errors import TensorCoresFailed
from lockstep.program.program import Box, GpuFunction
from lockstep.program.target import CudaTarget
from lockstep.threads import Threads

_SCRIPT = Path(__file__).with_name("worker.py")
_MOST_WORKERS = 16
_MOST_REMEMBERED = 2048
_MOST_CAUSE_CHARACTERS = 400
_MEMORY_FOLDER = "/dev/shm"
# For the files of one kernel in each worker.
_SCRATCH_BYTES = 48 << 20
# What the CUDA 12 assembler of every allowed Triton knows. Other cards came out with driver 580.
_CUDA_12_CAPABILITIES = (80, 86, 87, 89, 90, 100, 120)
_ASSEMBLER_VARIABLES = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")

# Variants of a model share most of their kernels.
_compiled: dict[tuple[str, CudaTarget], GpuFunction] = {}


def compile_cubins(
    sources: Sequence[Source], target: CudaTarget, advance: Callable[[], None]
) -> list[GpuFunction]:
    """Raises `TensorCoresFailed` with all that do not compile, once the others have."""
    causes: dict[str, str] = {}
    functions = {x.name: known for x in sources if (known := _compiled.get((x.name, target)))}
    for _ in functions:
        advance()
    missing = [source for source in sources if source.name not in functions]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    count = max(min(len(missing), cores, _MOST_WORKERS), 1)
    with tempfile.TemporaryDirectory(prefix="lockstep", dir=_scratch_parent()) as folder:
        workers = [_Worker(Path(folder), target) for _ in range(count if missing else 0)]
        idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in workers:
            idle.put(worker)

        def compile_one(source: Source) -> GpuFunction | None:
            worker = idle.get()
            try:
                return worker.compile(source)
            except TensorCoresFailed as failure:
                causes.update(failure.causes)
                if worker.has_ended:
                    workers.append(worker := _Worker(Path(folder), target))
                return None
            finally:
                idle.put(worker)

        threads = Threads(count, "lockstep-triton")
        try:
            for function in threads.map(compile_one, missing):
                if function is not None:
                    functions[function.name] = _compiled[function.name, target] = function
                advance()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            for worker in workers:
                worker.stop()
    if causes:
        raise TensorCoresFailed(dict(sorted(causes.items())))
    if len(_compiled) > _MOST_REMEMBERED:
        _compiled.clear()
    return [functions[source.name] for source in sources]


def _scratch_parent() -> str | None:
    """A folder in memory, since a kernel's source holds the model's scalar constants."""
    is_usable = os.access(_MEMORY_FOLDER, os.W_OK)
    has_room = is_usable and shutil.disk_usage(_MEMORY_FOLDER).free >= _SCRATCH_BYTES
    return _MEMORY_FOLDER if has_room else None


def _environment(folder: Path, target: CudaTarget) -> dict[str, str]:
    """A worker's variables.

    Triton's own settings are left out. They are meant for the user's kernels, and would change
    ours unseen by the cache's key.
    """
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TRITON_") or name in _ASSEMBLER_VARIABLES
    }
    variables |= {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TRITON_CACHE_DIR": str(folder / "cache"),
        "TMPDIR": str(folder),
    }
    spec = importlib.util.find_spec("triton")
    if spec and spec.origin and target.capability in _CUDA_12_CAPABILITIES:
        # Triton's wheel has a CUDA 13 assembler too, whose cubins need driver 580. The version of
        # the PTX follows the assembler's. A Triton without its own keeps the user's.
        assembler = Path(spec.origin).parent / "backends" / "nvidia" / "bin" / "ptxas"
        if assembler.exists():
            variables |= dict.fromkeys(_ASSEMBLER_VARIABLES, str(assembler))
    return variables


class _Worker:
    def __init__(self, folder: Path, target: CudaTarget) -> None:
        self._folder, self._target = Path(tempfile.mkdtemp(dir=folder)), target
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(_SCRIPT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_environment(self._folder, target),
            text=True,
        )

    def compile(self, source: Source) -> GpuFunction:
        shutil.rmtree(self._folder)
        self._folder.mkdir()
        path, settings = self._folder / f"{source.name}.json", source.settings
        assert settings is not None
        limits = {
            "capability": self._target.capability,
            "shared_memory": self._target.shared_memory,
        }
        path.write_text(json.dumps({"name": source.name} | vars(settings) | limits))
        path.with_suffix(".py").write_text(source.text)
        answer = self._ask(json.dumps(str(path)))
        result: dict[str, Any] = (
            json.loads(answer)
            if answer
            else {"error": f"it ended with status {self._process.wait()}"}
        )
        if "error" in result:
            cause = " ".join(result["error"].split())[-_MOST_CAUSE_CHARACTERS:]
            raise TensorCoresFailed({source.name: f"Triton {self._target.triton} failed: {cause}"})
        return GpuFunction(
            source.name,
            path.with_suffix(".cubin").read_bytes(),
            result["threads"],
            result["shared_memory"],
            result["padding"],
            settings.cluster,
            self._target.overlaps_kernels,
            tuple(Box(*box) for box in result["boxes"]),
        )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def _ask(self, line: str) -> str:
        assert self._process.stdin is not None and self._process.stdout is not None
        try:
            print(line, file=self._process.stdin, flush=True)
        except BrokenPipeError:
            return ""
        return str(self._process.stdout.readline())

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()
