"""A value from data that an operator cannot use fails the run, and no other value does."""

import numpy as np
import onnx
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run
from support.models import parse, random, whole

from lockstep.errors import InvalidArgument, InvalidGraph

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def model_of(nodes, feed, opset=24, **weights):
    """Its inputs have the types of `feed` and symbolic extents. Its output is the float `y`."""
    domains = {"com.microsoft": 1, "ai.onnx.ml": 3}
    model = parse(f"() => (float y) {{ {nodes} }}", opset, domains, **weights)
    for name, value in feed.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        shape = [None] * value.ndim
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
    return model


def counting(*shape, dtype=np.int32):
    return (np.arange(np.prod(shape)) % 7 + 1).astype(dtype).reshape(shape)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_each_integer_division_names_itself(device, dtype):
    feed = {name: counting(37, dtype=dtype) for name in ("x", "quotient", "floored", "truncated")}
    nodes = """[quotient] a = Div(x, quotient)  [floored] b = Mod(x, floored)
        [truncated] c = Mod<fmod=1>(x, truncated)  d = Concat<axis=0>(a, b, c)  y = Cast<to=1>(d)"""
    runner = open_model(model_of(nodes, feed), device)
    for name, position in (("quotient", 0), ("floored", 20), ("truncated", 36)):
        with pytest.raises(InvalidArgument, match=f"'{name}'.* divided by zero"):
            runner.run(feed | {name: feed[name] * (np.arange(37) != position)})
    assert runner.run(feed)[0].tolist() == [1] * 37 + [0] * 74


@pytest.mark.parametrize("exponent", [np.int32, np.float32])
@pytest.mark.parametrize("fed", ["x", "e", "xe"])
def test_a_negative_power_of_the_integer_zero_is_a_division(device, exponent, fed):
    good = {"x": np.int32([0, 2, -1]), "e": exponent([2, -1, -3])}
    feed, weights = ({k: x for k, x in good.items() if (k in fed) == side} for side in (1, 0))
    model = model_of("[power] p = Pow(x, e)  y = Cast<to=1>(p)", feed, **weights)
    runner = open_model(model, device)
    with pytest.raises(InvalidArgument, match=r"'power'.* divided by zero"):
        runner.run(feed | {fed[0]: feed[fed[0]][::-1]})
    assert runner.run(feed)[0].tolist() == [0, 0, -1]


# Each reads `q`, the quotient, in a kernel that has lanes, rows or taps beyond the data.
READERS = {
    "padding": "y = Pad(q, pads)",
    "sum": "y = ReduceSum(q, last)",
    "softmax": "y = Softmax(q)",
    "pooling": "y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(q)",
    "pooling's epilogue": "p = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(f)  y = Add(p, q)",
    "product's epilogue": "p = MatMul(f, matrix)  y = Add(p, q)",
    "convolution": "y = Conv<pads=[1, 1, 1, 1]>(q, filters)",
    "convolution's epilogue": "p = Conv<pads=[1, 1, 1, 1]>(f, filters)  y = Add(p, q)",
    "scores": "s = MatMul(f, f)  t = Add(s, q)  p = Softmax(t)  y = MatMul(p, f)",
    "scan": "y = CumSum<exclusive=1>(q, last)",
}


@pytest.mark.parametrize("reader", READERS)
def test_only_real_divisors_are_checked(device, reader):
    model = parse(
        f"""(int32[N, 17, 11, 11] x, int32[N, 17, 11, 11] d, float[N, 17, 11, 11] f) => (float y) {{
            whole = Div(x, d)  q = Cast<to=1>(whole)  {READERS[reader]}
        }}""",
        pads=[0, 1, 2, 3] * 2,
        last=[3],
        matrix=whole(11, 11),
        filters=whole(17, 17, 3, 3),
    )
    shape = (1, 17, 11, 11)
    feed = {"x": np.int32(3 * random(*shape)), "d": counting(*shape), "f": whole(*shape)}
    runner = assert_matches_onnxruntime(model, feed, device, atol=1e-3)
    feed["d"][0, -1, -1, -2] = 0
    with pytest.raises(InvalidArgument, match="divided by zero"):
        runner.run(feed)


def test_an_empty_tensor_may_be_divided_by_zero(device):
    feed = {"x": counting(3, 0), "d": np.array(0, np.int32)}
    nodes = "q = Div(x, d)  r = Mod(q, zero)  s = ReduceSum(r, last)  y = Cast<to=1>(s)"
    model = model_of(nodes, feed, zero=np.int32([0]), last=[1])
    runner = open_model(model, device)
    assert runner.run(feed)[0].tolist() == [[0]] * 3
    with pytest.raises(InvalidArgument, match=r"Mod node .* divided by zero"):
        runner.run({"x": counting(3, 1), "d": np.array(1, np.int32)})


def test_a_constant_zero_divisor_is_refused_at_load():
    model = parse("() => (int64 y) { [ratio] y = Div(a, b) }", a=[4, 4], b=[2, 0])
    with pytest.raises(InvalidGraph, match=r"'ratio'.* divided by zero"):
        open_model(model, "cpu")


@pytest.mark.parametrize("node", ["Div(x, x)", "Div(pair, pair)", "Gather(pair, pair)"])
def test_a_branch_fails_only_when_it_is_taken(device, node):
    model = parse(
        f"""(bool taken, int64[2] x) => (int64 y) {{
            y = If(taken) <
                then_branch = bad () => (int64[2] a) {{ [culprit] a = {node} }},
                else_branch = good () => (int64[2] b) {{ b = Identity(x) }}>
        }}""",
        pair=[0, 5],
    )
    runner, feed = open_model(model, device), {"x": np.array([0, 5])}
    assert runner.run(feed | {"taken": np.array(False)})[0].tolist() == [0, 5]
    with pytest.raises(InvalidArgument, match="'culprit'"):
        runner.run(feed | {"taken": np.array(True)})


def test_a_loop_reports_a_zero_in_a_late_iteration(device):
    model = parse(
        """(int64 trips, int64 x) => (int64 y) {
            y = Loop(trips, "", x) <body = step (int64 i, bool on, int64 a) => (bool go, int64 b) {
                go = Identity(on)  unit = Div(a, a)  b = Sub(a, unit)
            }>
        }"""
    )
    runner = open_model(model, device)
    assert runner.run({"trips": np.array(3), "x": np.array(3)}) == [0]
    with pytest.raises(InvalidArgument, match="divided by zero"):
        runner.run({"trips": np.array(5), "x": np.array(3)})


def test_known_divisors_need_no_check_in_a_kernel():
    nodes = "n = Shape(x)  a = Div(x, n)  b = Mod(a, three)  y = Cast<to=1>(b)"
    feed = {"x": np.array([8, 9])}
    runner = open_model(model_of(nodes, feed, three=3), "cpu")
    assert runner.run(feed)[0].tolist() == [1, 1]
    assert not runner.variants.recent[0].program.fault_sites


WEIGHTS = {
    "matrix": random(3, 8),
    "vector": random(8),
    "heads": random(1, 1, 3, 16),
    "step": random(1, 1, 1, 16),
    "token": random(1, 1, 16),
    "projection": random(16, 48),
    "offsets": random(48),
    "codes": np.ones((1, 1, 8), np.uint8),
    "unit": np.float32([1]),
    "box": np.float32([[0, 0, 2, 2]]),
    "zero": np.int32([[0]]),
    "three": np.int32([3]),
    "four": np.array(4, np.int32),
    "sixteen": np.array(16, np.int32),
    "low": np.array(0, np.float32),
    "yes": np.array(True),
}
GROUPED = (
    "com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1{}>(token, token, token, {})"
)
# The node, a value of `v` that it takes, and values that it does not.
CASES = [
    ("ReverseSequence<batch_axis=0, time_axis=1>(matrix, v)", [8, 0, 1], [8, -1, 1], [9, 0, 1]),
    ("TensorScatter(heads, step, v)", [2], [-1], [3]),
    ('TensorScatter<mode="circular">(heads, step, v)', [7], [-1]),
    ("RoiAlign(heads, box, v)", [0], [-1], [1]),
    (
        "MaxRoiPool<pooled_shape=[1, 1]>(heads, v)",
        *np.float32([[[n, 0, 0, 1, 1]] for n in (0, -1)]),
    ),
    ("MaxUnpool<kernel_shape=[1, 1]>(step, v)", *[np.full((1, 1, 1, 16), n) for n in (3, -1)]),
    ("RotaryEmbedding(heads, matrix, matrix, v)", [[0, 2, 1]], [[0, -1, 1]], [[1]]),
    ("com.microsoft.RotaryEmbedding(heads, v, matrix, matrix)", [0], [-1], [1]),
    ('Attention(step, heads, heads, "", "", "", v)', [3], [-1], [4]),
    ("com.microsoft.Attention<num_heads=1>(token, projection, offsets, v)", *np.int32([[1], [-1]])),
    (
        'com.microsoft.EmbedLayerNormalization(v, "", matrix, matrix, "", vector, vector)',
        *np.int32([[[2]], [[-1]]]),
    ),
    (
        'com.microsoft.MatMulNBits<K=16, N=1, block_size=16>(token, codes, unit, "", v)',
        *np.int32([[0] * 16, [-1] * 16]),
    ),
    (GROUPED.format("", "heads, heads, v, four"), *np.int32([[3], [-1], [4]])),
    (GROUPED.format("", "heads, heads, three, v"), *np.int32([[4], [0]])),
    (GROUPED.format("", "v, v, three, four"), random(1, 1, 3, 16), random(1, 1, 2, 16)),
    (
        GROUPED.format("", 'heads, heads, three, four, "", "", "", v'),
        *[random(1, 1, 1, n) for n in (4, 3, 1)],
    ),
    (
        GROUPED.format(", do_rotary=1", "heads, heads, three, four, matrix, matrix, v"),
        [[2]],
        [[-1]],
    ),
    ("Dropout(vector, v, yes)", *np.float32([0, 1, -0.5, np.nan])),
    ("MelWeightMatrix(four, sixteen, sixteen, low, v)", *np.float32([8, 10, -3])),
    ("Slice(matrix, v, v, v)", [0, 1], [1, 1], [1, -1]),
    ("Gather(token, v)", [0, -1], [0, 1]),
    ("GatherND(heads, v)", [[0, 0]], [[0, 1]]),
    ("ScatterND(token, v, token)", [[0]], [[1]]),
    ("ai.onnx.ml.ArrayFeatureExtractor(matrix, v)", [7], [-1]),
    ("ai.onnx.ml.Binarizer(v)", *np.float32([[1, 0], [1, np.nan]])),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].replace("(", "<").split("<")[0])
def test_a_value_out_of_range_fails_the_run(device, case):
    node, (good, *bad) = case[0], map(np.asarray, case[1:])
    runner = open_model(model_of(f"[culprit] y = {node}", {"v": good}, **WEIGHTS), device)
    results = runner.run({"v": good})
    assert np.isfinite(results[0]).all()
    for value in bad:
        with pytest.raises((InvalidArgument, InvalidGraph), match="'culprit'"):
            runner.run({"v": value})
    assert_same(runner.run({"v": good}), results)


@pytest.mark.parametrize("node", ["Expand(x, shape)", "ConstantOfShape(shape)"])
def test_an_index_into_equal_rows_is_checked(device, node):
    feed = {"x": random(1, 3), "shape": np.array([4, 3]), "v": np.array([3, -4])}
    runner = open_model(model_of(f"rows = {node}  y = Gather(rows, v)", feed), device)
    assert runner.run(feed)[0].shape == (2, 3)
    with pytest.raises(InvalidArgument, match="index 4 is out of range"):
        runner.run(feed | {"v": np.array([3, 4])})


def test_a_negative_position_is_reported_as_it_was_given(device):
    feed = {"v": np.array([-2])}
    model = model_of("y = ai.onnx.ml.ArrayFeatureExtractor(matrix, v)", feed, **WEIGHTS)
    with pytest.raises(InvalidArgument, match=r"index -2 is out of range \(valid: from 0 to 7\)"):
        run(model, feed, device)


def test_a_numeral_must_fit_64_bits():
    model = parse("(string[1] x) => (int64 y) { y = Cast<to=7>(x) }")
    with pytest.raises(InvalidArgument, match="at most 64 bits"):
        run(model, {"x": np.array([str(1 << 64)], object)}, "cpu")
