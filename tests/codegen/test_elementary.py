"""The accuracy of the elementary functions, as expressions and as each device runs them."""

import math

import numpy as np
import onnx
import pytest
from support.engines import run, skip_unless_present
from support.models import parse

from lockstep.compiler.codegen.elementary import ELEMENTARY, expand_elementary
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.evaluation import Grid
from lockstep.compiler.ir.scalar_ops import SCALAR_OPS
from lockstep.compiler.ir.sizes import loop_indices
from lockstep.compiler.ir.traversal import postorder
from lockstep.dtypes import DType

# NumPy's float64 functions, which are the yardstick, are themselves up to an ulp off.
MOST_ULPS = {"tanh": 5, "erf": 6, "tan": 5, "asin": 4, "acos": 4, "pow": 1, "rem": 0}
USUAL_ULPS = 3
COUNT = 2000

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_type = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def special_values(dtype):
    info = np.finfo(dtype)
    edges = [info.max, info.tiny, info.smallest_subnormal, 1 + info.eps, 1 - info.epsneg]
    overflows = [88.72, 89.4, 709.78, 710.4]
    values = [0, 0.5, 1, 2, 3, 10, np.inf, np.nan, math.pi, *edges, *overflows]
    return np.array([*values, *np.negative(values)], dtype)


def samples(dtype, seed):
    generator = np.random.default_rng(seed)
    any_bits = np.frombuffer(generator.bytes(COUNT * dtype().itemsize), dtype)
    spans = [generator.uniform(-bound, bound, COUNT) for bound in (1, 10, 110, 760)]
    near_one = 1 + generator.normal(size=COUNT) * 10 ** generator.uniform(-16, 0, COUNT)
    return np.concatenate([any_bits, *spans, near_one]).astype(dtype)


def arguments(name, dtype):
    special, x = special_values(dtype), samples(dtype, 0)
    if name not in ("pow", "rem"):
        return [np.concatenate([special, x])]
    to_any_size = np.linspace(-1, 1, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x))
    return [
        np.concatenate([np.repeat(special, len(special)), x, x]),
        np.concatenate(
            [np.tile(special, len(special)), samples(dtype, 1), to_any_size], dtype=dtype
        ),
    ]


def assert_accurate(name, operands, actual):
    exact = SCALAR_OPS[name].reference(*operands)
    expected = exact.astype(actual.dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_equal(np.signbit(actual[finite]), np.signbit(expected[finite]))
    ulps = abs(actual - exact)[finite] / np.spacing(abs(expected[finite]))
    assert ulps.max() <= MOST_ULPS.get(name, USUAL_ULPS)


def evaluate_expansion(name, *operands):
    at = loop_indices(operands[0].shape)
    loads = [ex.Tensor("x", DType.of(x.dtype), x.shape, x)[at] for x in operands]
    expanded = expand_elementary(ex.apply(name, *loads))
    assert not any(getattr(node, "name", "") in ELEMENTARY for node in postorder([expanded]))
    return Grid(at, {}, {}).full(expanded)


@each_type
@pytest.mark.parametrize("name", ELEMENTARY)
def test_expansion_is_accurate(name, dtype):
    operands = arguments(name, dtype)
    assert_accurate(name, operands, evaluate_expansion(name, *operands))


@each_type
@pytest.mark.parametrize("name", ELEMENTARY)
def test_device_is_accurate(name, dtype, device):
    operands = arguments(name, dtype)
    kind, feed = (
        "float" if dtype is np.float32 else "double",
        dict(zip("xy", operands, strict=False)),
    )
    node = "Mod<fmod=1>" if name == "rem" else name.capitalize()
    inputs = ", ".join(f"{kind}[N] {operand}" for operand in feed)
    model = parse(
        f"({inputs}) => ({kind} z) {{ z = {node}({', '.join(feed)}) }}",
        onnx.defs.onnx_opset_version(),
    )
    assert_accurate(name, operands, run(model, feed, device)[0])


@pytest.mark.parametrize(("name", "first", "last"), [("tanh", 7, 9), ("erf", 3.4, 4)])
def test_float32_sigmoids_reach_one_and_never_pass_it(name, first, last):
    every_float = np.arange(*np.array([first, last], np.float32).view(np.int32), dtype=np.int32)
    values = evaluate_expansion(name, every_float.view(np.float32))
    assert values.max() == values[-1] == 1


@pytest.mark.parametrize(
    ("angle", "cosine"),
    [
        (np.float32(7.7291789e28), -1.6147697982476211e-09),
        (np.float64(6381956970095103 * 2.0**797), -4.687165924254628e-19),
    ],
)
def test_the_floats_nearest_to_a_right_angle(angle, cosine):
    """The cosines are from 2000-bit arithmetic: the C library's float64 one is 8 ulp off."""
    actual, _ = evaluate_expansion("cos", np.array([angle, -angle]))
    assert abs(float(actual) - cosine) <= USUAL_ULPS * np.spacing(abs(actual))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_float32_angles_near_each_right_angle_up_to_the_large_ones(name, device):
    x = np.float32(np.arange(1, 170_000) * (math.pi / 2))
    model = parse(f"(float[N] x) => (float y) {{ y = {name.capitalize()}(x) }}")
    assert_accurate(name, [x], run(model, {"x": x}, device)[0])


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_float64_angles_near_right_angles_up_to_the_large_ones(name, device):
    x = np.arange(1, 700_000) * (math.pi / 2)
    model = parse(f"(double[N] x) => (double y) {{ y = {name.capitalize()}(x) }}")
    assert_accurate(name, [x], run(model, {"x": x}, device)[0])


def test_large_angles_from_sums_and_beside_small_ones(device):
    graph = """(float[M, 16] x) => (float y, float z) {
        p = MatMul(x, w) y = Sin(p)
        total = ReduceSum(x, axes) c = Cos(total) z = Mul(x, c)
    }"""
    w = np.eye(16, 40, dtype=np.float32)
    x = np.zeros((33, 16), np.float32)
    x[range(33), np.arange(33) % 16] = 4.0 ** np.arange(-8, 25)
    y, z = run(parse(graph, w=w, axes=np.int64([1])), {"x": x}, device)
    assert_accurate("sin", [x @ w], y)
    np.testing.assert_allclose(z, x * np.cos(x.sum(1, float, keepdims=True)), rtol=4e-7)


def test_a_long_chain_of_sines_compiles(device):
    """Each step reads the one before it twice, which must not double the compiler's work."""
    steps = " ".join(f"s{i} = Sin(x{i}) x{i + 1} = Add(x{i}, s{i})" for i in range(22))
    graph = f"(float[N, M] x0) => (float y) {{ {steps} y = ReduceSum(x22) }}"
    x = np.linspace(0.1, 6, 35, dtype=np.float32).reshape(5, 7)
    # The iteration converges to pi.
    np.testing.assert_allclose(run(parse(graph), {"x0": x}, device)[0], 35 * math.pi, rtol=1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Sigmoid(x)",
        "y = Tanh(x)",
        "y = Erf(x)",
        "y = Gelu(x)",
        "y = Log(x)",
        "y = Log1p(x)",
        "y = Softplus(x)",
        "q = Div(x, root) e = Erf(q) y = Add(e, one)",
    ],
)
def test_cuda_activations_have_the_bits_of_the_cpu(nodes):
    skip_unless_present("cuda")
    any_bits = np.arange(0, 1 << 32, 4099).astype(np.uint32).view(np.float32)
    subnormal_sigmoids = np.arange(-89, -87, 2.0**-17, np.float32)
    feed = {"x": np.concatenate([special_values(np.float32), any_bits, subnormal_sigmoids])}
    constants = {"root": np.float32(math.sqrt(2)), "one": np.float32(1)}
    model = parse(f"(float[N] x) => (float y) {{ {nodes} }}", 20, **constants)
    (actual,), (expected,) = (run(model, feed, device) for device in ("cuda", "cpu"))
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@each_type
def test_exact_powers_stay_exact(dtype):
    base, exponent = np.mgrid[1:28, 0:6].reshape(2, -1)
    powers = evaluate_expansion("pow", base.astype(dtype), exponent.astype(dtype))
    np.testing.assert_array_equal(powers, base**exponent)


def test_integer_remainders_are_left_alone():
    x = ex.Tensor("x", DType.INT32, ())[()]
    assert expand_elementary(ex.apply("rem", x, 7)) is ex.apply("rem", x, 7)
