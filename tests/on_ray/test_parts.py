"""How a job reads and writes files, and what it refuses before it starts Ray."""

import contextlib
import socket

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from numpy.testing import assert_allclose
from support.scoring import expected, sample, save

from lockstep import Fail
from lockstep.cli import main
from lockstep.ray import job
from lockstep.ray.finding import take_inventory
from lockstep.ray.models import Recipe
from lockstep.ray.parts import PartWriter, unify_types
from lockstep.ray.pieces import cut, read_footers
from lockstep.ray.scoring import Layout, Scorer
from lockstep.tools.engines import Engine


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "in").mkdir()
    return folder


@pytest.fixture
def writer(tmp_path):
    return PartWriter(Scorer(Recipe(str(save(tmp_path)), Engine()), Layout()))


def pieces_of(source, output, size):
    found = take_inventory(source)
    return cut(read_footers(found), found.feeds, source, output, size)


def write_rows(path, keys, bad=()):
    path.parent.mkdir(exist_ok=True)
    ids = [[99] if key in bad else sample(key) for key in keys]
    parquet.write_table(pa.table({"key": keys, "ids": ids}), path, row_group_size=10)


def test_each_row_comes_out_once_though_pieces_are_scored_twice(tmp_path, source, writer):
    write_rows(source / "year=2023" / "a.parquet", range(25), bad=[0, 1, 2, 3])
    write_rows(source / "year=2024" / "b.parquet", range(25, 50), bad=[42])
    write_rows(source / "_temporary" / "c.parquet", range(5))
    pieces = pieces_of(source, tmp_path / "out", 4)
    failures = [failure for piece in pieces for failure in writer.write(piece)]
    for piece in pieces:
        writer.write(piece)
    unify_types(pieces)
    identities = [(x.file[-9:], x.row) for x in failures]
    assert identities == [*(("a.parquet", row) for row in range(4)), ("b.parquet", 17)]
    rows = parquet.read_table(tmp_path / "out").to_pylist()
    assert [(x["key"], x["year"]) for x in rows] == [(key, 2023 + key // 25) for key in range(50)]
    assert [x["key"] for x in rows if x["error"]] == [0, 1, 2, 3, 42]
    for row in (x for x in rows if not x["error"]):
        assert_allclose(row["y"], expected(sample(row["key"])), 1e-6)


def test_the_rows_of_a_damaged_row_group_are_reported(tmp_path, source, writer):
    write_rows(path := source / "a.parquet", range(30))
    with path.open("r+b") as file:
        file.seek(parquet.read_metadata(path).row_group(1).column(0).data_page_offset)
        file.write(b"\xff" * 16)
    failures = [x for piece in pieces_of(path, tmp_path / "out", 4) for x in writer.write(piece)]
    assert [failure.row for failure in failures] == list(range(10, 20))
    assert parquet.read_table(tmp_path / "out").num_rows == 20


def test_each_feed_gives_a_file_or_a_failure(tmp_path, source, writer):
    day = np.datetime64("2020-01-02")
    np.savez(source / "_good.npz", ids=[[1, 2], [3, 4]], day=day)
    np.savez(source / "index.npz", ids=[[1, 77]])
    np.savez(source / "name.npz", other=[[1]])
    np.savez(source / "type.npz", ids=[[1.5]])
    (source / "zip.npz").write_bytes(b"PK\x03\x04damaged")
    (piece,) = pieces_of(source, tmp_path / "out", 32)
    causes = ["index 77", "['ids'] are missing", "cannot hold 1.5", "not an .npz file"]
    for cause, failure in zip(causes, writer.write(piece), strict=True):
        assert cause in failure.error
    (result,) = map(np.load, (tmp_path / "out").iterdir())
    assert list(result) == ["y", "day"]
    assert result["day"] == day
    assert_allclose(result["y"], expected([[1, 2], [3, 4]]))


def test_a_job_stops_after_three_losses_without_progress(tmp_path, source, writer, monkeypatch):
    from ray.exceptions import WorkerCrashedError

    def one_piece_then_a_crash(_, pieces):
        if pieces[0].start < 8:
            yield job._Report(pieces[0], writer.write(pieces[0]), [])
        raise WorkerCrashedError

    write_rows(source / "a.parquet", range(10))
    monkeypatch.setattr(job, "connected", contextlib.nullcontext)
    monkeypatch.setattr(job, "_round", one_piece_then_a_crash)
    recipe = Recipe(str(save(tmp_path)), Engine(), batch_size=2)
    with pytest.raises(Fail, match="lost 3 times in a row, with 8 rows done"):
        job.run_job(job.Job(recipe, source, tmp_path / "out"))
    assert not (tmp_path / "out" / "_SUCCESS").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("batch model.onnx absent --output out", "does not exist"),
        ("batch model.onnx empty --output out", "holds no Parquet or .npz file"),
        ("batch model.onnx model.onnx --output out", "cannot be read as Parquet"),
        ("batch model.onnx in --output in", "not an empty folder"),
        ("batch model.onnx other.parquet --output out", "other.parquet: The model's inputs"),
        ("batch model.onnx in --output out --only z", "no output ['z']"),
        ("batch model.onnx in --output out --on reference", "cpu or cuda"),
        ("batch model.onnx in --output out --address nowhere", "HOST:PORT"),
        ("serve model.onnx --name a/b", "does not fit in a URL"),
        ("serve other.parquet --port 0", "ONNX"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(
    tmp_path, source, monkeypatch, capsys, words, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    save(tmp_path)
    write_rows(source / "a.parquet", range(3))
    parquet.write_table(pa.table({"z": [1]}), "other.parquet")
    (tmp_path / "empty").mkdir()
    assert main(words.split()) == 2
    assert cause in capsys.readouterr().err


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path, source, capsys):
    write_rows(source / "a.parquet", range(3))
    words = ["batch", str(save(tmp_path)), str(source), "--output", str(tmp_path / "out")]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert main([*words, "--address", address]) == 2
    assert f"Cannot join the Ray cluster at {address}" in capsys.readouterr().err
