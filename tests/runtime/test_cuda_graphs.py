"""CUDA graphs, which are built from nodes."""

import threading

import pytest
from support.engines import assert_same, skip_unless_present
from support.mock_driver import use_driver
from support.models import parse, random, whole
from support.sessions import LAYERS, layers_of, session_on

from lockstep.runtime.cuda.card import open_card

HOPPER = ("NVIDIA H100", 90)


@pytest.mark.parametrize(
    ("version", "lacks", "edge"),
    [(12000, ["cuGraphAddDependencies_v2"], bytes(8)), (12030, [], bytes([1, 0, 1, *[0] * 5]))],
)
def test_edges_are_programmatic_where_the_driver_has_them(
    monkeypatch, tmp_path, version, lacks, edge
):
    driver = use_driver(monkeypatch, tmp_path, cards=[HOPPER], version=version, lacks=lacks)
    session = session_on("cuda", LAYERS, use_tensor_cores=False)
    for _ in range(4):
        session.run(None, {"x": random(8, 64)})
    ((first, *later),) = driver.graphs.values()
    assert not first.edges and [data for node in later for _, data in node.edges] == [edge] * 2


def test_cuda_graphs_are_built_while_another_thread_waits_for_the_context():
    skip_unless_present("cuda")
    session, card, done = session_on("cuda", LAYERS), open_card(0), threading.Event()
    statuses = set()

    def wait_again_and_again():
        with card.entered():
            while not done.wait(1e-4):
                statuses.add(card.driver.attempt("cuCtxSynchronize"))

    (thread := threading.Thread(target=wait_again_and_again)).start()
    try:
        for x in [random(rows, 64) for rows in range(1, 41) for _ in range(3)]:
            assert_same(session.run(None, {"x": x}), [layers_of(x)])
    finally:
        done.set()
        thread.join()
    assert statuses == {0}


def lstm(steps="T"):
    """Too wide for a persistent kernel."""
    graph = f"""(float[{steps}, N, 8] x) => (float y, float last) {{
        y, last = LSTM<hidden_size = 96, direction = "bidirectional">(x, w, r) }}"""
    return parse(graph, w=random(2, 384, 8), r=random(2, 384, 96, seed=1) / 16)


def test_a_recurrence_that_comes_again_is_one_graph_for_each_direction(monkeypatch, tmp_path):
    driver = use_driver(monkeypatch, tmp_path, cards=[HOPPER])
    session = session_on("cuda", lstm(40), use_tensor_cores=False)

    def long_graphs_after(*batches):
        for batch in batches:
            session.run(None, {"x": random(40, batch, 8)})
        return sum(len(nodes) >= 40 for nodes in driver.graphs.values())

    assert long_graphs_after(*range(1, 9)) == 0
    assert long_graphs_after(*[3] * 5) == 2 == long_graphs_after(*[3] * 5)


def test_cuda_unrolled_recurrences_follow_their_inputs_and_lengths():
    skip_unless_present("cuda")
    on_gpu, on_cpu = (session_on(device, lstm()) for device in ("cuda", "cpu"))
    for seed, length in enumerate([5] * 5 + [6] * 4 + [5, 6, 1, 5]):
        feed = {"x": random(length, 2, 8, seed=seed)}
        assert_same(on_gpu.run(None, feed), on_cpu.run(None, feed))


def test_cuda_a_loop_longer_than_one_graph_goes_on_in_the_next():
    skip_unless_present("cuda")
    graph = """(float[T, 4] x, float[4] start) => (float last, float y) {
        last, y = Scan(start, x) <num_scan_inputs = 1, body = body (float[4] sum, float[4] row)
            => (float[4] next, float[4] out) { next = Add(sum, row) out = Neg(next) }> }"""
    session = session_on("cuda", parse(graph))
    for seed in range(5):
        x = whole(1031, 4, seed=seed)
        sums = x.cumsum(0)
        assert_same(session.run(None, {"x": x, "start": 0 * x[0]}), [sums[-1], -sums])
