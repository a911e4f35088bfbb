"""Other libraries' tensors and streams on the GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.engines import assert_same, skip_unless_present
from support.models import parse, random
from support.sessions import LAYERS, calls_to, layers_of, session_on

from lockstep import InvalidArgument, OrtValue
from lockstep.runtime.cuda.driver import Driver
from lockstep.runtime.cuda.workspace import CudaWorkspace

ROWS = random(64, 64)
# Long enough that a run which does not wait would certainly come first.
CYCLES = 200_000_000


@pytest.fixture(autouse=True)
def gpu():
    skip_unless_present("cuda")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


class CudaArray:
    """Offers a view of an OrtValue through `__cuda_array_interface__` alone."""

    def __init__(self, value, offset=0, **changes):
        self.value, interface = value, value.__cuda_array_interface__
        data = interface["data"][0] + offset, False
        self.__cuda_array_interface__ = interface | {"data": data} | changes


def on_gpu(array):
    return OrtValue.ortvalue_from_numpy(array, "cuda")


def bound(session, x, y):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.from_dlpack(x))
    binding.bind_ortvalue_output("y", OrtValue.from_dlpack(y))
    return binding


def names_in(calls):
    return [call[0] for call in calls]


def test_cuda_arrays_may_have_any_strides():
    session, base = session_on("cuda", LAYERS), random(128, 128)
    value = on_gpu(base)
    views = [base[:64, :64], base[::2, 1::2].T, base[::-2, :63:-1], base[:0, :64], base[5:6, 64:]]
    for view in [*views, np.broadcast_to(base[3, 64:], (9, 64))]:
        offset = view.ctypes.data - base.ctypes.data
        array = CudaArray(value, offset, shape=view.shape, strides=view.strides)
        assert_same(session.run(None, {"x": array}), [layers_of(view)])
        assert_same(OrtValue.from_dlpack(array).numpy(), view, 0, 0)
    target = CudaArray(value, 4, shape=(64, 64), strides=(8, 1024))
    session.run_with_iobinding(bound(session, on_gpu(ROWS), target))
    base[::2, 1::2] = layers_of(ROWS).T
    assert_same(value.numpy(), base)


def test_cuda_refuses_a_pointer_to_the_host():
    binding = session_on("cuda", LAYERS).io_binding()
    with pytest.raises(InvalidArgument, match="not memory of GPU 0"):
        binding.bind_input("x", "cuda", 0, np.float32, ROWS.shape, ROWS.ctypes.data)


def test_cuda_replays_one_graph_straight_into_the_output(monkeypatch):
    session, y = session_on("cuda", LAYERS), on_gpu(ROWS * 0)
    binding, calls = bound(session, on_gpu(ROWS), y), calls_to(monkeypatch, Driver, "call")
    launches = calls_to(monkeypatch, CudaWorkspace, "_launch_graph")
    for _ in range(6):
        session.run_with_iobinding(binding)
    names = names_in(calls)
    assert (names.count("cuGraphInstantiateWithFlags"), len(launches)) == (1, 5)
    assert not [name for name in names if name.startswith("cuMemcpy")]
    assert_same(y.numpy(), layers_of(ROWS))


def test_cuda_run_takes_torch_tensors_without_the_host(torch, monkeypatch):
    session, x = session_on("cuda", LAYERS), torch.from_numpy(random(65, 64)).cuda()
    for view in (x, x[:64].T, x[::2], x.flatten()[1:-63].view(64, 64), x[:1].expand(5, 64), x[:0]):
        calls = calls_to(monkeypatch, Driver, "call")
        assert_same(session.run(None, {"x": view}), [layers_of(view.cpu().numpy())])
        assert "cuMemcpyHtoDAsync_v2" not in names_in(calls)
        assert names_in(calls).count("cuMemcpyDtoHAsync_v2") <= 1
    with pytest.raises(InvalidArgument, match="'x' must have the type float32, but has bfloat16"):
        session.run(None, {"x": x.bfloat16()})
    with pytest.raises(InvalidArgument, match=r"'x'.*detach"):
        session.run(None, {"x": x.clone().requires_grad_()})


@pytest.mark.parametrize("runs_on", ["cuda", "cpu"])
@pytest.mark.parametrize("is_default", [True, False])
def test_cuda_run_waits_for_torchs_current_stream(torch, runs_on, is_default):
    session, x = session_on(runs_on, LAYERS), torch.from_numpy(ROWS).cuda()
    with torch.cuda.stream(torch.cuda.default_stream() if is_default else torch.cuda.Stream()):
        for scale in (2, 4, 8):
            torch.cuda._sleep(CYCLES)
            x *= 2
            assert_same(session.run(None, {"x": x}), [layers_of(ROWS * scale)])


def test_cuda_run_waits_for_the_stream_of_a_cuda_array(torch):
    session, value, stream = session_on("cuda", LAYERS), on_gpu(ROWS), torch.cuda.Stream()
    x = torch.as_tensor(value, device="cuda")
    assert x.data_ptr() == value.data_ptr()
    for scale in (2, 4, 8):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(CYCLES)
            x *= 2
        feed = {"x": CudaArray(value, stream=stream.cuda_stream)}
        assert_same(session.run(None, feed), [layers_of(ROWS * scale)])


@pytest.mark.parametrize("way", ["default stream", "user_compute_stream", "synchronize_inputs"])
def test_cuda_bound_runs_come_after_the_callers_work(torch, way):
    stream = torch.cuda.default_stream() if way == "default stream" else torch.cuda.Stream()
    options = {way: str(stream.cuda_stream)} if way == "user_compute_stream" else {}
    session, x = session_on("cuda", LAYERS, **options), torch.from_numpy(ROWS).cuda()
    y, binding = torch.empty_like(x), session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    for step in range(1, 5):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(CYCLES)
            x += 1
        if way == "synchronize_inputs":
            binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert_same(y.cpu().numpy(), layers_of(ROWS + step))


def test_cuda_threads_share_a_callers_stream(torch):
    stream = torch.cuda.Stream()
    session = session_on("cuda", LAYERS, user_compute_stream=stream.cuda_stream)
    feeds = [random(8 + seed % 3, 64, seed=seed) for seed in range(6)] * 10
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: session.run(None, {"x": x})[0], feeds))
    assert_same(results, list(map(layers_of, feeds)))


@pytest.mark.parametrize("name", ["float", "bfloat16"])
def test_cuda_outputs_go_to_torch_and_outlive_the_session(torch, name):
    session = session_on("cuda", parse(f"({name}[N, 64] x) => ({name} y) {{ y = Neg(x) }}"))
    x, binding = torch.from_numpy(ROWS).to("cuda", getattr(torch, name)), session.io_binding()
    kept = []
    for scale in (1, 2, 4):
        binding.bind_output("y", "cuda")
        binding.bind_ortvalue_input("x", OrtValue.from_dlpack(x * scale))
        session.run_with_iobinding(binding)
        kept.append(torch.from_dlpack(binding.get_outputs()[0]))
        assert kept[-1].data_ptr() == binding.get_outputs()[0].data_ptr()
    del session, binding
    assert all(torch.equal(y, -x * scale) for y, scale in zip(kept, (1, 2, 4), strict=True))


def test_cuda_shares_arrays_with_cupy(cupy):
    session, host = session_on("cuda", LAYERS), np.ascontiguousarray(ROWS[::-1])
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(host)
        assert_same(session.run(None, {"x": x}), [layers_of(host)])
        assert_same(session.run(None, {"x": x.T}), [layers_of(host.T)])
        assert_same(session.run(None, {"x": x[::-1]}), [layers_of(ROWS)])
        y = cupy.empty((64, 64), np.float32)
        binding = bound(session, x, y)
        session.run_with_iobinding(binding)
    (value,) = binding.get_outputs()
    for shared in (cupy.asarray(value), cupy.from_dlpack(value)):
        assert shared.data.ptr == y.data.ptr
        assert_same(shared.get(), layers_of(host))
