"""Hopper's products read a left operand from registers while later instructions already run."""

import re

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import assert_same, open_model, run, skip_unless_present
from support.machine_code import disassembled, overwritten_operands
from support.models import parse, whole
from test_decoded_tiles import Layer

from lockstep.compiler.codegen import cuda
from lockstep.compiler.codegen.cuda.tensor_cores import contraction

# The best tiles for a layer that gives each multiprocessor several blocks.
RANKS = range(3)


def narrowed():
    graph = "(float[32768, 1024] x) => (float y) { y = MatMul(x, w) }"
    return parse(graph, w=whole(1024, 256)), {"x": whole(32768, 1024, seed=1)}


def padded():
    node = "ConvInteger<pads = [1, 1, 1, 1]>(x, w, z)"
    graph = f"(uint8[32, 128, 28, 28] x) => (int32 y) {{ y = {node} }}"
    codes = np.random.default_rng(0).integers(0, 256, (32, 128, 28, 28), np.uint8)
    return parse(graph, w=np.int8(whole(256, 128, 3, 3)), z=np.uint8(7)), {"x": codes}


def decoded():
    layer, feed = Layer(depth=1024, columns=16384), {"x": whole(512, 1024), "z": whole(512, 16384)}
    return layer.model(512), {name: np.float16(x) for name, x in feed.items()}


def attending():
    """Its last product of a step runs on into the next, up to a wait for all."""
    graph = """(float16[1, 32, 512, 64] q, float16[1, 8, 512, 64] k, float16[1, 8, 512, 64] v)
        => (float16 y) { y = Attention<is_causal = 1>(q, k, v) }"""
    return parse(graph, opset=23), None


PRODUCTS = [(narrowed, "fp16"), (narrowed, "tf32"), (padded, "fp32"), (decoded, "fp32")]


@pytest.mark.parametrize(("case", "precision"), [*PRODUCTS, (attending, "fp32")])
def test_no_instruction_overwrites_them(case, precision):
    program = compile_for(case()[0], gpu_target(90), precision=precision).program
    (code,) = [disassembled(x.image) for x in program.gpu_functions if x.is_cubin]
    assert re.search(r"GMMA\S+ R\d+, R\d+", code) and not overwritten_operands(code)


def test_a_kernel_that_leaves_such_a_product_running_is_refused(monkeypatch):
    monkeypatch.setattr(contraction, "wait_for", lambda *_: None)
    monkeypatch.setattr(cuda, "_build", cuda._build.__wrapped__)
    program = compile_for(narrowed()[0], gpu_target(90), precision="fp16").program
    assert "leaves a product running" in program.warnings[0]
    assert not any(x.is_cubin for x in program.gpu_functions)


@pytest.mark.parametrize(("left_running", "written"), [(0, []), (1, ["R13"]), (2, ["R13", "R8"])])
def test_the_search_follows_products_round_a_loop(left_running, written):
    lines = [
        "HMUL2 R13, R0, R1",
        "LDS.64 R8, [R2]",
        "HGMMA.64x8x16.F32 R24, R8, gdesc[UR4], R24, gsb0",
        "HGMMA.64x8x16.F32 R24, R12, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {left_running:#x}",
        "@P0 BRA `(.L_x_0)",
        "EXIT",
    ]
    code = ".L_x_0:\n" + "".join(f"  /*0000*/ {line} ;\n" for line in lines)
    assert sorted(x.operands[0] for x in overwritten_operands(code)) == written


@pytest.mark.parametrize(("case", "precision"), PRODUCTS)
def test_cuda_gives_exact_sums_on_a_busy_card(case, precision):
    skip_unless_present("cuda")
    model, feed = case()
    expected = run(model, feed, "cpu")
    for rank in RANKS:
        runner = open_model(model, "cuda", precision=precision, tile_ranks=(rank,) * 4)
        assert not runner.variants.recent[0].program.warnings
        for _ in range(3):
            assert_same(runner.run(feed), expected, rtol=0, atol=0)
