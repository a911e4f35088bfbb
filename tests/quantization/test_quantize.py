"""`quantize_model` and `lockstep quantize`."""

import collections
import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support.engines import relative_error, run, run_onnxruntime
from support.models import parse, random
from support.processes import run_script
from support.quantizing import convolutions, feeds_for, products, save_feeds

from lockstep.cli import main
from lockstep.errors import InvalidArgument, NoSuchFile, UnsupportedModel
from lockstep.quantization import graph
from lockstep.tools.quantize import quantize_model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quantize(model, feeds=None, output="out.onnx", **settings):
    """On the interpreter, which spares the tests their compiles."""
    if model is not None:
        onnx.save(model, "model.onnx")
    feeds = feeds_for(model) if feeds is None else feeds
    settings = {"device": "reference", "seconds": 0} | settings
    return quantize_model("model.onnx", output, feeds, **settings)


def open_in_onnxruntime(path):
    """With all its optimizations, and exact sums on any processor."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.optimized_model_filepath, options.log_severity_level = "optimized.onnx", 3
    return onnxruntime.InferenceSession(path, options)


def operators(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize(
    ("network", "to", "layers", "limit"),
    [
        (convolutions, "int8", 5, 0.03),
        (convolutions, "fp8", 5, 0.08),
        (products, "int8", 3, 0.03),
        (products, "fp8", 3, 0.08),
        (products, "int4", 3, 0.13),
    ],
)
def test_both_engines_run_the_result(network, to, layers, limit, device):
    model = network(opset=11)
    result = quantize(model, to=to)
    assert (result.quantized_layers, result.kept_wide) == (layers, [])
    (feed,) = feeds_for(model, 1, seed=2)
    (exact,) = run_onnxruntime(model, feed)
    (ours,), (theirs,) = (
        run(Path("out.onnx"), feed, device),
        open_in_onnxruntime("out.onnx").run(None, feed),
    )
    assert 1e-4 < relative_error(ours, exact) < limit and relative_error(theirs, exact) < limit
    assert relative_error(ours, theirs) < limit / 4
    written = onnx.load("out.onnx")
    assert {node.domain for node in written.graph.node} == {""}
    onnx.shape_inference.infer_shapes(written, check_type=True, strict_mode=True)


def test_onnxruntime_fuses_every_int8_layer_that_it_has_a_kernel_for():
    quantize(convolutions())
    open_in_onnxruntime("out.onnx")
    fused = operators("optimized.onnx")
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"]) == (3, 1, 1)
    assert not fused.keys() & {"Conv", "BatchNormalization", "Relu", "Concat"}
    quantize(products())
    open_in_onnxruntime("out.onnx")
    assert not operators("optimized.onnx").keys() & {"MatMul", "Gemm"}


def test_the_reported_error_is_that_of_the_file_on_feeds_that_did_not_calibrate_it():
    feeds = feeds_for(model := products())
    quantize(model, feeds, "plain.onnx")
    for feed in feeds[3::4]:
        feed["x"] *= 3
    result = quantize(model, feeds)
    assert Path("out.onnx").read_bytes() == Path("plain.onnx").read_bytes()
    held_out = {"x": np.concatenate([feed["x"] for feed in feeds[3::4]])}
    (narrow,), (exact,) = run_onnxruntime("out.onnx", held_out), run_onnxruntime(model, held_out)
    assert result.errors["y"] == pytest.approx(relative_error(narrow, exact), rel=0.01)
    assert (result.calibration_feeds, result.held_out_feeds) == (6, 2)


def fragile():
    """The input of `touchy` has an offset that swamps its signal."""
    return parse(
        """(float[N, 16] x) => (float y) {
            [first] a = MatMul(x, w)
            b = Add(a, offset)
            [touchy] c = Gemm(b, v, back)
            [last] y = MatMul(c, w)
        }""",
        w=random(16, 16) / 4,
        v=(v := random(16, 16, seed=1) / 4),
        offset=np.float32(200),
        back=-200 * v.sum(0),
    )


def test_the_costliest_layer_stays_wide():
    assert quantize(fragile()).errors["y"] > 0.2
    result = quantize(fragile(), max_error=0.05)
    (wide,) = result.kept_wide
    assert wide.node == "Gemm 'touchy'" and wide.cost > 0.2 and result.quantized_layers == 2
    (feed,) = feeds_for(fragile(), 1, seed=2)
    (narrow,), (exact,) = run_onnxruntime("out.onnx", feed), run_onnxruntime(fragile(), feed)
    assert result.errors["y"] <= 0.05 and relative_error(narrow, exact) < 0.05
    with pytest.raises(InvalidArgument, match="No layer can be quantized within an error of 1e-06"):
        quantize(fragile(), max_error=1e-6, output="never.onnx")
    assert not Path("never.onnx").exists()


@pytest.mark.parametrize("to", ["int8", "fp8", "int4"])
def test_a_tighter_limit_keeps_some_layers_wide(to):
    model = products() if to == "int4" else convolutions()
    limit = 0.8 * quantize(model, to=to).errors["y"]
    result = quantize(model, to=to, max_error=limit)
    costs = [x.cost for x in result.kept_wide]
    assert result.errors["y"] <= limit and costs == sorted(costs, reverse=True) and costs[-1] > 0


def test_outlier_channels_leave_the_others_their_codes():
    gains = np.where(np.arange(64) == 5, 100, 1).astype(np.float32)
    text = "(float[N, 64] x) => (float y) { a = Mul(x, gains)  y = MatMul(a, w) }"
    model = parse(text, gains=gains, w=random(64, 32) / gains[:, None])
    assert quantize(model, feeds_for(model, rows=64)).errors["y"] < 0.04


@pytest.mark.parametrize(
    ("shape", "layer", "weight"),
    [
        ("N, 64", "p = MatMul(a, w)  y = Add(b, p)", np.ones((64, 4))),
        ("N, 64", "y = Gemm<transB=1>(a, w, b)", np.ones((4, 64))),
        ("N, 64, 1", "y = Conv<group=2>(a, w)", np.ones((4, 32, 1))),
    ],
)
def test_biases_make_up_for_numbers_that_all_round_the_same_way(shape, layer, weight):
    model = parse(
        f"(float[{shape}] x) => (float y) {{ a = Max(x, floor)  {layer} }}",
        floor=np.float32(2.5),
        w=np.where(np.arange(weight.size).reshape(weight.shape) < 4, 40, weight).astype(np.float32),
        b=random(4),
    )
    quantize(model, feeds := feeds_for(model, rows=256))
    (narrow,), (exact,) = run_onnxruntime("out.onnx", feeds[0]), run_onnxruntime(model, feeds[0])
    assert np.abs((narrow - exact).mean(0)).max() < 0.02


@pytest.mark.parametrize("activation", ["s = Sigmoid(a)  b = Mul(a, s)", "b = HardSwish(a)"])
def test_no_codes_go_to_numbers_that_an_activation_flattens(activation):
    model = parse(
        f"(float[N, 1, 8] x) => (float y) {{ a = Conv(x, w, shift) {activation} y = Conv(b, v) }}",
        w=np.ones((2, 1, 1), np.float32),
        shift=np.array([0, -200], np.float32),
        v=np.ones((1, 2, 1), np.float32),
    )
    assert quantize(model, feeds_for(model, rows=256)).errors["y"] < 0.04


def test_an_input_reaches_a_skip_connection_exactly():
    text = "(float[N, 4, 8] x) => (float y) { a = Conv(x, w)  y = Add(x, a) }"
    assert quantize(parse(text, w=random(4, 4, 1) / 1000)).errors["y"] < 2e-4


def test_a_softmax_of_an_old_opset_keeps_its_meaning_and_is_not_flattened_needlessly():
    model = parse(
        """(float[N, 2, 8] x) => (float y, float z) {
            a = MatMul(x, w)  shape = Shape(x)  b = Reshape(a, shape)
            y = Softmax<axis=2>(b)
            z = Softmax<axis=1>(b)
        }""",
        11,
        w=random(8, 8) / 4,
    )
    assert max(quantize(model, feeds_for(model, rows=256)).errors.values()) < 0.03
    assert operators("out.onnx")["Flatten"] == 1


def test_a_large_bias_beside_tiny_weights_does_not_overflow():
    weight = random(8, 4) * np.array([1, 1e-12, 0, 1], np.float32)
    model = parse("(float[N, 8] x) => (float y) { y = Gemm(x, w, b) }", w=weight, b=random(4) + 50)
    assert quantize(model, feeds_for(model, rows=64)).errors["y"] < 1e-3


def test_weights_in_every_form_are_found():
    model = parse(
        """(float[N, 4] x, float[4, 4] listed, float threshold) => (float y, int64 label) {
            literal = Constant<value=float[4, 4] {3, 1, 0, 0, 0, 3, 1, 0, 0, 0, 3, 1, 1, 0, 0, 3}>()
            turned = Transpose(stored)
            a = MatMul(x, literal)
            b = MatMul(a, turned)
            c = local.Dense(b, listed)
            d = MatMul(c, listed)
            y = Max(d, threshold)
            label = ArgMax<axis=1>(y)
        }
        <domain: "local", opset_import: ["": 12]> Dense(p, q) => (r) { r = MatMul(p, q) }""",
        12,
        {"local": 1},
        stored=np.linalg.qr(random(4, 4)).Q,
        listed=np.linalg.qr(random(4, 4, seed=1)).Q,
        threshold=np.float32(-100),
    )
    result = quantize(model, feeds_for(model, rows=1024))
    assert result.quantized_layers == 4 and max(result.errors.values()) < 0.05
    written = onnx.load("out.onnx").graph
    assert [x.name for x in written.input] == ["x", "threshold"]
    assert sum(x.data_type == x.INT8 and x.dims == [4, 4] for x in written.initializer) == 3
    assert list(quantize(model, only=["label"]).errors) == ["label"]


def test_layers_that_cannot_be_quantized_are_reported():
    model = parse(
        """(float[N, 8] x) => (float y) {
            nothing = Sub(x, x)
            [silent] a = MatMul(nothing, w)
            [plain] b = MatMul(x, w)
            c = If(yes) <
                then_branch = g () => (float r) { [inner] r = MatMul(b, w) },
                else_branch = h () => (float s) { s = Identity(b) }>
            y = Add(a, c)
        }""",
        w=random(8, 8),
        yes=True,
    )
    result = quantize(model, feeds_for(model, rows=64))
    assert {x.node: x.reason for x in result.kept_wide} == {
        "MatMul 'inner'": "it is inside an If, a Loop or a Scan",
        "MatMul 'silent'": "its input was always 0",
    }
    assert result.errors["y"] < 0.03


def test_models_without_float32_layers_are_refused():
    text = "(float16[N, 8] x) => (float16 y) { y = MatMul(x, w) }"
    with pytest.raises(InvalidArgument, match=r"no layer .* its weights are float16"):
        quantize(parse(text, w=random(8, 8, dtype=np.float16)))
    quantize(products())
    with pytest.raises(InvalidArgument, match="quantized already"):
        quantize(onnx.load("out.onnx"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda feeds: feeds[:3], r"has 3 feed\(s\)\. Calibration needs at least 4"),
        (lambda feeds: feeds[:1] * 8, "but only 1 different"),
        (lambda feeds: [*feeds, {"z": feeds[0]["x"]}], r"8\.npz: The feed lacks \['x'\]"),
        (lambda feeds: [*feeds, {"x": random(2, 5)}], r"8\.npz: .*72"),
        (lambda feeds: [*feeds, {"x": feeds[0]["x"] * np.nan}], r"8\.npz: Input 'x' holds NaN"),
        (lambda feeds: [*feeds, {"x": feeds[0]["x"] * np.inf}], r"8\.npz: .* an infinity"),
        (lambda feeds: [{"x": feeds[0]["x"] * np.inf}, *feeds[:3]][::-1], r"3\.npz: .* infinity"),
        (lambda feeds: [*feeds, {"x": np.ones((2, 72), np.uint8)}], r"8\.npz: .* often pixels"),
    ],
)
def test_unfit_feeds_are_named(spoil, message):
    save_feeds(spoil(feeds_for(products())))
    with pytest.raises(InvalidArgument, match=message):
        quantize(products(), "feeds")
    assert not Path("out.onnx").exists()


def test_feeds_in_any_saved_form_give_the_same_file():
    feeds = feeds_for(products(), 4)
    quantize(products(), feeds, "expected.onnx")
    Path("feeds/3/test_data_set_0").mkdir(parents=True)
    np.savez("feeds/0.npz", feeds[0]["x"].astype(np.float64))
    np.save("feeds/1.npy", feeds[1]["x"])
    Path("feeds/2.json").write_text(json.dumps({"x": feeds[2]["x"].tolist()}), "utf-8-sig")
    tensor = onnx.numpy_helper.from_array(feeds[3]["x"])
    onnx.save_tensor(tensor, "feeds/3/test_data_set_0/input_0.pb")
    onnx.save(products(), "feeds/3/model.onnx")
    Path("feeds/.DS_Store").write_text("hidden")
    quantize(products(), "feeds")
    assert Path("out.onnx").read_bytes() == Path("expected.onnx").read_bytes()
    with pytest.raises(InvalidArgument, match="would overwrite the input"):
        quantize(products(), "feeds", "feeds/3/test_data_set_0/input_0.pb")
    with pytest.raises(NoSuchFile, match="absent"):
        quantize(products(), "absent")


OLD_MEANINGS = {
    10: ('y = Resize<mode = "nearest">(a, s)', np.float32([1, 1, 0.7, 1.5])),
    18: ("y = GroupNormalization<num_groups = 2>(a, s, s)", random(2)),
}


def convolved(nodes, opset, parameter):
    graph = f"(float[1, 4, 8, 8] x) => (float y) {{ a = Conv(x, w) {nodes} }}"
    return parse(graph, opset, w=random(4, 4, 1, 1), s=parameter, always=np.array(True))


@pytest.mark.parametrize("opset", OLD_MEANINGS)
def test_a_node_keeps_the_meaning_of_its_opset_or_is_refused(opset):
    node, parameter = OLD_MEANINGS[opset]
    assert quantize(convolved(node, opset, parameter), to="fp8").errors["y"] < 0.08
    branch = f"inner () => (float[A, B, C, D] r) {{ {node.replace('y =', 'r =')} }}"
    choice = f"y = If(always) <then_branch = {branch}, else_branch = {branch}>"
    with pytest.raises(UnsupportedModel, match="for 'r' would change"):
        quantize(convolved(choice, opset, parameter), to="fp8")


def test_onnxruntime_keeps_the_bias_of_a_dead_filter_in_fp8():
    w, bias = random(6, 4, 3, 3), np.float32([5, 1, 0, 0, 0, 0])
    w[0] = 0
    graph = "(float[1, 4, 8, 8] x) => (float y) { a = Conv(x, w, b) y = Conv(a, u) }"
    quantize(model := parse(graph, 17, w=w, b=bias, u=random(3, 6, 1, 1)), to="fp8")
    feed = feeds_for(model)[0]
    (theirs,) = open_in_onnxruntime("out.onnx").run(None, feed)
    assert relative_error(theirs, run_onnxruntime(model, feed)[0]) < 0.08


@pytest.mark.parametrize(
    "words",
    [
        "build model.onnx --output weights",
        "run model.onnx --output model.onnx",
        "run model.onnx --output weights",
        "run model.onnx --inputs feeds/0.npz --output feeds/0.npz",
        "compare model.onnx --html weights",
        "trtexec --on=cpu --onnx=model.onnx --exportOutput=model.onnx",
        "trtexec --on=cpu --onnx=model.onnx --loadInputs=x:feeds/0.npz --exportOutput=feeds/0.npz",
        "trtexec --on=cpu --onnx=model.onnx --int8 --calib=feeds --saveEngine=weights",
        "trtexec --on=cpu --onnx=model.onnx --int8 --calib=feeds --saveEngine=feeds/0.npz",
    ],
)
def test_no_other_command_overwrites_its_inputs(words, capsys):
    save_feeds(feeds_for(products()))
    onnx.save(products(), "model.onnx", save_as_external_data=True, location="weights")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert main(words.split()) != 0
    assert "Choose another path" in "".join(capsys.readouterr())
    assert {path: path.read_bytes() for path in before} == before


def test_an_output_that_links_away_from_its_data_is_refused():
    onnx.save(products(), "model.onnx", save_as_external_data=True, location="weights")
    Path("other").mkdir()
    os.symlink("other/real.onnx", "out.onnx")
    with pytest.raises(InvalidArgument, match="link into another folder"):
        quantize(None, feeds_for(products()))


def test_no_input_is_overwritten():
    save_feeds(feeds_for(products()))
    onnx.save(products(), "model.onnx", save_as_external_data=True, location="out.onnx.data")
    os.symlink("model.onnx", "link.onnx")
    os.link("model.onnx", "hard.onnx")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    for output in (
        "model.onnx",
        "link.onnx",
        "hard.onnx",
        "out.onnx.data",
        "out.onnx",
        "feeds/0.npz",
    ):
        with pytest.raises(InvalidArgument, match=r"model itself|would overwrite the input"):
            quantize(None, "feeds", output)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


@pytest.mark.parametrize("to", ["int8", "int4"])
@pytest.mark.parametrize("is_large", [False, True])
def test_external_data_gives_the_same_model(to, is_large, monkeypatch):
    feeds = feeds_for(products())
    quantize(products(), feeds, "inline.onnx", to=to)
    if is_large:
        monkeypatch.setattr(graph, "MOST_INLINE_BYTES", 2000)
    else:
        onnx.save(products(), "model.onnx", save_as_external_data=True, location="weights")
    result = quantize(None, feeds, to=to)
    assert result.size == os.path.getsize("out.onnx") + os.path.getsize("out.onnx.data")
    assert os.path.getsize("out.onnx") < os.path.getsize("inline.onnx") - 3000
    np.testing.assert_array_equal(
        *(run_onnxruntime(x, feeds[0]) for x in ("out.onnx", "inline.onnx"))
    )


def test_the_command_reports_layers_error_and_speed(capsys):
    onnx.save(fragile(), "model.onnx")
    save_feeds(feeds_for(fragile()))
    line = "quantize model.onnx --inputs feeds --to int8 --output out.onnx --seconds 0.01"
    assert main(f"{line} --max-error 0.05".split()) == 0
    text = capsys.readouterr().out
    for part in ("2 of 3 layer(s) are int8", "Gemm 'touchy'", "2 held-out", "times the speed"):
        assert part in text
    assert main(f"{line} --on reference --json".split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["errors"]["y"] > 0.2 and list(report["timings"]) == ["float32", "int8"]


def test_the_command_takes_own_operators_and_needs_no_onnxruntime():
    text = "(float[N, 8] x) => (float y) { a = acme.Twice(x)  y = MatMul(a, w) }"
    onnx.save(model := parse(text, 11, {"acme": 1}, w=random(8, 8)), "model.onnx")
    save_feeds(feeds_for(model, rows=64))
    Path("own.py").write_text(
        "def register(options):\n    options.add_numpy_operator('acme', 'Twice', lambda x: 2 * x)"
    )
    line = "quantize model.onnx --inputs feeds --output out.onnx --operators own.py --json"
    script = f"""import sys
sys.modules["onnxruntime"] = None
from lockstep.cli import main
assert main({line.split()} + ["--on", "reference", "--seconds", "0"]) == 0"""
    assert 0 < json.loads(run_script(script).stdout)["errors"]["y"] < 0.03
    assert operators("out.onnx")["Twice"] == 1
