"""int8 and fp8 layers whose inputs alone are quantized, as `lockstep quantize` writes them."""

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target, kinds
from support.engines import run, skip_unless_present
from support.models import parse, random, whole
from test_quantized_graphs import Network, assert_exact, products_of, rules_of

from lockstep.compiler.codegen.cuda import contraction as generic
from lockstep.compiler.rewrite.quantized.lattices import e4m3_lattice_of
from lockstep.diagnosis.tolerances import relative_error
from lockstep.dtypes import DType

E4M3 = DType.FLOAT8_E4M3FN.numpy
CODES = {"int8": np.int8, "fp8": E4M3}
WIDTH = 64


class Float8Network(Network):
    def rounded(self, x, exponent=-4, zero=None):
        scale = self.scale(exponent)
        codes = self.node("QuantizeLinear<output_dtype=17>", x, scale)
        return self.node("DequantizeLinear", codes, scale)

    def weights(self, *shape, axis=0):
        codes = (60 * self.rng.standard_normal(shape)).astype(E4M3)
        scales = self.scale(-9 - np.arange(shape[axis]) % 2)
        return self.node(f"DequantizeLinear<axis={axis}>", self.constant(codes), scales)


NETWORKS = {"int8": Network, "fp8": Float8Network}


@pytest.fixture(params=["cpu", "cuda", "cuda-generic"])
def place(request):
    skip_unless_present(request.param)
    return request.param


@pytest.fixture
def without_cubins(monkeypatch):
    monkeypatch.setattr("lockstep.compiler.codegen.toolchain.compile_cubins", lambda *_: [])


def encoder(kind, layers=2):
    """Each norm is both quantized and a residual. Three products share their input."""
    n, x = NETWORKS[kind](np.uint8, odd_scales=True), "x"

    def dense(codes):
        return n.node("MatMul", codes, n.weights(WIDTH, WIDTH, axis=1))

    for layer in range(layers):
        x = n.node("LayerNormalization", x, n.constant(1 + random(WIDTH) / 8))
        codes = n.rounded(x, -5, zero=120 + 2 * layer)
        scores = n.node("MatMul", dense(codes), n.node("Transpose", dense(codes)))
        mixed = n.node("MatMul", n.node("Softmax", scores), dense(codes))
        x = n.node("Add", x, dense(n.rounded(mixed, -5, zero=100 + 2 * layer)))
    return n.model(f"[N, {WIDTH}]", x)


@pytest.mark.parametrize("kind", NETWORKS)
def test_an_encoder_agrees_with_the_reference(kind, place):
    model, feed = encoder(kind), {"x": random(5, WIDTH)}
    (actual,), (expected,) = run(model, feed, place), run(model, feed, "reference")
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(("kind", "product"), [("int8", "u8-i8"), ("fp8", "fp8")])
def test_layers_share_their_code_and_no_kernel_only_quantizes(kind, product, without_cubins):
    compilation = compile_for(encoder(kind, layers=3), gpu_target(90), precision="fp16")
    assert kinds(compilation) == ["reduce", "matmul", "attention", "matmul"] * 3
    assert products_of(compilation) == [product, "fp16", product] * 3
    assert len({x.template for x in compilation.schedule.steps[0].kernels}) == 4


@pytest.mark.parametrize(
    ("card", "precision", "product"),
    [(80, "fp16", "fp16"), (89, "tf32", "fp8"), (90, "fp32", "fp16")],
)
def test_fp8_takes_float16_without_its_instruction_and_in_fp32(
    card, precision, product, without_cubins
):
    compilation = compile_for(encoder("fp8", layers=1), gpu_target(card), precision=precision)
    assert products_of(compilation)[::2] == [product] * 2


@pytest.mark.parametrize("card", [89, 90, 100, 120])
def test_fp8_compiles_for_each_card(card):
    n = Float8Network(odd_scales=True)
    y = n.rounded(n.node("MatMul", n.rounded("x"), n.weights(256, 128, axis=1)))
    compilation = compile_for(n.model("[2048, 256]", y), gpu_target(card), precision="fp16")
    assert products_of(compilation) == ["fp8"] and not compilation.ledger.warnings


@pytest.mark.parametrize(("rows", "depth"), [(70, 4096), (2048, 768)])
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("fp16", 6.5e-4)])
def test_cuda_loses_no_more_in_a_long_sum_of_fp8(precision, limit, rows, depth):
    """Terms of one sign show a truncating accumulator at its worst.

    An H200 loses 5.9e-4 in steps of 128 terms, and would lose 1e-2 in one sum of 768. Only its
    tiles of 64 rows or more use that accumulator.
    """
    skip_unless_present("cuda")
    x, w = (np.abs(40 * random(*shape)).astype(E4M3) for shape in ((rows, depth), (depth, 72)))
    graph = f"""(float8e4m3fn[{rows}, {depth}] x) => (float y) {{
        a = DequantizeLinear(x, one) b = DequantizeLinear(w, one) y = MatMul(a, b)
    }}"""
    (y,) = run(parse(graph, w=w, one=np.float32(1)), {"x": x}, "cuda", precision=precision)
    assert relative_error(y, x.astype(np.float64) @ w.astype(np.float64)) < limit


@pytest.mark.parametrize("code", [np.uint8(21), np.zeros((), E4M3)], ids=NETWORKS)
def test_cuda_rounds_a_rough_gelu_to_the_exact_ones_codes_except_at_a_tie(code):
    skip_unless_present("cuda")
    graph = f"""(uint8[70, 64] x) => ({"uint8" if code else "float8e4m3fn"} y) {{
        sums = MatMulInteger(x, w) real = Cast<to = 1>(sums) scaled = Mul(real, units)
        v = Add(scaled, bias) z = Div(v, root) erf = Erf(z) ramp = Add(erf, one)
        twice = Mul(v, ramp) gelu = Mul(twice, half) y = QuantizeLinear(gelu, scale, zero)
    }}"""
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "scale": 0.0123, "bias": random(72) + 1}
    numbers["units"] = random(72, seed=1) / 9000
    constants = {name: np.float32(x) for name, x in numbers.items()}
    model = parse(graph, w=np.int8(20 * random(64, 72)), zero=code, **constants)
    feed = {"x": np.uint8(np.abs(50 * random(70, 64)))}
    (actual,), (exact,) = run(model, feed, "cuda", precision="fp16"), run(model, feed, "reference")
    steps = np.abs(actual.view(np.uint8).astype(int) - exact.view(np.uint8))
    assert steps.max() <= 1 and steps.mean() < 0.005 and len(np.unique(exact.view(np.uint8))) > 100


def test_cuda_pads_an_image_of_fp8_and_adds_it_as_a_residual():
    skip_unless_present("cuda")
    graph = """(float[2, 32, 5, 6] x) => (float y) {
        codes = QuantizeLinear<output_dtype = 17>(x, half) a = DequantizeLinear(codes, half)
        b = DequantizeLinear(w, half) c = Conv<pads = [1, 1, 1, 1]>(a, b) y = Add(a, c)
    }"""
    model = parse(graph, w=whole(32, 32, 3, 3).astype(E4M3), half=np.float32(0.5))
    assert_exact(model, [{"x": whole(2, 32, 5, 6)}], "cuda", precision="fp16")


@pytest.mark.parametrize("kind", NETWORKS)
def test_cuda_gives_the_same_codes_where_triton_refuses_a_kernel(kind, monkeypatch):
    skip_unless_present("cuda")
    builder = "lockstep.compiler.codegen.cuda._build_on_tensor_cores"
    monkeypatch.setattr(builder, generic.build_contraction)
    n = NETWORKS[kind]()
    weights = n.node("DequantizeLinear", n.constant(whole(24, 16, 3, 3).astype(CODES[kind])), "one")
    n.constants["one"] = np.float32(1)
    y = n.node("Conv<pads = [1, 1, 1, 1]>", n.rounded("x", -1, zero=77), weights)
    y = n.node("Add", n.rounded(y, -1, zero=100), n.constant(whole(24, 5, 7)))
    model = n.model("[1, 16, 5, 7]", n.rounded(y, 0))
    assert_exact(model, [{"x": whole(1, 16, 5, 7)}], "cuda", precision="fp16")


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("after_a_product", [False, True])
def test_values_next_to_a_tie_get_the_codes_of_a_division(kind, after_a_product, place):
    n, x = NETWORKS[kind](np.uint8, odd_scales=True), "x"
    if after_a_product:
        x = n.node("Add", x, n.node("MatMul", n.node("Sign", x), n.constant(0 * whole(64, 64))))
    codes = n.rounded(x)
    scale = next(x for x in n.constants.values() if x.shape == () and x.dtype == np.float32)
    levels = np.arange(-140.0, 140) if kind == "int8" else np.arange(127, dtype=np.uint8).view(E4M3)
    ties = np.float32((np.float64(levels[1:]) + np.float64(levels[:-1])) / 2 * scale)
    near = (ties.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32)
    rare = [0, 1e-40, 3e5, 1e6, 1e30, np.inf]
    values = np.resize(np.float32([*rare, *near.ravel()]), (23, 64))
    model = n.model("[N, 64]", n.node("Transpose", codes), n.node("Abs", codes))
    feed = {"x": np.vstack([values, -values, np.full((1, 64), np.nan, np.float32)])}
    assert_exact(model, [feed], place)
    assert "multiply_by_inverse" in rules_of(compile_for(model))


def test_each_channels_e4m3_codes_are_found_whatever_their_peak():
    every_code = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float32)
    codes = np.tril(np.tile(every_code * (-1) ** np.arange(127), (127, 1)))
    weights = np.float32(codes) * np.float32(np.random.default_rng(0).uniform(1e-4, 1, (127, 1)))
    lattice = e4m3_lattice_of(weights)
    found = lattice.codes.astype(np.float64) * lattice.scales[:, None]
    np.testing.assert_allclose(found, weights, rtol=3e-7)
    weights[100, 90] *= np.float32(1.00001)
    assert e4m3_lattice_of(weights) is None
