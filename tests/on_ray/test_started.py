"""With Ray running, on loopback. Each test starts it once."""

import ipaddress
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.processes import python
from support.scoring import expected, sample, save

import lockstep
from lockstep.ray import Predictor
from lockstep.ray.cluster import NO_PROBED_RESOURCES, connected, on_loopback
from lockstep.ray.job import Job, run_job
from lockstep.ray.models import Recipe
from lockstep.tools.engines import Engine

pytestmark = pytest.mark.ray


@pytest.fixture(autouse=True)
def private_ray(monkeypatch):
    # The paths of Ray's sockets would be too long under pytest's own folder.
    folder = tempfile.mkdtemp()
    monkeypatch.setenv("RAY_TMPDIR", folder)
    monkeypatch.setenv("PYTHONPATH", str(Path(lockstep.__file__).parents[1]), os.pathsep)
    yield
    shutil.rmtree(folder, ignore_errors=True)


def assert_on_loopback():
    """No descendant is the process that asks cloud metadata, or has a socket to the outside."""
    hosts = set()
    for process in psutil.Process().children(recursive=True):
        try:
            assert "dashboard.py" not in " ".join(process.cmdline())
            hosts |= {
                end.ip for x in process.net_connections() for end in (x.laddr, x.raddr) if end
            }
        except psutil.NoSuchProcess:
            continue
    assert hosts
    assert not [x for x in hosts if not ipaddress.ip_address(x.removeprefix("::ffff:")).is_loopback]


@pytest.fixture
def cluster(monkeypatch):
    """Two nodes of one CPU each, with no cache folder in common."""
    monkeypatch.delenv("LOCKSTEP_CACHE_DIR")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with on_loopback():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(include_dashboard=False, resources=dict(NO_PROBED_RESOURCES))
            yield cluster
        finally:
            cluster.shutdown()


def test_every_row_comes_out_once_when_a_node_is_lost(cluster, tmp_path):
    import ray
    from ray.util.placement_group import PlacementGroup

    count, bad, output = 60_000, [7, 45_678], tmp_path / "out"
    ids = [[99] if key in bad else sample(key) for key in range(count)]
    source = tmp_path / "in.parquet"
    parquet.write_table(pa.table({"key": range(count), "ids": ids}), source, row_group_size=25_000)
    # The head's CPU is taken at first, so the node that is lost is sure to be at work.
    with connected(cluster.address):
        head = {"CPU": 1, "node:__internal_head__": 0.1}
        ray.get(ray.util.placement_group([head], lifetime="detached").ready())
        (busy,) = ray.util.placement_group_table()
    at_loss = {}

    def lose_the_node(done, total):
        if not at_loss and done > total / 10:
            assert_on_loopback()
            cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
            at_loss["parts"] = len(list(output.glob("*.parquet")))
            at_loss["programs"] = len(list(output.glob("_cache/*.program")))
            group = PlacementGroup(ray.PlacementGroupID.from_hex(busy))
            ray.util.remove_placement_group(group)

    job = Job(Recipe(str(save(tmp_path)), Engine()), source, output, address=cluster.address)
    summary = run_job(job, lose_the_node)
    assert 0 < at_loss["parts"] < len(list(output.glob("*.parquet")))
    assert at_loss["programs"] == 1
    assert (summary.rows, summary.failed) == (count, 2)
    assert summary.interruptions > 0
    rows = parquet.read_table(output).to_pydict()
    assert rows["key"] == list(range(count))
    assert [key for key, error in enumerate(rows["error"]) if error] == bad
    good = [key for key in range(count) if key not in bad]
    assert_allclose([rows["y"][key] for key in good], [expected(ids[key]) for key in good], 1e-6)
    failures = map(json.loads, (output / "_failures.jsonl").read_text().splitlines())
    assert sorted((x["file"], x["row"]) for x in failures) == [(str(source), row) for row in bad]
    others = {path.name for path in output.iterdir() if path.suffix != ".parquet"}
    assert others == {"_failures.jsonl", "_SUCCESS"}


def test_the_command_scores_a_folder_of_feeds(tmp_path):
    (source := tmp_path / "in").mkdir()
    for key in range(20):
        np.savez(source / f"{key}.npz", ids=[sample(key) if key else [99]])
    words = ["batch", save(tmp_path), source, "--output", tmp_path / "out", "--batch-size", 4]
    process = python("-m", "lockstep", *words, "--workers", 2, "--json")
    assert process.returncode == 1, process.stderr
    summary = json.loads(process.stdout)
    assert (summary["rows"], summary["failed"]) == (20, 1)
    assert summary["first_failures"][0]["file"] == str(source / "0.npz")
    for key in range(1, 20):
        assert_allclose(np.load(tmp_path / f"out/{key}.npz")["y"], expected([sample(key)]), 1e-6)


def test_a_predictor_works_in_map_batches(tmp_path):
    script = """
import json, sys
import numpy as np
from lockstep.ray import Predictor
from lockstep.ray.cluster import connected

with connected(None):
    import ray.data

    ids = np.arange(24).reshape(12, 2) % 12
    dataset = ray.data.from_numpy(ids).rename_columns({"data": "ids"})
    for form in ("numpy", "pyarrow"):
        scored = dataset.map_batches(
            Predictor, fn_constructor_args=[sys.argv[1]], batch_size=5, batch_format=form,
            compute=ray.data.ActorPoolStrategy(size=1),
        )
        rows = [row["error"] or list(map(float, row["y"])) for row in scored.take_all()]
        open(f"{sys.argv[1]}.{form}", "w").write(json.dumps(rows))
"""
    process = python("-c", script, model := save(tmp_path))
    assert process.returncode == 0, process.stderr
    local = Predictor(model)({"ids": np.arange(24).reshape(12, 2) % 12}).to_pylist()
    assert [bool(row["error"]) for row in local] == ([False] * 5 + [True]) * 2
    for form in ("numpy", "pyarrow"):
        rows = json.loads(Path(f"{model}.{form}").read_text())
        assert rows == [row["error"] or row["y"] for row in local]


def test_a_server_that_is_stopped_as_soon_as_its_port_opens_ends_well(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    command = [sys.executable, "-m", "lockstep", "serve", save(tmp_path), "--port", str(address[1])]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(address) == 0:
                    break
            time.sleep(0.05)
        process.terminate()
        assert process.wait(120) == 0


@pytest.fixture
def server(tmp_path):
    words = ["serve", str(save(tmp_path)), "--port", "0", "--max-request-mb", "1"]
    command = [sys.executable, "-m", "lockstep", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stdout if line.startswith("Serving"))
            children = psutil.Process(process.pid).children(recursive=True)
            yield line.split("/")[2]
        finally:
            process.terminate()
            process.communicate(timeout=120)
    assert process.returncode == 0
    _, alive = psutil.wait_procs(children, timeout=15)
    assert not [x for x in alive if x.is_running() and x.status() != psutil.STATUS_ZOMBIE]


def test_the_triton_client_gets_what_run_gives(server, tmp_path):
    import tritonclient.http as triton

    def inputs(ids, binary_data=True):
        tensor = triton.InferInput("ids", list(ids.shape), "INT64")
        return [tensor.set_data_from_numpy(ids, binary_data)]

    session = lockstep.InferenceSession(tmp_path / "model.onnx")
    batches = [np.int64([sample(key)] * (1 + key % 2)) for key in range(24)]
    results = [session.run(None, {"ids": ids})[0] for ids in batches]
    assert server.startswith("127.0.0.1:")
    with triton.InferenceServerClient(server, concurrency=24) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("model") and not client.is_model_ready("other")
        assert client.get_server_metadata()["name"] == "lockstep"
        assert client.get_model_metadata("model")["outputs"][0]["name"] == "y"
        as_json = [triton.InferRequestedOutput("y", binary_data=False)]
        for answer in (
            client.infer("model", inputs(batches[5])),
            client.infer("model", inputs(batches[5], False), "1", as_json),
            client.infer("model", inputs(batches[5]), request_compression_algorithm="deflate"),
        ):
            assert_array_equal(answer.as_numpy("y"), results[5], strict=True)
        pending = [client.async_infer("model", inputs(ids)) for ids in batches]
        for request, result in zip(pending, results, strict=True):
            assert_array_equal(request.get_result().as_numpy("y"), result, strict=True)
        with pytest.raises(triton.InferenceServerException, match=r"\[400\].*index 99"):
            client.infer("model", inputs(np.int64([[99]])))
        with pytest.raises(triton.InferenceServerException, match=r"\[413\].*1048576 bytes"):
            client.infer("model", inputs(np.zeros((1, 1 << 17), np.int64)))
    assert_on_loopback()
