"""The judge rejects planted errors, admits honest rounding, and says how much it checked."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from support.models import parse, random, whole

from fuzzing import intervals
from fuzzing.intervals import Interval
from fuzzing.judging import Judge
from lockstep.compiler.ir.scalar_ops import SCALAR_OPS, evaluate_op
from lockstep.dtypes import DType

CONVOLUTION = "(float[1, 16, 12, 12] x) => (float y) { y = Conv(x, w) }"
PRODUCT = "(float[M, K] x) => (float y) { y = MatMul(x, w) }"


def expect(graph, x, **weights):
    return Judge(parse(graph, **weights)).expect({"x": x})


def rejects(expectation, at, value):
    """Whether the judge finds fault with this one element, among the reference's others."""
    (y,) = expectation.results
    assert expectation.fault_in([y]) is None
    spoilt = y.copy()
    spoilt[at] = value
    fault = expectation.fault_in([spoilt])
    assert fault is None or f"at {at}" in fault
    return fault is not None


def test_a_small_error_in_one_element_is_seen():
    graph = "(float[M, 64] x) => (float y) { p = MatMul(x, w) y = Tanh(p) }"
    expectation = expect(graph, random(50, 64) / 8, w=random(64, 8))
    (y,) = expectation.results
    assert expectation.fault_in([np.nextafter(y, np.float32(2))]) is None
    assert rejects(expectation, (7, 3), y[7, 3] + 2e-5) and rejects(expectation, (7, 3), np.nan)
    assert expectation.elements == {"checked": 400, "excused": 0}


def test_an_outlier_excuses_nothing_outside_its_own_windows():
    x = np.ones((1, 16, 12, 12), np.float32)
    x[0, 0, 0, 0] = 1e9
    expectation = expect(CONVOLUTION, x, w=np.full((16, 16, 3, 3), -2.5 / 144, np.float32))
    (y,) = expectation.results
    inside, beside = (0, 0, 0, 0), (0, 0, 0, 1)
    assert y[beside] == pytest.approx(-2.5)
    assert rejects(expectation, beside, y[beside] + 10)
    assert rejects(expectation, beside, y[beside] + 2e-5)
    assert not rejects(expectation, inside, y[inside] + 10)
    assert rejects(expectation, inside, y[inside] + 100)


@pytest.mark.parametrize("zeros_in", ["data", "weights"])
def test_a_window_of_zeros_gives_exactly_the_bias(zeros_in):
    x, w, bias = random(1, 16, 12, 12), random(16, 16, 3, 3), random(16)
    (x[:, :, :3, :3] if zeros_in == "data" else w[2])[...] = 0
    at = (0, 2, 0, 0)
    assert rejects(expect(CONVOLUTION, x, w=w), at, 1e-44)
    biased = expect(CONVOLUTION.replace("x, w", "x, w, b"), x, w=w, b=bias)
    assert rejects(biased, at, np.nextafter(bias[2], np.float32(9)))


@pytest.mark.parametrize(
    "steps",
    [
        "y = Conv(x, w)",
        "y = Conv<group = 16>(x, depthwise)",
        "y = MatMul(x, x)",
        "y = ReduceSum(x, axes)",
        "y = CumSum(x, axis)",
    ],
)
def test_sums_of_small_integers_are_exact_beside_fractions(steps):
    x = whole(1, 16, 12, 12)
    x[0, 15, 11, 11] = 0.3
    weights = {"w": whole(16, 16, 3, 3), "depthwise": whole(16, 1, 3, 3), "axes": [3], "axis": 3}
    expectation = expect(f"(float[1, 16, 12, 12] x) => (float y) {{ {steps} }}", x, **weights)
    at = (0, 15, 1, 0)
    assert rejects(expectation, at, np.nextafter(expectation.results[0][at], np.float32(1e9)))


@pytest.mark.parametrize("count", [4000, 1_000_000])
def test_a_long_sum_may_go_in_blocks_but_not_drift(count):
    terms = np.full(count, 1 / count, np.float32)
    expectation = expect(PRODUCT, np.ones((1, count), np.float32), w=terms[:, None])
    assert rejects(expectation, (0, 0), terms.cumsum()[-1])
    assert not rejects(expectation, (0, 0), terms.reshape(-1, 200).cumsum(1)[:, -1].cumsum()[-1])


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_cancellation_excuses_only_its_own_element_and_is_counted(dtype):
    graph = f"({dtype}[M, K] x) => ({dtype} y) {{ p = MatMul(x, w) y = Reciprocal(p) }}"
    x = np.array([[0.1, 0.2, -0.3], [0.1, 0.2, 0.3]], "float32" if dtype == "float" else "float64")
    expectation = expect(graph, x, w=np.ones((3, 1), x.dtype))
    assert not rejects(expectation, (0, 0), -1e12)
    assert rejects(expectation, (1, 0), (1 + 40 * np.finfo(x.dtype).eps) / 0.6)
    assert expectation.elements == {"checked": 1, "excused": 1}


@pytest.mark.parametrize(
    "choice", ["y = ArgMax<axis = 1>(p)", "top, y = TopK(p, one)"], ids=["ArgMax", "TopK"]
)
def test_rounding_decides_only_a_tie(choice):
    graph = f"(float[2, 3] x) => (int64 y) {{ p = MatMul(x, w) {choice} }}"
    w = np.float32([[0.1, 0.3], [0.2, 0.2], [0.3, 0.1]])
    expectation = expect(graph, np.float32([[1, 1, 1], [1.001, 1, 1]]), w=w, one=[1])
    assert not rejects(expectation, (0, 0), 0) and not rejects(expectation, (0, 0), 1)
    assert rejects(expectation, (1, 0), 0) and rejects(expectation, (1, 0), 2)
    assert expectation.elements == {"checked": 1, "excused": 1}


@pytest.mark.parametrize(
    "steps",
    [
        "y = Softmax(p)",
        "y = LogSoftmax(p)",
        "y = LayerNormalization(p, scale)",
        "h = Cast<to = 10>(p) y = Cast<to = 1>(h)",
        "h = Cast<to = 16>(p) y = Cast<to = 1>(h)",
        "q = QuantizeLinear(p, step) y = DequantizeLinear(q, step)",
        'y = ScatterElements<reduction = "add">(p, at, p)',
        "y, at_top = TopK(p, count)",
        """y = If(yes) <then_branch = a () => (float t) { t = Neg(p) },
                        else_branch = b () => (float e) { e = Abs(p) }>""",
        """last, y = Loop(trips, yes, p) <body = body (int64 i, bool go, float[4, 8] v)
            => (bool on, float w2, float kept) { on = Identity(go) w2 = Tanh(v) kept = Neg(v) }>""",
    ],
    ids=lambda steps: steps.split("= ")[1][:12],
)
def test_bounds_stay_tight_through_later_steps(steps):
    weights = {"w": random(8, 8), "scale": random(8), "step": np.float32(0.05), "count": [3]}
    weights |= {"at": np.zeros((4, 8), np.int64), "yes": True, "trips": 2}
    graph = f"(float[4, 8] x) => (float y) {{ p = MatMul(x, w) {steps} }}"
    expectation = expect(graph, random(4, 8), **weights)
    (y,) = expectation.results
    assert expectation.elements["excused"] == 0
    for at in np.ndindex(y.shape):
        assert rejects(expectation, at, y[at] + 2e-3 * abs(y[at]) + 1e-4)


def test_special_values_must_come_out_where_they_go_in():
    x = random(3, 8)
    x[0, 0], x[1, 0] = np.inf, np.nan
    expectation = expect(PRODUCT, x, w=np.abs(random(8, 2)))
    for row, wrong in [(0, np.nan), (0, 3e38), (0, -np.inf), (1, 0), (2, np.nan), (2, np.inf)]:
        assert rejects(expectation, (row, 0), wrong)


def test_a_shape_that_rounding_decides_excuses_the_run():
    graph = "(float[M, K] x) => (int64 y) { p = MatMul(x, w) y = NonZero(p) }"
    w, other = np.ones((3, 1), np.float32), [np.zeros((2, 5), np.int64)]
    unsure = expect(graph, np.float32([[0.1, 0.2, -0.3], [1, 1, 1]]), w=w)
    assert unsure.fault_in(other) is None and unsure.elements["checked"] == 0
    assert "shape" in expect(graph, np.float32([[0.1, 0.2, 0.3]]), w=w).fault_in(other)


_ARITIES = dict.fromkeys(["add", "sub", "mul", "div", "rem", "min", "max", "pow", "unless_nan"], 2)
_ARITIES |= dict.fromkeys(["lt", "le", "eq", "ne", "and", "or", "xor", "shl", "shr"], 2)
_POINTS = {
    DType.FLOAT32: [-np.inf, -3e38, -7, -2, -1.5, -1, -0.3, -0.0, 0.0, 0.3, 1, 2, 7, 3e38, np.inf],
    DType.INT8: [-128, -127, -7, -1, 0, 1, 2, 3, 64, 127],
}


def samples_of(dtype):
    """Every interval between two of the points, once with each of the points inside it."""
    triples = itertools.combinations_with_replacement(_POINTS[dtype], 3)
    low, inside, high = np.array(list(triples), dtype.numpy).T
    return Interval(low, high, np.zeros(low.shape, bool)), inside


@pytest.mark.parametrize("dtype", _POINTS, ids=str)
def test_each_operation_encloses_its_results_at_all_points_between_the_ends(dtype):
    (interval, inside), kind = samples_of(dtype), "f" if dtype.is_float else "i"
    column = interval.moved(lambda part: part[:, None]), inside[:, None]
    certain = Interval.of(inside), inside
    for name, operation in SCALAR_OPS.items():
        if kind not in operation.kinds or name == "fma" or operation.result:
            continue
        result = DType.BOOL if operation.compares else dtype
        pairs = [[column, (interval, inside)], [column, certain], [certain, column]]
        for operands in pairs if name in _ARITIES else [[column]]:
            bounds, points = zip(*operands, strict=True)
            with np.errstate(all="ignore"):
                enclosure = intervals.apply(name, result, bounds)
            assert enclosure.admits(evaluate_op(name, result, list(points))).all(), name


def test_the_judge_knows_no_kernel():
    for name in ("judging", "analysis", "intervals", "sums"):
        source = Path(__file__).with_name(f"{name}.py").read_text()
        assert not any(f"compiler.{x}" in source for x in ("schedule", "codegen", "rewrite"))
