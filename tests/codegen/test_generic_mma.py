"""The generic kernels' products on tensor cores: of float16 without Triton, and of float64."""

import dataclasses
import re

import numpy as np
import pytest
from support.building import build
from support.compiling import compile_for, gpu_target
from support.engines import assert_same, open_model, run, skip_unless_present
from support.models import parse, whole
from test_gpu_code import assemble

from lockstep.models.compatibility import Hardware
from lockstep.runtime.cuda.device import CudaDevice
from lockstep.store.engine import EngineFile

# Each has the weights and the shapes of its feeds. The second feed takes the large tile.
CASES = {
    "halves": (
        "(float16[N, 72] x) => (float16 y) { a = MatMul(x, w) b = Add(a, c) y = Relu(b) }",
        {"w": (72, 136), "c": (136,)},
        [{"x": (5, 72)}, {"x": (150, 72)}],
    ),
    "fed": (
        "(float[2, N, K] x, float[2, K, M] z) => (float y) { y = MatMul(x, z) }",
        {},
        [{"x": (2, n, k), "z": (2, k, m)} for n, k, m in [(3, 37, 5), (130, 33, 67), (2, 0, 2)]],
    ),
    "windows": (
        """(float[N, 3, 13, 11] x) => (float y) {
            a = Conv<strides = [2, 1]>(x, w) b = Sign(a)
            y = Conv<pads = [1, 1, 1, 1], group = 2>(b, v)
        }""",
        {"w": (48, 3, 3, 5), "v": (20, 24, 3, 3)},
        [{"x": (1, 3, 13, 11)}, {"x": (7, 3, 13, 11)}],
    ),
}


def case(name, dtype=None):
    graph, weights, feeds = CASES[name]
    if dtype is np.float64:
        graph = re.sub(r"float\d*", "double", graph)
    dtype = dtype or (np.float16 if "float16" in graph else np.float32)

    def arrays(shapes):
        return {key: whole(*shape).astype(dtype) for key, shape in shapes.items()}

    return parse(graph, **arrays(weights)), list(map(arrays, feeds))


def has_mma(compilation):
    return any("nvvm.mma" in source.text for source in compilation.sources.values())


@pytest.mark.parametrize("name", CASES)
def test_cuda_is_exact_for_whole_numbers(name, monkeypatch):
    skip_unless_present("cuda")
    target = dataclasses.replace(CudaDevice().target, triton=None, multiprocessors=2)
    if not target.has("mma"):
        pytest.skip("this card has no such instruction")
    monkeypatch.setattr(CudaDevice, "target", target)
    model, feeds = case(name)
    runner = open_model(model, "cuda", precision="fp16")
    for feed in feeds:
        assert_same(runner.run(feed), run(model, feed, "reference"), rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_cuda_is_exact_for_doubles(name, monkeypatch):
    skip_unless_present("cuda")
    monkeypatch.setattr(
        CudaDevice, "target", dataclasses.replace(CudaDevice().target, multiprocessors=2)
    )
    model, feeds = case(name, np.float64)
    runner = open_model(model, "cuda")
    for feed in feeds:
        # More bits than any narrower product keeps.
        feed["x"] *= 2**24 + 1
        assert_same(runner.run(feed), run(model, feed, "reference"), rtol=0, atol=0)


@pytest.mark.parametrize("matrix", ["w", "z"])
def test_cuda_streams_a_matrix_of_doubles_for_one_row(matrix):
    skip_unless_present("cuda")
    graph = f"(double[N, 131] x, double[131, 150] z) => (double y) {{ y = MatMul(x, {matrix}) }}"
    w = np.float64(whole(131, 150))
    runner = open_model(parse(graph, w=w), "cuda")
    for x in (np.float64(whole(rows, 131)) for rows in (1, 0, 2)):
        np.testing.assert_array_equal(runner.run({"x": x, "z": w})[0], x @ w)


def test_only_cards_with_fast_doubles_multiply_them_on_tensor_cores():
    model = case("halves", np.float64)[0]
    assert [x for x in (75, 80, 86, 90, 120) if has_mma(compile_for(model, gpu_target(x)))] == [
        80,
        90,
    ]


def test_turing_gets_it_wherever_operands_are_or_may_become_halves(tmp_path):
    (halves, _), (floats, _), turing = case("halves"), case("windows"), gpu_target(75)
    compilation = compile_for(halves, turing)
    assert has_mma(compilation)
    for function in compilation.program.gpu_functions:
        assert assemble(function, 75, tmp_path).startswith(b"\x7fELF")
    assert has_mma(compile_for(floats, turing, precision="fp16"))
    assert not has_mma(compile_for(floats, turing))
    assert not has_mma(compile_for(halves, gpu_target(70)))
    assert not has_mma(compile_for(halves, gpu_target(75, tensor_cores=False)))


def test_an_engine_with_it_is_not_run_where_tensor_cores_are_switched_off(tmp_path):
    (code,) = EngineFile(build(tmp_path, targets=["sm_75"], precision="fp16")[0]).targets
    turing = Hardware(gpu_target(75).host, 75, 64 << 10)
    assert turing.obstacle(code) is None
    assert "switched off" in dataclasses.replace(turing, allows_tensor_cores=False).obstacle(code)
