"""Runs one case on several engines, and says what went wrong."""

import ctypes
import mmap
import os
import traceback
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import onnxruntime
from support.compiling import compile_for, gpu_target
from support.engines import open_model, vector_widths

from fuzzing.judging import Judge
from lockstep.compiler.ir.ledger import Ledger
from lockstep.program.target import PRECISIONS
from lockstep.runtime.cpu.processor import TARGET_VARIABLE

CPU_ENGINES = tuple(vector_widths())
GPU_ENGINES = ("cuda", "cuda-generic")
# These generate and compile code, but do not run it.
COMPILERS = {"sm_90": "fp32", "sm_90-generic": "fp32"} | {f"sm_90-{x}": x for x in PRECISIONS[1:]}
ENGINES = (*CPU_ENGINES, *GPU_ENGINES, *COMPILERS, "unfused", "onnxruntime")

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(array, at_end=True):
    """A copy that touches a page which cannot be read, so that a stray load ends the process."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (0, page + room):
        assert _mprotect(memory.ctypes.data + fence, page, 0) == 0
    start = page + (room - array.nbytes) * at_end
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


@dataclass
class Verdict:
    """`runs` counts, for each engine, the feeds that were compared."""

    faults: dict = field(default_factory=dict)
    runs: Counter = field(default_factory=Counter)


def try_case(case, engines, announce=lambda engine: None):
    """`announce` is told of each engine before it starts, in case it takes the process down."""
    verdict, engine = Verdict(), "reference"
    try:
        announce(engine)
        judge = Judge(case.model)
        expectations = [judge.expect(feed) for feed in case.feeds]
    except Exception:
        return Verdict({engine: traceback.format_exc()})
    for engine in engines:
        announce(engine)
        try:
            with mock.patch.object(Ledger, "report_undone", _raise):
                runs = list(_results(engine, case, expectations))
            for number, results in runs:
                verdict.runs[engine] += 1
                if fault := expectations[number].fault_in(results, engine == "onnxruntime"):
                    verdict.faults.setdefault(engine, f"feed {number}: {fault}")
        except Exception:
            verdict.faults[engine] = traceback.format_exc()
    return verdict


def _raise(ledger, rule, origins, error):
    """An optimization that is undone leaves the results right, but is a finding all the same."""
    raise error


def _results(engine, case, expectations):
    if engine in COMPILERS:
        target = gpu_target(90, tensor_cores=engine != "sm_90-generic")
        compile_for(case.model, target, precision=COMPILERS[engine])
    elif engine == "onnxruntime":
        ordinary = [i for i, x in enumerate(expectations) if x.is_ordinary and case.is_portable]
        yield from _onnxruntime_results(case, ordinary)
    else:
        variables = {TARGET_VARIABLE: engine} if engine in CPU_ENGINES else {}
        device = engine if engine in GPU_ENGINES else "cpu"
        with mock.patch.dict(os.environ, variables):
            runner = open_model(case.model, device, optimize=engine != "unfused")
        # The first feed comes again, to meet what the others have left in memory.
        for turn, number in enumerate([*range(len(case.feeds)), 0]):
            feed = case.feeds[number]
            yield number, runner.run({name: fenced(x, turn < 3) for name, x in feed.items()})


def _onnxruntime_results(case, numbers):
    """It lacks many pairs of an operator and a type, so a refusal is no finding."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        source = case.model.SerializeToString()
        session = numbers and onnxruntime.InferenceSession(
            source, options, ["CPUExecutionProvider"]
        )
        return [(number, session.run(None, case.feeds[number])) for number in numbers]
    except Exception:
        return []
