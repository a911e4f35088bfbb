"""The GPU's split reductions, small teams and tiled transposes."""

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import assert_same, open_model, run, skip_unless_present
from support.models import parse, random, whole
from test_gpu_code import assemble, blocks_for


@pytest.fixture
def gpu():
    skip_unless_present("cuda")


def model_of(body, shape, free=(), given="float", gives="float", **weights):
    declared = ", ".join(f"d{i}" if i in free else str(n) for i, n in enumerate(shape))
    return parse(f"({given}[{declared}] x) => ({gives} y) {{ {body} }}", opset=17, **weights)


def launches_of(model, shape):
    """The number of blocks of each launch that has any."""
    program = compile_for(model, gpu_target(90, tensor_cores=False)).program
    return [blocks for _, blocks in blocks_for(program, [shape]) if blocks]


# A body, its result's type, a shape, and the number of passes.
SPLIT = {
    "whole": ("y = ReduceMean(x)", "float", (3, 90, 148), 2),
    "rows": ("y = ReduceMax<axes = [1]>(x)", "float", (3, 9001), 2),
    "columns": ("y = ReduceL1<axes = [0]>(x)", "float", (4100, 44), 2),
    "three columns": ("y = ReduceMin<axes = [1]>(x)", "float", (2, 5003, 3), 2),
    "softmax": ("y = Softmax(x)", "float", (2, 33000), 3),
    "softmax of columns": ("y = Softmax<axis = 0>(x)", "float", (4099, 12), 3),
    "two sums in a pass": ("y = LogSoftmax(x)", "float", (1, 8501), 3),
    "position": ("y = ArgMax<axis = 1>(x)", "int64", (2, 20001), 3),
}


@pytest.mark.parametrize("is_free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("name", SPLIT)
def test_cuda_splits_a_few_long_rows_among_blocks(gpu, name, is_free):
    body, gives, shape, passes = SPLIT[name]
    model = model_of(body, shape, range(len(shape) - 1) if is_free else (), gives=gives)
    blocks = launches_of(model, shape)
    assert len(blocks) == passes and blocks[0] > 4
    runner, x = open_model(model, "cuda"), whole(*shape)
    first = runner.run({"x": x})
    assert_same(first, run(model, {"x": x}, "reference"), rtol=1e-5, atol=0)
    assert all(np.array_equal(runner.run({"x": x}), first) for _ in range(2))


def test_cuda_rows_of_unknown_length_get_a_team_that_suits_them(gpu):
    model = model_of("y = Softmax(x)", (0, 0), free=(0, 1))
    runner = open_model(model, "cuda")
    in_registers = {(5, 260): 2, (5, 512): 2}
    for shape, blocks in {
        (40, 64): 3,
        (40, 65): 10,
        (5, 257): 5,
        (33, 9): 3,
        **in_registers,
    }.items():
        feed = {"x": random(*shape)}
        assert launches_of(model, shape) == [blocks]
        assert_same(runner.run(feed), run(model, feed, "reference"), rtol=1e-5, atol=0)


def test_cuda_one_model_takes_rows_whole_or_split_by_their_sizes(gpu):
    model = model_of("y = ReduceMax<axes = [1]>(x)", (0, 0), free=(0, 1))
    runner = open_model(model, "cuda")
    for shape in [(2, 8193), (2, 8192), (0, 9000), (1, 1_100_000), (5, 3)]:
        x = random(*shape)
        x[:1, -1] = np.nan
        assert_same(runner.run({"x": x}), [x.max(1, keepdims=True)], rtol=0, atol=0)


@pytest.mark.parametrize("length", [9, 12, 16, 21, 50, 80])
def test_cuda_short_rows_share_a_warp(gpu, length):
    model, feed = model_of("y = Softmax(x)", (77, length)), {"x": random(77, length)}
    assert launches_of(model, (77, length))[0] < 77 / 4 or length == 50
    assert_same(run(model, feed, "cuda"), run(model, feed, "reference"), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("given", "dtype"), [("float", "f4"), ("float16", "f2"), ("int64", "i8"), ("bool", "?")]
)
def test_cuda_transposes_in_tiles_with_ragged_edges(gpu, given, dtype):
    model = model_of("y = Transpose<perm = [0, 2, 1]>(x)", (0, 0, 0), (0, 1, 2), given, given)
    assert launches_of(model, (3, 211, 257)) == [3 * 7 * 9]
    runner = open_model(model, "cuda")
    for shape in [(3, 211, 257), (1, 17, 8000), (2, 3, 30000), (0, 40, 40), (2, 20, 20)]:
        x = whole(*shape).astype(dtype)
        assert_same(runner.run({"x": x}), [x.transpose(0, 2, 1)], rtol=0, atol=0)


@pytest.mark.parametrize("function", ["Neg", "Tan"])
def test_cuda_tiles_serve_a_map_that_reads_in_both_directions(gpu, function):
    body = f"""padded = Pad(x, pads) turned = Transpose(padded) f = {function}(turned)
        g = {function}(padded) y = Add(f, g)"""
    model, feed = model_of(body, (370, 373), pads=[2, 0, 3, 2]), {"x": random(370, 373)}
    assert_same(run(model, feed, "cuda"), run(model, feed, "cpu"))


@pytest.mark.parametrize("capability", [61, 90])
def test_split_reductions_and_tiles_assemble(capability, tmp_path):
    body = "t = Transpose(x) s = Softmax<axis = 0>(x) y = MatMul(t, s)"
    for model in (model_of(body, (0, 64), [0]), model_of("y = Transpose(x)", (999, 999))):
        for function in compile_for(model, gpu_target(capability, False)).program.gpu_functions:
            assert assemble(function, capability, tmp_path).startswith(b"\x7fELF")


def test_cuda_a_thread_takes_four_elements_of_a_row_that_has_no_vectors(gpu):
    body = "s = Slice(x, one, end, one) y = Cast<to = 1>(s)"
    model = model_of(body, (0, 0), (0, 1), "uint8", one=[1], end=[2**62])
    assert launches_of(model, (64, 65)) == [4]
    runner = open_model(model, "cuda")
    for shape in [(7, 2), (3, 3), (5, 6), (300, 39), (4, 1)]:
        x = abs(whole(*shape)).astype(np.uint8)
        assert_same(runner.run({"x": x}), [x[:, 1:].astype(np.float32)], rtol=0, atol=0)


def test_cuda_a_thread_takes_four_pixels_of_an_image_with_its_channels_last(gpu):
    model = model_of("y = Sub(x, mean)", (0, 3), [0], mean=random(3))
    assert launches_of(model, (1024, 3)) == [3]
    runner = open_model(model, "cuda")
    for x in (random(1, 3), random(1001, 3)):
        assert_same(runner.run({"x": x}), [x - random(3)], rtol=0, atol=0)


def test_the_corners_of_a_sample_share_the_loads_of_their_box():
    graph = """(float[1, 32, 8, 8] x, float[50, 4] boxes, int64[50] at) => (float y) {
        y = RoiAlign<output_height = 7, output_width = 7, sampling_ratio = 2>(x, boxes, at) }"""
    (segment,) = compile_for(parse(graph), gpu_target(61)).schedule.steps
    _copy, pooling, _transposition = segment.kernels
    assert len(pooling.template.kernel.reads()) == 4 + 4 + 1


def test_cuda_large_windows_go_to_single_threads_where_there_are_many(gpu):
    model = model_of("y = LpPool<kernel_shape = [6, 7]>(x)", (1, 2, 0, 0), (2, 3))
    assert launches_of(model, (1, 2, 205, 206)) == [2 * 200 * 200 // 128]
    runner = open_model(model, "cuda")
    for side in (9, 206):
        feed = {"x": whole(1, 2, side, side)}
        assert_same(runner.run(feed), run(model, feed, "cpu"))


def test_cuda_one_row_times_a_large_fed_matrix(gpu):
    graph = """(float[M, 300] x, float[300, N] w, float[N] bias) => (float y) {
        product = MatMul(x, w) shifted = Add(product, bias) y = Relu(shifted)
    }"""
    runner = open_model(parse(graph), "cuda-generic")
    for rows, columns in [(1, 3601), (0, 3601), (2, 3601), (1, 70)]:
        x, w, bias = whole(rows, 300), whole(300, columns, seed=1), whole(columns, seed=2)
        expected = np.maximum(x @ w + bias, 0)
        assert_same(runner.run({"x": x, "w": w, "bias": bias}), [expected], rtol=0, atol=0)


def test_cuda_short_products_with_rows_of_any_alignment(gpu):
    graph = "(float[B, M, 40] x, float[B, 40, N] w) => (float y) { y = MatMul(x, w) }"
    runner = open_model(parse(graph), "cuda")
    for columns in (33, 64):
        x, w = whole(3, 37, 40), whole(3, 40, columns, seed=1)
        assert_same(runner.run({"x": x, "w": w}), [x @ w], rtol=0, atol=0)


def test_cuda_a_map_takes_vectors_where_its_free_length_allows(gpu):
    model = model_of("z = Neg(x) y = Concat<axis = 1>(x, z)", (0, 3, 0), free=(0, 2))
    runner = open_model(model, "cuda")
    for shape in [(2, 3, 400), (2, 3, 402), (1, 3, 0), (5, 3, 1)]:
        x = random(*shape)
        assert_same(runner.run({"x": x}), [np.concatenate([x, -x], 1)], rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_cuda_convolves_a_signal_in_aligned_frames(gpu, precision):
    body = "y = Conv<strides = [8], pads = [3, 5]>(x, w)"
    model = model_of(body, (0, 1, 0), free=(0, 2), w=whole(20, 1, 24, seed=1))
    runner = open_model(model, "cuda", precision=precision)
    for shape in [(3, 1, 101), (1, 1, 16)]:
        feed = {"x": whole(*shape)}
        assert_same(runner.run(feed), run(model, feed, "reference"), rtol=0, atol=1e-30)
