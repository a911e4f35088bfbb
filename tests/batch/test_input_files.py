"""Each file and row of a job's input is scored or reported."""

import datetime
import decimal
import io
import json
import os
import zipfile

import numpy as np
import onnx
import pandas
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from PIL import Image
from support.scoring import save

from lockstep import InvalidArgument
from lockstep.cli import main
from lockstep.ray import Predictor

NEGATE = "(float[N] x) => (float y) { y = Neg(x) }"
LOWER = '(string[N] x) => (string y) { y = StringNormalizer<case_change_action="LOWER">(x) }'
NO_END = datetime.datetime(9999, 12, 31)


@pytest.fixture
def batch(tmp_path, source, crew, capsys):
    """Gives the exit status, what was printed, and the cause of each failure by file and row."""

    def run(graph=NEGATE, *words):
        output = tmp_path / "out"
        status = main(
            ["batch", str(save(tmp_path, graph)), str(source), "--output", str(output), *words]
        )
        assert (output / "_SUCCESS").exists()
        path = output / "_failures.jsonl"
        lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        failures = {(os.path.basename(x["file"]), x["row"]): x["error"] for x in lines}
        return status, capsys.readouterr().out, failures

    return run


def write(path, columns=None, **options):
    with path.open("wb") as file:
        parquet.write_table(pa.table(columns or {"x": [1.0, 2.0]}), file, **options)


def test_files_are_known_by_their_content(source, batch):
    for name in ("a.parquet", "b.parquet.gzip", "000000_0", "c.npz", os.fsdecode(b"caf\xe9")):
        write(source / name)
    with (source / "feed.bin").open("wb") as file:
        np.savez(file, x=np.float32([1]))
    status, said, failures = batch()
    assert (status, failures) == (0, {})
    assert "11 of 11 rows" in said


def test_feeds_are_read_as_run_reads_them(tmp_path, source, batch):
    np.save(source / "a.npy", [1.0])
    np.savez(source / "b.npz", [2.0])
    (source / "c.json").write_text('{"x": [3], "title": "third"}')
    (source / "test_data_set_0").mkdir()
    for name in ("input_0.pb", "output_0.pb"):
        tensor = onnx.numpy_helper.from_array(np.float32([4]))
        onnx.save_tensor(tensor, source / "test_data_set_0" / name)
    np.savez(source / "a.npy.npz", [5.0])
    Image.new("L", (1, 1)).save(source / "d.png")
    _, said, failures = batch()
    assert "4 of 4 rows" in said and "output_0.pb" in said
    assert "the name of a.npy" in failures.pop(("a.npy.npz", None))
    assert "--images" in failures.pop(("d.png", None)) and not failures
    names = ["a.npy.npz", "b.npz", "c.json.npz", "test_data_set_0.npz"]
    assert [np.load(tmp_path / "out" / x)["y"].item() for x in names] == [-1, -2, -3, -4]
    assert np.load(tmp_path / "out/c.json.npz")["title"] == "third"


def test_each_image_gives_a_result(tmp_path, source, batch):
    for name, shade in (("_DSC1.PNG", 10), ("b.png", 20)):
        Image.new("L", (shade, 3), shade).save(source / name)
    graph = "(float[N, 1, 2] x) => (float y) { y = Neg(x) }"
    assert batch(graph, "--images", "layout=nhw,colors=gray,scale=1/10,resize=1x2")[0] == 0
    results = [np.load(tmp_path / "out" / x)["y"].tolist() for x in ("_DSC1.PNG.npz", "b.png.npz")]
    assert results == [[[[-1, -1]]], [[[-2, -2]]]]


def test_writers_own_records_are_named_and_are_no_failure(source, batch):
    (source / "_temporary").mkdir()
    for name in ("a", "_metadata", "_temporary/b"):
        write(source / name)
    (source / "_SUCCESS").touch()
    (source / ".a.crc").write_text("crc")
    status, said, _ = batch()
    assert status == 0 and "2 of 2 rows" in said
    assert "passed over: 4" in said and "_temporary" in said


def test_a_file_that_cannot_be_scored_is_reported_and_stops_nothing(tmp_path, source, batch):
    for name in ("good", "_hidden.parquet"):
        write(source / name)
    write(source / "columns", {"z": [1]})
    parquet.write_table(pa.table([[1.0], [2.0]], ["x", "x"]), source / "twice")
    (source / "cut").write_bytes((source / "good").read_bytes()[:-9])
    (source / "rows.csv").write_text("x\n1\n")
    (source / "empty.parquet").touch()
    (source / "dangling").symlink_to("nowhere")
    (source / "loop").symlink_to(source)
    os.mkfifo(source / "pipe")
    status, said, failures = batch()
    causes = {
        "_hidden.parquet": "hidden",
        "columns": "['x'] are missing",
        "twice": "several columns",
        "cut": "cannot be read as Parquet",
        "rows.csv": "starts with b'x\\n1\\n'",
        "empty.parquet": "is empty",
        "dangling": "broken link",
        "loop": "folder that it is in",
        "pipe": "no regular file",
    }
    assert status == 1 and "2 of 2 rows" in said
    assert set(failures) == {(name, None) for name in causes}
    for name, cause in causes.items():
        assert cause in failures[name, None]
    assert parquet.read_table(tmp_path / "out")["y"].to_pylist() == [-1, -2]


def test_no_damage_to_a_feed_stops_the_job(tmp_path, source, batch):
    np.savez_compressed(whole := io.BytesIO(), x=np.float32([1, 2]))
    content = whole.getvalue()
    for position, byte in enumerate(content):
        damaged = content[:position] + bytes([byte ^ 0x49]) + content[position + 1 :]
        (source / f"{position}.npz").write_bytes(damaged)
    for name, shape in (("huge", f"({1 << 60},)"), ("unclosed", "((1,")):
        header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}\n".encode()
        with zipfile.ZipFile(source / f"{name}.npz", "w") as archive:
            archive.writestr("x.npy", b"\x93NUMPY\x01\x00" + bytes([len(header), 0]) + header)
    status, _, failures = batch()
    scored = list((tmp_path / "out").glob("*.npz"))
    assert status == 1 and len(scored) + len(failures) == len(content) + 2
    assert scored and all(np.load(path)["y"].tolist() == [-1, -2] for path in scored)


@pytest.mark.parametrize("kind", [pa.binary(), pa.string()])
def test_a_string_that_is_not_utf8_fails_alone(tmp_path, source, batch, kind):
    write(source / "a", {"x": pa.array([b"Tea", b"caf\xe9", b"Milk"]).view(kind)})
    status, _, failures = batch(LOWER)
    assert status == 1 and list(failures) == [("a", 1)] and "utf-8" in failures["a", 1].lower()
    assert parquet.read_table(tmp_path / "out")["y"].to_pylist() == ["tea", None, "milk"]


def test_the_node_that_mixes_rows_is_named_once(source, batch):
    write(source / "a", {"x": np.arange(20.0)})
    graph = "(float[N] x) => (float y) { [across] y = Softmax(x) }"
    status, said, _ = batch(graph, "--batch-size", "4")
    assert status == 0 and said.count("'across'") == 1


def test_int96_timestamps_keep_their_values(tmp_path, source, batch):
    far = [NO_END, datetime.datetime(1, 1, 1, 0, 0, 0, 1), None, datetime.datetime(1969, 1, 1)]
    columns = {
        "far": pa.array(far),
        "nested": pa.array([[{"at": time}] for time in far]),
        "fine": pa.array([0, 1000, -1, 1_700_000_000_123_456_789], pa.timestamp("ns")),
    }
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False, "row_group_size": 2}
    write(source / "a", {"x": [1.0] * 4, **columns}, **options)
    assert batch()[0] == 0
    assert parquet.read_table(tmp_path / "out").select(list(columns)) == pa.table(columns)


def test_timestamps_that_no_type_can_hold_are_reported(source, batch):
    times = pa.array([1_000_000_007, 0], pa.timestamp("ns"))
    options = {"use_deprecated_int96_timestamps": True, "use_dictionary": False}
    write(source / "a", {"x": [1.0, 2.0], "t": times}, compression="none", **options)
    head, _, tail = (source / "a").read_bytes().rpartition((2_440_588).to_bytes(4, "little"))
    (source / "a").write_bytes(head + (5_373_484).to_bytes(4, "little") + tail)
    status, _, failures = batch()
    assert status == 1 and "both nanoseconds and dates" in failures["a", 0]


def test_columns_of_other_types_are_passed_on_unchanged(tmp_path, source, batch):
    columns = {
        "unsigned": pa.array([2**64 - 1, None], pa.uint64()),
        "money": pa.array([decimal.Decimal("1" * 40 + ".01"), None]),
        "day": pa.array([NO_END.date(), None]),
        "zoned": pa.array([1, -1], pa.timestamp("ns", "Asia/Tokyo")),
        "clock": pa.array([1, 2], pa.time64("ns")),
        "span": pa.array([1, 2], pa.duration("s")),
        "id": pa.array([b"0123456789abcdef", None], pa.uuid()),
        "kind": pa.array(["b", "a"]).dictionary_encode(),
        "pairs": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    write(source / "a", {"x": [1.0, 2.0], **columns})
    assert batch()[0] == 0
    result = parquet.read_table(tmp_path / "out", columns=list(columns))
    assert result == parquet.read_table(source / "a", columns=list(columns))


def test_a_data_frames_nullable_integers_stay_exact(tmp_path):
    keys = pandas.array([2**60 + 1, None], "Int64")
    result = Predictor(save(tmp_path, NEGATE))(pandas.DataFrame({"x": [1.0, 2.0], "key": keys}))
    assert result["key"].to_pylist() == [2**60 + 1, None]


def test_cells_of_unequal_rank_do_not_shift_into_each_other(tmp_path):
    cells = np.empty(3, object)
    cells[:] = np.ones((1, 2)), np.ones((1, 2, 2)), np.zeros((1, 2))
    with pytest.raises(InvalidArgument, match=r"unequal ranks \[2, 3\]"):
        Predictor(save(tmp_path, NEGATE))({"x": [1.0, 2.0, 3.0], "other": cells})
