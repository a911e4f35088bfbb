"""Every kind of kernel, on every target that this machine can run, against the reference."""

import numpy as np
import pytest
from support import networks
from support.compiling import compile_for, kinds
from support.engines import (
    assert_same,
    open_model,
    relative_error,
    run,
    skip_unless_present,
    vector_widths,
)
from support.models import parse, random

import lockstep
from lockstep.runtime.processor import TARGET_VARIABLE, host_target


@pytest.fixture(params=[*vector_widths(), "cuda", "cuda-generic"])
def target(request, monkeypatch):
    skip_unless_present(request.param)
    if request.param.startswith("cuda"):
        return request.param
    monkeypatch.setenv(TARGET_VARIABLE, request.param)
    return "cpu"


def check(model, feeds, device, error=1e-5, **settings):
    """All feeds go through one variant."""
    runner, reference = open_model(model, device, **settings), open_model(model, "reference")
    for feed in feeds:
        for actual, expected in zip(runner.run(feed), reference.run(feed), strict=True):
            assert actual.dtype == expected.dtype
            assert relative_error(actual, expected) <= error
    assert runner.variants.built == 1


RESNET_FEEDS = [(1, 64, 64), (3, 37, 91), (0, 32, 32), (1, 1, 1), (9, 190, 160)]
BERT_FEEDS = [(1, 128), (3, 37), (1, 1), (2, 16), (2, 17), (0, 5), (24, 200)]


def test_resnet(target):
    check(networks.resnet(), [networks.resnet_feed(*x) for x in RESNET_FEEDS], target)


def test_bert_layer(target):
    check(networks.bert_layer(), [networks.bert_feed(*x) for x in BERT_FEEDS], target)


@pytest.mark.parametrize("device", ["cuda", "cuda-generic"])
@pytest.mark.parametrize(("precision", "error"), [("tf32", 2e-3), ("fp16", 2e-3), ("bf16", 16e-3)])
def test_narrow_precisions(device, precision, error):
    skip_unless_present(device)
    feeds = [networks.resnet_feed(*x) for x in RESNET_FEEDS]
    check(networks.resnet(), feeds, device, error, precision=precision)
    feeds = [networks.bert_feed(*x) for x in BERT_FEEDS]
    check(networks.bert_layer(), feeds, device, error, precision=precision)


@pytest.mark.parametrize("head", [1, 5, 24, 80])
def test_attention_with_odd_heads_and_other_lengths(target, head):
    graph = f"""(float[B, 2, M, {head}] q, float[B, 1, {head}, N] k, float[B, 1, N, 40] v,
                 float[M, N] bias) => (float y) {{
        products = MatMul(q, k)
        scores = Add(products, bias)
        weights = Softmax(scores)
        y = MatMul(weights, v)
    }}"""
    feeds = []
    for batch, queries, keys in [(1, 1, 70), (2, 33, 3), (1, 4, 0), (3, 70, 131)]:
        bias = random(queries, keys)
        bias[:, : keys * 2 // 3] = -np.inf
        k, v = random(batch, 1, head, keys) / 4, random(batch, 1, keys, 40)
        feeds.append({"q": random(batch, 2, queries, head), "k": k, "v": v, "bias": bias})
    check(parse(graph), feeds, target)


def test_attention_that_clears_the_weights_of_masked_queries(target):
    model = parse(
        """(float[2, M, 8] q, float[2, 8, N] k, float[2, N, 8] v, float[M, N] bias) => (float y) {
            products = MatMul(q, k)
            scores = Add(products, bias)
            weights = Softmax(scores)
            spoiled = IsNaN(weights)
            cleared = Where(spoiled, zero, weights)
            y = MatMul(cleared, v)
        }""",
        zero=np.float32(0),
    )
    assert kinds(compile_for(model)) == ["map", "attention"]
    feed = {
        "q": random(2, 21, 8),
        "k": random(2, 8, 5),
        "v": random(2, 5, 8),
        "bias": random(21, 5),
    }
    feed["bias"][3], feed["bias"][9, 2], feed["bias"][20, 0] = -np.inf, np.inf, np.nan
    feed["v"][1, 4, 6] = np.inf
    (y,) = run(model, feed, target)
    assert not y[0, [3, 9, 20]].any()
    assert_same([y], run(model, feed, "reference"), atol=1e-5)


def test_float16_operands_are_rounded_alike_on_every_device(target):
    graph = """(float16[M, 32] a, float16[32, N] b) => (float16 y) {
        left = Tanh(a)
        right = Tanh(b)
        y = MatMul(left, right)
    }"""
    feed = {"a": random(40, 32, dtype=np.float16), "b": random(32, 48, dtype=np.float16)}
    check(parse(graph), [feed], target, 5e-5)


@pytest.mark.parametrize("dtype", ["float", "double", "int32", "int64", "float16"])
def test_matmul_of_fed_operands(target, dtype):
    model = parse(f"({dtype}[B, M, K] a, {dtype}[B, K, N] b) => ({dtype} y) {{ y = MatMul(a, b) }}")
    numpy = {"float": "float32", "double": "float64"}.get(dtype, dtype)
    sizes = [(1, 1, 1, 1), (2, 7, 33, 65), (1, 300, 17, 5), (2, 3, 0, 4), (1, 9, 130, 200)]
    feeds = [
        {"a": (4 * random(b, m, k)).astype(numpy), "b": (4 * random(b, k, n, seed=1)).astype(numpy)}
        for b, m, k, n in sizes
    ]
    check(model, feeds, target, {"float": 1e-5, "float16": 1e-4}.get(dtype, 1e-14))


@pytest.mark.parametrize(
    ("attributes", "filters"),
    [
        ("pads = [2, 0, 1, 3], dilations = [2, 1], strides = [1, 3]", (21, 12, 3, 2)),
        ("group = 2, pads = [1, 1, 1, 1]", (20, 6, 3, 3)),
        ("group = 12, pads = [2, 2, 2, 2], strides = [2, 1]", (24, 1, 5, 5)),
        ("strides = [1, 1]", (1, 12, 1, 1)),
    ],
)
def test_convolution(target, attributes, filters):
    graph = f"(float[N, 12, H, W] x) => (float y) {{ c = Conv<{attributes}>(x, w) y = Tanh(c) }}"
    feeds = [{"x": random(n, 12, h, w)} for n, h, w in [(1, 5, 5), (2, 19, 34)]]
    check(parse(graph, w=networks.weights(*filters)), feeds, target)


@pytest.mark.parametrize(("channels", "filters", "pad"), [(16, 24, 1), (48, 64, 0), (272, 256, 1)])
def test_wide_3x3_convolution_with_a_residual_and_infinities(target, channels, filters, pad):
    graph = f"""(float[N, {channels}, H, W] x, float[N, {filters}, P, Q] r) => (float y) {{
        c = Conv<pads = {[pad] * 4}>(x, w)
        y = Add(c, r)
    }}"""
    model, shrink = parse(graph, w=networks.weights(filters, channels, 3, 3)), 2 - 2 * pad
    feeds = [
        {"x": random(n, channels, h, w), "r": random(n, filters, h - shrink, w - shrink)}
        for n, h, w in [(1, 3, 3), (2, 7, 7), (3, 18, 21)]
    ]
    check(model, feeds, target)
    feeds[1]["x"][0, 5, 2, 3], feeds[1]["x"][1, 0, 6, 0] = np.inf, np.nan
    assert_same(run(model, feeds[1], target), run(model, feeds[1], "reference"), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "weights", "product"),
    [
        ((5, 128), (128, 1), "MatMul"),
        ((1, 128), (128, 1), "MatMul"),
        ((3, 70, 2048), (2048,), "MatMul"),
        ((2, 16, 4, 90), (1, 16, 1, 1), "Conv"),
        ((2, 32, 40), (1, 32, 7), "Conv"),
        ((1, 64, 6, 7), (2, 32, 3, 3), "Conv<group = 2>"),
    ],
)
def test_a_product_with_one_column(target, shape, weights, product):
    graph = f"(float{list(shape)} x) => (float y) {{ y = {product}(x, w) }}"
    check(parse(graph, w=random(*weights, seed=1)), [{"x": random(*shape)}], target)


@pytest.mark.parametrize(
    ("window", "dilations", "strides"),
    [
        ((2,), (1,), (1,)),
        ((3,), (1,), (1,)),
        ((4,), (2,), (1,)),
        ((7,), (3,), (1,)),
        ((11,), (5,), (1,)),
        ((16,), (1,), (1,)),
        ((1, 7), (1, 1), (2, 1)),
        ((5, 1), (1, 1), (1, 1)),
        ((2, 2), (1, 1), (1, 1)),
        ((5, 3), (1, 1), (1, 1)),
        ((3, 4), (2, 3), (1, 1)),
        ((3, 1, 3), (1, 1, 1), (1, 1, 1)),
    ],
)
def test_wide_convolution_with_any_window(target, window, dilations, strides):
    spans = [(size - 1) * gap for size, gap in zip(window, dilations, strict=True)]
    pads = spans + [0] * len(window) if len(window) == 1 else [0] * 2 * len(window)
    graph = f"""(float[N, 32, {", ".join("DHW"[: len(window)])}] x) => (float y) {{
        c = Conv<pads = {pads}, dilations = {list(dilations)}, strides = {list(strides)}>(x, w)
        s = Sigmoid(c)
        y = Mul(c, s)
    }}"""
    model = parse(graph, w=networks.weights(36, 32, *window))
    lengths = {1: (1, 23, 24, 131, 700), 2: (1, 9, 31), 3: (1, 6)}[len(window)]
    feeds = [{"x": random(2, 32, *[span + n for span in spans])} for n in lengths]
    check(model, feeds, target, error=3e-6)
    feeds[-1]["x"][0, 5].flat[40], feeds[-1]["x"][1, 0].flat[-1] = np.inf, np.nan
    assert_same(run(model, feeds[-1], target), run(model, feeds[-1], "reference"), atol=1e-4)
    if target == "cpu":
        applied = compile_for(model, host_target()).ledger.applied
        assert "winograd" in [decision.rule for decision in applied]


@pytest.mark.parametrize("channels", [128, 192, 768])
@pytest.mark.parametrize("window", [3, 5, 7])
def test_winograds_method_keeps_a_deep_1d_convolution_within_a_millionth(channels, window):
    graph = f"(float[1, {channels}, T] x) => (float y) {{ y = Conv(x, w) }}"
    model = parse(graph, w=random(64, channels, window))
    check(model, [{"x": np.maximum(random(1, channels, 200, seed=1), 0)}], "cpu", 1e-6)


def test_wide_convolution_of_an_image_that_is_one_pixel_repeated(target):
    graph = """(float[2, 32, 1, 1] x) => (float y) {
        image = Expand(x, shape)
        y = Conv(image, w)
    }"""
    model = parse(graph, w=networks.weights(16, 32, 3, 3), shape=np.int64([2, 32, 9, 11]))
    check(model, [{"x": random(2, 32, 1, 1)}], target)


def test_wide_3x3_convolution_of_an_image_with_computed_extents(target):
    graph = """(float[N, 32, H, W] x) => (float y) {
        larger = Resize(x, "", scales)
        y = Conv<pads = [1, 1, 1, 1]>(larger, w)
    }"""
    model = parse(graph, w=networks.weights(24, 32, 3, 3), scales=np.float32([1, 1, 8, 8]))
    check(model, [{"x": random(2, 32, 2, 3)}], target)


@pytest.mark.parametrize(
    ("channels", "operator"),
    [
        (24, "Conv<group = 24, pads = [1, 1, 1, 1]>(x, small)"),
        (19, "Conv<group = 19, pads = [2, 0, 1, 3], strides = [1, 2]>(x, large)"),
        (5, "Conv<group = 5, pads = [2, 2, 2, 2], dilations = [1, 2]>(x, small)"),
        (19, "MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(x)"),
        (32, "AveragePool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>(x)"),
    ],
)
def test_windows_over_channels_last(target, channels, operator):
    graph = f"""(float[N, H, W, {channels}] image) => (float y) {{
        x = Transpose<perm = [0, 3, 1, 2]>(image)
        folded = {operator}
        bent = Tanh(folded)
        y = Transpose<perm = [0, 2, 3, 1]>(bent)
    }}"""
    small, large = networks.weights(channels, 1, 3, 3), networks.weights(channels, 1, 3, 5)
    small[1, 0, 0, 0] = np.inf
    model = parse(graph, small=small, large=large)
    runner, reference = open_model(model, target), open_model(model, "reference")
    for shape in [(1, 3, 3), (2, 5, 8), (1, 4, 9), (3, 9, 35)]:
        feed = {"image": random(*shape, channels) - 1}
        feed["image"][0, 1, 2, 0] = np.nan
        assert_same(runner.run(feed), reference.run(feed), atol=1e-5)


def test_copies_that_join_interleave_and_transpose(target):
    graph = """(float[M, 5] a, float[M, 16] b, float[3, N] planes, float[M, N] c)
               => (float joined, float pixels, float turned) {
        wide = Concat<axis = 1>(a, b, a)
        joined = Pad(wide, pads)
        pixels = Transpose(planes)
        turned = Transpose(c)
    }"""
    feeds = [
        {"a": random(m, 5), "b": random(m, 16), "planes": random(3, n), "c": random(m, n)}
        for m, n in [(1, 1), (7, 16), (300, 2100)]
    ]
    check(parse(graph, pads=[1, 2, 0, 3]), feeds, target, 0)


@pytest.mark.parametrize("filters", [3, 8, 24, 32])
def test_transposed_convolution_interleaves_its_phases(target, filters):
    graph = """(float[N, 8, H, W] x) => (float y) {
        spread = ConvTranspose<strides = [2, 2]>(x, w)
        bent = Tanh(spread)
        y = Transpose<perm = [0, 2, 3, 1]>(bent)
    }"""
    model = parse(graph, w=networks.weights(8, filters, 2, 2))
    check(model, [{"x": random(2, 8, 5, 7)}], target)


def test_products_keep_subnormal_operands_down_to_the_last_place_of_tf32(target):
    a = np.geomspace(1e-40, 1e-30, 4 * 32, dtype=np.float32).reshape(4, 32)
    model = parse("(float[M, 32] a) => (float y) { y = MatMul(a, w) }", w=np.eye(32, dtype="f"))
    np.testing.assert_allclose(run(model, {"a": a}, target)[0], a, rtol=1e-6, atol=2.0**-135)


def test_products_keep_infinities_and_nan(target):
    a = np.ones((4, 32), np.float32)
    a[0, 3], a[1, 5], a[2, 7] = np.inf, -np.inf, np.nan
    w = np.ones((32, 16), np.float32)
    w[3, 1], w[9, 2] = 0, np.inf
    model, feed = parse("(float[M, 32] a) => (float y) { y = MatMul(a, w) }", w=w), {"a": a}
    assert_same(run(model, feed, target), run(model, feed, "reference"))


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[2, 1, 9, 9] a, float[8, 1, 5, 5] b", "y = Conv(a, b)"),
        ("float[3, 20] a, float[1, 8] b", "rows = Expand(b, shape)  y = MatMul(a, rows)"),
        (
            "float[3, 1] a, float[1, 8] b",
            "s = MatMul(a, one)  weights = Softmax(s)  y = MatMul(weights, b)",
        ),
    ],
)
def test_an_operand_that_does_not_move_along_the_sum_counts_once(target, inputs, nodes):
    model = parse(f"({inputs}) => (float y) {{ {nodes} }}", shape=[20, 8], one=random(1, 1))
    shapes = {
        x.name: [n.dim_value for n in x.type.tensor_type.shape.dim] for x in model.graph.input
    }
    feed = {name: abs(random(*shape)) + 1 for name, shape in shapes.items()}
    feed["b"].flat[0] = np.inf
    assert_same(run(model, feed, target), run(model, feed, "reference"))


def test_a_window_sees_no_infinity_beside_it(target):
    x = random(1, 3, 12, 12)
    x[0, 1, 6, 6] = np.inf
    graph = "(float[N, 3, H, W] x) => (float y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"
    model = parse(graph, w=networks.weights(16, 3, 3, 3))
    assert_same(run(model, {"x": x}, target), run(model, {"x": x}, "reference"))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_and_sums_along_each_axis(target, axis):
    graph = f"""(float[A, B, C] x) => (float y, float z) {{
        y = Softmax<axis = {axis}>(x)
        z = ReduceSum(x, axes)
    }}"""
    shapes = [(1, 1, 1), (3, 9, 33), (300, 2, 5), (2, 700, 40), (2, 3, 5000)]
    check(parse(graph, axes=[axis]), [{"x": random(*shape)} for shape in shapes], target)


def test_a_fold_inside_a_fold_over_the_same_elements(target):
    model = parse("(float[A, B, C] x) => (float y) { y = ReduceLogSumExp(x, axes) }", axes=[0, 2])
    check(model, [{"x": random(*shape)} for shape in [(2, 3, 19), (40, 2, 50)]], target)


def test_the_extreme_of_a_whole_tensor(target):
    model = parse("(float[A, B, C] x) => (float y) { y = ReduceMin(x) }")
    runner = open_model(model, target)
    for x in [random(*shape) for shape in [(1, 1, 1), (3, 70, 19), (2, 0, 4), (2, 4, 0)]]:
        assert runner.run({"x": x})[0].item() == x.min(initial=np.inf)


def test_a_long_sum_stays_accurate(target):
    model = parse("(float[N] x) => (float y) { y = ReduceSum(x) }")
    check(model, [{"x": np.full(5_000_000, 0.1, np.float32)}], target, 1e-6)


def test_every_scalar_operation_in_an_epilogue(target):
    graph = """(float[M, 32] a, int64[M] rows, int8[M, 16] small, bool[16] flags) => (float y) {
        product = MatMul(a, w)
        looked_up = Gather(table, rows)
        quotient = Div(small, divisors)
        widened = Cast<to = 1>(quotient)
        rounded = Round(looked_up)
        negated = Neg(rounded)
        chosen = Where(flags, negated, widened)
        sum = Add(product, chosen)
        size = Abs(sum)
        root = Sqrt(size)
        wave = Sin(sum)
        power = Pow(root, wave)
        y = Clip(power, low, high)
    }"""
    divisors = np.array([-1, 2, 1, 3] * 4, np.int8)
    constants = {"table": 3 * random(5, 16), "low": np.float32(0.5), "high": np.float32(2)}
    model = parse(graph, w=networks.weights(32, 16), divisors=divisors, **constants)
    feed = {"a": random(21, 32), "rows": np.arange(21) % 10 - 5, "flags": np.arange(16) % 3 == 0}
    feed["small"] = (np.arange(21 * 16).reshape(21, 16) - 128).astype(np.int8)
    check(model, [feed], target)

    runner = open_model(model, target)
    with pytest.raises(lockstep.InvalidArgument, match=r"Gather node .* index 5 is out of range"):
        runner.run(feed | {"rows": np.full(21, 5)})
    assert_same(runner.run(feed), run(model, feed, "reference"), 1e-3)


def test_runs_repeat_bit_for_bit_and_follow_new_data(target):
    """On the GPU, the second run of a shape is captured as a graph, and later ones replay it."""
    runner = open_model(networks.resnet(), target)
    small, other = networks.resnet_feed(1, 32, 32), {"x": random(1, 3, 32, 32, seed=1)}
    first, second = runner.run(small), runner.run(other)
    assert not np.array_equal(first, second)
    for feed in (small, small, networks.resnet_feed(4, 96, 96), small, small):
        runner.run(feed)
        np.testing.assert_array_equal(runner.run(other), second)
        np.testing.assert_array_equal(runner.run(small), first)
