"""Products of bytes on the GPU: by `dp4a`, by `mma.sync`, and through Triton."""

import dataclasses
import re

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import assert_same, open_model, run, skip_unless_present
from support.machine_code import disassembled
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


TIERS = {
    "dp4a": {"triton": None, "allows_tensor_cores": False},
    "mma": {"triton": None},
    "triton": {},
}


@pytest.mark.parametrize(
    ("case", "tier", "disabled"),
    [
        *((case, tier, ()) for case in (matmul, convolutions) for tier in TIERS),
        (convolutions, "dp4a", ("narrow_integers",)),
    ],
)
def test_cuda_is_exact(case, tier, disabled, monkeypatch):
    skip_unless_present("cuda")
    target = dataclasses.replace(CudaDevice().target, multiprocessors=2, **TIERS[tier])
    monkeypatch.setattr(CudaDevice, "target", target)
    model, feeds = case()
    runner = open_model(model, "cuda", disabled=disabled)
    for feed in feeds:
        assert_same(runner.run(feed), run(model, feed, "reference"))


def test_cuda_sums_wrap_around_before_the_zero_point_is_taken_off():
    """The products of the codes themselves pass 2³¹, where an instruction could saturate."""
    skip_unless_present("cuda")
    graph = "(uint8[2, 70000] x) => (int32 y) { y = MatMulInteger(x, w, zero) }"
    model = parse(graph, w=np.full((70000, 2), 127, np.int8), zero=np.uint8(254))
    (y,) = run(model, {"x": np.full((2, 70000), 255, np.uint8)}, "cuda")
    np.testing.assert_array_equal(y, np.full((2, 2), 127 * 70000))


def test_turing_assembles_its_instruction(tmp_path):
    functions = compile_for(matmul()[0], gpu_target(75)).program.gpu_functions
    assert any(b"mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32" in x.image for x in functions)
    assert all(assemble(x, 75, tmp_path).startswith(b"\x7fELF") for x in functions)


@pytest.mark.parametrize(("card", "instruction"), [(80, "IMMA.16832"), (90, "IGMMA.64x")])
def test_tritons_instruction_takes_unsigned_codes(card, instruction):
    graph = "(uint8[4096, 256] x) => (int32 y) { y = MatMulInteger(x, w) }"
    program = compile_for(parse(graph, w=codes(np.int8, 256, 256)), gpu_target(card)).program
    code = disassembled(program.gpu_functions[0].image)
    (found,) = set(re.findall(r"\w+MMA\.\d\S+", code))
    assert found.startswith(instruction) and found.endswith(".U8.S8")


def test_pascal_gets_it_for_weights_that_fit_a_signed_byte(tmp_path):
    compilation = compile_for(convolutions()[0], pascal := gpu_target(61))
    assert count_dp4a(compilation) == 2
    for function in compilation.program.gpu_functions:
        assert assemble(function, 61, tmp_path).startswith(b"\x7fELF")
    assert not count_dp4a(compile_for(matmul(weights=np.uint8)[0], pascal))
    assert not count_dp4a(compile_for(matmul()[0], gpu_target(60)))
