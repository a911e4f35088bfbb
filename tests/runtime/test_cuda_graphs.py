"""CUDA graphs, which are built from nodes."""

import threading

import pytest
from support.engines import assert_same, skip_unless_present
from support.mock_driver import use_driver
from support.models import random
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
