"""Reduced graphs on which the compiler once crashed or gave a wrong answer."""

import numpy as np
import pytest
from support.compiling import compile_for, kinds
from support.engines import assert_matches_onnxruntime, assert_same, run, skip_unless_present
from support.models import parse, random, whole

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.evaluation import evaluate_scalar
from lockstep.compiler.ir.traversal import inline
from lockstep.dtypes import DType
from lockstep.errors import InvalidArgument


def test_a_constant_zero_times_infinity_is_nan(device):
    model = parse("(float[1, N] x) => (float y) { y = MatMul(w, x) }", w=np.float32([[0]]))
    assert_same(run(model, {"x": np.float32([[np.inf, 1]])}, device), [np.float32([[np.nan, 0]])])


def test_windows_that_lie_in_the_padding(device):
    graph = """(float[N, 2, 1, W] x) => (float y) {
        y = Conv<pads = [1, 0, 0, 0], strides = [3, 1]>(x, w)
    }"""
    model = parse(graph, w=np.float32([np.inf, 1, 1, 1]).reshape(2, 2, 1, 1))
    expected = np.broadcast_to(np.float32([np.nan, 0]).reshape(2, 1, 1), (3, 2, 1, 5))
    assert_same(run(model, {"x": random(3, 2, 1, 5)}, device), [expected])


def test_convolution_of_one_constant_pixel(device):
    graph = "(float[2, 1, 3, 3] w) => (float y) { y = Conv<pads = [2, 2, 2, 2]>(x, w) }"
    model = parse(graph, x=np.float32([[[[2]]]]))
    assert_matches_onnxruntime(model, {"w": random(2, 1, 3, 3)}, device)


@pytest.mark.parametrize("source", ["Identity(length)", "Range(zero, length, one)"])
@pytest.mark.parametrize(("dtype", "code", "factor"), [("int32", 6, 1103515), ("int64", 7, 3**33)])
def test_a_hash_of_sizes_wraps(device, source, dtype, code, factor):
    graph = f"""(float[N] x) => ({dtype} y) {{
        shape = Shape(x)
        typed = Cast<to = {code}>(shape)
        length = Squeeze(typed)
        seed = {source}
        once = Mul(seed, factor)
        twice = Mul(once, factor)
        y = Mod(twice, buckets)
    }}"""
    numbers = {"zero": 0, "one": 1, "factor": factor, "buckets": 1000}
    model = parse(graph, **{name: np.array(x, dtype) for name, x in numbers.items()})
    assert_matches_onnxruntime(model, {"x": random(9)}, device)


@pytest.mark.parametrize(
    "steps",
    [
        "narrow = Cast<to = 6>(at)  y = Mul(narrow, narrow)",
        "narrow = Cast<to = 6>(at)  by = Cast<to = 6>(factor)  y = Mul(narrow, by)",
        "wide = Mul(at, factor)  y = Cast<to = 6>(wide)",
    ],
)
def test_multiples_of_many_positions_wrap_in_32_bits(device, steps):
    graph = f"""(float[N] x) => (int64 z) {{
        length = Size(x)  at = Range(zero, length, one)  {steps}  z = Cast<to = 7>(y)
    }}"""
    model = parse(graph, zero=0, one=1, factor=31337)
    assert_matches_onnxruntime(model, {"x": random(100_000)}, device)


def test_dividing_by_positions_fails_at_the_first(device):
    graph = """(float[N] x) => (int64 y) {
        length = Size(x)
        positions = Range(zero, length, one)
        following = Add(positions, one)
        y = Div(following, positions)
    }"""
    with pytest.raises(InvalidArgument, match="divided by zero"):
        run(parse(graph, zero=0, one=1), {"x": random(4)}, device)


def test_a_chain_of_tangling_views_is_cut(device):
    chain = "\n".join(f"t{i} = Transpose(x{i}) x{i + 1} = Reshape(t{i}, rows)" for i in range(24))
    model = parse(
        f"(float[N, 4] x0) => (float y) {{ {chain} y = MatMul(x24, w) }}",
        rows=[-1, 4],
        w=random(4, 8),
    )
    assert 2 < len(kinds(compile_for(model))) < 12
    assert_matches_onnxruntime(model, {"x0": random(7, 4)}, device)


def test_inlining_a_fold_does_not_capture_the_readers_variable():
    row, step = sizes.Index("i0", 4), sizes.Index("r0", 4)
    source, sums = ex.Tensor("x", DType.FLOAT32, (4, 4)), ex.Tensor("s", DType.FLOAT32, (4,))
    inlined = inline(sums[step], ex.fold("add", [step], source[row, step]))
    assert inlined.indices == {step}
    assert inlined.body.at == (step, *inlined.over)


def test_sizes_that_differ_in_minus_one_and_minus_two_have_an_order():
    symbol = sizes.Symbol("s", -9, 9)
    first, second = sizes.maximum(symbol, -1), sizes.maximum(symbol, -2)
    assert first * second == second * first


def test_a_sum_over_an_empty_axis_and_a_dynamic_one(device):
    graph = "(float[A, 0, 20, B] x) => (float y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    results = run(parse(graph, axes=[0, 1, 3]), {"x": random(3, 0, 20, 5)}, device)
    assert_same(results, [np.zeros(20, np.float32)])


def test_doubling_a_clamped_size_wraps():
    size = ex.scalar(sizes.extent_symbol("n"), DType.INT32)
    doubled = ex.apply("max", size, 1_500_000_000) * 2
    assert evaluate_scalar(ex.cast(doubled, DType.INT64), {"n": 2}) == 3_000_000_000 - 2**32


def test_a_target_shape_of_unknown_length(device):
    model = parse("(float[1] x, int64[R] target) => (float y) { y = Expand(x, target) }")
    assert_matches_onnxruntime(model, {"x": random(1), "target": np.array([2, 3])}, device)


def test_a_check_stays_behind_the_guard_of_a_branch_that_it_rests_on(device):
    """Until a run takes the second branch, its result seems to have the first one's shape."""
    graph = """(bool flag, int64[A, B] at, float[C, 2] rows) => (float y) {
        chosen = If(flag) <
            then_branch = first() => (float a) { a = Identity(table) },
            else_branch = second() => (float b) { b = GatherND(table, at) }
        >
        y = Concat<axis = 1>(chosen, rows)
    }"""
    model = parse(graph, table=random(3, 2))
    feed = {"flag": np.array(False), "at": np.arange(5).reshape(5, 1) % 3}
    expected = np.hstack([random(3, 2)[[0, 1, 2, 0, 1]], random(5, 2)])
    assert_same(run(model, feed | {"rows": random(5, 2)}, device), [expected])


def test_a_fold_that_is_the_same_in_every_lane_gives_an_index(device):
    graph = """(float[A, 5, 1] x, int64[3] shape) => (float y) {
        wide = Expand(x, shape)
        at = ArgMin<axis = 1>(wide)
        y = GatherElements<axis = 1>(wide, at)
    }"""
    x = random(3, 5, 1)
    expected = np.broadcast_to(x.min(1, keepdims=True), (3, 1, 40))
    assert_same(run(parse(graph), {"x": x, "shape": np.array([3, 5, 40])}, device), [expected])


def test_a_guess_that_another_node_contradicts_does_not_stop_the_load(device):
    """The first variant takes the channels of `x` to be those that it broadcasts to."""
    graph = """(float[N, C, 4, 4] x, float[N, 6, 4, 4] z) => (float sum, float y) {
        sum = Add(x, z)
        y = Conv(x, w)
    }"""
    feed = {"x": random(2, 1, 4, 4), "z": random(2, 6, 4, 4)}
    assert_matches_onnxruntime(parse(graph, w=random(3, 1, 3, 3)), feed, device)


@pytest.mark.parametrize(
    "nodes",
    [
        "t = MatMul(x, w) a = ScatterND(t, first, row) b = ScatterND(t, last, row)",
        "t = Softmax(x) a = ScatterND(t, first, row) b = ScatterND(t, last, row)",
        "t = CumSum(x, axis) a = Reshape(t, flat) b = Unsqueeze(t, flat)",
        "t = ScatterND(x, first, row) a = Reshape(t, flat) b = Unsqueeze(t, flat)",
        "t = CumSum(x, axis) a = Reshape(t, flat) b = ScatterND(t, last, row)",
    ],
)
def test_two_copies_of_one_tensor_are_both_made(nodes, device):
    constants = {"first": [[0]], "last": [[2]], "axis": np.array(1), "flat": [-1]}
    graph = f"(float[N, 4] x) => (float a, float b) {{ {nodes} }}"
    model = parse(graph, w=random(4, 4), row=random(1, 4), **constants)
    assert_matches_onnxruntime(model, {"x": random(3, 4)}, device)


def test_a_view_that_branches_return_is_an_output_of_its_own_in_every_run(device):
    choice = """If(c) <then_branch = a () => (float[3, 2] p) { p = Identity(t) },
                       else_branch = b () => (float[3, 2] q) { q = Neg(t) }>"""
    model = parse(
        "(float[2, 3] x, bool c) => (float y, float t, float again, float z)"
        f"{{ t = Transpose(x) y = {choice} again = {choice} z = Neg(x) }}"
    )
    feeds = [{"x": random(2, 3, seed=seed), "c": np.array(seed < 5)} for seed in range(8)]
    assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize("start", ["t = Transpose(x)", "s = Shape(x) t = ConstantOfShape(s)"])
def test_nested_loops_may_start_from_one_view(start, device):
    inner = "(int64 j, bool d, float[N, N] b) => (bool d, float[N, N] b2) { b2 = Add(b, x) }"
    outer = f"""(int64 i, bool c, float[N, N] a) => (bool c, float[N, N] a2) {{
        r = Loop(trips, , t) <body = inner {inner}>
        a2 = Add(a, r)
    }}"""
    model = parse(
        "(float[N, N] x, int64 trips) => (float y)"
        f"{{ {start} y = Loop(trips, , t) <body = o {outer}> }}"
    )
    feeds = [{"x": random(3, 3, seed=i), "trips": np.array(n)} for i, n in enumerate([2, 2, 2, 0])]
    assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize(
    "source", ["MatMul(x, w)", "Conv(x, window)", "MaxPool<kernel_shape = [2, 2]>(x)"]
)
def test_a_gather_may_take_its_index_from_a_fused_sum(source, device):
    model = parse(
        "(float[N, 3, 5, 32] x) => (float y)"
        f"{{ s = {source} i = Cast<to = 7>(s) y = Gather(t, i) }}",
        w=whole(32, 32),
        window=whole(32, 3, 1, 1),
        t=random(99),
    )
    runner = assert_matches_onnxruntime(model, {"x": whole(2, 3, 5, 32)}, device)
    with pytest.raises(InvalidArgument, match="Gather node"):
        runner.run({"x": 500 * whole(2, 3, 5, 32)})


def test_a_table_may_follow_the_codes_of_a_norm_that_is_kept(device):
    graph = """(float[N, 32] x) => (float n, uint8 y) {
        n = LayerNormalization(x, gain) q = QuantizeLinear(n, step, zero)
        d = DequantizeLinear(q, step, zero) t = Tanh(d) y = QuantizeLinear(t, step, zero)
    }"""
    model = parse(graph, gain=random(32), step=np.float32(0.05), zero=np.uint8(128))
    assert_matches_onnxruntime(model, {"x": random(5, 32)}, device)


@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
def test_cuda_rounds_nothing_that_only_a_gather_reads(precision):
    skip_unless_present("cuda")
    model = parse("(float[1, 16, 40] x, int64[40] i) => (float y) { y = Gather<axis = 2>(x, i) }")
    feed = {"x": 1e5 * random(1, 16, 40), "i": np.arange(40)[::-1].copy()}
    assert_matches_onnxruntime(model, feed, "cuda", rtol=0, atol=0, precision=precision)
