"""IOBinding and OrtValue, on memory of the host and of the GPU."""

import gc
import weakref

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from support.engines import assert_same, skip_unless_present
from support.models import parse, random
from support.sessions import LAYERS, PAIR, WEIGHTS, calls_to, layers_of, session_on

import lockstep
from lockstep import InvalidArgument, OrtValue
from lockstep.api.devices import OrtDevice
from lockstep.runtime.execution import Execution

X, N = random(4, 3), np.arange(4)


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    skip_unless_present(request.param)
    return request.param


@pytest.fixture(params=["cpu", "cuda", "cpu-cuda", "cuda-cpu"])
def places(request):
    """Where the session runs, and where the caller's memory is."""
    skip_unless_present("cuda" if "cuda" in request.param else "cpu")
    names = request.param.split("-")
    return names[0], names[-1]


def value_on(place, array):
    return OrtValue.ortvalue_from_numpy(np.array(array), place)


def pointer(value, shape=None, offset=0):
    shape = value.shape() if shape is None else shape
    return value.device_name(), 0, value.element_type(), shape, value.data_ptr() + offset


def test_raw_pointers_are_read_and_written_by_each_run(places):
    runs_on, place = places
    session, rows = session_on(runs_on, LAYERS), random(40, 64)
    x, y, binding = value_on(place, rows), value_on(place, rows * 0), session.io_binding()
    binding.bind_input("x", *pointer(x))
    binding.bind_output("y", place, 0, np.float32, (40, 64), y.data_ptr())
    for scale in range(1, 6):
        x.update_inplace(rows * scale)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert_same([y.numpy(), x.numpy()], [layers_of(rows * scale), rows * scale])
    assert binding.get_outputs()[0].data_ptr() == y.data_ptr()


def test_outputs_bound_anew_to_a_device_are_never_overwritten(places):
    runs_on, place = places
    session, kept = session_on(runs_on, PAIR), []
    binding = lockstep.IOBinding(session)
    for rows in (4, 4, 2, 0, 4):
        binding.bind_output("m", place)
        binding.bind_output("y", place)
        binding.bind_ortvalue_input("x", value_on(place, X[:rows] + len(kept)))
        binding.bind_cpu_input("n", N[:rows])
        session.run_with_iobinding(binding)
        expected = [-N[:rows], np.maximum(X[:rows] + len(kept), 0)]
        assert_same(binding.copy_outputs_to_cpu(), expected)
        kept.append((binding.get_outputs(), expected))
    del session, binding
    for values, expected in kept:
        assert [value.device_name() for value in values] == [place] * 2
        assert_same([value.numpy() for value in values], expected)


@pytest.mark.parametrize("offset", [1, 4, 8, 16])
def test_misaligned_buffers_give_the_right_result_and_keep_their_surroundings(place, offset):
    session, rows = session_on(place, LAYERS), random(40, 64)
    margin = np.full(offset, 7, np.uint8)
    x = value_on(place, np.concatenate([margin, rows.view(np.uint8).ravel()]))
    y, binding = (
        value_on(place, np.full(rows.nbytes + 2 * offset, 7, np.uint8)),
        session.io_binding(),
    )
    binding.bind_input("x", place, 0, np.float32, rows.shape, x.data_ptr() + offset)
    binding.bind_output("y", place, 0, np.float32, rows.shape, y.data_ptr() + offset)
    for _ in range(3):
        session.run_with_iobinding(binding)
    before, result, after = np.split(y.numpy(), [offset, -offset])
    assert_same(result.copy().view(np.float32).reshape(rows.shape), layers_of(rows))
    assert_same([before, after], [margin, margin])


@pytest.mark.parametrize("shift", [0, 64])
def test_an_output_may_share_memory_with_an_input(place, shift):
    model = parse("(float[64, 64] x) => (float y) { y = MatMul(x, w) }", w=WEIGHTS[0])
    session, expected = session_on(place, model), random(64 * 65)
    memory, binding = value_on(place, expected), session.io_binding()
    binding.bind_input("x", *pointer(memory, (64, 64)))
    binding.bind_output("y", *pointer(memory, (64, 64), 4 * shift))
    for _ in range(3):
        session.run_with_iobinding(binding)
        expected[shift:][:4096] = (expected[:4096].reshape(64, 64) @ WEIGHTS[0]).ravel()
        assert_same(memory.numpy(), expected)


def test_outputs_that_are_inputs_weights_or_twins_each_get_their_value(place):
    model = parse(
        """(float[4, 3] a, float[4, 3] b) => (float p, float q, float k, float y, float twin) {
            p = Identity(a)  q = Identity(b)  k = Identity(w)  y = Sub(a, b)  twin = Identity(y)
        }""",
        w=X * 3,
    )
    session = session_on(place, model)
    a, b, *others = [value_on(place, X * scale) for scale in (2, 1, 0, 0, 0)]
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", a)
    binding.bind_ortvalue_input("b", b)
    for name, value in zip(["p", "q", "k", "y", "twin"], [b, a, *others], strict=True):
        binding.bind_ortvalue_output(name, value)
    for first, second in [(X * 2, X), (X, X * 2)] * 2:
        session.run_with_iobinding(binding)
        expected = [first, second, X * 3, first - second, first - second]
        assert_same(binding.copy_outputs_to_cpu(), expected)
    for name in ["p", "q", "k", "y", "twin"]:
        binding.bind_output(name, place)
    session.run_with_iobinding(binding)
    assert len({value.data_ptr() for value in [a, b, *binding.get_outputs()]}) == 7
    assert_same(binding.copy_outputs_to_cpu(), [X * 2, X, X * 3, X, X])


def test_a_buffer_that_does_not_fit_is_refused_and_untouched(place):
    session, memory = session_on(place, PAIR), value_on(place, np.full(24, 7, np.float32))
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("n", N)
    with pytest.raises(InvalidArgument, match="Bind at least one"):
        session.run_with_iobinding(binding)
    with pytest.raises(InvalidArgument, match=r"'m' is a tensor\(int64\).*float32"):
        binding.bind_ortvalue_output("m", memory)
    for shape in [(2, 3), (3, 4), (8, 3), (12,)]:
        binding.bind_output("y", *pointer(memory, shape))
        with pytest.raises(InvalidArgument, match=rf"'y' .* \[4, 3\], but .* \[{shape[0]}"):
            session.run_with_iobinding(binding)
    binding.bind_output("y", *pointer(memory, (4, 3)))
    binding.bind_output("m", place, 0, np.int64, (4,), memory.data_ptr() + 32)
    with pytest.raises(InvalidArgument, match=r"'y' and 'm' .* overlaps"):
        session.run_with_iobinding(binding)
    assert (memory.numpy() == 7).all()
    binding.bind_output("m")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [np.maximum(X, 0), -N])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("z", ("cpu", 0, np.float32, (4, 3), X.ctypes.data), "no input 'z'"),
        ("x", ("tpu", 0, np.float32, (4, 3), X.ctypes.data), "'cpu' or 'cuda'"),
        ("x", ("cpu", 0, np.int32, (4, 3), X.ctypes.data), "must have the type float32"),
        ("x", ("cpu", 0, np.complex64, (2, 3), X.ctypes.data), "numeric type"),
        ("x", ("cpu", 0, onnx.TensorProto.INT4, (4, 3), X.ctypes.data), "packs"),
        ("x", ("cpu", 0, np.float32, (3, 4), X.ctypes.data), "must have the shape"),
        ("x", ("cpu", 0, np.float32, (-1, 3), X.ctypes.data), "cannot have the shape"),
        ("x", ("cpu", 0, np.float32, (1 << 62, 3), X.ctypes.data), "cannot have the shape"),
        ("x", ("cpu", 0, np.float32, (4, 3), 0), "the pointer 0"),
    ],
)
def test_a_wrong_input_is_refused_when_it_is_bound(name, arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        session_on("cpu", PAIR).io_binding().bind_input(name, *arguments)


def test_bound_arrays_may_be_strided_but_outputs_not_read_only(place):
    session, x, y = session_on(place, PAIR), np.asfortranarray(X), np.zeros((4, 6), np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_cpu_input("n", N.tolist())
    binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(y[:, ::2]))
    for _ in range(3):
        x += 1
        session.run_with_iobinding(binding)
        assert_same([y[:, ::2], y[:, 1::2]], [np.maximum(x, 0), X * 0])
    with pytest.raises(InvalidArgument, match="read-only"):
        binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(np.broadcast_to(X, (4, 3))))


def test_repeated_runs_replay_and_survive_other_runs_between_them(place, monkeypatch):
    session, rows = session_on(place, LAYERS), random(40, 64)
    x, y, binding = value_on(place, rows), value_on(place, rows * 0), session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    stepped = calls_to(monkeypatch, Execution, "run")
    for _ in range(5):
        session.run_with_iobinding(binding)
    assert len(stepped) == 2
    # The second of these moves the arena.
    for other in (random(8, 64), random(900, 64), random(8, 64)):
        assert_same(session.run(None, {"x": other}), [layers_of(other)])
        rows += 1
        x.update_inplace(rows)
        session.run_with_iobinding(binding)
        assert_same(y.numpy(), layers_of(rows))
    with pytest.raises(lockstep.Fail, match="terminate"):
        session.run_with_iobinding(binding, lockstep.RunOptions(terminate=True))


def test_a_replay_reports_a_bad_index_and_recovers(place):
    model = parse("(float[4, 3] x, int64[2] i) => (float y) { [pick] y = Gather(x, i) }")
    session, indices = session_on(place, model), value_on(place, [0, 1])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value_on(place, X))
    binding.bind_ortvalue_input("i", indices)
    binding.bind_ortvalue_output("y", value_on(place, X[:2] * 0))
    for _ in range(3):
        indices.update_inplace(np.array([3, 1]))
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [X[[3, 1]]])
        indices.update_inplace(np.array([3, 9]))
        with pytest.raises(InvalidArgument, match=r"'pick'.*index 9"):
            session.run_with_iobinding(binding)


def test_values_that_decide_shapes_and_containers_are_read_in_each_run(place):
    model = parse("""(float[12] x, int64[2] shape, string[1] word)
        => (float y, int64 found, seq(float) parts, string same) {
        y = Reshape(x, shape)  found = NonZero(y)  parts = SequenceConstruct(y)
        same = Identity(word)
    }""")
    session, shape = session_on(place, model), value_on(place, [4, 3])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value_on(place, X.ravel()))
    binding.bind_ortvalue_input("shape", shape)
    binding.bind_cpu_input("word", np.array(["é"]))
    for output in session.get_outputs():
        binding.bind_output(output.name, place)
    for wanted in [(4, 3), (2, 6), (4, 3)]:
        shape.update_inplace(np.array(wanted))
        session.run_with_iobinding(binding)
        y = X.reshape(wanted)
        assert_same(binding.copy_outputs_to_cpu(), [y, np.array(y.nonzero()), [y], np.array(["é"])])
    assert binding.get_outputs()[2].data_type() == "seq(tensor(float))"


def test_run_takes_ortvalues(places):
    runs_on, place = places
    session, feed = session_on(runs_on, PAIR), {"x": value_on(place, X), "n": value_on(place, N)}
    assert_same(session.run(None, feed), [np.maximum(X, 0), -N])
    (m,) = session.run_with_ort_values(["m"], feed)
    assert_same(m.numpy(), -N)
    with pytest.raises(InvalidArgument, match="'n' must have the type int64, but has float32"):
        session.run(None, feed | {"n": value_on(place, X[0])})


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 3), (4, 3)])
def test_dlpack_shares_memory_both_ways(place, dtype, shape):
    array = np.asarray(random(*shape) * 4).astype(dtype)
    value = value_on(place, array)
    assert (value.shape(), value.tensor_size_in_bytes()) == (list(shape), array.nbytes)
    assert value.element_type() == onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    for shared in (OrtValue.from_dlpack(value), OrtValue.from_dlpack(value.__dlpack__())):
        assert shared.device_name() == place
        assert shared.data_ptr() == value.data_ptr() or not array.size
        assert_same(np.asarray(shared), array, 0, 0)
    with pytest.raises(InvalidArgument, match=r"contents are .* \[7\]"):
        value.update_inplace(np.zeros(7, dtype))


def test_shared_memory_lives_exactly_as_long_as_its_users():
    array = X.copy()
    alive, capsule = weakref.ref(array), array.T.__dlpack__()
    gc.disable()
    try:
        back = np.from_dlpack(OrtValue.from_dlpack(capsule))
        with pytest.raises(InvalidArgument, match="unused DLPack capsule"):
            OrtValue.from_dlpack(capsule)
        del array, capsule
        assert alive() is not None and np.shares_memory(back, alive())
        assert_same(back, X.T)
        del back
        assert alive() is None
    finally:
        gc.enable()


def test_an_output_bound_without_a_buffer_shows_each_later_run(places):
    runs_on, place = places
    session, rows = session_on(runs_on, LAYERS), random(4, 64)
    x, binding = value_on(place, rows), session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", OrtDevice.make(place, 0))
    session.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    for scale in range(2, 8):
        if scale < 6:
            x.update_inplace(rows * scale)
        else:
            binding.bind_cpu_input("x", rows * scale)
        session.run_with_iobinding(binding)
        assert_same(y.numpy(), layers_of(rows * scale))
        assert binding.get_outputs()[0].data_ptr() == y.data_ptr()
    binding.bind_ortvalue_input("x", y)
    for _ in range(4):
        expected = layers_of(y.numpy())
        session.run_with_iobinding(binding)
        assert_same(y.numpy(), expected)


def test_another_shape_or_binding_again_gives_an_output_new_memory(place):
    session = session_on(place, LAYERS)
    binding, feeds, kept = session.io_binding(), [random(n, 64, seed=n) for n in (4, 5, 4)], []
    binding.bind_output("y", place)
    for number, x in enumerate([*feeds, -feeds[2]]):
        if number == len(feeds):
            binding.bind_output("y", place)
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        kept.append((binding.get_outputs()[0], layers_of(x)))
    for y, expected in kept:
        assert_same(y.numpy(), expected)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_an_ortdevice_describes_itself_as_in_onnxruntime(name):
    ours, theirs = OrtDevice.make(name, 1), onnxruntime.OrtDevice.make(name, 1)
    for method in ("device_type", "device_id", "device_vendor_id", "device_mem_type"):
        assert getattr(ours, method)() == getattr(theirs, method)()
    native = OrtDevice(getattr(OrtDevice, name)(), ours.default_memory(), 1)
    assert (native.device_type(), native.device_id()) == (theirs.device_type(), 1)
    with pytest.raises(InvalidArgument, match="'cpu' or 'cuda', not 'dml'"):
        OrtDevice.make("dml", 0)
