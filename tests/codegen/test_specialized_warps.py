"""Persistent, warp-specialized matmuls: where they are taken, and that they give right sums."""

import dataclasses

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import assert_same, open_model, relative_error, run, skip_unless_present
from support.machine_code import disassembled, overwritten_operands
from support.models import parse, random, whole
from test_gpu_bytes import codes

from lockstep.compiler.codegen import cuda, toolchain
from lockstep.compiler.codegen.cuda.tensor_cores import choosing, tiles
from lockstep.dtypes import DType
from lockstep.runtime.cuda.device import CudaDevice

E4M3 = DType.FLOAT8_E4M3FN.numpy
# By their teams, rows and columns.
SHAPES = [(x.teams, x.rows, x.columns) for x in tiles.TILES if x.teams]
WITH_PARTIAL_SUMS = [(1, 192, 128)]
# Neither is a whole number of steps or tiles.
DEPTH, COLUMNS = 208, 272


def shapes_for(precision):
    return WITH_PARTIAL_SUMS if precision == "fp32" else SHAPES


def are_specialized(compilation):
    """For each of the tensor-core functions."""
    return ["@gluon" in x.text for x in compilation.sources.values() if x.language == "triton"]


@pytest.fixture
def force(monkeypatch):
    """A function after which every product that can takes the tile of that shape. One must."""
    taken = []

    def force(shape):
        def tiles_for(problem, target):
            every = tiles.tiles_for(problem, target)
            taken.extend(own := [x for x in every if (x.teams, x.rows, x.columns) == shape])
            return own or every

        monkeypatch.setattr(choosing, "tiles_for", tiles_for)
        cuda._build.cache_clear()

    yield force
    cuda._build.cache_clear()
    assert taken


@pytest.fixture
def gpu(monkeypatch):
    """It seems so small that each block takes many tiles, and its ring goes round many times."""
    skip_unless_present("cuda")
    target = dataclasses.replace(CudaDevice().target, multiprocessors=2)
    if not (target.has("wgmma") and target.triton):
        pytest.skip("the card has no warp specialization")
    monkeypatch.setattr(CudaDevice, "target", target)


def opened(model, **settings):
    runner = open_model(model, "cuda", **settings)
    assert not runner.variants.recent[0].program.warnings
    return runner


@pytest.mark.parametrize(
    ("precision", "shape"),
    [
        *((x, y) for x in ("fp32", "fp16") for y in shapes_for(x)),
        ("tf32", SHAPES[1]),
        ("bf16", SHAPES[-1]),
    ],
    ids=str,
)
def test_cuda_stores_exact_sums_in_every_way(gpu, force, precision, shape):
    """With a residual, in the operands' type, and with rows that TMA cannot address."""
    graph = f"""(float[N, {DEPTH}] x, float[N, {COLUMNS}] z) => (float y, float u, float v) {{
        a = Neg(x)
        p = MatMul(a, w) biased = Add(p, bias) y = Add(biased, z)
        q = MatMul(a, w2) narrow = Clip(q, low, high) u = MatMul(narrow, odd)
        r = MatMul(a, odd2) narrow2 = Clip(r, low, high) v = MatMul(narrow2, last)
    }}"""
    weights = {
        "w": whole(DEPTH, COLUMNS),
        "w2": whole(DEPTH, COLUMNS, seed=1),
        "odd": whole(COLUMNS, 201),
        "odd2": whole(DEPTH, 201),
        "last": whole(201, 16),
    }
    model = parse(graph, **weights, bias=whole(COLUMNS), low=np.float32(-9), high=np.float32(9))
    force(shape)
    runner = opened(model, precision=precision, disabled=("sibling_matmuls",))
    for rows in (1, 200, 1000, 0, 1000):
        feed = {"x": whole(rows, DEPTH), "z": whole(rows, COLUMNS, seed=1)}
        assert_same(runner.run(feed), run(model, feed, "reference"), rtol=0, atol=1e-30)


def gated():
    """A dear epilogue, which also looks rows up by an index from data."""
    graph = f"""(float[N, {DEPTH}] x, int64[N] places) => (float y) {{
        a = Neg(x) p = MatMul(a, w) g = Gelu(p) t = Tanh(g)
        rows = Gather(table, places) y = Mul(t, rows)
    }}"""
    return parse(graph, w=random(DEPTH, COLUMNS) / 16, table=random(7, COLUMNS))


@pytest.mark.parametrize(
    ("precision", "shape", "error"),
    [("fp32", SHAPES[0], 1e-6), ("fp16", SHAPES[1], 1e-3), ("fp16", SHAPES[-1], 1e-3)],
    ids=str,
)
def test_cuda_loops_over_the_slices_of_a_dear_epilogue(gpu, force, precision, shape, error):
    force(shape)
    feed = {"x": random(500, DEPTH), "places": np.arange(500) % 14 - 7}
    (actual,) = opened(gated(), precision=precision).run(feed)
    assert relative_error(actual, run(gated(), feed, "reference")[0]) < error


@pytest.mark.parametrize("shape", WITH_PARTIAL_SUMS, ids=str)
def test_cuda_keeps_the_accuracy_and_range_of_float32(gpu, force, shape):
    w = abs(random(4096, 128))
    force(shape)
    runner = opened(parse("(float[N, 4096] x) => (float y) { y = MatMul(x, w) }", w=w))
    scales = np.float32(10.0 ** np.linspace(-24, 24, 200))[:, None]
    x = abs(random(200, 4096)) * scales
    ratios = runner.run({"x": x})[0] / (x.astype(float) @ w)
    assert relative_error(ratios, np.ones_like(ratios)) < 5e-7
    x[0, 3], x[1, 5], x[2, 7], x[3, :2] = np.inf, -np.inf, np.nan, [np.inf, -np.inf]
    x[4, 0] = np.finfo("f").max
    with np.errstate(all="ignore"):
        assert_same(runner.run({"x": x}), [np.float32(x.astype(float) @ w)], rtol=1e-6, atol=0)


def of_bytes():
    graph = f"""(uint8[N, {DEPTH}] x) => (uint8 y) {{
        y = QLinearMatMul(x, one, zero, w, step, none, one, zero)
    }}"""
    scales = {"one": np.float32(1), "step": np.float32(2**-11)}
    zeros = {"zero": np.uint8(131), "none": np.int8(0)}
    model = parse(graph, w=codes(np.int8, DEPTH, COLUMNS), **scales, **zeros)
    return model, {"x": codes(np.uint8, 500, DEPTH)}


def of_e4m3():
    graph = f"""(float8e4m3fn[N, {DEPTH}] x) => (float y) {{
        a = DequantizeLinear(x, one) b = DequantizeLinear(w, one) y = MatMul(a, b)
    }}"""
    model = parse(graph, w=whole(DEPTH, COLUMNS).astype(E4M3), one=np.float32(1))
    return model, {"x": whole(500, DEPTH).astype(E4M3)}


@pytest.mark.parametrize(
    ("case", "shape"),
    [*((of_bytes, x) for x in SHAPES), *((of_e4m3, x) for x in WITH_PARTIAL_SUMS)],
)
def test_cuda_multiplies_8_bit_codes_exactly(gpu, force, case, shape):
    model, feed = case()
    force(shape)
    assert_same(opened(model, precision="fp16").run(feed), run(model, feed, "reference"), 0, 0)


@pytest.mark.parametrize(
    ("precision", "shape"), [("fp32", SHAPES[0]), ("fp16", SHAPES[-1])], ids=str
)
def test_the_assembler_lets_products_overlap(force, precision, shape):
    """Where it is short of registers, it waits after each one, and only warns."""
    force(shape)
    program = compile_for(gated(), gpu_target(90), precision=precision).program
    (function,) = [x for x in program.gpu_functions if x.is_cubin]
    code = disassembled(function.image)
    assert 0 < 4 * code.count("WARPGROUP.DEPBAR") <= code.count("HGMMA")
    assert not overwritten_operands(code)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("card", "rows", "depth", "disabled", "expected"),
    [
        (90, 4096, 768, (), True),
        (90, 4096, 768, ("specialize_warps",), False),
        (90, 128, 768, (), False),
        (100, 4096, 768, (), False),
    ],
)
def test_large_products_take_it_on_hopper(
    precision, card, rows, depth, disabled, expected, monkeypatch
):
    monkeypatch.setattr(toolchain, "compile_cubins", lambda *_: [])
    graph = f"(float[{rows}, {depth}] x) => (float y) {{ a = Neg(x) y = MatMul(a, w) }}"
    model, target = parse(graph, w=random(depth, 2304)), gpu_target(card)
    target = dataclasses.replace(target, multiprocessors=132)
    compilation = compile_for(model, target, precision=precision, disabled=disabled)
    assert are_specialized(compilation) == [expected]
