"""`Predictor`, called as Ray Data calls it."""

import threading

import numpy as np
import pandas
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from support.models import random
from support.scoring import count_runs, expected, sample, save

from lockstep import InvalidArgument
from lockstep.ray import Predictor
from lockstep.scoring.model import Model
from lockstep.store.cache import CachedVariants
from lockstep.tools.building import build_engine

NEGATE = "(float[N, 2, 3] x) => (float y) { y = Neg(x) }"


def test_rows_keep_their_order_and_their_other_columns(tmp_path):
    others = {"key": pa.array(range(40), pa.uint8()), "tags": [{"a": [None]}, None] * 20}
    table = pa.table({"ids": [sample(key) for key in range(40)], **others})
    result = Predictor(save(tmp_path))(pa.concat_tables([table[:7], table[7:]]))
    assert result.column_names == ["key", "tags", "y", "error"]
    assert result.select(["key", "tags"]) == pa.table(others)
    assert result["y"].type == pa.large_list(pa.float32())
    assert result["error"].null_count == 40
    assert_allclose(result["y"].to_pylist(), [expected(sample(key)) for key in range(40)], 1e-6)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([10.0], "index 10 is out of range"),
        ([1.5], "cannot hold 1.5"),
        ([np.nan], "cannot hold nan"),
        ([1e30], "cannot hold 1e+30"),
        ([None], "holds a null"),
        (None, "is null"),
    ],
)
def test_a_bad_row_keeps_its_place_and_harms_no_other(tmp_path, bad, cause):
    rows = [[1.0], [2.0], bad, [3.0], [4.0]]
    result = Predictor(save(tmp_path))(pa.table({"ids": rows})).to_pylist()
    failed = result.pop(2)
    assert failed["y"] is None
    assert cause in failed["error"]
    assert [row["error"] for row in result] == [None] * 4
    assert_allclose([row["y"] for row in result], expected([[1], [2], [3], [4]]))


def test_rows_of_one_shape_share_runs(tmp_path, monkeypatch):
    predictor = Predictor(save(tmp_path), batch_size=8)
    table = pa.table({"ids": [sample(key) for key in range(30)]})
    feeds = count_runs(monkeypatch)
    predictor(table)
    assert [feed["ids"].shape for feed in feeds] == [(n, t) for t in (1, 2, 3) for n in (8, 2)]


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("y = Softmax<axis=0>(x)", [1, 1, 1]),
        ("y = ReduceMax<keepdims=0>(x)", [1, 2, 3]),
        ("m = ReduceMax(x) y = Div(x, m)", [1, 1, 1]),
    ],
)
def test_rows_that_would_affect_each_other_run_alone(tmp_path, caplog, body, result):
    predictor = Predictor(save(tmp_path, f"(float[N] x) => (float y) {{ {body} }}"))
    for _ in range(2):
        assert predictor(pa.table({"x": [1.0, 2.0, 3.0]}))["y"].to_pylist() == result
    assert caplog.text.count("one by one") == 1
    assert "Softmax node" in caplog.text or "ReduceMax node" in caplog.text


def test_a_late_outlier_changes_no_other_row_of_a_quantized_model(tmp_path):
    graph = """(float[N, 4] x) => (float y)
        { q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }"""
    predictor, x = Predictor(save(tmp_path, graph), batch_size=4), random(40, 4)
    clean = predictor({"x": x})["y"].to_pylist()
    x[-1, 0] = -9999
    assert predictor({"x": x})["y"].to_pylist()[:-1] == clean[:-1]
    assert_allclose(clean, x.clip(-9, 9)[:-1].tolist() + clean[-1:], atol=0.02)


def test_a_row_that_raises_anything_fails_alone(tmp_path, monkeypatch):
    predictor, run = Predictor(save(tmp_path)), Model.run

    def fussy(model, feed):
        if 7 in feed["ids"]:
            raise KeyError("seven")
        return run(model, feed)

    monkeypatch.setattr(Model, "run", fussy)
    errors = predictor(pa.table({"ids": [[1], [7], [2]]}))["error"].to_pylist()
    assert errors == [None, "lockstep failed with KeyError: 'seven'", None]


def test_rows_share_a_run_only_if_their_other_inputs_agree(tmp_path, monkeypatch):
    predictor = Predictor(save(tmp_path, "(float[N] x, float[1] b) => (float y) { y = Div(x, b) }"))
    feeds = count_runs(monkeypatch)
    result = predictor(pa.table({"x": [1.0, 2.0, 3.0], "b": [0.0, -0.0, 0.0]}))
    assert result["y"].to_pylist() == [np.inf, -np.inf, np.inf]
    assert [feed["x"].tolist() for feed in feeds] == [[1, 3], [2]]


def test_each_row_gets_its_own_scalar_and_its_own_default(tmp_path):
    graph = "(float[N] x, float s, float[1] b) => (float y) { p = Mul(x, s) y = Add(p, b) }"
    predictor = Predictor(save(tmp_path, graph, b=np.float32([100])))
    table = pa.table({"x": [1, 2, 3, 4], "s": [2.0, 3.0, 2.0, 3.0]})
    assert predictor(table)["y"].to_pylist() == [102, 106, 106, 112]
    table = table.append_column("b", [[[0.0], [1.0], [2.0], [3.0]]])
    assert predictor(table)["y"].to_pylist() == [2, 7, 8, 15]


def test_a_model_for_one_sample_runs_row_by_row(tmp_path):
    predictor = Predictor(save(tmp_path, "(float[1, 1] x) => (float y) { y = Neg(x) }"))
    assert predictor(pa.table({"x": [1, 2]}))["y"].to_pylist() == [[-1], [-2]]


@pytest.mark.parametrize(
    "batch_of",
    [
        lambda x: pa.table({"x": x.tolist()}),
        lambda x: pa.table({"x": x.reshape(4, 6).tolist()}),
        lambda x: pa.table({"x": pa.array(x.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2))}),
        lambda x: pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(x)}),
        lambda x: {"x": x},
        lambda x: pandas.DataFrame({"x": list(x)}),
    ],
)
def test_each_way_to_store_a_tensor_is_read(tmp_path, batch_of):
    x = random(4, 2, 3)
    assert Predictor(save(tmp_path, NEGATE))(batch_of(x))["y"].to_pylist() == (-x).tolist()


def test_cells_that_are_no_tensors_are_errors(tmp_path):
    predictor = Predictor(save(tmp_path, NEGATE))
    rows = [[[1.0, 2.0], [3.0, 4.0, 5.0, 6.0]], [[1.0] * 3, None], [[1e300] * 3] * 2, [[1.0]]]
    causes = ["unequal lengths [2, 4]", "holds a null", "cannot hold 1e+300", "has [1, 1, 1]"]
    for cause, error in zip(causes, predictor(pa.table({"x": rows}))["error"], strict=True):
        assert cause in error.as_py()
    assert "must hold numbers" in predictor(pa.table({"x": ["1"]}))["error"][0].as_py()


def test_strings_and_narrow_floats(tmp_path):
    graph = """(string[N] s, float[N] x) => (string t, bfloat16 y)
        { t = StringConcat(s, s) y = Cast<to=16>(x) }"""
    table = pa.table({"s": pa.array(["é", "", "é"]).dictionary_encode(), "x": [1.5, 2.0, 257.0]})
    result = Predictor(save(tmp_path, graph))(table)
    assert result.to_pydict() == {"t": ["éé", "", "éé"], "y": [1.5, 2, 256], "error": [None] * 3}


def test_outputs_without_a_batch_axis_need_whole_feeds(tmp_path):
    model = save(tmp_path, "(float[N, 2] x) => (int64 y) { y = NonZero(x) }")
    assert "whole_feeds" in Predictor(model)(pa.table({"x": [[0, 1]]}))["error"][0].as_py()
    result = Predictor(model, whole_feeds=True)(pa.table({"x": [[[0, 1], [1, 0]], [[0, 0]]]}))
    assert result["y"].to_pylist() == [[[0, 1], [1, 0]], [[], []]]


def test_names_must_be_present_and_distinct(tmp_path):
    model, table = save(tmp_path), pa.table({"ids": [[1]], "y": ["mine"]})
    with pytest.raises(InvalidArgument, match=r"\['ids'\] are missing.*\['y'\]"):
        Predictor(model)(table.select(["y"]))
    with pytest.raises(InvalidArgument, match=r"\['y'\] twice.*prefix"):
        Predictor(model)(table)
    assert Predictor(model, prefix="new_")(table).column_names == ["y", "new_y", "new_error"]


def test_outputs_that_are_no_tensors_can_be_left_out(tmp_path):
    graph = "(float[N] x) => (float y, seq(float) s) { y = Neg(x) s = SequenceConstruct(x) }"
    model = save(tmp_path, graph)
    with pytest.raises(InvalidArgument, match=r"'s' is a seq.*--only"):
        Predictor(model)
    assert Predictor(model, outputs=["y"])(pa.table({"x": [1]}))["y"].to_pylist() == [-1]


def test_an_engine_needs_no_model_file(tmp_path):
    build_engine(model := save(tmp_path), engine := tmp_path / "model.engine")
    model.unlink()
    result = Predictor(engine)(pa.table({"ids": [[1, 2], [3, 4]]}))
    assert_allclose(result["y"].to_pylist(), expected([[1, 2], [3, 4]]))


def test_workers_that_start_together_compile_once(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "cache"))
    # Large enough to be written to the cache in the background.
    model = save(tmp_path, "(int64[N] i) => (float y) { y = Gather(w, i) }", w=random(5 << 20))
    stored, store = [], CachedVariants.store
    monkeypatch.setattr(CachedVariants, "store", lambda *x: stored.append(store(*x)))
    workers = [threading.Thread(target=Predictor, args=(model,)) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(stored) == 1


def test_the_proof_is_about_the_bytes_that_were_loaded(tmp_path):
    predictor = Predictor(save(tmp_path, "(float[N] x) => (float y) { y = Softmax<axis=0>(x) }"))
    save(tmp_path, "(float[N] x) => (float y) { y = Neg(x) }")
    assert predictor(pa.table({"x": [1.0, 2.0]}))["y"].to_pylist() == [1, 1]
