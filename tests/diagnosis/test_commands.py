"""compare, bisect and reduce, on planted faults and on those of onnxruntime.

Tests marked `diagnosis` wait for many hangs or install releases. `make diagnosis` runs them.
"""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support import planted
from support.engines import skip_unless_present
from support.models import parse, random
from support.processes import python

from lockstep import InvalidArgument
from lockstep.cli import main
from lockstep.tools.diagnose import Setup, bisect, compare, reduce

CASES = Path(__file__).parents[1] / "cases"
MARKUP = "<script>alert('secret')</script>&"
BAD_NODE = f"Tanh node {MARKUP!r}"
ONNXRUNTIME = Setup("onnxruntime")

slow = pytest.mark.diagnosis


def layers(shape="N, 6"):
    """The planted rules take the second Tanh."""
    graph = f"""(float[{shape}] secret_x) => (float y) {{
        first = Tanh(secret_x)
        product = MatMul(first, secret_w)
        secret_sum = Add(product, secret_b)
        second = Tanh(secret_sum)
        y = MatMul(second, secret_w)
    }}"""
    model = parse(graph, secret_w=random(6, 6), secret_b=random(6))
    model.graph.node[3].name = MARKUP
    model.graph.node[3].doc_string = model.graph.doc_string = model.doc_string = "secret"
    return model.SerializeToString()


FEED = {"secret_x": random(5, 6)}


def case(name, number=0):
    with np.load(CASES / name / "data.npz") as arrays:
        prefix = f"{number}/input/"
        feed = {x.removeprefix(prefix): arrays[x] for x in arrays.files if x.startswith(prefix)}
    return CASES / name / "model.onnx", feed


@pytest.fixture
def plant(tmp_path, monkeypatch):
    return lambda rule: planted.plant(rule, tmp_path, monkeypatch)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(layers())

    def run(line, status):
        returned, printed = main(line.split()), capsys.readouterr()
        assert returned == status, printed
        return printed.err if status == 2 else printed.out

    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("runner", ["cpu", "cuda"])
def test_a_healthy_model_passes_at_every_edge_size(command, runner):
    skip_unless_present(runner)
    line = f"compare model.onnx --on {runner} --shapes secret_x:4x6 --sweep --json"
    result = json.loads(command(line, 0))
    assert result["verdict"] == "agree"
    assert [x["name"] for x in result["outputs"]] == ["y"]
    points = [(x["shapes"]["secret_x"], x["verdict"]) for x in result["sweep"]]
    assert points == [([rows, 6], "agree") for rows in (1, 3, 5, 65537)]


def test_fp16_on_cuda_is_judged_by_its_own_tolerance():
    skip_unless_present("cuda")
    result = compare(layers(), FEED, Setup("cuda", precision="fp16"))
    assert (result.verdict, result.outputs[0].tolerance) == ("agree", 1e-2)


def test_compare_names_the_node_of_a_wrong_rewrite_and_writes_its_files(command, plant):
    plant(planted.wrong)
    text = command("compare model.onnx --shapes secret_x:5x6 --dump values --html page.html", 1)
    assert f"{BAD_NODE} is wrong when run from Add node" in text
    page = Page("page.html")
    assert BAD_NODE in page.text and "script" not in page.tags
    assert page.tags.count("circle") == 5
    nodes = json.loads(Path("values/nodes.json").read_text())
    assert nodes[3]["outputs"] == [{"name": "second", "type": "float32", "shape": [5, 6]}]
    with np.load("values/against.npz") as trusted, np.load("values/on.npz") as tested:
        np.testing.assert_allclose(trusted["second"], np.tanh(trusted["secret_sum"]), 1e-6)
        np.testing.assert_allclose(tested["second"], 1.5 * trusted["second"], 1e-4, 1e-5)


def test_bisect_names_a_wrong_rewrite_and_avoids_it(command, plant):
    plant(planted.wrong)
    result = json.loads(command("bisect model.onnx --json", 1))
    assert (result["cause"], result["culprits"]) == ("optimizer", ["planted"])
    assert result["decision"]["nodes"] == [BAD_NODE]
    assert any("add_session_config_entry" in x and "planted" in x for x in result["workaround"])


def test_reduce_keeps_the_fault_and_nothing_secret(plant, tmp_path):
    plant(planted.wrong)
    folder = tmp_path / "out"
    result = reduce(layers("5, 6"), FEED, output=folder, scrub=True)
    assert (result.original_nodes, result.nodes, result.unscrubbed) == (5, 2, [])
    assert result.culprits == ["planted"]
    with np.load(folder / "expected.npz") as expected:
        assert [x.shape for x in expected.values()] == [(1, 3)]
    model = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [x.op_type for x in model.graph.node] == ["Add", "Tanh"]
    assert not np.isin(onnx.numpy_helper.to_array(model.graph.initializer[0]), random(6)).any()
    assert not [x for x in folder.iterdir() if b"secret" in x.read_bytes()]
    # The script runs without the planted rule, as it would once the fault is fixed.
    assert python(folder / "repro.py").stdout == "The results are right.\n"
    with pytest.raises(InvalidArgument, match=r"already holds model\.onnx"):
        reduce(layers(), FEED, output=folder)


def test_compare_pins_down_a_crash(plant):
    plant(planted.crash)
    result = compare(layers(), FEED)
    assert (result.verdict, result.divergence.node) == ("crash", BAD_NODE)
    assert "Segmentation fault" in result.summary


def test_compare_pins_down_a_hang(plant):
    plant(planted.hang)
    graph = "(float[N] x) => (float y) { twice = Add(x, x)  y = Tanh(twice) }"
    result = compare(parse(graph).SerializeToString(), {"x": random(4)}, Setup(timeout=3))
    assert (result.verdict, result.divergence.node) == ("hang", "Tanh node with output 'y'")


@slow
@pytest.mark.parametrize(("rule", "symptom"), [(planted.crash, "crashes"), (planted.hang, "hangs")])
def test_bisect_and_reduce_pin_down_a_crash_and_a_hang(plant, tmp_path, rule, symptom):
    plant(rule)
    found = bisect(layers(), FEED, Setup(timeout=3))
    assert (found.cause, found.culprits) == ("optimizer", ["planted"])
    assert found.symptom.startswith(f"cpu {symptom}") and found.workaround
    assert reduce(layers(), FEED, Setup(timeout=3), output=tmp_path / "out").nodes == 2


WRONG_ONNXRUNTIME = """
import sys
if "onnxruntime_engine" in sys.orig_argv:
    import onnxruntime
    right = onnxruntime.InferenceSession.run
    onnxruntime.InferenceSession.run = lambda *given: [y + ({when}) for y in right(*given)]
"""


@slow
def test_a_fault_past_a_size_is_found_by_the_sweep_and_is_a_kernel(tmp_path, monkeypatch):
    planted.in_children(WRONG_ONNXRUNTIME.format(when="len(y) > 65535"), tmp_path, monkeypatch)
    result = compare(layers(), FEED, ONNXRUNTIME, sweep=True)
    assert result.is_fault and result.summary.startswith("With N = 65537: ")
    found = bisect(layers(), {"secret_x": random(65537, 6)}, ONNXRUNTIME)
    assert (found.cause, found.culprits, found.workaround) == ("kernel", [], [])


# As on AVX2, whatever this processor has.
SATURATING_ONNXRUNTIME = """
import sys
if "onnxruntime_engine" in sys.orig_argv:
    import numpy as np
    import onnxruntime
    right = onnxruntime.InferenceSession.run

    def run(session, *given):
        try:
            session.get_session_options().get_session_config_entry("session.x64quantprecision")
        except RuntimeError:
            return [np.minimum(y, y.dtype.type(32767)) for y in right(session, *given)]
        return right(session, *given)

    onnxruntime.InferenceSession.run = run
"""


def test_saturation_is_named_with_its_cure(tmp_path, monkeypatch):
    planted.in_children(SATURATING_ONNXRUNTIME, tmp_path, monkeypatch)
    graph = "(uint8[N, 2] x) => (int32 y) { y = MatMulInteger(x, w) }"
    model = parse(graph, w=np.full((2, 3), 127, np.int8)).SerializeToString()
    result = bisect(model, {"x": np.full((4, 2), 255, np.uint8)}, ONNXRUNTIME)
    assert result.cause == "saturation" and "session.x64quantprecision=1" in result.summary
    assert "options.add_session_config_entry('session.x64quantprecision', '1')" in result.workaround


@pytest.mark.skipif(len(onnxruntime.get_available_providers()) > 2, reason="a GPU build")
def test_a_quiet_fallback_is_a_fault_of_the_setup():
    result = bisect(layers(), FEED, Setup("onnxruntime:tensorrt"))
    assert (result.is_fault, result.cause) == (True, "setup")
    assert "CPUExecutionProvider ran instead of TensorrtExecutionProvider" in result.symptom


def test_a_wrong_annotation_is_told_from_an_optimizer():
    result = bisect(*case("stale_value_info_batch", 1), ONNXRUNTIME)
    assert result.cause == "annotation"
    assert "'positive' is annotated as [1, 2, 3], but is [4, 2, 3]" in result.summary
    assert "del model.graph.value_info[:]" in result.workaround


def test_random_models_and_shared_overflows_are_no_faults():
    graph = """(float16[2] x) => (float y, float16 z) {
        y = RandomNormal<shape = [9]>()
        big = Mul(x, x)
        z = Neg(big)
    }"""
    result = compare(parse(graph).SerializeToString(), {"x": np.float16([1, 300])})
    assert (result.is_fault, result.verdict) == (False, "random")
    assert result.not_finite == "Mul node with output 'big' overflows fp16."


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare model.onnx --on tpu", "'tpu' is no runner"),
        ("compare model.onnx --on onnxruntime==../1", "is no runner"),
        ("compare model.onnx --precision fp16", "only on the GPU"),
        ("compare model.onnx --timeout 0", "timeout must be above 0"),
        ("compare model.onnx --tolerance nan", "tolerance must be 0 or more"),
        ("compare model.onnx --shapes secret_x:2x7", "must have the shape"),
        ("bisect model.onnx --releases 1.20.0..1.16.3", "OLD..NEW"),
        ("bisect model.onnx --releases 1.16.3..1.20.0 --on cpu", "not of cpu"),
        ("reduce model.onnx --output model.onnx", "is not a folder"),
        ("reduce absent.onnx --output out", "does not exist"),
    ],
)
def test_bad_input_is_refused(command, line, message):
    assert message in command(line, 2)


@slow
@pytest.mark.parametrize(
    ("name", "culprits"),
    [
        ("layernorm_lookalike_keepdims", ["LayerNormFusionL1", "SimplifiedLayerNormFusion"]),
        ("relu_then_clip_double", ["FuseReluClip"]),
        ("reshape_feeds_shape_operand", ["ReshapeFusion"]),
    ],
)
def test_the_optimizers_of_onnxruntime_are_named(name, culprits):
    result = bisect(*case(name), Setup("onnxruntime==1.32.0"))
    assert (result.cause, result.culprits) == ("optimizer", culprits)
    assert "disabled_optimizers" in result.workaround[-1]


@slow
def test_an_optimizer_that_always_runs_is_told_from_a_kernel():
    old = Setup("onnxruntime==1.16.3")
    assert bisect(*case("cast_through_integer"), old).cause == "optimizer"
    assert bisect(*case("averagepool_ceil_overhang"), old).cause == "kernel"


@slow
def test_the_release_with_a_fix_is_found_and_installs_are_announced(caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path))
    result = bisect(*case("identity_transpose_then_gemm"), releases="1.16.3..1.32.0")
    assert (result.releases.bad, result.releases.first_fixed) == ("1.29.0", "1.30.0")
    assert result.culprits == ["GemmTransposeFusion"]
    assert "Installing onnxruntime==1.16.3 and numpy<2" in caplog.text
    assert (tmp_path / "onnxruntime" / "1.16.3").is_dir()


def test_an_optimizer_of_the_installed_onnxruntime_is_named_and_its_script_fails(tmp_path):
    result = reduce(*case("relu_then_clip_double"), ONNXRUNTIME, output=tmp_path)
    assert (result.culprits, result.inputs) == (["FuseReluClip"], {"x": (1, 1)})
    assert "disabled_optimizers={'FuseReluClip'}" in (tmp_path / "report.md").read_text()
    assert "lockstep" not in (tmp_path / "repro.py").read_text()
    assert "Unexpected data type for Clip" in python(tmp_path / "repro.py").stderr
