"""A job that is stopped or loses workers still gives each row once, by the very same model."""

import json
import os
import pickle
import signal

import numpy as np
import psutil
import pytest
from support.scoring import assert_scored, save, write_rows
from support.serving import save_scale, start, wait_until

from lockstep import InvalidArgument
from lockstep.batch.worker import WorkersLost
from lockstep.cli import main
from lockstep.ray import Predictor


@pytest.fixture
def command(tmp_path, source, crew, capsys):
    """The summary, or else the complaint. The output lies inside the input."""
    model = save(tmp_path)
    write_rows(source / "a.parquet", range(30), bad=[1, 25])

    def run(*words):
        line = ["batch", model, source, "--output", source / "out", "--batch-size", 4, *words]
        status, printed = main([*map(str, line), "--json"]), capsys.readouterr()
        return printed.err if status == 2 else json.loads(printed.out)

    return run


def test_only_missing_pieces_are_scored_again(command, crew, source):
    crew.stop_after(4, OSError("The disk is full."))
    assert "disk is full" in command()
    assert not (source / "out/_SUCCESS").exists()
    (source / "out/part-00000002.parquet").write_bytes(b"PAR1")
    summary = command()
    assert crew.scored == [0, 1, 2, 3, 2, 4, 5, 6, 7, 8]
    assert (summary["rows"], summary["resumed"], summary["failed"]) == (30, 12, 2)
    assert_scored(source / "out", 30, bad=[1, 25])
    assert "finished job" in command()


def replace_keeping_times(path):
    status = path.stat()
    write_rows(path, range(30), bad=[2, 26])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "words", "cause"),
    [
        (lambda x: save(x, w=np.ones((10, 4), np.float32)), [], "the model has changed"),
        (lambda x: replace_keeping_times(x / "in/a.parquet"), [], "'a.parquet' has changed"),
        (lambda x: write_rows(x / "in/b.parquet", [1]), [], "'b.parquet' is new"),
        (lambda x: None, ["--prefix", "p"], "--prefix was ''"),
        (lambda x: None, ["--batch-size", 5], "--batch-size was 4"),
    ],
)
def test_a_job_that_has_changed_is_not_resumed(command, crew, tmp_path, change, words, cause):
    crew.stop_after(2, OSError())
    command()
    change(tmp_path)
    assert cause in command(*words)
    assert crew.scored == [0, 1]


def test_a_worker_that_replaces_a_lost_one_refuses_a_changed_model(command, crew, tmp_path):
    crew.stop_after(2, WorkersLost(), lambda: save(tmp_path, w=np.ones((10, 4), np.float32)))
    assert "has changed since the first worker loaded it" in command()
    save(tmp_path)
    assert command()["resumed"] == 8


def test_a_job_stops_after_three_losses_without_progress(command, crew, source):
    crew.stop_after(2, WorkersLost(), times=3)
    assert "lost 3 times in a row, with 8 rows done" in command()
    assert not (source / "out/_SUCCESS").exists()


def test_a_pickled_predictor_refuses_a_changed_model(tmp_path):
    pickled = pickle.dumps(Predictor(model := save_scale(tmp_path / "m.onnx", 2)))
    assert pickle.loads(pickled)({"x": [1.0, 2.0]})["y"].to_pylist() == [2, 4]
    save_scale(model, 3)
    with pytest.raises(InvalidArgument, match="has changed"):
        pickle.loads(pickled)


def test_killing_a_worker_and_then_the_job_loses_and_repeats_no_row(tmp_path):
    count, bad, output = 6000, [7, 4567], tmp_path / "out"
    write_rows(source := tmp_path / "in.parquet", range(count), bad, group=2500)
    words = ["batch", save(tmp_path), source, "--output", output, "--batch-size", 1, "--json"]

    def parts():
        return len(list(output.glob("*.parquet")))

    with start(*words, "--workers", 2) as process:
        job = psutil.Process(process.pid)
        wait_until(parts)
        workers = [x for x in job.children() if "spawn_main" in " ".join(x.cmdline())]
        workers[0].kill()
        psutil.wait_procs(workers, 60)
        before = parts()
        wait_until(lambda: parts() > before)
        orphans = job.children()
        process.kill()
    assert process.returncode == -signal.SIGKILL
    wait_until(lambda: not any(map(is_running, orphans)))
    with start(*words, "--workers", 1) as process:
        summary = json.loads(process.stdout.read())
    assert process.returncode == 1 and 0 < summary["resumed"] < summary["rows"] == count
    assert_scored(output, count, bad)


def test_a_workers_error_stops_the_job_with_its_cause(tmp_path, capsys):
    write_rows(source := tmp_path / "in.parquet", range(3))
    words = ["batch", save(tmp_path), source, "--output", tmp_path / "out", "--only", "z"]
    assert main(list(map(str, words))) == 2
    assert "no output ['z']" in capsys.readouterr().err


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
