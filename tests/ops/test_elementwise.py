import numpy as np
import pytest
from support.engines import assert_matches_onnxruntime, assert_same, open_model, run
from support.models import parse, random

from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.ir.primitives import ReadBack
from lockstep.compiler.lowering.walk import lower_model
from lockstep.errors import InvalidArgument, InvalidGraph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EDGES = np.float32([0, -0.0, 1, -1, 2.5, -2.5, np.inf, -np.inf, np.nan])


def binary(node, left, right, result=None, opset=21):
    return parse(
        f"({left}[N] x, {right}[N] y) => ({result or left} z) {{ z = {node}(x, y) }}", opset
    )


def all_pairs(values):
    return {"x": np.repeat(values, len(values)), "y": np.tile(values, len(values))}


def test_one_model_broadcasts_in_every_way(device):
    model = parse("(float[A, B] x, float[C, D] y) => (float z) { z = Sub(x, y) }")
    shapes = [((3, 4), (3, 4)), ((1, 4), (3, 1)), ((3, 4), (1, 1)), ((0, 4), (1, 4))]
    feeds = [{"x": random(*left), "y": random(*right, seed=1)} for left, right in shapes]
    runner = assert_matches_onnxruntime(model, feeds, device)
    with pytest.raises(InvalidArgument, match=r"Sub node.*\[3, 4\] and \[2, 4\] do not broadcast"):
        runner.run({"x": random(3, 4), "y": random(2, 4)})


@pytest.mark.parametrize(("left", "right"), [("float", "float16"), ("string", "string")])
def test_wrong_types_are_refused_at_load(left, right, device):
    with pytest.raises(InvalidGraph, match=r"Add node.*its inputs are"):
        open_model(binary("Add", left, right), device)


@pytest.mark.parametrize(
    "node",
    [
        *("Relu", "Sigmoid", "HardSwish", "Softplus", "Softsign", "Mish", "Gelu", "Selu", "Sign"),
        *('Gelu<approximate="tanh">', "LeakyRelu<alpha=0.3>", "Elu<alpha=2.0>", "Celu<alpha=2.0>"),
        *("HardSigmoid<alpha=0.1>", "ThresholdedRelu", "Shrink<bias=0.25>", "Round"),
    ],
)
def test_activations_over_their_whole_range(node, device):
    model = parse(f"(float[N] x) => (float y) {{ y = {node}(x) }}")
    x = np.float32([*np.linspace(-12, 12, 97), -1e4, -100, -30, 30, 100, 1e4])
    assert_matches_onnxruntime(model, [{"x": x}, {"x": x[:0]}], device, 1e-5, 2e-6)


def test_nan_passes_through_bounds(device):
    model = parse(
        """(float[N] x, float[1] low) => (float a, float c, float m) {
            a = Relu(x)  c = Clip(x, low)  m = Min(low, x, x)
        }"""
    )
    low = np.float32([0.5])
    expected = [np.maximum(EDGES, 0), np.maximum(EDGES, low), np.minimum(EDGES, low)]
    assert_same(run(model, {"x": EDGES, "low": low}, device), expected, 0, 0)


def test_older_opsets(device):
    model = parse(
        """(float[N, 3] x, float[3] slope) => (float c, float p, float d) {
            c = Clip<min=-0.5, max=0.25>(x)  p = PRelu(x, slope)  d = Dropout<ratio=0.9>(x)
        }""",
        opset=7,
    )
    assert_matches_onnxruntime(model, {"x": random(4, 3), "slope": random(3)}, device)


def test_integer_division_is_exact_and_never_traps(device):
    x, y = np.array([2**62 + 1, -7, 7, -(2**63), 5]), np.array([3, 2, -2, -1, 6])
    results = {"Div": [(2**62 + 1) // 3, -3, -3, -(2**63), 0], "Mod": [2, 1, -1, 0, 5]}
    for node, expected in results.items():
        assert run(binary(node, "int64", "int64"), {"x": x, "y": y}, device)[0].tolist() == expected


def test_floored_remainder_of_special_values(device):
    feed = all_pairs(EDGES)
    [actual] = run(binary("Mod", "float", "float", opset=28), feed, device)
    expected = np.mod(feed["x"], feed["y"])
    np.testing.assert_array_equal(actual, expected)
    assert np.array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


def test_integer_powers_are_exact(device):
    x, y = [3, -3, 2, 0, -1, -1, 1, 2, -1], [39, 39, 62, 0, 1001, 1000, -5, -1, -3]
    [actual] = run(binary("Pow", "int64", "int64"), {"x": np.array(x), "y": np.array(y)}, device)
    assert actual.tolist() == [3**39, -(3**39), 2**62, 1, -1, 1, 1, 0, -1]


def test_powers_of_mixed_types(device):
    whole, real = np.int32([10, 49, 3]), np.float32([2, 0.5, 15])
    [actual] = run(binary("Pow", "int32", "float"), {"x": whole, "y": real}, device)
    assert actual.tolist() == [100, 7, 3**15]
    feed = {"x": np.float32([-1, -2]), "y": np.array([2**24 + 1, 3])}
    assert run(binary("Pow", "float", "int64"), feed, device)[0].tolist() == [-1, -8]


@pytest.mark.parametrize("exponent", [0, 2, 3, -3, 0.5, -0.5, 1.5])
def test_constant_exponents_keep_the_special_cases(exponent, device):
    model = parse("(float[N] x) => (float y) { y = Pow(x, e) }", e=np.float32(exponent))
    expected = np.power(EDGES, np.full_like(EDGES, exponent))
    assert_same(run(model, {"x": EDGES}, device), [expected], 1e-6, 0)


def test_arithmetic_on_shapes_reads_nothing_back(device):
    model = parse(
        """(float[N] x) => (float y) {
            n = Shape(x)  negative = Neg(n)  size = Abs(negative)  square = Pow(size, two)
            half = Div(square, two)  rest = Mod(half, five)  unset = Equal(rest, negative)
            chosen = Where(unset, two, rest)  short = Cast<to=6>(chosen)  long = Cast<to=7>(short)
            y = ConstantOfShape(long)
        }""",
        two=np.array([2]),
        five=np.array([5]),
    )
    graph = lower_model(load_model(model.SerializeToString()), {}).graph
    assert not any(isinstance(step, ReadBack) for step in graph.primitives)
    assert_matches_onnxruntime(model, [{"x": random(n)} for n in (0, 3, 4)], device)


def test_strings_are_compared_and_chosen(device):
    model = parse(
        "(string[N] x, string[N] y) => (string z) { same = Equal(x, y) z = Where(same, tag, y) }",
        tag=np.array("same", object),
    )
    assert_matches_onnxruntime(model, all_pairs(np.array(["", "a", "é"], object)), device)


@pytest.mark.parametrize(("name", "function"), [("Max", np.max), ("Mean", np.mean)])
def test_many_operands_are_combined_in_groups(device, name, function):
    """Their sum is too large for float16."""
    feed = {f"x{i}": 4000 + 100 * random(3, dtype=np.float16, seed=i) for i in range(40)}
    inputs = ", ".join(f"float16[3] {x}" for x in feed)
    model = parse(f"({inputs}) => (float16 y) {{ y = {name}({', '.join(feed)}) }}")
    graph = lower_model(load_model(model.SerializeToString()), {}).graph
    assert max(len(primitive.inputs) for primitive in graph.primitives) < 20
    expected = function(np.float64(list(feed.values())), axis=0).astype(np.float16)
    assert_same(run(model, feed, device), [expected])
