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
from onnx import TensorProto
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors
from support.compiling import compile_for, gpu_target
from support.engines import open_model, vector_widths

from fuzzing.judging import Judge
from lockstep.compiler.ir.ledger import Ledger
from lockstep.program.target import PRECISIONS
from lockstep.runtime.processor import TARGET_VARIABLE

CPU_ENGINES = tuple(vector_widths())
GPU_ENGINES = ("cuda", "cuda-generic")
# These generate and compile code, but do not run it.
COMPILERS = {"sm_90": "fp32", "sm_90-generic": "fp32"} | {f"sm_90-{x}": x for x in PRECISIONS[1:]}
ENGINES = (*CPU_ENGINES, *GPU_ENGINES, *COMPILERS, "unfused", "onnxruntime")
LEAST_CHECKED_SHARE, LEAST_ONNXRUNTIME_SHARE = 0.9, 0.4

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
    """For each engine, `runs` counts the feeds that were compared, and `checked` and `excused`
    the elements of their results. `skips` has the reasons why onnxruntime did not run.
    """

    faults: dict = field(default_factory=dict)
    runs: Counter = field(default_factory=Counter)
    checked: Counter = field(default_factory=Counter)
    excused: Counter = field(default_factory=Counter)
    skips: Counter = field(default_factory=Counter)


@dataclass
class Tally(Verdict):
    """The sum of many verdicts. `faults` and `compared` count graphs for each engine."""

    faults: Counter = field(default_factory=Counter)
    compared: Counter = field(default_factory=Counter)
    shares: Counter = field(default_factory=Counter)
    graphs: int = 0

    def add(self, verdict):
        self.graphs += 1
        self.faults.update(list(verdict.faults))
        self.compared.update(list(verdict.runs))
        for engine in verdict.runs:
            checked, excused = verdict.checked[engine], verdict.excused[engine]
            self.shares[engine] += checked / (checked + excused) if excused else 1
        for name in ("runs", "checked", "excused", "skips"):
            getattr(self, name).update(getattr(verdict, name))

    def checked_share(self, engine):
        """The mean over the graphs, so that a few large ones do not decide it."""
        return self.shares[engine] / self.compared[engine]

    def shortfalls(self, engines):
        """Why finding no fault would prove too little."""
        found = [
            f"only {self.checked_share(engine):.0%} of the elements of {engine} were checked"
            for engine in self.compared
            if self.checked_share(engine) < LEAST_CHECKED_SHARE
        ]
        ran = self.compared["onnxruntime"]
        if "onnxruntime" in engines and ran < LEAST_ONNXRUNTIME_SHARE * self.graphs:
            found.append(f"onnxruntime ran only {ran} of {self.graphs} graphs: {dict(self.skips)}")
        return found


class Skipped(Exception):
    """onnxruntime has no say on this graph."""


def try_case(case, engines, announce=lambda engine: None):
    """`announce` is told of each engine before it starts, in case it takes the process down."""
    verdict, engine = Verdict(), "reference"
    try:
        announce(engine)
        judge = Judge(case.model)
        expectations = [judge.expect(feed) for feed in case.feeds]
        for expectation in expectations:
            fault = expectation.fault_in(expectation.results)
            assert fault is None, f"the reference leaves the judge's bounds: {fault}"
    except Exception:
        return Verdict({engine: traceback.format_exc()})
    for engine in engines:
        announce(engine)
        try:
            with mock.patch.object(Ledger, "report_undone", _raise):
                runs = list(_results(engine, case, expectations))
            for number, results in runs:
                expected = expectations[number]
                expected = expected.of_foreign_engine if engine == "onnxruntime" else expected
                verdict.runs[engine] += 1
                verdict.checked[engine] += expected.elements["checked"]
                verdict.excused[engine] += expected.elements["excused"]
                if fault := expected.fault_in(results):
                    verdict.faults.setdefault(engine, f"feed {number}: {fault}")
        except Skipped as reason:
            verdict.skips[str(reason)] += 1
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
        yield from _onnxruntime_results(case, expectations)
    else:
        variables = {TARGET_VARIABLE: engine} if engine in CPU_ENGINES else {}
        device = engine if engine in GPU_ENGINES else "cpu"
        with mock.patch.dict(os.environ, variables):
            runner = open_model(case.model, device, optimize=engine != "unfused")
        # The first feed comes again, to meet what the others left in memory, and to be replayed.
        for turn, number in enumerate([*range(len(case.feeds)), 0, 0, 0]):
            feed = case.feeds[number]
            yield number, runner.run({name: fenced(x, turn < 3) for name, x in feed.items()})


def _onnxruntime_results(case, expectations):
    """It lacks many pairs of an operator and a type. Any other error of its is a finding."""
    if not case.is_portable:
        raise Skipped("ONNX leaves the result open")
    numbers = [number for number, x in enumerate(expectations) if x.is_ordinary]
    if not numbers:
        raise Skipped("every feed meets an empty, huge or non-finite value")
    declared = [*case.model.graph.input, *case.model.graph.output]
    if any(x.type.tensor_type.elem_type == TensorProto.BFLOAT16 for x in declared):
        raise Skipped("its Python interface has no bfloat16")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        source = case.model.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        return [(number, session.run(None, case.feeds[number])) for number in numbers]
    except onnxruntime_errors.NotImplemented as error:
        raise Skipped("it lacks a kernel") from error
    except onnxruntime_errors.RuntimeException as error:
        # Its scatters say so only when they run.
        if "data type is not supported" in str(error):
            raise Skipped("it lacks a kernel") from error
        raise
