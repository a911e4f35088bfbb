"""`hf://` addresses, with a folder in the place of the Hub."""

import sys
from unittest import mock

import huggingface_hub
import onnx
import pytest
from support.models import parse, random

from lockstep import InvalidArgument, NoSuchFile
from lockstep.tools.hub import locate_model


@pytest.fixture
def asked(tmp_path, monkeypatch):
    model = parse("(float[1, 8] x) => (float y) { y = MatMul(x, w) }", w=random(8, 64))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx_data")
    requests = []

    def download(repository, file, *, repo_type, revision):
        requests.append((repo_type, repository, revision, file))
        if not (path := tmp_path / file.removeprefix("onnx/")).exists():
            raise huggingface_hub.errors.RemoteEntryNotFoundError("404", response=mock.MagicMock())
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return requests


@pytest.mark.parametrize(
    ("repository", "kind", "revision"),
    [
        ("owner/repo", "model", None),
        ("owner/repo@v2", "model", "v2"),
        ("models/owner/repo", "model", None),
        ("owner/repo@refs/pr/1", "model", "refs/pr/1"),
        ("models/owner/repo@feature%2Fint8", "model", "feature/int8"),
        ("datasets/owner/repo@refs/convert/parquet", "dataset", "refs/convert/parquet"),
        ("spaces/owner/repo", "space", None),
    ],
)
def test_a_model_comes_with_its_external_data(asked, repository, kind, revision):
    assert locate_model(f"hf://{repository}/onnx/m.onnx").name == "m.onnx"
    assert asked == [(kind, "owner/repo", revision, f"onnx/m.onnx{end}") for end in ("", "_data")]


@pytest.mark.parametrize("rest", ["", "repo", "owner/repo", "buckets/owner/bucket/m.onnx"])
def test_an_address_without_a_file_is_refused(asked, rest):
    with pytest.raises(InvalidArgument, match=r"hf://owner/repo/file\.onnx"):
        locate_model(f"hf://{rest}")
    assert not asked


def test_a_note_called_location_is_not_external_data(asked, tmp_path):
    model = parse("(float[1] x) => (float y) { y = Neg(x) }")
    model.metadata_props.add(key="location", value="Paris")
    onnx.save(model, tmp_path / "noted.onnx")
    assert locate_model("hf://owner/repo/noted.onnx") == tmp_path / "noted.onnx"


def test_a_missing_file_or_package_is_named(asked, monkeypatch):
    with pytest.raises(NoSuchFile, match=r"Cannot download 'absent\.onnx' from 'owner/repo'"):
        locate_model("hf://owner/repo/absent.onnx")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InvalidArgument, match=r"\[hub\]"):
        locate_model("hf://owner/repo/m.onnx")
