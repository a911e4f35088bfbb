"""Folders of models, their versions, and reloads."""

import gc
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.serving import save_scale

from lockstep.serving.catalog import Catalog
from lockstep.serving.policy import Policy
from lockstep.serving.refusals import Refusal
from lockstep.serving.repository import Repository

CONFIG = """name: "m"  platform: "onnxruntime_onnx"  max_batch_size: 8
input [{ name: "x" data_type: TYPE_FP32 dims: [ -1, 3 ] }]
dynamic_batching { preferred_batch_size: [ 4, 8 ] }  # a comment
instance_group [ { count: 2, kind: KIND_CPU } ]
parameters { key: "a" value: { string_value: "b" } }
"""


def files_in(folder):
    return {
        name: str(x)
        if isinstance(x, Exception)
        else {version: str(Path(y.model).relative_to(folder)) for version, y in x.items()}
        for name, x in Repository(str(folder)).read().items()
    }


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_each_layout_is_found(tmp_path, caplog):
    touch(tmp_path, "a.onnx", "a.onnx.data", "b/net.onnx", "notes/a.txt", ".old/1/model.onnx")
    touch(tmp_path, "c/2/model.onnx", "c/2/other.onnx", "c/10/model.onnx/model.onnx", "c/03/x.onnx")
    assert files_in(tmp_path) == {
        "a": {1: "a.onnx"},
        "b": {1: "b/net.onnx"},
        "c": {2: "c/2/model.onnx", 10: "c/10/model.onnx/model.onnx"},
    }
    assert "notes" in caplog.text


def test_what_is_ambiguous_is_that_models_error(tmp_path):
    touch(
        tmp_path, "a.onnx", "a/1/model.onnx", "b/1/x.onnx", "b/1/y.onnx", "c/1/model.py", "d e.onnx"
    )
    causes = {"a": "Two models", "b": "must hold one model", "c": "has none", "d e": "URL"}
    found = files_in(tmp_path)
    assert all(cause in found[name] for name, cause in causes.items())


@pytest.mark.parametrize(
    ("more", "wanted"),
    [
        ("", [1, 2, 3]),
        ("version_policy: { all: {} }", [1, 2, 3]),
        ("version_policy { latest { num_versions: 2 } }", [2, 3]),
        ("version_policy: { specific: { versions: [1, 3] } }", [1, 3]),
        ("version_policy: { specific: { versions: [4] } }", "asks for the versions [4]"),
        ('default_model_filename: "net.bin"', "such as net.bin"),
        ("sequence_batching { }", "has sequence_batching"),
        ("output { reshape { shape: [ ] } }", "has reshape"),
        ("input [", "cannot be read"),
    ],
)
def test_a_triton_config_takes_effect_or_is_refused(tmp_path, more, wanted):
    touch(tmp_path, *(f"m/{version}/model.onnx" for version in (1, 2, 3)))
    (tmp_path / "m/config.pbtxt").write_text(CONFIG + more, "utf-8-sig", newline="\r\n")
    found = files_in(tmp_path)["m"]
    assert wanted in found if isinstance(wanted, str) else sorted(found) == wanted


def test_a_reload_swaps_what_has_changed_and_keeps_what_fails(tmp_path):
    def factor(name, version=None):
        return catalog.find(name, version).model.run({"x": np.float32([1])})["y"].item()

    for name in ("a/2/model.onnx", "b.onnx", "c/model.onnx"):
        save_scale(tmp_path / name, 2)
    catalog = Catalog(Repository(str(tmp_path)).read, Policy())
    assert catalog.load() == {}
    kept, dropped = catalog.find("a", "2"), weakref.ref(catalog.find("c", None).model)
    save_scale(tmp_path / "a/10/model.onnx", 3)
    (tmp_path / "b.onnx").write_text("half a copy")
    shutil.rmtree(tmp_path / "c")
    assert factor("a") == 2
    assert list(catalog.load()) == ["b"]
    catalog.require_ready()
    assert (factor("a"), factor("a", "2"), factor("b")) == (3, 2, 2)
    assert catalog.find("a", "2") is kept
    assert catalog.metadata("a", None)["versions"] == ["2", "10"]
    with pytest.raises(Refusal, match="no model 'c'"):
        catalog.find("c", None)
    gc.collect()
    assert dropped() is None
    save_scale(tmp_path / "b.onnx", 3)
    assert catalog.load("b") == catalog.failures == {}
    assert factor("b") == 3
