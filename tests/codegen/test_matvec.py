"""Products of few rows, which stream a float matrix instead of tiling it."""

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import open_model, relative_error, skip_unless_present
from support.models import parse, random

from lockstep.compiler.schedule.kernels import MatVecKernel

DEPTH, COLUMNS = 288, 1003


def streams(model, target=None):
    (segment,) = compile_for(model, target).schedule.steps
    return any(isinstance(x.template.kernel, MatVecKernel) for x in segment.kernels)


@pytest.mark.parametrize("rows", [1, "M"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_rows_times_a_fed_matrix(rows, is_transposed, device):
    w = random(COLUMNS, DEPTH) if is_transposed else random(DEPTH, COLUMNS)
    model = parse(
        f"""(float[{rows}, {DEPTH}] x, float[{"N, 288" if is_transposed else "288, N"}] w)
            => (float y) {{ p = Gemm<transB = {int(is_transposed)}>(x, w) y = Relu(p) }}"""
    )
    assert streams(model)
    runner = open_model(model, device)
    for count in (1,) if rows == 1 else (0, 1, 2, 9):
        x = random(count, DEPTH)
        expected = np.maximum(np.float64(x) @ (w.T if is_transposed else w), 0)
        assert relative_error(runner.run({"x": x, "w": w})[0], expected) < 1e-6


@pytest.mark.parametrize(
    ("kind", "precision", "limit"),
    [("float", "fp32", 1e-6), ("float", "tf32", 1e-3), ("float16", "fp32", 1e-3)],
)
def test_cuda_streams_weights_for_one_row(kind, precision, limit):
    skip_unless_present("cuda")
    dtype = np.float16 if kind == "float16" else np.float32
    w, bias = random(DEPTH, COLUMNS, dtype=dtype), random(COLUMNS, dtype=dtype)
    graph = f"({kind}[M, {DEPTH}] x) => ({kind} y) {{ y = Gemm(x, w, bias) }}"
    model = parse(graph, w=w, bias=bias)
    assert streams(model, gpu_target(61))
    runner = open_model(model, "cuda", precision=precision)
    for x in (random(rows, DEPTH, dtype=dtype) for rows in (1, 2)):
        assert relative_error(runner.run({"x": x})[0], np.float64(x) @ w + bias) < limit


def test_a_long_sum_down_the_columns_of_a_fed_matrix_stays_accurate():
    model = parse("(float[1, K] x, float[K, N] w) => (float y) { y = MatMul(x, w) }")
    x, w = abs(random(1, 2051)), abs(random(2051, 1030))
    (y,) = open_model(model, "cpu").run({"x": x, "w": w})
    assert relative_error(y, np.float64(x) @ w) < 1e-7


def test_float16_weights_stay_float16_on_the_cpu():
    w = random(64, 96, dtype=np.float16)
    model = parse("(float16[M, 64] x) => (float16 y) { y = MatMul(x, w) }", w=w)
    (segment,) = compile_for(model).schedule.steps
    assert [(x.dtype.itemsize, y.size) for x, y in segment.constants.items()] == [(2, w.size)]
