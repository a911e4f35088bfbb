"""onnxruntime's uint8-by-int8 kernels saturate on some processors, so weights keep to 7 bits."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from support.engines import assert_matches_onnxruntime, open_model, run
from support.models import parse, random

from lockstep.errors import InvalidArgument

MICROSOFT = {"com.microsoft": 1}


def codes(*shape, dtype=np.uint8, low=0, high=256):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return np.asarray(0.01 + abs(random(*shape)) / 50, np.float32)


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_ties_round_to_even_before_the_zero_point_is_added(device):
    model = parse(
        "(float[N] x) => (int8 y) { y = QuantizeLinear(x, scale, zero) }",
        scale=np.float32(2),
        zero=np.int8(1),
    )
    x = np.float32([1, 3, -1, 5, 1e30, -np.inf])
    assert run(model, {"x": x}, device)[0].tolist() == [1, 3, 1, 3, 127, -128]


def test_parameters_for_each_slice_may_be_fed(device):
    model = parse(
        """(float[N, C] x, float[S] scale, uint8[S] zero) => (uint8 q, float y) {
            q = QuantizeLinear<axis=-1>(x, scale, zero)
            y = DequantizeLinear<axis=-1>(q, scale, zero)
        }"""
    )
    cases = [(2, 5, 5), (0, 3, 3), (2, 5, 1), (2, 5, 4)]
    feeds = [{"x": random(n, c), "scale": scales(s), "zero": codes(s)} for n, c, s in cases]
    runner = assert_matches_onnxruntime(model, feeds[:-1], device)
    with pytest.raises(InvalidArgument, match="4 scales or zero points for the 5 slices"):
        runner.run(feeds[-1])


def test_blocks_of_four_bit_codes_with_a_short_last_block(device):
    model = parse(
        """(float[N, 10] x, float[N, 3] scale) => (float y) {
            q = QuantizeLinear<block_size=4, output_dtype=22>(x, scale)
            y = DequantizeLinear<block_size=4>(q, scale)
        }"""
    )
    x, scale = random(3, 10), scales(3, 3) * 10
    steps = np.repeat(scale, 4, 1)[:, :10]
    [actual] = run(model, {"x": x, "scale": scale}, device)
    np.testing.assert_array_equal(actual, np.clip(np.rint(x / steps), -8, 7) * steps)


def test_dynamic_range_includes_zero(device):
    model = parse(
        "(float[N] x) => (uint8 q, float s, uint8 zero) { q, s, zero = DynamicQuantizeLinear(x) }"
    )
    inputs = [random(70), abs(random(9)), -abs(random(9)), np.zeros(4, np.float32)]
    runner = assert_matches_onnxruntime(model, [{"x": x} for x in inputs], device)
    assert runner.run({"x": random(0)})[1] == 1


def test_integer_products_are_exact_beyond_float32(device):
    model = parse(
        """(uint8[M, K] x, int8[K, 3] w, uint8[M] rows) => (int32 y) {
            y = MatMulInteger(x, w, rows, columns)
        }""",
        columns=np.int8([-128, 0, 127]),
    )
    runner = open_model(model, device)
    for depth in (3001, 0):
        x, w = codes(2, depth, low=200), codes(depth, 3, dtype=np.int8, low=100, high=128)
        [actual] = runner.run({"x": x, "w": w, "rows": np.uint8([0, 3])})
        expected = (x - np.array([[0], [3]])) @ (w - np.array([-128, 0, 127]))
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("group", [1, 2, 4])
def test_convolutions_pad_with_the_zero_point(group, device):
    model = parse(
        f"""(uint8[N, 4, H, W] x) => (int32 y) {{
            y = ConvInteger<group={group}, pads=[1, 2, 1, 0], strides=[2, 1]>(x, w, zero, other)
        }}""",
        w=codes(8, 4 // group, 3, 3),
        zero=np.uint8(77),
        other=np.uint8(130),
    )
    assert_matches_onnxruntime(model, [{"x": codes(2, 4, 7, 5)}, {"x": codes(1, 4, 1, 1)}], device)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def saved(model, folder, output_rank):
    for _ in range(output_rank):
        model.graph.output[0].type.tensor_type.shape.dim.add()
    onnx.save(model, folder / "real.onnx")
    return folder / "real.onnx"


def optimized(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return path.with_name("optimized.onnx")


def image_network():
    return parse(
        """(float[N, 3, H, W] x) => (float y) {
            c = Conv<pads=[1, 1, 1, 1]>(x, filters, bias)
            leaky = LeakyRelu<alpha=0.1>(c)
            gate = Sigmoid(c)
            gated = Mul(leaky, gate)
            sum = Add(gated, c)
            joined = Concat<axis=1>(sum, gate)
            peaks = MaxPool<kernel_shape=[2, 2]>(joined)
            means = AveragePool<kernel_shape=[2, 2], pads=[1, 0, 0, 1]>(peaks)
            pooled = GlobalAveragePool(means)
            flat = Flatten(pooled)
            hidden = Gemm<transB=1>(flat, dense, offset)
            logits = MatMul(hidden, last)
            y = Softmax(logits)
        }""",
        filters=random(4, 3, 3, 3) / 4,
        bias=random(4),
        dense=random(6, 8) / 3,
        offset=random(6),
        last=random(6, 5) / 3,
    )


@pytest.mark.parametrize("optimize", [False, True], ids=["plain", "optimized"])
@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_statically_quantized_network(form, optimize, device, tmp_path):
    path, feed = tmp_path / "quantized.onnx", {"x": random(2, 3, 9, 8)}
    quantization.quantize_static(
        saved(image_network(), tmp_path, 2),
        path,
        Calibration(feed),
        quantization.QuantFormat[form],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    path = optimized(path) if optimize else path
    if form == "QOperator":
        assert {"QLinearConv", "QLinearConcat", "QGemm", "QLinearSoftmax"} <= operators(path)
    # A value at a tie may fall to either code.
    feeds = [feed, {"x": random(1, 3, 4, 5)}]
    assert_matches_onnxruntime(path.read_bytes(), feeds, device, 0, 1.01 / 255)


@pytest.mark.parametrize("optimize", [False, True], ids=["plain", "optimized"])
def test_dynamically_quantized_network(optimize, device, tmp_path):
    model = parse(
        """(float[N, T, 16] x) => (float y) {
            p = MatMul(x, first)  q = MatMul(x, second)  sum = Mul(p, q)
            product = MatMul(sum, third)  y = Add(product, bias)
        }""",
        first=random(16, 8),
        second=random(16, 8, seed=1),
        third=random(8, 5),
        bias=random(5),
    )
    path = tmp_path / "quantized.onnx"
    quantization.quantize_dynamic(
        saved(model, tmp_path, 3), path, per_channel=True, reduce_range=True
    )
    if optimize:
        path = optimized(path)
        assert {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"} <= operators(path)
    feeds = [{"x": random(2, 3, 16)}, {"x": random(1, 1, 16)}]
    assert_matches_onnxruntime(path.read_bytes(), feeds, device, 1e-4, 1e-4)


def test_qlinear_where(device):
    model = parse(
        """(bool[N] c, uint8[N] x, uint8[1] y) => (uint8 z) {
            z = com.microsoft.QLinearWhere(c, x, fine, low, y, coarse, high, coarse, low)
        }""",
        domains=MICROSOFT,
        fine=np.float32(0.11),
        coarse=np.float32(0.3),
        low=np.uint8(3),
        high=np.uint8(20),
    )
    assert_matches_onnxruntime(model, {"c": random(9) > 0, "x": codes(9), "y": codes(1)}, device)


@pytest.mark.parametrize(
    ("bits", "zero_points"), [(4, None), (4, "packed"), (4, "real"), (8, "packed"), (2, None)]
)
def test_matmul_with_packed_weights(bits, zero_points, device):
    zeros = {"packed": codes(6, (3 * bits + 7) // 8), "real": scales(6, 3) * 200}
    model = parse(
        f"""(float[B, T, 80] x) => (float y) {{
            y = com.microsoft.MatMulNBits<K=80, N=6, bits={bits}, block_size=32>(
                x, w, scale, {"zero" if zero_points else '""'}, "", bias)
        }}""",
        domains=MICROSOFT,
        w=codes(6, 3, 4 * bits),
        scale=scales(6, 3),
        bias=random(6),
        **({"zero": zeros[zero_points]} if zero_points else {}),
    )
    feeds = [{"x": random(2, 3, 80)}, {"x": random(1, 1, 80)}]
    assert_matches_onnxruntime(model, feeds, device, 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("table", "zeros"),
    [
        (codes(7, 24), codes(7, 2)),
        (codes(7, 24), None),
        (codes(7, 48, dtype=ml_dtypes.int4), codes(7, 3, dtype=ml_dtypes.int4)),
    ],
    ids=["packed", "symmetric", "int4"],
)
def test_gather_from_a_quantized_table(table, zeros, device):
    model = parse(
        f"""(int64[N, T] i) => (float y) {{
            y = com.microsoft.GatherBlockQuantized<block_size=16>(
                table, i, scale {"" if zeros is None else ", zero"})
        }}""",
        domains=MICROSOFT,
        table=table,
        scale=scales(7, 3),
        **({} if zeros is None else {"zero": zeros}),
    )
    runner = assert_matches_onnxruntime(model, {"i": np.array([[0, 6, -1], [3, 3, -7]])}, device)
    for index in (7, -8):
        with pytest.raises(InvalidArgument, match=f"GatherBlockQuantized .* index {index} is out"):
            runner.run({"i": np.array([[0, index]])})


def test_dynamically_quantized_lstm(device, tmp_path):
    model = parse(
        """(float[T, N, 6] x) => (float y) {
            y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r, bias)
        }""",
        w=random(2, 16, 6) / 3,
        r=random(2, 16, 4) / 3,
        bias=random(2, 32),
    )
    path = tmp_path / "quantized.onnx"
    quantization.quantize_dynamic(
        saved(model, tmp_path, 4), path, per_channel=True, reduce_range=True
    )
    assert operators(path) == {"DynamicQuantizeLSTM"}
    # onnxruntime also rounds the activations to eight bits.
    assert_matches_onnxruntime(path.read_bytes(), {"x": random(5, 2, 6)}, device, 0, 0.01)


def test_quantized_embedding_layer(device):
    model = parse(
        """(int32[N, T] ids, int32[N, T] mask) => (float y, int32 lengths) {
            y, lengths = com.microsoft.QEmbedLayerNormalization(
                ids, "", words, places, "", gain, shift, mask, s, t, "", s, t, z, z, "", z, z)
        }""",
        domains=MICROSOFT,
        words=codes(9, 8),
        places=codes(5, 8),
        gain=codes(8),
        shift=codes(8)[::-1],
        s=np.float32(0.01),
        t=np.float32(0.03),
        z=np.uint8(120),
    )
    feed = {"ids": np.int32([[1, 8, 0], [4, 4, 2]]), "mask": np.int32([[1, 1, 1], [1, 0, 0]])}
    assert_matches_onnxruntime(model, feed, device)
