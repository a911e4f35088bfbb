"""Operators and attribute values that exporters write beside the usual ones."""

import io

import numpy as np
import onnx.version_converter
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run
from support.models import parse, random

from lockstep.errors import InvalidGraph, UnsupportedModel

MICROSOFT = {"com.microsoft": 1}


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_attention_adds_an_integer_mask(device, dtype):
    model = parse(
        f"(float[1, 2, 3, 4] q, {dtype}[3, M] m) => (float y) {{ y = Attention(q, q, q, m) }}",
        24,
    )
    q, mask = random(1, 2, 3, 4), np.array([[0, 2, 1], [5, 0, 0], [0, 0, 0]], dtype)
    runner = open_model(model, device)
    for keys in (3, 2):
        powers = np.exp(q @ q[:, :, :keys].swapaxes(2, 3) / 2 + mask[:, :keys])
        expected = np.float32(powers / powers.sum(-1, keepdims=True) @ q[:, :, :keys])
        assert_same(runner.run({"q": q, "m": mask[:, :keys]}), [expected])


@pytest.mark.parametrize("name", ["LayerNormalization", "RMSNormalization"])
def test_a_stash_type_of_zero(device, name):
    graph = f"(float[N, 6] x) => (float y) {{ y = {name}<stash_type=0>(x, scale) }}"
    assert_matches_onnxruntime(parse(graph, 23, scale=random(6)), {"x": random(3, 6)}, device)


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        '<mode="nearest", padding_mode="border", align_corners=1>',
        '<mode="bicubic", padding_mode="reflection">',
    ],
)
def test_grid_sample_before_it_was_standard(device, attributes):
    graph = f"""(float[1, 2, 5, 4] x, float[1, 3, 7, 2] grid) => (float y) {{
        y = com.microsoft.GridSample{attributes}(x, grid)
    }}"""
    feed = {"x": random(1, 2, 5, 4), "grid": random(1, 3, 7, 2)}
    assert_matches_onnxruntime(parse(graph, 13, MICROSOFT), feed, device)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_inverse(device, name, dtype):
    graph = f"({name}[A, B, N, N] x) => ({name} y) {{ y = com.microsoft.Inverse(x) }}"
    needs_pivots = np.array([[[[1e-20, 1, 0], [0, 0, 2], [1, 1, 1]]]], dtype)
    matrices = [random(2, 3, n, n, dtype=dtype) + 3 * np.eye(n, dtype=dtype) for n in (1, 9)]
    # Its rows are far from the order of their pivots.
    shuffled = matrices[-1][..., np.random.default_rng(0).permutation(9), :]
    feeds = [{"x": x} for x in (needs_pivots, shuffled, *matrices, needs_pivots[:0])]
    runner = assert_matches_onnxruntime(parse(graph, 18, MICROSOFT), feeds, device)
    assert not np.isfinite(runner.run({"x": np.ones((1, 1, 2, 2), dtype)})[0]).any()


def distances(metric, name="float"):
    graph = f"""({name}[N, K] x, {name}[M, K] z) => ({name} y) {{
        y = com.microsoft.CDist<metric="{metric}">(x, z)
    }}"""
    return parse(graph, 18, MICROSOFT)


@pytest.mark.parametrize(("metric", "name"), [("sqeuclidean", "float"), ("euclidean", "double")])
def test_pairwise_distances(device, metric, name):
    dtype = np.float32 if name == "float" else np.float64
    feed = {"x": random(5, 7, dtype=dtype), "z": random(19, 7, dtype=dtype)}
    runner = assert_matches_onnxruntime(distances(metric, name), feed, device)
    far = feed["x"] + 1e4
    assert not runner.run({"x": far, "z": far})[0].diagonal().any()


def test_an_unknown_metric_is_refused():
    with pytest.raises(InvalidGraph, match="cosine"):
        open_model(distances("cosine"), "reference")


@pytest.mark.parametrize(
    ("node", "opset"), [("Reshape<shape=[3, 2]>(x)", 4), ("Add<broadcast=1>(x, x)", 6)]
)
def test_an_opset_that_is_too_old_says_how_to_convert_it(node, opset):
    model = parse(f"(float[2, 3] x) => (float y) {{ y = {node} }}", opset)
    with pytest.raises(UnsupportedModel, match=f"opset {opset} is too old.*convert_version"):
        open_model(model, "reference")
    converted = onnx.version_converter.convert_version(model, 13)
    assert run(converted, {"x": random(2, 3)}, "reference")[0].size == 6


@pytest.mark.parametrize(("opset", "along"), [(6, (3, 1, 1)), (7, (3,))])
def test_the_slopes_of_an_old_prelu_belong_to_the_channels(device, opset, along):
    x, slopes = random(2, 3, 3, 3), random(3)
    model = parse("(float[2, 3, 3, 3] x) => (float y) { y = PRelu(x, s) }", opset, s=slopes)
    assert_same(run(model, {"x": x}, device), [np.where(x < 0, x * slopes.reshape(along), x)])


HUGE = 2**31 - 1


def test_a_normalizing_window_wider_than_the_channels(device):
    def model(size):
        graph = f"(float[1, C, 2, 2] x) => (float y) {{ y = LRN<size={size}, alpha={size}.0>(x) }}"
        return parse(graph)

    feeds = [{"x": random(1, channels, 2, 2)} for channels in (5, 50, 80)]
    assert_matches_onnxruntime(model(71), feeds, device)
    x = feeds[0]["x"]
    assert_same(run(model(HUGE), {"x": x}, device), [x * (1 + (x * x).sum(1)) ** -0.75])


def test_a_pooling_window_wider_than_the_image(device):
    def model(window):
        return parse(
            f"""(float[1, 2, W] x) => (float peak, int64 at, float mean) {{
                peak, at = MaxPool<{window}>(x)
                mean = AveragePool<{window}>(x)
            }}"""
        )

    feeds = [{"x": random(1, 2, width)} for width in (41, 90, 200)]
    window = "kernel_shape=[70], pads=[60, 50], strides=[3], dilations=[2]"
    assert_matches_onnxruntime(model(window), feeds, device)
    x = feeds[0]["x"]
    peak, _, mean = run(model(f'kernel_shape=[{HUGE}], auto_pad="SAME_UPPER"'), {"x": x}, device)
    for actual, expected in ((peak, x.max(-1)), (mean, x.mean(-1))):
        assert_same(actual, np.broadcast_to(expected[..., None], x.shape))


def test_an_image_of_16_bits_keeps_its_high_bytes():
    pillow, file = pytest.importorskip("PIL.Image"), io.BytesIO()
    pillow.fromarray(np.uint16([[0x00FF, 0x1234, 0xFFFF]])).save(file, "PNG")
    model = parse('(uint8[N] x) => (uint8 y) { y = ImageDecoder<pixel_format="Grayscale">(x) }')
    [pixels] = run(model, {"x": np.frombuffer(file.getvalue(), np.uint8)}, "cpu")
    assert pixels.ravel().tolist() == [0, 0x12, 0xFF]
