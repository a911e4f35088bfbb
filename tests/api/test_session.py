"""The public interface, as a program written for onnxruntime uses it."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from support.engines import assert_same, skip_unless_present
from support.models import parse, random
from support.processes import run_script

import lockstep
from lockstep import InferenceSession, InvalidArgument, SessionOptions

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

PAIR = parse("""(float[N, 3] x, int64[N] n) => (float y, int64 m) {
    y = Relu(x)
    m = Neg(n)
}""").SerializeToString()
X, N = random(4, 3), np.arange(4)
FEED, EXPECTED = {"x": X, "n": N}, [np.maximum(X, 0), -N]

# Large enough for its kernels to be shared among threads.
NETWORK = parse(
    """(float[N, 16, 40, 40] x) => (float y, float total) {
        c = Conv<pads = [1, 1, 1, 1]>(x, filters)
        p = MatMul(c, weights)
        y = Softmax(p)
        total = ReduceSum(p)
    }""",
    filters=random(32, 16, 3, 3) / 12,
    weights=random(40, 70) / 6,
).SerializeToString()


@pytest.fixture(params=["cpu", "cuda"])
def providers(request):
    skip_unless_present(request.param)
    return [CPU if request.param == "cpu" else CUDA]


@pytest.fixture
def pair_file(tmp_path):
    path = tmp_path / "pair é.onnx"
    path.write_bytes(PAIR)
    return path


def test_a_model_is_a_string_a_path_or_bytes(pair_file):
    for source in (str(pair_file), pair_file, PAIR):
        assert_same(InferenceSession(source).run(None, FEED), EXPECTED)


def test_what_is_no_model_is_refused(tmp_path):
    with pytest.raises(TypeError, match="path or bytes"):
        InferenceSession(3)
    (tmp_path / "inner.onnx").write_bytes(PAIR)
    paths = {tmp_path / "absent.onnx": "Cannot read", "a\0b": "null", tmp_path: "folder.*inner"}
    for path, message in paths.items():
        with pytest.raises(lockstep.NoSuchFile, match=message):
            InferenceSession(path)
    with pytest.raises(lockstep.InvalidProtobuf):
        InferenceSession(PAIR[:20])


def test_outputs_are_chosen_by_name():
    session = InferenceSession(PAIR)
    assert_same(session.run(["m", "y"], FEED), EXPECTED[::-1])
    assert_same(session.run(output_names=["y"], input_feed=FEED), EXPECTED[:1])
    assert_same(session.run([], FEED), EXPECTED)
    with pytest.raises(InvalidArgument, match=r"no output \['z'\]"):
        session.run(["z"], FEED)
    with pytest.raises(InvalidArgument, match="list of names"):
        session.run("y", FEED)


def test_inputs_and_outputs_are_described_as_onnxruntime_does():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        ports (double[batch, ?, 3] a, bool b, string[2] c, float16[1] d, seq(float[2]) e, int8[1] f)
        => (double[batch, ?, 3] p, bool q, string[2] r, float16[1] s, seq(float[2]) t, int8[1] u)
        <int8[1] f = {1}> {
            p = Identity(a)  q = Identity(b)  r = Identity(c)
            s = Identity(d)  t = Identity(e)  u = Identity(f)
        }""").SerializeToString()
    ours, theirs = InferenceSession(model), onnxruntime.InferenceSession(model, providers=[CPU])
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        actual, expected = (
            [(x.name, x.type, x.shape) for x in getattr(session, method)()]
            for session in (ours, theirs)
        )
        assert actual == expected


def test_an_initializer_that_is_an_input_may_be_fed(providers):
    model = parse("(float[3] x, float[3] w) => (float y) { y = Add(x, w) }", w=X[1])
    session = InferenceSession(model.SerializeToString(), providers=providers)
    for extra, weight in [({}, X[1]), ({"w": X[2]}, X[2]), ({}, X[1])]:
        assert_same(session.run(None, {"x": X[0]} | extra), [X[0] + weight])


def test_disabling_optimization_stops_fusion():
    model = parse("(float[N, 3] x) => (float y) { t = Relu(x)  y = Neg(t) }").SerializeToString()
    options = SessionOptions()
    assert len(InferenceSession(model, options).placement()) == 1
    options.graph_optimization_level = lockstep.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = InferenceSession(model, sess_options=options)
    assert len(session.placement()) == 2
    assert_same(session.run(None, {"x": X}), [-EXPECTED[0]])


def test_a_severity_out_of_range_is_refused():
    with pytest.raises(InvalidArgument, match="log_severity_level"):
        InferenceSession(PAIR, SessionOptions(log_severity_level=5))


def test_the_first_listed_provider_runs_the_model(providers):
    assert InferenceSession(PAIR).get_providers() == [CPU]
    assert lockstep.get_available_providers()[-1] == CPU
    session = InferenceSession(PAIR, None, providers, [{"precision": "fp32"}])
    assert session.get_providers() == providers
    assert_same(session.run(None, FEED), EXPECTED)


@pytest.mark.parametrize(
    ("listed", "options", "message"),
    [
        (["CudaExecutionProvider"], None, f"Did you mean '{CUDA}'"),
        (["Abacus"], None, "is no provider"),
        (CPU, None, "must be a list"),
        ([CPU], [{}, {}], "same length"),
        ([CPU], ["fp32"], "A provider is a name or a pair"),
        ([(CPU, "fp32")], None, "A provider is a name or a pair"),
        ([(CPU, {"precission": "fp32"})], None, "Did you mean 'precision'"),
        ([(CPU, {"precision": "fp16"})], None, "is no precision"),
        ([(CUDA, {"precision": "int8"}), CPU], None, "fp32, tf32, fp16"),
        ([(CUDA, {"device_id": -1}), CPU], None, "device_id"),
    ],
)
def test_wrong_providers_are_refused(listed, options, message):
    with pytest.raises(InvalidArgument, match=message):
        InferenceSession(PAIR, None, listed, options)


def test_cuda_alone_raises_without_a_gpu(pair_file):
    script = """
        import sys, lockstep
        assert lockstep.get_available_providers() == ["CPUExecutionProvider"]
        try:
            lockstep.InferenceSession(sys.argv[1], providers=["CUDAExecutionProvider"])
        except lockstep.DeviceError as error:
            print(error)
    """
    assert "NVIDIA driver" in run_script(script, pair_file, CUDA_VISIBLE_DEVICES="").stdout


def test_falling_back_to_the_cpu_warns_once_unless_silenced(pair_file):
    script = """
        import sys, lockstep
        for level in (2, 3):
            options = lockstep.SessionOptions(log_severity_level=level)
            listed = [("CUDAExecutionProvider", {"precision": "fp16"}), "CPUExecutionProvider"]
            session = lockstep.InferenceSession(sys.argv[1], options, listed)
            assert session.get_providers() == ["CPUExecutionProvider"]
            assert session.run(["m"], {"x": [[1, 2, 3]], "n": [5]})[0] == -5
    """
    (warning,) = run_script(script, pair_file, CUDA_VISIBLE_DEVICES="").stderr.splitlines()
    assert "runs on the CPU" in warning and "NVIDIA driver" in warning


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"x": X}, r"lacks \['n'\]"),
        (FEED | {"z": X}, r"unknown \['z'\]"),
        (FEED | {"x": X.astype(np.float64)}, "must have the type float32, but has float64"),
        (FEED | {"x": X[:, :2]}, r"shape \['N', 3\], but has \[4, 2\]"),
        (FEED | {"x": X[0]}, r"but has \[3\]"),
        (FEED | {"x": None}, "must be an array"),
        (FEED | {"x": [[1, 2, 3], [1]]}, "must be an array"),
        (FEED | {"x": [["1", "2", "3"]]}, "must be an array"),
        (FEED | {"n": [0.5]}, "without a loss"),
        ([X, N], "must be a dict"),
    ],
)
def test_a_wrong_feed_is_refused_and_does_no_harm(feed, message):
    session = InferenceSession(PAIR)
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, feed)
    assert_same(session.run(None, FEED), EXPECTED)


def test_feeds_may_have_any_layout(providers):
    session = InferenceSession(PAIR, providers=providers)
    forms = [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1],
        np.broadcast_to(X[0], X.shape),
        np.frombuffer(X.tobytes(), np.float32).reshape(X.shape),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape),
        X.astype(">f4"),
        X.tolist(),
    ]
    for x in forms:
        expected = [np.maximum(np.array(x, np.float32), 0), -N]
        assert_same(session.run(None, {"x": x, "n": N.tolist()}), expected, 0, 0)


def test_a_feed_changed_in_place_is_read_again(providers):
    session, x = InferenceSession(PAIR, providers=providers), X.copy()
    for _ in range(4):
        x += 1
        assert_same(session.run(["y"], {"x": x, "n": N}), [np.maximum(x, 0)])


def test_the_caller_owns_every_result(providers):
    model = parse(
        """(float[4, 3] x) => (float same, float weight, float y, float twin) {
            same = Identity(x)  weight = Identity(w)  y = Add(x, w)  twin = Identity(y)
        }""",
        w=X * 2,
    )
    session, x = InferenceSession(model.SerializeToString(), providers=providers), X.copy()
    kept = [x, *session.run(["y", "y"], {"x": x})]
    for _ in range(3):
        results = session.run(None, {"x": x})
        assert_same(results, [X, X * 2, X * 3, X * 3])
        for result in results:
            result.fill(np.nan)
        kept += results
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(kept, 2))


def test_many_threads_share_one_session(providers):
    session = InferenceSession(NETWORK, SessionOptions(intra_op_num_threads=2), providers)
    feeds = [{"x": random(1 + seed % 3, 16, 40, 40, seed=seed)} for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds * 6))
    assert_same(results, [session.run(None, feed) for feed in feeds] * 6, 0, 0)


def test_the_number_of_threads_changes_no_bit():
    feed = {"x": random(3, 16, 40, 40)}
    sessions = [InferenceSession(NETWORK, SessionOptions(threads)) for threads in (1, 2, 5)]
    assert len({tuple(y.tobytes() for y in session.run(None, feed)) for session in sessions}) == 1


def test_a_session_works_on_both_sides_of_a_fork(tmp_path):
    (tmp_path / "model.onnx").write_bytes(NETWORK)
    script = """
        import os, signal, sys, numpy, lockstep
        session = lockstep.InferenceSession(sys.argv[1], lockstep.SessionOptions(2))
        feed = {"x": numpy.random.default_rng(0).random((4, 16, 40, 40), numpy.float32)}
        before = session.run(None, feed)[0]
        child = os.fork()
        signal.alarm(60)
        assert (session.run(None, feed)[0] == before).all()
        assert child == 0 or os.waitpid(child, 0)[1] == 0
    """
    run_script(script, tmp_path / "model.onnx")
