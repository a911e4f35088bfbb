"""Products of bytes in the generic kernels, as a card without tensor cores gets them."""

import dataclasses

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import assert_same, open_model, run, skip_unless_present
from support.models import parse
from test_gpu_code import assemble

from lockstep.runtime.cuda.device import CudaDevice


def codes(dtype, *shape):
    """A fifth of them are extreme."""
    limits = np.iinfo(dtype)
    values = np.random.default_rng(shape).integers(limits.min - 32, limits.max + 32, shape)
    return values.clip(limits.min, limits.max).astype(dtype)


def matmul(depth=80, weights=np.int8):
    graph = f"(uint8[N, {depth}] x) => (int32 y) {{ y = MatMulInteger(x, w, zero) }}"
    model = parse(graph, w=codes(weights, depth, 136), zero=np.uint8(131))
    return model, [{"x": codes(np.uint8, rows, depth)} for rows in (5, 150)]


def convolutions():
    """A stem of three channels, and groups of an odd depth. Both pad with a zero point."""
    graph = """(int8[N, 3, 13, 11] x) => (int32 y) {
        a = QLinearConv<pads = [1, 2, 1, 2], strides = [2, 1]>(x, one, low, w, step, zero, one, up)
        y = ConvInteger<pads = [1, 1, 1, 1], group = 2>(a, v, up)
    }"""
    weights = {"w": codes(np.int8, 36, 3, 3, 5), "v": codes(np.int8, 20, 18, 3, 3)}
    zero_points = {"low": np.int8(-100), "zero": np.int8(0), "up": np.int8(9)}
    model = parse(graph, **weights, **zero_points, one=np.float32(1), step=np.float32(2**-10))
    return model, [{"x": codes(np.int8, batch, 3, 13, 11)} for batch in (1, 5)]


def count_dp4a(compilation):
    """The nodes that use it."""
    (segment,) = compilation.program.body.steps
    sources = compilation.sources
    return len({x.origins for x in segment.launches if "idp4a" in sources[x.function].text})


@pytest.mark.parametrize(
    ("case", "disabled"), [(matmul, ()), (convolutions, ()), (convolutions, ("narrow_integers",))]
)
def test_cuda_is_exact(case, disabled, monkeypatch):
    skip_unless_present("cuda")
    target = dataclasses.replace(CudaDevice(tensor_cores=False).target, multiprocessors=2)
    monkeypatch.setattr(CudaDevice, "target", target)
    model, feeds = case()
    runner = open_model(model, "cuda", disabled=disabled)
    for feed in feeds:
        assert_same(runner.run(feed), run(model, feed, "reference"))


def test_pascal_gets_it_for_weights_that_fit_a_signed_byte(tmp_path):
    compilation = compile_for(convolutions()[0], pascal := gpu_target(61))
    assert count_dp4a(compilation) == 2
    for function in compilation.program.gpu_functions:
        assert assemble(function, 61, tmp_path).startswith(b"\x7fELF")
    assert not count_dp4a(compile_for(matmul(weights=np.uint8)[0], pascal))
    assert not count_dp4a(compile_for(matmul()[0], gpu_target(60)))
