"""Statically quantized graphs run on integers, and give the codes that their nodes spell out."""

import itertools

import numpy as np
import pytest
from emulation import amx
from support.compiling import compile_for, gpu_target, kinds
from support.engines import open_model, run, skip_unless_present
from support.models import parse

from lockstep.compiler.rewrite.quantized.lattices import lattice_of
from lockstep.compiler.schedule.kernels import ProductKernel
from lockstep.program.target import CPU_TARGETS
from lockstep.runtime.processor import TARGET_VARIABLE, runnable_targets


class Network:
    """Writes a QDQ graph. With scales that are powers of two, nothing but a code is rounded."""

    def __init__(self, dtype=np.int8, odd_scales=False):
        self.dtype, self.nodes, self.constants = dtype, [], {}
        self.rng, self.numbers = np.random.default_rng(0), itertools.count()
        self.odd_scales = odd_scales

    def constant(self, values):
        self.constants[name := f"c{next(self.numbers)}"] = values
        return name

    def node(self, kind, *inputs):
        self.nodes.append(f"{(name := f'v{next(self.numbers)}')} = {kind}({', '.join(inputs)})")
        return name

    def scale(self, exponents):
        factor = self.rng.uniform(0.8, 1.2, np.shape(exponents)) if self.odd_scales else 1
        return self.constant(np.float32(factor * 2.0 ** np.asarray(exponents)))

    def rounded(self, x, exponent=-4, zero=131):
        codes = self.scale(exponent), self.constant(self.dtype(zero + np.iinfo(self.dtype).min))
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *codes), *codes)

    def weights(self, *shape, axis=0, dtype=np.int8):
        limits, count = np.iinfo(dtype), shape[axis]
        codes = self.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)
        if dtype is np.int8:
            codes[self.rng.random(shape) < 0.85] //= 8  # As in trained weights, few are large.
        zeros = self.rng.integers(100, 150, count) * (dtype is np.uint8)
        parameters = self.scale(-9 - np.arange(count) % 2), self.constant(zeros.astype(dtype))
        return self.node(f"DequantizeLinear<axis={axis}>", self.constant(codes), *parameters)

    def conv(self, x, *shape, attributes="group=1", **weights):
        bias = self.constant(np.float32(self.rng.integers(-64, 64, shape[0]) / 64))
        return self.node(f"Conv<{attributes}>", x, self.weights(*shape, **weights), bias)

    def model(self, shape, *outputs):
        results = ", ".join(f"float {x}" for x in outputs)
        return parse(
            f"(float{shape} x) => ({results}) {{ {' '.join(self.nodes)} }}", **self.constants
        )


PADDED = "pads=[1, 1, 1, 1]"


def backbone(n):
    """A thin stem, a pool, a depthwise layer, a residual, a Concat and a classifier."""
    x = n.conv(n.rounded("x"), 16, 3, 3, 3, attributes=f"{PADDED}, strides=[1, 2]")
    x = n.rounded(n.node("Relu", x), zero=6)
    x = n.rounded(n.node(f"MaxPool<kernel_shape=[3, 3], {PADDED}>", x), zero=6)
    y = n.rounded(n.conv(x, 16, 1, 3, 3, attributes=f"{PADDED}, group=16"), zero=120)
    y = n.rounded(n.conv(y, 16, 16, 3, 3, attributes=PADDED), -3)
    y = n.rounded(n.node("Add", x, y), -3, zero=100)
    joined = n.rounded(n.node("Concat<axis=1>", x, y), -2, zero=90)
    features = n.rounded(n.conv(joined, 40, 32, 1, 1), -2)
    means = n.rounded(n.node("Flatten", n.node("GlobalAveragePool", features)), -2)
    logits = n.rounded(n.node("Gemm<transB=1>", means, n.weights(10, 40)), -1)
    return n.model("[N, 3, H, W]", features, logits)


def rare_layers(n):
    """Odd depths, groups, unsigned weights, a transposed convolution and an average."""
    x = n.rounded(n.conv(n.rounded("x"), 7, 3, 1, 1))
    x = n.rounded(n.conv(x, 16, 7, 3, 2, attributes="pads=[2, 0, 1, 3], dilations=[1, 2]"), -3)
    x = n.rounded(n.conv(x, 8, 8, 3, 3, attributes=f"{PADDED}, group=2", dtype=np.uint8), -2)
    x = n.rounded(n.node("ConvTranspose<strides=[2, 2]>", x, n.weights(8, 12, 2, 2, axis=1)), -3)
    means = n.node(f"AveragePool<kernel_shape=[2, 2], {PADDED}>", x)
    return n.model("[N, 3, H, W]", x, n.rounded(means, -3))


def images():
    rng = np.random.default_rng(1)
    shapes = (2, 3, 5, 57), (1, 3, 1, 2)
    return [{"x": np.float32(3 * rng.standard_normal(shape))} for shape in shapes]


def assert_exact(model, feeds, device, **settings):
    ours, reference = open_model(model, device, **settings), open_model(model, "reference")
    for feed in feeds:
        for actual, expected in zip(ours.run(feed), reference.run(feed), strict=True):
            np.testing.assert_array_equal(actual, expected)


def rules_of(compilation):
    return {x.rule for x in compilation.ledger.applied}


def products_of(compilation):
    kernels = [x.template.kernel for x in compilation.schedule.steps[0].kernels]
    return [x.product.name for x in kernels if isinstance(x, ProductKernel)]


@pytest.fixture(params=["cpu", "cuda", "cuda-generic"])
def compiled_device(request):
    skip_unless_present(request.param)
    return request.param


@pytest.mark.parametrize(("network", "dtype"), [(backbone, np.int8), (rare_layers, np.uint8)])
def test_networks_give_the_references_codes(network, dtype, compiled_device):
    assert_exact(network(Network(dtype)), images(), compiled_device)


def test_avx2_gives_the_references_codes(monkeypatch):
    if "avx2" not in runnable_targets():
        pytest.skip("this processor lacks AVX2")
    monkeypatch.setenv(TARGET_VARIABLE, "avx2")
    assert_exact(backbone(Network(np.uint8)), images(), "cpu")


@pytest.mark.parametrize(
    ("target", "depth", "product"),
    [("avx2", 24, "avx2-u8-i8"), ("avx2", 32, "avx2-i16-i16"), ("amx-emulated", 32, "amx-u8-i8")],
)
def test_short_lines_are_padded_with_the_zero_point(target, depth, product, monkeypatch):
    if "avx2" not in runnable_targets():
        pytest.skip("this processor lacks AVX2")
    if target == "amx-emulated":
        amx.install(monkeypatch)
    monkeypatch.setenv(TARGET_VARIABLE, target)
    n = Network()
    model = n.model(
        f"[1, {depth}, 3, 7]", n.conv(n.rounded("x"), 40, depth, 3, 3, attributes=PADDED)
    )
    assert products_of(compile_for(model)) == [product]
    assert_exact(model, [{"x": np.float32(9 * n.rng.standard_normal((1, depth, 3, 7)))}], "cpu")


@pytest.mark.parametrize("group", [1, 16])
def test_qlinear_conv_of_signed_codes_keeps_every_rounding(group, compiled_device):
    rng = np.random.default_rng(4)
    model = parse(
        f"""(int8[1, 16, 4, 30] x) => (int8 y) {{
            y = QLinearConv<group={group}, {PADDED}>(x, fine, low, w, each, zeros, coarse, high, b)
        }}""",
        fine=np.float32(0.013),
        low=np.int8(-77),
        w=rng.integers(-128, 128, (16, 16 // group, 3, 3), np.int8),
        each=np.float32(rng.uniform(0.002, 0.004, 16)),
        zeros=np.zeros(16, np.int8),
        coarse=np.float32(0.07),
        high=np.int8(9),
        b=rng.integers(-999, 999, 16, np.int32),
    )
    assert_exact(model, [{"x": rng.integers(-128, 128, (1, 16, 4, 30), np.int8)}], compiled_device)


@pytest.mark.parametrize("place", ["cuda", "cuda-generic"])
def test_cuda_gives_the_codes_of_the_cpu_at_any_scales(place):
    skip_unless_present(place)
    model, feed = backbone(Network(odd_scales=True)), images()[0]
    for actual, expected in zip(run(model, feed, place), run(model, feed, "cpu"), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_only_bytes_lie_between_layers():
    compilation = compile_for(backbone(Network(odd_scales=True)), CPU_TARGETS["avx512-vnni"])
    assert products_of(compilation) == ["vnni-u8-i8"] * 4
    (segment,) = compilation.schedule.steps
    assert {buffer.dtype.itemsize for members in segment.bins for buffer in members} == {1}
    named = {"integer_products", "integer_windows", "move_codes", "byte_tables", "requantize"}
    assert named < rules_of(compilation) and not compilation.ledger.warnings


@pytest.mark.parametrize(
    ("card", "product"), [(75, "generic-u8-i8"), (80, "u8-i8"), (100, "fp16"), (120, "u8-i8")]
)
def test_products_of_codes_reach_the_tensor_cores(card, product, monkeypatch):
    monkeypatch.setattr("lockstep.compiler.codegen.toolchain.compile_cubins", lambda *_: [])
    n = Network()
    x = n.rounded(n.conv(n.rounded("x"), 32, 32, 1, 1), zero=99)
    y = n.node("Add", x, n.rounded(n.conv(x, 32, 32, 1, 1)))
    compilation = compile_for(n.model("[N, 32, H, W]", n.rounded(y)), gpu_target(card))
    assert products_of(compilation) == [product] * 2
    # The residual reads what the second product does.
    assert kinds(compilation) == ["map", "conv", "conv"]


def activations(n):
    x = n.rounded("x")
    gated = n.rounded(n.node("Mul", x, n.rounded(n.node("HardSigmoid", x), -8, zero=0)))
    return x, n.rounded(n.node("LeakyRelu", gated), -5, zero=11)


def test_a_chain_from_one_byte_is_one_table(compiled_device):
    n = Network(odd_scales=True)
    model = n.model("[N]", activations(n)[1])
    values = np.float32([*np.linspace(-12, 12, 1500), np.nan, np.inf, -np.inf])
    assert_exact(model, [{"x": values}, {"x": values[:3]}], compiled_device)
    applied = [x.rule for x in compile_for(model).ledger.applied]
    assert applied.count("byte_tables") == 1


@pytest.mark.parametrize("odd_scales", [False, True])
def test_every_pair_of_codes_keeps_its_sum_and_its_product(odd_scales, compiled_device):
    n = Network(odd_scales=odd_scales)
    x, other = n.rounded("x"), n.rounded(n.node("Transpose", "x"), zero=126)
    outputs = n.rounded(n.node("Add", x, other), -3), n.rounded(n.node("Mul", x, other), -1)
    values = np.tile(np.linspace(-10, 10, 400, dtype=np.float32), (400, 1))
    assert_exact(n.model("[N, N]", *outputs), [{"x": values}], compiled_device)


def test_attention_scores_are_sums_of_codes(compiled_device):
    n = Network()
    x = n.rounded(n.node("MatMul", n.rounded("x"), n.weights(24, 32, axis=1)))
    keys = n.rounded(n.node("Transpose<perm=[0, 2, 1]>", x), zero=77)
    model = n.model("[B, T, 24]", n.rounded(n.node("MatMul", x, keys), 0))
    feed = {"x": np.float32(3 * n.rng.standard_normal((2, 19, 24)))}
    assert_exact(model, [feed], compiled_device)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_long_sums_of_extreme_codes_are_exact(precision, compiled_device):
    """They pass 2²⁴, and their pairs pass the 16 bits at which vpmaddubsw saturates."""
    rng = np.random.default_rng(2)
    w = np.int8(rng.integers(120, 128, (1100, 16)) * [1, -1, *[1] * 14])
    model = parse(
        "(uint8[M, 1100] x) => (int32 y) { y = MatMulInteger(x, w, zero) }", w=w, zero=np.uint8(3)
    )
    x = np.uint8(rng.integers(250, 256, (20, 1100)))
    (y,) = run(model, {"x": x}, compiled_device, precision=precision)
    np.testing.assert_array_equal(y, (x.astype(np.int64) - 3) @ w)


def test_weights_that_are_not_codes_stay_float():
    n = Network()
    weights = n.constant(np.float32(n.rng.standard_normal((24, 8))))
    compilation = compile_for(n.model("[M, 24]", n.node("MatMul", n.rounded("x"), weights)))
    assert products_of(compilation) == ["float32"] and "matmul" in kinds(compilation)
    (refusal,) = compilation.ledger.declined
    assert refusal.rule == "integer_products" and "not 8-bit codes" in refusal.reason


def test_each_channels_codes_are_found_whatever_their_range():
    rng = np.random.default_rng(3)
    peaks = np.array([[127], [127], [64], [255], [1], [0], [85]])
    codes = np.rint(rng.uniform(-1, 1, (7, 300)) * peaks)
    codes[:, -1:], codes[1, :40] = peaks, 0
    weights = np.float32(codes) * np.float32(rng.uniform(1e-4, 1, (7, 1)))
    lattice = lattice_of(weights)
    np.testing.assert_allclose(lattice.codes * lattice.scales[:, None], weights, rtol=3e-7)
    np.testing.assert_array_equal(lattice.codes, codes)
    weights[2, 200] *= np.float32(1.00001)
    assert lattice_of(weights) is None
