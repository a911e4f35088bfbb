"""Inputs as people save them, through the commands."""

import json
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from support.models import parse

from lockstep.cli import main, terminal

ONE = "(float[N, 2] x) => (float y) { y = Identity(x) }"
TWO = "(float[N, 2] x, int64[1] k) => (float y) { c = Cast<to=1>(k) y = Sub(x, c) }"
PICTURES = "(float[A, B, C, D] x) => (float y) { y = Identity(x) }"
X = np.array([[0.1, -2.0], [3.0, 4.5]])
PIXELS = np.arange(72, dtype=np.uint8).reshape(4, 6, 3) * 3
AS_THEY_ARE = "layout=nhwc,colors=rgb,scale=1,resize=none"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the output, or the complaint."""
    monkeypatch.chdir(tmp_path)

    def call(graph, path, images=None):
        onnx.save(parse(graph), "m.onnx")
        words = ["run", "m.onnx", "--on", "reference", "--inputs", path, "--output", "y.npz"]
        status = main(words + (["--images", images] if images else []))
        assert status in (0, 2)
        return capsys.readouterr().err if status else np.load("y.npz")["y"]

    return call


def save_tensors(folder, *pairs):
    Path(folder).mkdir(parents=True)
    for position, (name, array) in enumerate(pairs):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), f"{folder}/input_{position}.pb")


def test_each_form_of_one_input_gives_the_same_result(run):
    np.save("a.npy", np.asfortranarray(X.astype(">f8")))
    np.savez_compressed("unnamed.npz", X)
    np.savez("named.npz", x=X.astype(np.float32))
    Path("list.txt").write_text(f"\n {X.tolist()}\r\n", "utf-16")
    Path("object.json").write_text(json.dumps({"x": X.tolist()}), "utf-8-sig")
    save_tensors("case/test_data_set_0", ("", X))
    for path in ("a.npy", "unnamed.npz", "named.npz", "list.txt", "object.json", "case"):
        assert_array_equal(run(ONE, path), X.astype(np.float32), strict=True)


def test_an_output_beside_test_data_can_be_written_again(run):
    save_tensors("case/test_data_set_0", ("", X))
    run(ONE, "case")
    words = ["run", "m.onnx", "--inputs", "case", "--output"]
    assert [main([*words, "case/out.npz"]) for _ in range(2)] == [0, 0]
    assert main([*words, "case/test_data_set_0/input_0.pb"]) == 2


def test_several_inputs_go_by_name_and_test_data_also_by_order(run):
    k = np.int32([2])
    save_tensors("named", ("k", k), ("x", X))
    save_tensors("ordered", ("first", X), ("second", k))
    Path("ordered/output_0.pb").touch()
    Path("a.json").write_text(json.dumps({"k": [2], "x": X.tolist()}))
    for path in ("named", "ordered", "a.json"):
        assert_array_equal(run(TWO, path), X.astype(np.float32) - 2)


def test_what_is_ambiguous_or_lossy_is_refused(run):
    np.save("a.npy", X)
    Path("several.npy").write_bytes(Path("a.npy").read_bytes() * 2)
    np.savez("two.npz", X, [2])
    np.savez("half.npz", x=X, k=[2.5])
    np.savez("bytes.npz", x=np.uint8([[1, 2]]), k=[2])
    save_tensors("sets/test_data_set_0", ("", X))
    save_tensors("sets/test_data_set_1", ("x", X), ("other", X))
    texts = {
        "twice": '{"x": [[1, 2]], "x": [[3, 4]]}',
        "ragged": '{"x": [[1, 2], [3]], "k": [1]}',
        "lines": "[1]\n[2]\n",
        "null": '{"x": [[1, null]], "k": [1]}',
        "nested": '{"inputs": [{"name": "x"}]}',
        "csv": "1,2\n",
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    causes = {
        "several.npy": "More follows its first array",
        "a.npy": "which of the model's inputs ['x', 'k']",
        "two.npz": "which of the model's inputs",
        "half.npz": "cannot hold 2.5",
        "bytes.npz": "yet to be scaled",
        "sets": "2 sets of inputs",
        "sets/test_data_set_0": "has 1 tensors",
        "sets/test_data_set_1": "unknown ['other']",
        "twice": "'x' twice",
        "ragged": "differ in length",
        "lines": "not one JSON value",
        "null": "holds None",
        "nested": "'inputs' is no input",
        "csv": "starts with b'1,2\\n'",
    }
    for path, cause in causes.items():
        assert cause in run(TWO, path)


def test_an_image_is_prepared_as_the_settings_say(run):
    Image.fromarray(PIXELS).save("a.png")
    assert_array_equal(run(PICTURES, "a.png", AS_THEY_ARE), PIXELS[None])
    settings = "layout=nchw,colors=bgr,scale=1/255,resize=none,crop=2x2,mean=0.1:0.2:0.3,std=0.5"
    wanted = (PIXELS[1:3, 2:4, ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    assert_allclose(run(PICTURES, "a.png", settings), wanted.transpose(2, 0, 1)[None], 1e-6, 1e-7)
    doubled = run(PICTURES, "a.png", AS_THEY_ARE.replace("none", "8,filter=nearest"))
    assert_array_equal(doubled[0], PIXELS.repeat(2, 0).repeat(2, 1))
    assert run(PICTURES, "a.png", "layout=nchw,colors=gray,scale=1,resize=3x5").shape[1:] == (
        1,
        3,
        5,
    )


def test_a_folder_of_images_is_one_batch_of_upright_ones(run):
    Path("photos").mkdir()
    Image.fromarray(PIXELS).convert("RGBA").save("photos/a.png")
    (turned := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(255 - PIXELS)).save("photos/b.png", exif=turned)
    Path("photos/.DS_Store").touch()
    assert_array_equal(run(PICTURES, "photos", AS_THEY_ARE), [PIXELS, 255 - PIXELS])
    Image.fromarray(PIXELS[:2]).save("photos/c.bmp")
    assert "c.bmp: It has the shape [1, 2, 6, 3]" in run(PICTURES, "photos", AS_THEY_ARE)


def test_nothing_about_an_image_is_guessed(run):
    Image.fromarray(PIXELS).save("a.jpg")
    Image.new("RGBA", (2, 2)).save("clear.png")
    Image.fromarray(np.uint16([[300]])).save("deep.png")
    Path("cut.jpg").write_bytes(Path("a.jpg").read_bytes()[:-30])
    np.save("a.npy", X)
    for path, settings, cause in [
        ("a.jpg", None, "--images layout="),
        ("a.jpg", "layout=nchw,colors=rgb", "lacks scale and resize"),
        ("a.jpg", f"{AS_THEY_ARE},mean=0.1,0.2", "colons between"),
        ("a.jpg", f"{AS_THEY_ARE},mean=1:2", "one value or 3"),
        ("a.jpg", f"{AS_THEY_ARE},crop=9", "crop is HEIGHTxWIDTH"),
        ("a.jpg", f"{AS_THEY_ARE},crop=9x9", "too few"),
        ("clear.png", AS_THEY_ARE, "transparent"),
        ("deep.png", AS_THEY_ARE, "more than 8 bits"),
        ("cut.jpg", AS_THEY_ARE, "not an image that can be read"),
        ("a.npy", AS_THEY_ARE, "no effect"),
    ]:
        assert cause in run(PICTURES, path, settings)


def test_compare_reads_them_too_and_reports_progress_into_a_pipe(run, monkeypatch, capsys):
    onnx.save(parse(ONE), "m.onnx")
    np.save("a.npy", X)
    monkeypatch.setattr(terminal, "_PROGRESS_SECONDS", 0.02)
    start = time.monotonic()
    assert main(["compare", "m.onnx", "--inputs", "a.npy", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["verdict"] == "agree"
    assert "s] Run 1 on cpu: the whole model" in printed.err
    assert len(printed.err.splitlines()) <= (time.monotonic() - start) / 0.02
