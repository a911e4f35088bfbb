import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, run
from support.models import parse, random

from lockstep.errors import InvalidArgument


@pytest.mark.parametrize(
    ("node", "weights"),
    [
        ('Conv <strides = [2, 3], auto_pad = "SAME_UPPER", group = 2>', (6, 2, 3, 2)),
        ("Conv <dilations = [2, 1], pads = [2, 0, 1, 1], group = 4>", (8, 1, 2, 3)),
        ("ConvTranspose <strides = [2, 2]>", (4, 3, 2, 2)),
        ("ConvTranspose <strides = [8], pads = [4, 4]>", (4, 2, 16)),
        (
            "ConvTranspose <strides = [3, 4], dilations = [2, 2], output_padding = [2, 1]>",
            (4, 2, 4, 3),
        ),
        ("ConvTranspose <strides = [2, 1], pads = [1, 2, 0, 0], group = 4>", (4, 2, 3, 3)),
        (
            'ConvTranspose <strides = [2, 1, 2], auto_pad = "SAME_LOWER", group = 2>',
            (4, 1, 3, 2, 2),
        ),
    ],
)
def test_convolutions_take_any_size_in_one_variant(device, node, weights):
    rank = len(weights) - 2
    graph = f"(float[N, 4, {', '.join('DHW'[:rank])}] x) => (float y) {{ y = {node} (x, w) }}"
    feeds = [{"x": random(2, 4, *(5, 4, 3)[:rank])}, {"x": random(1, 4, *(1, 7, 2)[:rank])}]
    runner = assert_matches_onnxruntime(parse(graph, w=random(*weights)), feeds, device)
    assert runner.variants.built == 1


def test_conv_transpose_with_fed_weights_and_an_empty_batch(device):
    model = parse("""(float[N, 2, W] x, float[2, 3, 2] w, float[3] b) => (float y) {
        y = ConvTranspose <strides = [3], output_shape = [11]> (x, w, b)
    }""")
    feed = {"x": random(1, 2, 4), "w": random(2, 3, 2), "b": random(3)}
    runner = assert_matches_onnxruntime(model, feed, device)
    assert runner.run(feed | {"x": random(0, 2, 4)})[0].shape == (0, 3, 11)


def test_wrong_channels_are_named(device):
    model = parse("(float[1, C, 4] x) => (float y) { y = ConvTranspose(x, w) }", w=random(2, 3, 2))
    with pytest.raises(InvalidArgument, match=r"ConvTranspose.*\[1, 5, 4\].*\[2, 3, 2\]"):
        run(model, {"x": random(1, 5, 4)}, device)


@pytest.mark.parametrize("activation", ['"Relu"', '"Clip", activation_params = [-0.5, 1.0]'])
def test_fused_conv_adds_the_residual_before_the_activation(device, activation):
    graph = f"""(float[1, 2, H, W] x) => (float y) {{
        y = com.microsoft.FusedConv <pads = [1, 1, 1, 1], activation = {activation}> (x, w, b, x)
    }}"""
    model = parse(graph, domains={"com.microsoft": 1}, w=random(2, 2, 3, 3), b=random(2))
    assert_matches_onnxruntime(model, {"x": random(1, 2, 4, 5)}, device)


def test_col2im_takes_any_image_size(device):
    node = "Col2Im <strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 1]>"
    model = parse(
        f"(float[N, 12, L] x, int64[2] s) => (float y) {{ y = {node} (x, s, k) }}", k=[3, 2]
    )
    feeds = [
        {"x": random(2, 12, 8), "s": np.array([4, 5])},
        {"x": random(1, 12, 3), "s": np.array([7, 2])},
    ]
    assert assert_matches_onnxruntime(model, feeds, device).variants.built == 1


def test_deform_conv_with_whole_offsets_is_a_shifted_convolution(device):
    model = parse(
        """(float[1, 4, D, H, W] x, float[1, 24, A, B, C] offsets) => (float y, float plain) {
            y = DeformConv <group = 2, offset_group = 2> (x, w, offsets)
            plain = Conv <group = 2, pads = [0, 0, 0, 1, 1, 1]> (x, w)
        }""",
        w=random(6, 2, 2, 1, 2),
    )
    feed = {"x": random(1, 4, 3, 4, 5), "offsets": np.ones((1, 24, 2, 4, 4), np.float32)}
    y, plain = run(model, feed, device)
    assert_same(y, plain[:, :, 1:, 1:, 1:])


@pytest.mark.parametrize(
    ("geometry", "blocks"),
    [
        ("strides = [3, 4]", 3 * 3),
        ("strides = [2, 5], pads = [1, 2, 0, 1]", 5 * 3),
        ("strides = [2, 2], dilations = [2, 1]", 4 * 5),
    ],
)
def test_col2im_with_strides(device, geometry, blocks):
    graph = (
        f"(float[N, 24, {blocks}] x) => (float y) {{ y = Col2Im <{geometry}> (x, image, block) }}"
    )
    model = parse(graph, image=[11, 13], block=[3, 4])
    assert_matches_onnxruntime(model, {"x": random(2, 24, blocks)}, device)
