"""Both commands and `Predictor` on a cluster of two nodes on loopback, which starts once."""

import ipaddress
import json
import os
import secrets
import shutil
import signal
import socket
import tempfile
from concurrent import futures
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.processes import python
from support.scoring import assert_scored, own_job, own_results, save, save_operators, write_rows
from support.serving import (
    ONE,
    await_line,
    call,
    factor_of,
    save_scale,
    server,
    start,
    wait_until,
)

import lockstep
from lockstep.ray import Predictor

pytestmark = pytest.mark.ray

# Ray asks the cloud's metadata service about any TPU that it finds.
NODE = {"num_cpus": 1, "resources": {"TPU": 0}, "include_dashboard": False}


@pytest.fixture(scope="module")
def cluster():
    """With no cache folder in common. Ray's defaults would reach beyond this machine."""
    # The paths of Ray's sockets would be too long under pytest's own folder.
    folder, startup = tempfile.mkdtemp(), Path(__file__).with_name("startup")
    variables = {
        "RAY_TMPDIR": folder,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_SERVE_ENABLE_HA_PROXY": "0",
        "RAY_preload_python_modules": "keep_on_loopback",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        for path in (Path(lockstep.__file__).parents[1], startup):
            patch.setenv("PYTHONPATH", str(path), os.pathsep)
        patch.delenv("LOCKSTEP_CACHE_DIR")
        patch.setenv("XDG_CACHE_HOME", folder)
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        # Even without a dashboard, this process asks three clouds' metadata services where it is.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(**NODE)
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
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


def test_a_predictor_works_in_map_batches(cluster, tmp_path):
    import ray.data

    ids, model = np.arange(24).reshape(12, 2) % 12, save(tmp_path)
    scored = ray.data.from_items([{"ids": row} for row in ids], override_num_blocks=1).map_batches(
        Predictor,
        fn_constructor_args=[model],
        batch_size=5,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    local = Predictor(model)({"ids": ids}).to_pylist()
    assert [bool(row["error"]) for row in local] == ([False] * 5 + [True]) * 2
    rows = [row["error"] or list(map(float, row["y"])) for row in scored.take_all()]
    assert rows == [row["error"] or row["y"] for row in local]


def test_a_restarted_predictor_refuses_a_changed_model(cluster, tmp_path):
    import ray

    model = save_scale(tmp_path / "m.onnx", 2)
    actor = ray.remote(max_restarts=1, max_task_retries=-1)(Predictor).remote(model)
    assert ray.get(actor.__call__.remote({"x": [1.0]}))["y"].to_pylist() == [2]
    save_scale(model, 3)
    ray.kill(actor, no_restart=False)
    with pytest.raises(ray.exceptions.RayError, match="has changed since"):
        wait_until(lambda: ray.get(actor.__call__.remote({"x": [1.0]}))["y"].to_pylist() != [2])


def replicas():
    children = psutil.Process().children(recursive=True)
    return [x for x in children if x.is_running() and x.name().startswith("ray::ServeRepli")]


def test_replicas_keep_their_model_until_a_reload_and_drain(cluster, tmp_path):
    import ray

    @ray.remote(num_cpus=0)
    def opener_of_ports():
        from ray.serve._private import replica

        return replica.add_port_to_grpc_server.__module__

    assert ray.get(opener_of_ports.remote()) == "keep_on_loopback"
    model = save_scale(tmp_path / "m/1/model.onnx", 2)
    with server(tmp_path, "--address", cluster.address, "--client-timeout", 600) as (process, port):
        assert_on_loopback()
        assert call(port, "/v2/health/ready") == (200, {"ready": True})
        assert call(port, "/v2/models/other/infer", ONE)[0] == 404
        assert "SIGHUP" in call(port, "/v2/repository/models/m/load", {"a": 1})[1]["error"]
        assert len(replicas()) == 2 and factor_of(port, "m") == 2
        save_scale(model, 3)
        process.send_signal(signal.SIGHUP)
        with futures.ThreadPoolExecutor(1) as thread:
            reloaded, factors = thread.submit(await_line, process, "Serving"), set()
            while not futures.wait([reloaded], 0.5).done:
                factors.add(factor_of(port, "m"))
        assert 2 in factors and factor_of(port, "m") == 3
        body = json.dumps(ONE).encode()
        with socket.create_connection(("127.0.0.1", port), 120) as client:
            head = b"POST /v2/models/m/infer HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n"
            client.sendall(head % len(body) + body[:5])
            factor_of(port, "m")
            process.terminate()
            wait_until(lambda: len(replicas()) < 2)
            client.sendall(body[5:])
            assert client.makefile("rb").readline().startswith(b"HTTP/1.1 200")
        process.wait(120)


def test_a_job_resumes_only_with_the_data_that_its_operators_read(cluster, tmp_path):
    (data := tmp_path / "factor.txt").write_text("2")
    factor, crash = "float((HERE / 'factor.txt').read_text())", tmp_path / "crash"
    operators = save_operators(tmp_path, factor, crashes_while=crash)
    words = [*own_job(tmp_path), "--operators", operators, "--address", cluster.address]

    def job():
        return python("-m", "lockstep", *words)

    crash.touch()
    assert "lost 3 times" in job().stderr
    crash.unlink()
    data.write_text("30")
    assert "factor.txt', which its operators read, has changed" in job().stderr
    data.write_text("2")
    assert job().returncode == 0 and own_results(tmp_path) == [2] * 4


def test_every_row_comes_out_once_when_a_node_is_lost(cluster, tmp_path):
    count, bad, output = 6000, [7, 4567], tmp_path / "out"
    write_rows(source := tmp_path / "in.parquet", range(count), bad, group=2500)
    words = [save(tmp_path), source, "--output", output, "--address", cluster.address]

    def workers():
        children = psutil.Process().children(recursive=True)
        return [x for x in children if x.is_running() and source.name in files_of(x)]

    def files_of(process):
        try:
            return [Path(x.path).name for x in process.open_files()]
        except psutil.Error:
            return []

    with start("batch", *words, "--batch-size", 1, "--json") as process:
        try:
            wait_until(lambda: len(workers()) == 2, 240)
            assert_on_loopback()
            assert len(list(output.glob("_lockstep/cache/*.program"))) == 1
            cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
            summary = json.loads(process.communicate(timeout=300)[0])
        finally:
            process.kill()
    assert (summary["rows"], summary["failed"]) == (count, 2) and summary["interruptions"] > 0
    assert_scored(output, count, bad)
