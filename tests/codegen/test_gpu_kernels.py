"""What the GPU's kernels do for speed: tiles, vectors, stored forms, and running side by side."""

import re

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import assert_same, open_model, relative_error, run, skip_unless_present
from support.models import parse, random, whole

from lockstep.compiler.codegen import cuda, toolchain
from lockstep.compiler.codegen.cuda.tensor_cores import contraction, tiles
from lockstep.compiler.schedule.formats import TF32_PAIR
from lockstep.program.target import PRECISIONS

TILES = len(tiles.TILES)
ERRORS = {"fp32": 1e-6, "tf32": 6e-4, "fp16": 1e-3, "bf16": 8e-3}
UNMERGED = ("sibling_matmuls",)


@pytest.fixture
def gpu():
    skip_unless_present("cuda")


def test_the_halves_of_a_weight_are_tf32_numbers_of_its_sign():
    weights = np.append(random(1000) * 10.0 ** np.arange(-25, 25, 0.05), [0, 1, -0.5]).astype("f")
    upper, lower = TF32_PAIR.pack(weights)
    assert not (np.stack([upper, lower]).view(np.int32) & 0x1FFF).any()
    assert (np.sign(upper) == np.sign(weights)).all() and (np.sign(lower) == np.sign(weights)).all()
    np.testing.assert_allclose(upper.astype(float) + lower, weights, rtol=2.0**-22)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("shape", "weights", "product"),
    [
        ((333, 1096), (1096, 264), "MatMul"),
        ((336, 1096), (1096, 320), "MatMul"),
        ((1, 1096), (1096, 2200), "MatMul"),
        ((1100, 40), (40, 8300), "MatMul"),
        ((2, 72, 11, 13), (264, 72, 3, 3), "Conv<pads = [1, 1, 1, 1]>"),
        # Just past one large tile, and short enough for a check of races.
        ((130, 520), (520, 136), "MatMul"),
        ((1, 40, 12, 11), (136, 40, 3, 3), "Conv<pads = [1, 1, 1, 1]>"),
    ],
)
def test_cuda_gives_exact_sums_with_every_tile(gpu, precision, shape, weights, product):
    feed = {"x": whole(*shape)}
    model = parse(
        f"(float{list(shape)} x) => (float y) {{ y = {product}(x, w) }}", w=whole(*weights)
    )
    (sums,) = run(model, feed, "cpu", disabled=("winograd",))
    feed["z"] = whole(*sums.shape, seed=1)
    layers = [f"p{i} = {product}(inside, w) y{i} = Add(p{i}, z)" for i in range(TILES)]
    outputs = ", ".join(f"float y{i}" for i in range(TILES))
    graph = f"""(float{list(shape)} x, float{list(sums.shape)} z) => ({outputs}) {{
        inside = Neg(x) {" ".join(layers)}
    }}"""
    settings = {"tile_ranks": (0, *range(TILES)), "disabled": UNMERGED}
    runner = open_model(parse(graph, w=whole(*weights)), "cuda", precision=precision, **settings)
    assert not runner.variants.recent[0].program.warnings
    for _ in range(2):
        assert_same(runner.run(feed), [feed["z"] - sums] * TILES, rtol=0, atol=1e-30)


def test_a_slice_that_divides_the_result_is_masked_if_its_tile_does_not(monkeypatch):
    monkeypatch.setattr(toolchain, "compile_cubins", lambda *_: [])
    model = parse("(float[336, 2048] x) => (float y) { y = MatMul(x, w) }", w=random(2048, 320))
    for rank in range(TILES):
        sources = compile_for(model, gpu_target(90), precision="fp16", tile_ranks=(rank,)).sources
        (text,) = [source.text for source in sources.values() if source.language == "triton"]
        rows, columns = map(int, re.search(r"tl.zeros\(\((\d+), (\d+)", text).groups())
        masks = re.findall(r"tl.store\(tl.broadcast_to.*mask=(\w+)", text)
        assert masks
        for mask in masks:
            tests = re.search(f"{mask} = (.*)|$", text)[1] or ""
            assert tests.count("exists") == (336 % rows > 0) + (320 % columns > 0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_cuda_long_sums_do_not_shrink(gpu, precision):
    """Cutting bits off, in an operand or in a sum, would make every result too small."""
    w = abs(random(4096, 64))
    model = parse("(float[N, 4096] x) => (float y) { a = Abs(x) y = MatMul(a, w) }", w=w)
    runner = open_model(model, "cuda", precision=precision)
    for rows in (3, 200, 9000):
        x = random(rows, 4096)
        ratios = runner.run({"x": x})[0] / (abs(x).astype(float) @ w)
        assert abs(ratios.mean() - 1) < ERRORS[precision] / 2


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_cuda_constant_weights_keep_infinities_and_nan(gpu, precision):
    x, w = random(70, 64), random(64, 48)
    w[:, 0], w[:, 1], w[:, 2] = 1, 0, -0.5
    x[0, 3], x[1, 5], x[2, 7], x[3, :2] = np.inf, -np.inf, np.nan, [np.inf, -np.inf]
    x[4:5].view(np.int32)[0, 0] = -1
    model = parse("(float[N, 64] x) => (float y) { a = Neg(x) y = MatMul(a, w) }", w=w)
    expected = run(model, {"x": x}, "reference")
    assert_same(
        run(model, {"x": x}, "cuda", precision=precision), expected, 0, 40 * ERRORS[precision]
    )


def test_cuda_split_weights_leave_nothing_where_products_cancel(gpu):
    x, w = np.zeros((70, 64), np.float32), np.zeros((64, 48), np.float32)
    x[:, :2], w[0], w[1] = [2, -1], 1, 2
    model = parse("(float[N, 64] x) => (float y) { a = Neg(x) y = MatMul(a, w) }", w=w)
    assert not run(model, {"x": x}, "cuda")[0].any()


@pytest.mark.parametrize("spread", [0.1, 1], ids=["even", "with weights below float16's range"])
def test_cuda_float16_attention_keeps_infinite_values(gpu, spread):
    graph = """(float16[40, 32] q, float16[32, 70] k, float16[70, 24] v) => (float16 y) {
        scores = MatMul(q, k) weights = Softmax(scores) y = MatMul(weights, v)
    }"""
    feed = {"q": spread * random(40, 32), "k": random(32, 70, seed=1), "v": random(70, 24, seed=2)}
    feed["v"][[3, 69, 9], [0, 1, 2]] = np.inf, -np.inf, np.nan
    feed = {name: x.astype(np.float16) for name, x in feed.items()}
    (expected,) = run(parse(graph), feed, "cpu")
    assert np.isinf(expected[:, :2]).all() and np.isnan(expected[:, 2]).all()
    assert_same(run(parse(graph), feed, "cuda"), [expected], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("weights", ["plain", "cleared"])
def test_cuda_unfused_float16_attention_keeps_its_weights_in_float32(gpu, weights):
    graph = f"""(float16[2, N, 32] q, float16[2, 32, 70] k, float16[2, 70, 24] v, float16[70] mask)
        => (float16 y) {{
        products = MatMul(q, k) scores = Add(products, mask) plain = Softmax(scores)
        is_nan = IsNaN(plain) cleared = Where(is_nan, zero, plain) y = MatMul({weights}, v)
    }}"""
    feed = {"q": random(2, 9, 32), "k": random(2, 32, 70, seed=1), "v": random(2, 70, 24, seed=2)}
    feed["v"][:, 3, 0], feed["mask"] = np.inf, random(70, seed=3)
    model = parse(graph, zero=np.float16(0))
    feed = {name: x.astype(np.float16) for name, x in feed.items()}
    (expected,) = run(model, feed, "cpu")
    assert np.isinf(expected[..., 0]).all()
    assert_same(run(model, feed, "cuda-generic"), [expected], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_cuda_attention_gives_no_weight_to_keys_past_the_end(gpu, precision):
    """They would score 0, which is far above every real key here."""
    graph = """(float[B, 60, 32] q, float[B, 32, N] k, float[B, N, 32] v, float[B, 1, N] bias)
        => (float y) {
        a = Neg(q) b = Neg(k) c = Neg(v) products = MatMul(a, b) scaled = Mul(products, eighth)
        scores = Add(scaled, bias) weights = Softmax(scores) y = MatMul(weights, c)
    }"""
    model = parse(graph, eighth=np.float32(0.125))
    runner = open_model(model, "cuda", precision=precision)
    for batch, keys in [(1, 129), (100, 63), (100, 128), (100, 129)]:
        feed = {
            "q": whole(batch, 60, 32),
            "k": whole(batch, 32, keys, seed=1),
            "v": whole(batch, keys, 32, seed=2),
            "bias": whole(batch, 1, keys, seed=3) - 30,
        }
        (expected,) = run(model, feed, "reference")
        assert relative_error(runner.run(feed)[0], expected) < ERRORS[precision]


def test_cuda_split_weights_keep_the_whole_range(gpu):
    scales = (10.0 ** np.linspace(-24, 24, 64)).astype("f")
    x, w = random(50, 64) * scales, random(64, 32) / scales[:, None]
    model = parse("(float[N, 64] x) => (float y) { y = MatMul(x, w) }", w=w)
    assert relative_error(run(model, {"x": x}, "cuda")[0], x.astype(float) @ w) < 1e-6
    x = np.zeros_like(x)
    x[:, -1] = np.finfo("f").max
    assert relative_error(run(model, {"x": x}, "cuda")[0], x.astype(float) @ w) < 1e-6


def test_cuda_fed_operands_keep_the_largest_and_infinite_values(gpu):
    a, b = random(50, 64) / 1000, random(64, 32, seed=1) / 1000
    a[3, 5], b[7, 9], a[8, 2] = np.finfo("f").max, np.finfo("f").min, np.inf
    model = parse("(float[N, 64] a, float[64, 32] b) => (float y) { y = MatMul(a, b) }")
    (y,), expected = run(model, {"a": a, "b": b}, "cuda"), a.astype(float) @ b
    bound = 1e-6 * (abs(a).astype(float) @ abs(b))
    np.testing.assert_array_equal(y[8], expected[8])
    finite = np.arange(50) != 8
    assert (abs(y[finite] - expected[finite]) <= bound[finite]).all()


def test_cuda_tf32_rounds_nothing_but_products(gpu):
    graph = """(float[N, 32] x) => (float y, float same) {
        a = Softmax(x) y = MatMul(a, w) same = Pad(a, pads)
    }"""
    model, feed = parse(graph, w=random(32, 32), pads=[0, 1, 0, 2]), {"x": random(9, 32)}
    assert_same(run(model, feed, "cuda", precision="tf32")[1], run(model, feed, "cuda")[1], 0, 0)


@pytest.mark.parametrize(
    "nodes",
    ["y = Sigmoid(x)", "y = Gelu(x)", "e = Erf(x) y = Add(e, one)", "t = Tanh(x) y = Add(one, t)"],
)
def test_cuda_rough_activations_are_close(gpu, nodes):
    x = np.append(np.linspace(-12, 12, 9995), [np.inf, -np.inf, np.nan, 3e38, -3e38]).astype("f")
    model = parse(f"(float[N] x) => (float y) {{ {nodes} }}", one=np.float32(1))
    expected = run(model, {"x": x}, "reference")
    assert_same(run(model, {"x": x}, "cuda", precision="fp16"), expected, 1e-6, 2e-6)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 2)])
def test_cuda_depthwise_and_pooled_blocks_of_any_size(gpu, precision, size, stride):
    graph = f"""(float[N, 16, H, W] x) => (float y, float means) {{
        wide = Conv(x, expand)
        mixed = Conv<group = 48, pads = {[size // 2] * 4}, strides = {[stride] * 2}>(wide, w)
        means = GlobalAveragePool(mixed)
        scaled = Mul(mixed, means)
        joined = Concat<axis = 1>(scaled, mixed)
        y = Conv(joined, project)
    }}"""
    weights = {"expand": random(48, 16, 1, 1), "w": random(48, 1, size, size)}
    model = parse(graph, project=random(8, 96, 1, 1) / 99, **weights)
    runner = open_model(model, "cuda", precision=precision)
    for shape in [(1, 1, 1), (2, 9, 7), (1, 70, 61), (5, 131, 150), (3000, 9, 3), (0, 4, 4)]:
        feed = {"x": random(shape[0], 16, *shape[1:]) + 1}
        for actual, expected in zip(runner.run(feed), run(model, feed, "cpu"), strict=True):
            assert relative_error(actual, expected) <= 2 * ERRORS[precision]


@pytest.mark.parametrize("width", [12, 100, 768, 1028, 4096, 8200, 40000])
def test_cuda_norms_of_fixed_widths(gpu, width):
    graph = (
        f"(float[N, {width}] x) => (float y) {{ n = LayerNormalization(x, g, b) y = Softmax(n) }}"
    )
    model, feed = parse(graph, g=random(width), b=random(width, seed=1)), {"x": random(7, width)}
    assert relative_error(run(model, feed, "cuda")[0], run(model, feed, "reference")[0]) < 1e-6


def test_cuda_reads_a_stacked_value_at_any_alignment(gpu):
    model = parse(
        """(float[6] x, int64 trips) => (float last, float stack, float heads) {
            last, stack, heads = Loop(trips, , x) <body = each(int64 i, bool go, float[6] old)
                => (bool still, float[6] new, float[6] row, float[4] head) {
                still = Identity(go)
                row = Softmax(old)
                front = Slice(row, zero, four)
                head = Exp(front)
                new = Add(old, row)
            }>
        }""",
        zero=[0],
        four=[4],
    )
    feed = {"x": random(6), "trips": np.array(5)}
    assert_same(run(model, feed, "cuda"), run(model, feed, "reference"))


BRANCHES = parse(
    """(float[A, 512] x, float[B, 512] z) => (float y, float u) {
    first = Softmax(z)
    sums = CumSum(first, one)
    [other] u = LogSoftmax(first)
    both = Concat<axis = 0>(sums, x)
    y = Softmax(both)
}""",
    one=1,
)


def test_only_kernels_that_share_no_result_run_at_once():
    (segment,) = compile_for(BRANCHES, gpu_target(90)).program.body.steps
    assert [x.follows for x in {x.kernel: x for x in segment.launches}.values()] == [0, 0, 1, 0]
    for capability, settings in ((80, {}), (90, {"disabled": ("overlap",)})):
        (segment,) = compile_for(BRANCHES, gpu_target(capability), **settings).program.body.steps
        assert not any(launch.follows for launch in segment.launches)


def test_cuda_a_follower_waits_when_its_leader_is_empty(gpu):
    graph = """(float[A, 64] x, float[1, B] z) => (float u, float y) {
        slow = CumProd(z, one)
        last = ReduceMax(slow)
        u = Mul(x, last)
        y = Neg(slow)
    }"""
    # One thread takes a whole row of products.
    runner = open_model(parse(graph, opset=26, one=1), "cuda")
    for turn, rows in enumerate([0, 0, 0, 5, 5, 5]):
        z = np.ones((1, 100_000), np.float32)
        z[0, 0] = turn + 1
        u, y = runner.run({"x": np.ones((rows, 64), np.float32), "z": z})
        assert (y == -z[0, 0]).all() and (u == z[0, 0]).all()


def test_cuda_sizes_beyond_32_bits_take_the_plain_kernel(gpu, monkeypatch):
    monkeypatch.setattr(contraction, "MOST_32_BIT_ITEMS", 500)
    cuda._build.cache_clear()
    w = whole(40, 24)
    runner = open_model(parse("(float[N, 40] x) => (float y) { y = MatMul(x, w) }", w=w), "cuda")
    cuda._build.cache_clear()
    for x in (whole(250, 40), whole(251, 40)):
        assert_same(runner.run({"x": x}), [x @ w], 0, 1e-30)
