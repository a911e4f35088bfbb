"""How a job reads and writes files, and what it refuses at the start."""

import errno
import io
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.models import random
from support.scoring import expected, sample, save, write_rows

from lockstep import Fail, InvalidArgument
from lockstep.batch.columns import read_block, read_cell
from lockstep.batch.finding import take_inventory
from lockstep.batch.parts import PartWriter, unify_types
from lockstep.batch.pieces import cut, read_footers
from lockstep.batch.places import DiskPlace
from lockstep.batch.results import Results
from lockstep.batch.scorer import Layout, Scorer
from lockstep.batch.tables import read_group
from lockstep.cli import main
from lockstep.scoring.model import Recipe
from lockstep.tools.engines import Engine


@pytest.fixture
def writer(tmp_path, source):
    scorer = Scorer(Recipe(str(save(tmp_path)), Engine()), Layout())
    return PartWriter(scorer, DiskPlace(source), Results(DiskPlace(tmp_path / "out")))


def pieces_of(source, output, size):
    found = take_inventory(DiskPlace(source), DiskPlace(output))
    return cut(read_footers(found), found.feeds, size)


@pytest.mark.parametrize("change", [lambda x: write_rows(x, range(9, -1, -1)), Path.unlink])
def test_an_input_that_changes_during_a_job_stops_it(tmp_path, source, writer, change):
    write_rows(source / "a.parquet", range(10))
    first, second, *_ = pieces_of(source, tmp_path / "out", 4)
    writer.write(first)
    change(source / "a.parquet")
    with pytest.raises(Fail, match=r"a\.parquet' has changed since the job began"):
        writer.write(second)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(1000, 1020, 2, name="user"),
        pd.RangeIndex(0, 10, name="big"),
        pd.RangeIndex(0, 10, name="y"),
        pd.RangeIndex(0, 10),
        pd.Index(list("abcdefghij"), name="letter"),
    ],
)
def test_a_data_frame_keeps_its_index_and_types(tmp_path, source, writer, index):
    big = pd.array([2**53 + 1, None] * 5, "Int64")
    frame = pd.DataFrame({"ids": list(map(sample, range(10))), "big": big}, index)
    frame[:6].to_parquet(source / "a.parquet")
    frame[6:].to_parquet(source / "b.parquet")
    for piece in pieces_of(source, tmp_path / "out", 4):
        assert not writer.write(piece)
    result = pd.read_parquet(tmp_path / "out")
    assert list(result) == ["big", "y", "error"]
    pd.testing.assert_series_equal(result["big"], frame["big"])


def test_rows_get_no_keys_from_a_stale_index_or_another_files(tmp_path, source, writer):
    frame = pd.DataFrame({"ids": list(map(sample, range(6)))}, pd.RangeIndex(100, 106, name="key"))
    frame.to_parquet(source / "a.parquet")
    parquet.write_table(pa.Table.from_pandas(frame).take([4, 5]), source / "b.parquet")
    for piece in pieces_of(source, tmp_path / "out", 8):
        assert not writer.write(piece)
    keys = [parquet.read_table(x)["key"].to_pylist() for x in sorted(tmp_path.glob("out/part*"))]
    assert keys == [list(range(100, 106)), [None, None]]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_tensors_with_permuted_axes_are_read_rightly_or_refused(order):
    stored = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=order)
    cells = pa.ExtensionArray.from_storage(
        kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    )
    for read in (
        lambda: read_block("x", pa.chunked_array([cells]))[1],
        lambda: read_cell("x", cells[1]),
    ):
        if order in [(1, 2, 0), (2, 0, 1)]:
            with pytest.raises(InvalidArgument, match="permutation"):
                read()
        else:
            assert_array_equal(read(), stored[1].transpose(order), strict=True)


def test_a_folder_that_names_a_new_column_is_refused(tmp_path, source, crew, capsys):
    write_rows(source / "y=1" / "a.parquet", range(3))
    assert main(["batch", str(save(tmp_path)), str(source), "--output", str(tmp_path / "o")]) == 2
    assert "'y=1' names a column" in capsys.readouterr().err


def test_each_row_comes_out_once_though_pieces_are_scored_twice(tmp_path, source, writer):
    write_rows(source / "year=2023" / "a.parquet", range(25), bad=[0, 1, 2, 3])
    write_rows(source / "year=2024" / "b.parquet", range(25, 50), bad=[42])
    write_rows(source / "_temporary" / "c.parquet", range(5))
    pieces = pieces_of(source, tmp_path / "out", 4)
    failures = [failure for piece in pieces for failure in writer.write(piece)]
    for piece in pieces:
        writer.write(piece)
    unify_types(Results(DiskPlace(tmp_path / "out")), pieces)
    identities = [(x.file[-9:], x.row) for x in failures]
    assert identities == [*(("a.parquet", row) for row in range(4)), ("b.parquet", 17)]
    rows = parquet.read_table(tmp_path / "out").to_pylist()
    assert [(x["key"], x["year"]) for x in rows] == [(key, 2023 + key // 25) for key in range(50)]
    assert [x["key"] for x in rows if x["error"]] == [0, 1, 2, 3, 42]
    for row in (x for x in rows if not x["error"]):
        assert_allclose(row["y"], expected(sample(row["key"])), 1e-6)


def test_a_piece_is_scored_while_another_is_written(tmp_path, source, writer, monkeypatch):
    write_rows(path := source / "a.parquet", range(20))
    both_write, write = threading.Barrier(2, timeout=60), Results.writing
    monkeypatch.setattr(Results, "writing", lambda *x: (both_write.wait(), write(*x))[1])
    with ThreadPoolExecutor(2) as threads:
        assert not any(threads.map(writer.write, pieces_of(path, tmp_path / "out", 4)))
    rows = parquet.read_table(tmp_path / "out").to_pydict()
    assert rows["key"] == list(range(20))
    assert_allclose(rows["y"], [expected(sample(key)) for key in range(20)], 1e-6)


@pytest.mark.parametrize("lengths", [[2], [1, 2]], ids=["equal", "unequal"])
def test_large_results_keep_their_rows(tmp_path, lengths):
    graph, w = "(int64[N, S] ids) => (float y) { y = Gather(w, ids) }", random(10, 12_000)
    scorer = Scorer(Recipe(str(save(tmp_path, graph, w=w)), Engine(), batch_size=4), Layout())
    ids = [[key % 10] * lengths[key % len(lengths)] for key in range(21)]
    column = scorer.score_table(pa.table({"ids": ids}))["y"]
    assert [len(cell) for cell in column] == list(map(len, ids))
    found = column.combine_chunks().flatten().flatten()
    assert_array_equal(found, w[np.concatenate(ids)].ravel())


def test_a_full_disk_stops_the_job_and_is_no_fault_of_the_rows(
    tmp_path, source, writer, monkeypatch
):
    class Full(io.BytesIO):
        def write(self, content):
            if self.tell() + len(content) > 100:
                raise OSError(errno.ENOSPC, "No space left")
            return super().write(content)

    write_rows(path := source / "a.parquet", range(4))
    monkeypatch.setattr(Results, "writing", lambda *_: Full())
    monkeypatch.setattr(Results, "acknowledge", lambda *_: pytest.fail("The piece is not done."))
    with pytest.raises(OSError, match="No space left"):
        writer.write(pieces_of(path, tmp_path / "out", 4)[0])


def test_a_file_that_leaves_the_page_cache_is_whole(tmp_path):
    content = random(3 << 20).tobytes()
    assert Results(DiskPlace(tmp_path)).write("large", content) == len(content)
    assert (tmp_path / "large").read_bytes() == content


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
    (result,) = map(np.load, (tmp_path / "out").glob("*.npz"))
    assert list(result) == ["y", "day"]
    assert result["day"] == day
    assert_allclose(result["y"], expected([[1, 2], [3, 4]]))


def test_a_large_row_group_is_never_held_whole(source):
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(random(8192, 1024))})
    parquet.write_table(table, source / "a", use_dictionary=False, compression="none")
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in read_group(DiskPlace(source / "a"), 0, 64)]
    assert len(held) == 128 and max(held) < table.nbytes / 4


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
        ("batch model.onnx ftp://a:b@127.0.0.1/in --output out", "'ftp://127.0.0.1/in' is in no"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    tmp_path, source, crew, monkeypatch, capsys, words, cause
):
    monkeypatch.chdir(tmp_path)
    save(tmp_path)
    write_rows(source / "a.parquet", range(3))
    parquet.write_table(pa.table({"z": [1]}), "other.parquet")
    (tmp_path / "empty").mkdir()
    assert main(words.split()) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path, source, capsys):
    write_rows(source / "a.parquet", range(3))
    words = ["batch", str(save(tmp_path)), str(source), "--output", str(tmp_path / "out")]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert main([*words, "--address", address]) == 2
    assert f"Cannot join the Ray cluster at {address}" in capsys.readouterr().err
