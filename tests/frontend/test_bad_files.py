"""Whatever is passed as a model, the message says what it is."""

import bz2
import gzip
import io
import os
import pickle
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper
from support.engines import assert_same, open_model, run
from support.external_data import adding, write
from support.lowered import lower
from support.models import parse, random

from lockstep.compiler.frontend.load import MOST_SUBGRAPH_DEPTH, load_model
from lockstep.compiler.lowering.walk import MOST_NESTING
from lockstep.errors import (
    InvalidGraph,
    InvalidProtobuf,
    LockstepError,
    NoSuchFile,
    UnsupportedModel,
)

MODEL = parse("(float[2, 3] x) => (float y) { y = Add(x, w) }", w=random(3))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def written(write_to):
    write_to(file := io.BytesIO())
    return file.getvalue()


def zip_of(name):
    def write_to(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(name, b"content")

    return written(write_to)


LOOKALIKES = {
    "is empty": b"",
    "Git LFS pointer": POINTER,
    "git-annex pointer": b"/annex/objects/SHA256E-s12--4d7a.onnx\n",
    "web page": b"\n<!DOCTYPE html>",
    "XML file": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "JSON file": b'{"error": "Invalid username or password."}',
    "text file that starts with 'Entry not found'": b"Entry not found",
    "zip archive": zip_of("model.onnx"),
    "is a PyTorch checkpoint": zip_of("archive/data.pkl"),
    "Python pickle": pickle.dumps({"weight": [1.0]}),
    "compressed file": gzip.compress(MODEL.SerializeToString()),
    "is a compressed": bz2.compress(b"content"),
    "tar archive": tarfile.TarInfo("model.onnx").tobuf(),
    "safetensors": (2).to_bytes(8, "little") + b'{"w": {}}',
    r"\.ort format": b"\x14\0\0\0ORTM\0\0",
    "TensorFlow Lite": b"\x1c\0\0\0TFL3\0\0",
    "TensorRT": b"ftrt\0\0\0\0",
    "GGUF": b"GGUF\x03\0\0\0",
    "HDF5": b"\x89HDF\r\n\x1a\n",
    "NumPy array": written(lambda file: np.save(file, random(3))),
    "model as text": onnx.printer.to_text(MODEL).encode(),
    "filled with zeros": bytes(1000),
    "cut off at 40 bytes": MODEL.SerializeToString()[:40],
    "external data": random(100).tobytes(),
}


@pytest.mark.parametrize("message", LOOKALIKES)
def test_files_that_are_not_models(tmp_path, message):
    path = write(tmp_path / "model.onnx", LOOKALIKES[message])
    with pytest.raises(InvalidProtobuf, match=rf"model\.onnx' .*{message}"):
        load_model(path)


def test_a_download_cut_off_anywhere():
    content = MODEL.SerializeToString()
    for length in range(1, len(content)):
        with pytest.raises(LockstepError, match="cut off"):
            load_model(content[:length])


def test_a_file_too_large_for_protobuf_is_not_read(tmp_path):
    path = write(tmp_path / "model.onnx", MODEL.SerializeToString())
    os.truncate(path, 3 << 30)  # A hole, which takes no room on the disk.
    with pytest.raises(InvalidProtobuf, match="Save its weights as external data"):
        load_model(path)


def test_paths_that_are_not_files(tmp_path):
    write(tmp_path / "encoder.onnx", b"")
    with pytest.raises(NoSuchFile, match=r"is a folder. Choose a model in it: \['encoder.onnx'\]"):
        load_model(tmp_path)
    for name in ("absent.onnx", "nul\0.onnx", "long" * 100):
        with pytest.raises(NoSuchFile, match="Check the path"):
            load_model(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "message"), [(POINTER, "a Git LFS pointer"), (b"<html>" + bytes(9), "a web page")]
)
def test_a_placeholder_is_not_taken_for_external_data(tmp_path, content, message):
    write(tmp_path / "data", content)
    with pytest.raises(InvalidGraph, match=f"data', which is {message}"):
        load_model(write(tmp_path / "model.onnx", adding("data")))


@pytest.mark.parametrize("location", ["", "nul\0", "long" * 100, "."])
def test_external_data_without_a_usable_location(tmp_path, location):
    with pytest.raises((InvalidGraph, NoSuchFile), match="Tensor 'w' is stored in"):
        load_model(write(tmp_path / "model.onnx", adding(location)))


def test_paths_may_hold_any_characters(device, tmp_path):
    name = "模型 [*] {0} %s '\"\n\x1b " + os.fsdecode(b"\xff")
    content = adding("data ?").replace(b"data ?", b"data \xff")
    write(tmp_path / name / os.fsdecode(b"data \xff"), random(3).tobytes())
    path, x = write(tmp_path / name / name, content), random(2, 3)
    for _ in ("compiled", "cached"):
        assert_same(run(path, {"x": x}, device), [x + random(3)])


def nested_functions(depth, calls):
    model = parse(f"(float[3] x) => (float y) {{ y = own.F{depth}(x) }}", domains={"own": 1})
    for level in range(depth + 1):
        callee = f"own.F{level - 1}" if level else "Neg"
        nodes = " ".join(f"v{i + 1} = {callee}(v{i})" for i in range(calls))
        text = f'<domain: "own", opset_import: ["": 21, "own": 1]> F{level} (v0) => (v{calls})'
        model.functions.append(onnx.parser.parse_function(f"{text} {{ {nodes} }}"))
    return model


def test_functions_nest_up_to_the_limit(device):
    assert_same(run(nested_functions(MOST_NESTING - 1, 1), {"x": random(3)}, device), [-random(3)])
    with pytest.raises(UnsupportedModel, match=f"nesting deeper than {MOST_NESTING}"):
        open_model(nested_functions(MOST_NESTING, 1), device)


def test_functions_that_multiply_without_bound_are_refused():
    with pytest.raises(UnsupportedModel, match="With its functions written out"):
        lower(nested_functions(40, 2))


def nested_branches(depth):
    model = parse("(float[3] x, bool c) => (float y) { y = Neg(x) }")
    node = model.graph.node[0]
    for level in range(depth):
        node.op_type, node.input[:] = "If", ["c"]
        for name in ("else_branch", "then_branch"):
            inner = helper.make_node("Neg", ["x"], [f"v{level}"])
            output = helper.make_tensor_value_info(f"v{level}", onnx.TensorProto.FLOAT, [3])
            branch = helper.make_graph([inner], name, [], [output])
            node.attribute.append(helper.make_attribute(name, branch))
        node = node.attribute[1].g.node[0]
    return model


def test_subgraphs_nest_up_to_the_limit(device):
    feed = {"x": random(3), "c": np.array(True)}
    assert_same(run(nested_branches(MOST_SUBGRAPH_DEPTH), feed, device), [-random(3)])
    with pytest.raises(UnsupportedModel, match=f"more than {MOST_SUBGRAPH_DEPTH} deep"):
        lower(nested_branches(MOST_SUBGRAPH_DEPTH + 2))
