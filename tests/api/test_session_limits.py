"""Values and loads that must end in an error or in nothing, and leave the session working."""

import gc
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.engines import assert_same, skip_unless_present
from support.models import parse, random
from support.processes import run_script
from support.sessions import LAYERS, PROVIDERS, layers_of, session_on

import lockstep
from lockstep import InvalidArgument, OutOfMemory
from lockstep.runtime.cuda.card import Card

only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
FOREVER = np.array((1 << 63) - 1)


def loop(step, condition="Identity(go)", start="start"):
    return parse(f"""(float[N] x, int64 trips, bool start) => (float y) {{
        y = Loop(trips, {start}, x) <body = step (int64 i, bool go, float[N] v)
        => (bool on, float w) {{ {step}  on = {condition} }}>
    }}""")


LOOPS = {
    "native": loop("w = Neg(v)", start=""),
    "native with a condition": loop(
        "w = Neg(v)  top = ReduceMax<keepdims = 0>(w)  bad = IsNaN(top)", "Not(bad)"
    ),
    "host-stepped": loop(
        "u = Unique(v)  top = ReduceMax(u)  zero = Sub(top, top)  w = Sub(zero, v)"
    ),
}


@pytest.fixture(params=PROVIDERS)
def place(request):
    skip_unless_present(request.param)
    return request.param


class TerminateLater:
    """Turns on while the loop is running."""

    looks = 0

    @property
    def terminate(self):
        self.looks += 1
        return self.looks > 8


@pytest.mark.parametrize("kind", LOOPS)
def test_terminate_stops_an_endless_loop(place, kind):
    session, x = session_on(place, LOOPS[kind]), random(3)
    feed, options = {"x": x, "trips": FOREVER, "start": np.array(True)}, lockstep.RunOptions()
    with pytest.raises(lockstep.Fail, match="terminate"):
        session.run(None, feed, TerminateLater())
    threading.Timer(0.02, setattr, (options, "terminate", True)).start()
    with pytest.raises(lockstep.Fail, match="terminate"):
        session.run(None, feed, options)
    options.terminate = False
    assert_same(session.run(None, feed | {"trips": np.array(3)}, options), [-x])


def test_ctrl_c_stops_an_endless_loop(place, tmp_path):
    paths = [tmp_path / f"{kind}.onnx" for kind in LOOPS]
    for path, model in zip(paths, LOOPS.values(), strict=True):
        path.write_bytes(model.SerializeToString())
    script = """
        import signal, sys, threading, lockstep
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for path in sys.argv[2:]:
            session = lockstep.InferenceSession(path, providers=sys.argv[1:2])
            feed = {"x": [2.0], "trips": 3, "start": True}
            assert session.run(None, feed)[0] == -2
            try:
                threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
                session.run(None, feed | {"trips": 2**63 - 1})
            except KeyboardInterrupt:
                print(session.run(None, feed)[0])
    """
    assert run_script(script, PROVIDERS[place], *paths).stdout.split() == ["[-2.]"] * 3


GROWING = {
    "output": "[grow] y = Expand(x, shape)",
    "arena": "[grow] a = Expand(x, shape)  b = CumSum(a, zero)  y = ReduceSum(b)",
    "flattened": "[grow] a = Expand(x, shape)  y = Flatten<axis = 0>(a)",
    "tiled": "a = Tile(x, shape)  [grow] y = Tile(a, shape)",
    "never stored": "[grow] a = Expand(x, shape)  y = ReduceSum(a)",
}


def growing(place, kind):
    graph = f"(float[A, B] x, int64[2] shape) => (float y) {{ {GROWING[kind]} }}"
    return session_on(place, parse(graph, zero=np.array(0)))


def grow(session, *shape):
    return session.run(None, {"x": np.ones((1, 1), np.float32), "shape": np.array(shape)})[0]


@pytest.mark.parametrize("kind", ["output", "arena"])
def test_a_tensor_larger_than_memory_is_refused(place, kind):
    session = growing(place, kind)
    with pytest.raises(OutOfMemory, match=r"node.* writes 70,368,744,177,664 bytes.* has \d"):
        grow(session, 1 << 22, 1 << 22)
    assert grow(session, 1, 3).sum() == 3


@pytest.mark.parametrize("kind", GROWING)
def test_sizes_that_wrap_around_64_bits_are_refused(place, kind):
    session = growing(place, kind)
    for shape in [(1 << 32, 1 << 32), (1 << 31, 1 << 31), (1 << 40, (1 << 24) + 1), (1 << 47, 4)]:
        with pytest.raises(OutOfMemory, match=rf"shape \[{shape[0]}, {shape[1]}\]"):
            grow(session, *shape)
    assert grow(session, 1, 1).sum() == 1


def test_an_extent_that_wraps_around_to_a_small_one_is_refused(place):
    model = parse("(float[N] x, int64[1] n) => (float y) { [grow] y = Tile(x, n) }")
    session, x = session_on(place, model), np.ones(1 << 17, np.float32)
    with pytest.raises(OutOfMemory, match=rf"'grow'.* shape \[{1 << 64}\]"):
        session.run(None, {"x": x, "n": [1 << 47]})


def test_a_range_longer_than_any_integer_is_refused(place):
    model = parse("(int64 start, int64 end) => (int64 y) { y = Range(start, end, one) }", one=1)
    session, far = session_on(place, model), (1 << 63) - 2
    for end in (1 << 62, far):
        with pytest.raises(OutOfMemory, match="Range"):
            session.run(None, {"start": -end, "end": end})
    assert session.run(None, {"start": far - 1, "end": far + 1})[0].tolist() == [far - 1, far]


@pytest.mark.parametrize("extent", [1 << 22, 1 << 32])
def test_a_fixed_size_beyond_memory_is_refused(place, extent):
    model = parse("(float[1] x) => (float y) { y = Expand(x, shape) }", shape=[extent] * 2)
    with pytest.raises(OutOfMemory, match="Expand"):
        session_on(place, model).run(None, {"x": [1]})


def test_a_loop_whose_stack_cannot_fit_is_refused(place):
    model = parse("""(float[3] x, int64 trips) => (float y) {
        [steps] y = Loop(trips, ) <body = step (int64 i, bool go) => (bool on, float row) {
            on = Identity(go)  row = Neg(x)
        }>
    }""")
    session, x = session_on(place, model), random(3)
    with pytest.raises(OutOfMemory, match=rf"'steps'.* {12 * int(FOREVER):,} bytes"):
        session.run(None, {"x": x, "trips": FOREVER})
    assert_same(session.run(None, {"x": x, "trips": 2}), [np.stack([-x, -x])])


def test_a_bad_index_or_size_names_the_node_and_does_no_harm(place):
    model = parse("""(float[N, 3] x, int64[K] i, float[M, 3] z) => (float y) {
        [pick] rows = Gather(x, i)  [join] y = Add(rows, z)
    }""")
    session, x = session_on(place, model), random(4, 3)
    for index in (4, -5, 1 << 40, -(1 << 63), (1 << 63) - 1):
        with pytest.raises(InvalidArgument, match=rf"'pick'.*index {index} .*-4 to 3"):
            session.run(None, {"x": x, "i": [0, index], "z": x[:2]})
        assert_same(session.run(None, {"x": x, "i": [0, -1], "z": x[:2]}), [x[[0, 3]] + x[:2]])
    with pytest.raises(InvalidArgument, match=r"'join'.*2.*3"):
        session.run(None, {"x": x, "i": [0, 1], "z": x[:3]})
    assert_same(
        session_on(place, LAYERS).run(None, {"x": random(2, 64)}), [layers_of(random(2, 64))]
    )


@pytest.mark.parametrize("name", ["int8", "int32", "int64", "uint64"])
def test_integer_division_never_signals(place, name):
    model = parse(f"""({name}[N] a, {name}[N] b) => ({name} q, {name} r, {name} f) {{
        q = Div(a, b)  r = Mod(a, b)  f = Mod<fmod = 1>(a, b)
    }}""")
    lowest = np.iinfo(name).min
    a, b = (np.array(x).astype(name) for x in ([7, 0, lowest, lowest, 7], [0, 0, 0, -1, 2]))
    session = session_on(place, model)
    with pytest.raises(InvalidArgument, match="divided by zero"):
        session.run(None, {"a": a, "b": b})
    quotient, *remainders = session.run(None, {"a": a[3:], "b": b[3:]})
    assert quotient.tolist() == [lowest, 3]
    assert [x.tolist() for x in remainders] == [[0, 1]] * 2


def test_sizes_divided_by_zero_never_signal(place):
    model = parse("""(float[N] x, float[M] z) => (int64 q, int64 r) {
        n = Shape(x)  m = Shape(z)  q = Div(n, m)  r = Mod(n, m)
    }""")
    session = session_on(place, model)
    with pytest.raises(InvalidArgument, match=r"Div node .* divided by zero"):
        session.run(None, {"x": random(7), "z": random(0)})
    assert session.run(None, {"x": random(7), "z": random(2)}) == [3, 1]


def test_a_scalar_may_be_fed_in_any_form(place):
    session = session_on(place, parse("(int32 x) => (int32 y) { y = Neg(x) }"))
    unaligned = np.frombuffer(b"\0" + np.int32(258).tobytes(), np.int32, offset=1).reshape(())
    for x in (258, np.int32(258), np.array(258, np.int32), np.array(258, ">i4"), unaligned):
        assert_same(session.run(None, {"x": x}), [np.int32(-258)])
        assert x == 258


def test_threads_that_need_new_variants_or_fail_do_not_disturb_each_other(place):
    model = parse("""(float[A, B] x, float[C, D] z, int64[1] i) => (float y) {
        s = Add(x, z)  y = Gather(s, i)
    }""")
    session, x = session_on(place, model), random(3, 4)

    def work(number):
        z = [x, x[:1], x[:, :1]][number % 3]
        with pytest.raises(InvalidArgument, match=f"index {number + 3} "):
            session.run(None, {"x": x, "z": z, "i": [number + 3]})
        assert_same(session.run(None, {"x": x, "z": z, "i": [2]}), [(x + z)[2:]])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(120)))


def script_on(tmp_path, model, script, *arguments):
    """The script finds the model's path in `path`, and the process's memory in `resident()`."""
    (tmp_path / "model.onnx").write_bytes(model)
    preamble = """
        import gc, os, pathlib, signal, sys, time, numpy as np, lockstep
        path = sys.argv[1]
        page = os.sysconf("SC_PAGESIZE")
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * page
    """
    return run_script(preamble + script, tmp_path / "model.onnx", *arguments)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_compiles_and_runs_while_its_parent_is_busy(tmp_path):
    model = parse("(float[A, B] x, float[C, B] z) => (float y) { y = Sub(x, z) }")
    script = """
        import queue, threading
        session = lockstep.InferenceSession(path, lockstep.SessionOptions(2))
        x, results = np.ones((512, 512), np.float32), queue.Queue()

        def run_async(z):
            session.run_async(None, {"x": x, "z": z}, lambda y, *_: results.put(y[0]), None)
            return results.get()

        assert not run_async(x).any()
        feeds = [{"x": x, "z": x}] * 300
        threading.Thread(target=lambda: [session.run(None, y)[0].any() for y in feeds]).start()
        child = os.fork()
        signal.alarm(90)
        if child == 0:
            os._exit(int(run_async(x[:1]).any()))
        assert os.waitpid(child, 0)[1] == 0
    """
    script_on(tmp_path, model.SerializeToString(), script)


@only_on_linux
def test_memory_is_bounded_over_thousands_of_shapes(place, tmp_path):
    script = """
        session = lockstep.InferenceSession(path, providers=sys.argv[2:])
        x = np.ones((3000, 64), np.float32)
        for rows in (*range(3000, 2990, -1), *range(1, 3000, 50)):
            session.run(None, {"x": x[:rows]})
        gc.disable()
        before, blocks = resident(), sys.getallocatedblocks()
        for rows in range(1, 2000):
            session.run(None, {"x": x[:rows]})
        assert resident() - before < 4 << 20 and sys.getallocatedblocks() - blocks < 1000
    """
    script_on(tmp_path, LAYERS, script, PROVIDERS[place])


@only_on_linux
def test_dropping_a_session_returns_its_memory_and_code_at_once(tmp_path):
    model = parse(
        "(float[N, 4096] x) => (float y) { a = MatMul(x, w)  b = Softmax(a)  y = Add(a, b) }",
        w=np.ones((4096, 3072), np.float32),
    )
    script = """
        def code_bytes():
            rows = [line.split() for line in open("/proc/self/maps")]
            spans = [row[0].split("-") for row in rows if "x" in row[1] and len(row) == 5]
            return sum(int(end, 16) - int(start, 16) for start, end in spans)

        def private():
            # Without the pages of LLVM's library, which a compile touches.
            return resident() - int(open("/proc/self/statm").read().split()[2]) * page

        import threading, lockstep.compiler.pipeline
        gc.disable()
        x, before, code = np.ones((8, 4096), np.float32), private(), []
        for start in ("cold", "warm"):
            session = lockstep.InferenceSession(path, lockstep.SessionOptions(2))
            session.run(None, {"x": x})
            [thread.join() for thread in threading.enumerate() if thread.name == "lockstep-cache"]
            loaded, loaded_code = resident(), code_bytes()
            del session
            assert loaded - resident() > 47 << 20, (start, loaded - resident())
            assert private() - before < 40 << 20, (start, private() - before)
            assert code_bytes() < loaded_code, start
            code.append(code_bytes())
        assert code[0] == code[1]
    """
    script_on(tmp_path, model.SerializeToString(), script)


@only_on_linux
def test_an_allocation_that_the_system_denies_is_an_error_of_lockstep(tmp_path):
    model = parse("(int64[1] shape) => (float y) { y = ConstantOfShape(shape) }")
    script = """
        import resource
        session = lockstep.InferenceSession(path, lockstep.SessionOptions(1))
        mapped = int(open("/proc/self/statm").read().split()[0]) * page
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (64 << 20),) * 2)
        try:
            session.run(None, {"shape": [1 << 26]})
        except lockstep.OutOfMemory as error:
            print(error, session.run(None, {"shape": [2]}))
    """
    printed = script_on(tmp_path, model.SerializeToString(), script).stdout
    assert "256. MiB" in printed and "array([0., 0.]" in printed


@only_on_linux
def test_idle_workers_sleep(tmp_path):
    script = """
        import threading
        session = lockstep.InferenceSession(path, lockstep.SessionOptions(3))
        session.run(None, {"x": np.ones((2000, 64), np.float32)})
        workers = [x.native_id for x in threading.enumerate() if x.name == "lockstep"]
        assert len(workers) == 2

        def activity():
            texts = [pathlib.Path(f"/proc/self/task/{x}/stat").read_text() for x in workers]
            rows = [text.rpartition(")")[2].split() for text in texts]
            return [(row[0], row[11], row[12]) for row in rows]

        signal.alarm(60)
        while any(state != "S" for state, *_ in activity()):
            time.sleep(0.01)
        time.sleep(0.2)
        asleep = activity()
        time.sleep(0.2)
        assert activity() == asleep and all(state == "S" for state, *_ in asleep)
    """
    script_on(tmp_path, LAYERS, script)


@pytest.fixture
def gpu_memory(monkeypatch):
    """The bytes of each allocation that is still alive, with the cycle collector off."""
    skip_unless_present("cuda")
    alive, allocate = weakref.WeakKeyDictionary(), Card.allocate

    def recorded(card, nbytes):
        memory = allocate(card, nbytes)
        alive[memory] = nbytes
        return memory

    monkeypatch.setattr(Card, "allocate", recorded)
    gc.disable()
    yield alive
    gc.enable()


def test_cuda_memory_is_bounded_and_returned_at_once(gpu_memory):
    session, x = session_on("cuda", LAYERS), random(2000, 64)
    for rows in (*range(1, 2001), 2000, 2000):
        session.run(None, {"x": x[:rows]})
    assert x.nbytes < sum(gpu_memory.values()) < 24 * x.nbytes
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    del session, binding
    assert not gpu_memory


def test_cuda_stays_within_gpu_mem_limit(gpu_memory):
    limit, x = 8 << 20, random(40_000, 64)
    session = session_on("cuda", LAYERS, gpu_mem_limit=limit)
    assert session.get_provider_options()[PROVIDERS["cuda"]]["gpu_mem_limit"] == str(limit)
    # Buffers kept for all these sizes would be over the limit.
    for rows in range(500, 5001, 250):
        assert_same(session.run(None, {"x": x[:rows]}), [layers_of(x[:rows])])
        assert sum(gpu_memory.values()) <= limit
    for rows in (40_000, 10_000):
        with pytest.raises(OutOfMemory, match="gpu_mem_limit allows 8,388,608 bytes"):
            session.run(None, {"x": x[:rows]})
    assert_same(session.run(None, {"x": x[:7000]}), [layers_of(x[:7000])])
    with pytest.raises(OutOfMemory, match="gpu_mem_limit allows 1,000 bytes"):
        session_on("cuda", LAYERS, gpu_mem_limit=1000)
