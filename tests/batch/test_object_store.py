"""Jobs in a real S3-compatible store: SeaweedFS, on loopback. `make s3` installs it."""

import contextlib
import io
import json
import os
import socket
import subprocess

import numpy as np
import psutil
import pytest
from pyarrow import fs
from support.scoring import assert_scored, expected, save, write_rows
from support.serving import start, wait_until

from lockstep.cli import main

pytestmark = pytest.mark.s3

KEY, SECRET = "lockstep", "not-a-secret"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder, roles = tmp_path_factory.mktemp("store"), ("master", "volume", "filer", "s3")
    with contextlib.ExitStack() as stack:
        ports = {
            f"{role}.port{kind}": stack.enter_context(
                socket.create_server(("127.0.0.1", 0))
            ).getsockname()[1]
            for role in roles
            for kind in ("", ".grpc")
        }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    variables = {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    settings = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "s3": "true",
        "s3.port.iceberg": 0,
    }
    flags = [f"-{name}={value}" for name, value in (settings | ports).items()]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name, value in variables.items():
            patch.setenv(name, value)
        command = [os.environ.get("WEED", "weed"), f"-logdir={folder}", "server", *flags]
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                wait_until(lambda: len(listeners(process)) >= len(ports))
                assert {host for host, _ in listeners(process)} == {"127.0.0.1"}
                client = fs.S3FileSystem(
                    access_key=KEY,
                    secret_key=SECRET,
                    region="us-east-1",
                    endpoint_override=endpoint,
                    allow_bucket_creation=True,
                )
                client.create_dir("data")
                yield client, endpoint
            finally:
                process.kill()


def listeners(process):
    sockets = psutil.Process(process.pid).net_connections()
    return [x.laddr for x in sockets if x.status == psutil.CONN_LISTEN]


def copy(client, source, target):
    stores = [
        client if str(x).startswith("data") else fs.LocalFileSystem() for x in (source, target)
    ]
    fs.copy_files(str(source), str(target), *stores)


def test_a_stopped_job_resumes_from_store_to_store(store, tmp_path, source, crew, capsys):
    client, endpoint = store
    write_rows(source / "a.parquet", range(30), bad=[1, 25])
    (source / "_SUCCESS").touch()
    copy(client, source, "data/rows")
    query = f"?region=us-east-1&scheme=http&endpoint_override={endpoint.removeprefix('http://')}"
    places = [f"s3://{KEY}:{SECRET}@data/{name}/{query}" for name in ("rows", "scored")]
    words = ["batch", str(save(tmp_path)), places[0], "--output", places[1], "--batch-size", "4"]
    crew.stop_after(3, OSError("stopped"))
    assert main(words) == 2
    assert main(words) == 1
    printed = "".join(capsys.readouterr())
    assert "10 rows done before" in printed and "s3://data/rows/a.parquet, row 25" in printed
    assert SECRET not in printed and crew.scored == list(range(9))
    (tmp_path / "out").mkdir()
    copy(client, "data/scored", tmp_path / "out")
    assert_scored(tmp_path / "out", 30, bad=[1, 25])


def test_worker_processes_score_feeds_in_a_store(store, tmp_path, source):
    client, _ = store
    (source / "a b").mkdir()
    np.save(source / "a b/é.npy", [[1, 2]])
    (source / "notes.txt").write_text("none")
    copy(client, source, "data/feeds")
    with start(
        "batch", save(tmp_path), "s3://data/feeds", "--output", "s3://data/fed", "--json"
    ) as job:
        summary = json.loads(job.stdout.read())
    assert (summary["rows"], summary["failed"], summary["failed_files"]) == (1, 0, 1)
    with client.open_input_file("data/fed/a b/é.npy.npz") as file:
        assert np.load(io.BytesIO(file.read()))["y"].tolist() == expected([[1, 2]]).tolist()


def test_what_is_absent_from_a_store_is_named(store, tmp_path, capsys):
    assert main(["batch", str(save(tmp_path)), "s3://data/absent", "--output", "s3://data/x"]) == 2
    assert "'s3://data/absent' does not exist" in capsys.readouterr().err
