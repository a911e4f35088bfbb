"""The `lockstep` command."""

import contextlib
import json
import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import planted
from support.engines import assert_same
from support.models import parse, random
from support.processes import PRINT_COMPILER_IMPORTS, python, run_script
from support.systems import needs_posix

import lockstep
from lockstep.cli import main
from lockstep.compiler.rewrite.driver import RULES
from lockstep.diagnosis.tolerances import relative_error
from lockstep.program.shapes import parse_shapes
from lockstep.tools import demo
from lockstep.tools.bench import timing
from lockstep.tools.engines import open_onnxruntime

W = random(8, 20)
LAYER = parse("(float[batch, 8] x) => (float y) { p = MatMul(x, w)  y = Relu(p) }", w=W)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs in a folder that holds model.onnx, and gives what was printed on stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(line, model=LAYER, status=0):
        onnx.save(model, "model.onnx")
        returned, printed = main(line.split()), capsys.readouterr()
        assert returned == status, printed.err
        assert len(printed.err.splitlines()) == (status != 0)
        text = printed.out
        return json.loads(
            text, parse_constant=pytest.fail
        ) if "--json" in line else text, printed.err

    return run


def echo(**inputs):
    """A model that returns each input, which is given as its ONNX type."""
    ports = ", ".join(f"{declared} {name}" for name, declared in inputs.items())
    results = ", ".join(f"{declared} {name}_out" for name, declared in inputs.items())
    nodes = "\n".join(f"{name}_out = Identity({name})" for name in inputs)
    return parse(f"({ports}) => ({results}) {{ {nodes} }}")


def test_version_and_help(command):
    assert python("-m", "lockstep", "--version").stdout == f"lockstep {lockstep.__version__}\n"
    assert "inspect" in command("")[0]
    assert "--against" in command("bench --help")[0]


def test_run_reads_and_writes_arrays(command, device):
    np.savez("feed.npz", x=(x := random(3, 8)))
    on = device.partition("-")[0]
    text, _ = command(f"run model.onnx --on {on} --inputs feed.npz --output out.npz")
    assert "x:3x8" in text and "3x20" in text
    assert_same(np.load("out.npz")["y"], np.maximum(x @ W, 0))


def test_seeded_data_repeats_and_follows_the_shapes(command):
    first, second = (command("run model.onnx --shapes x:6x8 --json")[0] for _ in range(2))
    assert first["outputs"] == second["outputs"]
    assert (first["inputs"], first["outputs"][0]["shape"]) == ({"x": [6, 8]}, [6, 20])


PROJECTION = parse("(float[batch, 2, rows, size] x) => (float y) { y = MatMul(x, w) }", w=W)


@pytest.mark.parametrize("words", ["run", "run --on reference", "bench --seconds 0 --profile"])
def test_a_rejected_guess_gives_way_to_the_extent_that_the_nodes_need(command, words):
    report, _ = command(f"{words} model.onnx --json", PROJECTION)
    assert report["inputs"] == {"x": [1, 2, 224, 8]}


def test_a_given_extent_is_never_corrected(command):
    _, complaint = command("run model.onnx --shapes x:1x2x3x7", PROJECTION, status=2)
    assert "MatMul" in complaint and "x:1x2x3x7" in complaint


def test_seeded_data_is_valid_for_a_language_model(command):
    tokens = "int64[batch, sequence]"
    model = echo(
        attention_mask="int64[batch, total]",
        input_ids=tokens,
        token_type_ids=tokens,
        position_ids=tokens,
        key="float[batch, 2, past, 4]",
    )
    command("run model.onnx --shapes input_ids:2x9,key:2x2x3x4 --output out.npz", model)
    fed = np.load("out.npz")
    assert 0 <= fed["input_ids_out"].min() < fed["input_ids_out"].max() < 100
    assert_same(fed["attention_mask_out"], np.ones((2, 12), np.int64))
    assert_same(fed["token_type_ids_out"], np.zeros((2, 9), np.int64))
    assert_same(fed["position_ids_out"], np.tile(np.arange(9), (2, 1)))


def test_open_dimensions_get_usual_sizes(command):
    model = echo(a="float[n, c, h, w]", b="uint8[1, ?, ?, 3]", ids="int32[n, length]", sr="int64")
    expected = {"a": [1, 3, 224, 224], "b": [1, 224, 224, 3], "ids": [1, 128], "sr": []}
    assert command("run model.onnx --json", model)[0]["inputs"] == expected


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("input:0:1x3,onnx::Add_1:2", {"input:0": (1, 3), "onnx::Add_1": (2,)}),
        ("rate:scalar,k:,empty:0x4", {"rate": (), "k": (), "empty": (0, 4)}),
        (" x : 1 X 3 , a,b:2,\n", {"x": (1, 3), "a,b": (2,)}),
    ],
)
def test_shapes_are_parsed(text, shapes):
    assert parse_shapes(text) == shapes


def test_every_kind_of_value_survives_the_files(command):
    model = parse("""(string[2] words, bfloat16[2] x) => (string file, bfloat16 y, seq(float) z) {
        file = Identity(words)
        y = Neg(x)
        wide = Cast<to = 1>(x)
        z = SequenceConstruct(wide, wide)
    }""")
    np.savez("feed.npz", words=["é", "b"], x=np.array([1, 2], ml_dtypes.bfloat16))
    command("run model.onnx --inputs feed.npz --output out.npz", model)
    saved = {name: array.tolist() for name, array in np.load("out.npz").items()}
    assert saved == {"file": ["é", "b"], "y": [-1, -2], "z.0": [1, 2], "z.1": [1, 2]}


def test_json_holds_no_nan(command):
    np.savez("feed.npz", x=np.array([np.nan, np.inf], np.float32))
    (y,) = command("run model.onnx --inputs feed.npz --json", echo(x="float[2]"))[0]["outputs"]
    assert (y["mean"], y["not_finite"]) == (None, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run", "MODEL"),
        ("walk model.onnx", "walk"),
        ("run absent.onnx", "does not exist"),
        ("inspect .", "is not a file"),
        ("run hf://owner/repo", "hf://owner/repo/file.onnx"),
        ("run wrong.npz", "zip archive"),
        ("run model.onnx --on gpu", "'cuda'"),
        ("run model.onnx --precision fp16", "only on the GPU"),
        ("run model.onnx --threads -1", "--threads"),
        ("run model.onnx --shapes x:1,8", "Cannot read the shapes"),
        ("run model.onnx --shapes x:-1x8", "Cannot read the shapes"),
        ("run model.onnx --shapes x:1.5x8,x:1x8", "Cannot read the shapes"),
        ("run model.onnx --shapes x:1x8,x:2x8", "twice"),
        ("run model.onnx --shapes z:1x8", "no input ['z']"),
        ("run model.onnx --shapes x:1x9", "must have the shape"),
        ("run model.onnx --shapes x:99999999999999999999x8", "Cannot make input"),
        ("run model.onnx --inputs absent.npz", "Cannot read"),
        ("run model.onnx --inputs model.onnx", "not an .npz file"),
        ("run model.onnx --inputs pickled.npz", "plain arrays"),
        ("run model.onnx --inputs wrong.npz", "cannot hold 1e+300"),
        ("run model.onnx --inputs right.npz --shapes x:1x8", "Keep one"),
        ("run model.onnx --output absent/out.npz", "Cannot write"),
        ("inspect model.onnx --target sm_1", "sm_80"),
        ("inspect model.onnx --target neon --on cuda", "Leave out --on"),
        ("inspect model.onnx --on reference --code", "no code"),
    ],
)
def test_bad_input_gets_one_paragraph_and_status_2(command, line, message):
    np.savez("wrong.npz", x=np.full((1, 8), 1e300))
    np.savez("right.npz", x=np.ones((1, 8)))
    np.savez("pickled.npz", x=np.array([{}]))
    text, complaint = command(line, status=2)
    assert text == "" and message in complaint


@pytest.mark.parametrize("name", ["run", "bench", "inspect"])
def test_cuda_without_a_gpu_is_bad_input(tmp_path, name):
    onnx.save(LAYER, path := tmp_path / "model.onnx")
    process = python("-m", "lockstep", name, path, "--on", "cuda", CUDA_VISIBLE_DEVICES="")
    (message,) = process.stderr.splitlines()
    assert process.returncode == 2 and "NVIDIA driver" in message


@pytest.mark.parametrize("line", ["run", "bench --seconds 0 --against onnxruntime", "inspect --ir"])
def test_names_are_printed_as_plain_text(command, line):
    name = "[bold]x[/]\x1b[2J\x9b\u202e"
    model = parse("(float[N] x) => (float y) { y = Relu(x) }")
    node, port = model.graph.node[0], model.graph.input[0]
    node.name = node.input[0] = port.name = port.type.tensor_type.shape.dim[0].dim_param = name
    node.output[0] = model.graph.output[0].name = name + "y"
    text, _ = command(f"{line} model.onnx", model)
    assert r"[bold]x[/]\x1b[2J" in text and text.replace("\n", "").isprintable()


def test_a_warm_run_imports_no_compiler(command):
    command("run model.onnx")
    script = "from lockstep.cli import main\nassert main(['run', 'model.onnx']) == 0"
    assert run_script(script + PRINT_COMPILER_IMPORTS).stdout.splitlines()[-1] == "[]"


@needs_posix("pseudo-terminal")
def test_a_terminal_shows_progress_beside_pure_json(tmp_path):
    onnx.save(LAYER, path := tmp_path / "model.onnx")
    screen, terminal = os.openpty()
    variables = {"LOCKSTEP_CACHE_DIR": str(tmp_path), "TERM": "xterm"}
    process = python("-m", "lockstep", "run", path, "--json", stderr=terminal, **variables)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as reader:
        while part := reader.read(4096):
            shown += part
    assert b"Compiling" in shown and json.loads(process.stdout)["device"] == "cpu"


def test_bench_checks_and_then_times_both_engines(command):
    report, _ = command("bench model.onnx --against onnxruntime --threads 1 --seconds 0 --json")
    assert report["threads"] == 1 and report["differences"][0]["error"] < 1e-5
    assert {name: x["runs"] for name, x in report["timings"].items()} == {
        "lockstep": 5,
        "onnxruntime": 5,
    }
    assert "onnxruntime" not in command("bench model.onnx --seconds 0")[0]


def test_bench_profiles_each_kernel(command):
    model = parse(
        "(float[n,64] x, float[64,32] w) => (float y) { [dense] p = MatMul(x, w) y = Relu(p) }"
    )
    line = "bench model.onnx --shapes x:10x64 --seconds 0 --profile"
    profile = command(f"{line} --json", model)[0]["profile"]
    (product,) = [kernel for kernel in profile["kernels"] if kernel["kind"] == "matmul"]
    nanoseconds = 1e6 * product["median_ms"]
    assert product["gflops"] * nanoseconds == pytest.approx(2 * 10 * 64 * 32)
    assert product["gigabytes_per_second"] * nanoseconds >= 4 * (10 * 64 + 64 * 32 + 10 * 32)
    assert product["share_of_peak"] == pytest.approx(product["gflops"] / profile["peaks"]["gflops"])
    assert "dense" in product["nodes"][0] and "of the peak" in command(line, model)[0]


AGAINST = "bench model.onnx --against onnxruntime --seconds 0 --json"


def test_bench_times_nothing_if_lockstep_is_wrong(command, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_NO_CACHE", "1")
    monkeypatch.setitem(RULES, "planted", planted.wrong)
    model = parse("(float[100] x) => (float y) { s = Add(x, x)  [bent] y = Tanh(s) }")
    report, complaint = command(AGAINST, model, status=1)
    assert report["timings"] == {} and "differ in ['y']" in complaint
    assert report["verdict"]["cause"] == "lockstep" and "'bent'" in report["verdict"]["text"]
    assert command(f"{AGAINST} --tolerance 10", model)[0]["timings"]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = RandomNormalLike(x)", "random"),
        # Equal but for their last digits, these rows are sorted differently by each engine.
        ("e = Exp(x)  l = Log(e)  r = Div(l, x)  v, i = TopK(r, k)  y = Gather(x, i)", "rounding"),
    ],
)
def test_bench_times_healthy_models_whose_results_differ(command, nodes, cause):
    model = parse(f"(float[4000] x) => (float y) {{ {nodes} }}", k=[2000])
    report, _ = command(AGAINST, model)
    assert report["verdict"]["cause"] == cause and len(report["timings"]) == 2


@pytest.mark.parametrize("is_cured", [True, False])
def test_bench_says_if_onnxruntime_is_off(command, monkeypatch, is_cured):
    def open_faulty(*arguments, exact_sums):
        session = open_onnxruntime(*arguments)
        factor, run = 1 if exact_sums and is_cured else 0.95, session.run
        session.run = lambda *given: [factor * y for y in run(*given)]
        return session

    monkeypatch.setattr("lockstep.tools.bench.comparison.open_onnxruntime", open_faulty)
    text, _ = command(AGAINST.removesuffix(" --json"))
    assert "onnxruntime 5.0e-02. So onnxruntime is off" in text and "times the speed" in text
    assert ("session.x64quantprecision=1" in text) == is_cured


def test_engines_take_turns_at_going_first():
    order = []
    assert timing.time_interleaved({}) == {}
    timing.time_interleaved({name: lambda name=name: order.append(name) for name in "ab"}, 0, 2)
    assert "".join(order) == "aabbbbaa"


def test_a_misplaced_nan_or_another_shape_is_an_infinite_error():
    with_nan = np.array([1, np.nan, np.inf])
    assert relative_error(with_nan, with_nan) == 0
    assert relative_error(with_nan, np.ones(3)) == np.inf
    assert relative_error(np.ones(1), np.ones(3)) == np.inf


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon", "sm_61", "sm_80", "sm_90"])
def test_inspect_shows_the_kernels_of_any_target(command, target):
    report, _ = command(f"inspect model.onnx --target {target} --ir --schedule --code --json")
    (kernel,) = report["steps"]
    assert kernel["device"] == ("cuda" if target.startswith("sm_") else "cpu")
    assert [label.split()[0] for label in kernel["nodes"]] == ["MatMul", "Relu"]
    assert set(kernel["functions"]) <= {code["name"] for code in report["code"]}
    assert report["target"] == target and "matmul" in report["ir"]
    assert report["inputs"][0]["shape"] == ["batch", 8]
    assert "product float32" in report["schedule"] and "Relu" in report["schedule"]


def test_inspect_shows_host_steps(command):
    model = parse("(string[N] x) => (string y) { y = StringConcat(x, x) }")
    assert "1 step(s) on the host" in command("inspect model.onnx --code", model)[0]


def test_inspect_says_why_a_rewrite_was_declined(command):
    model = parse("""(float[2, 8, 8] q, float[2, 8, 8] k, float[2, 8, 8] v) => (float y, float p) {
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)
    }""")
    (declined,) = command("inspect model.onnx --json", model)[0]["declined"]
    assert declined["rule"] == "attention"
    assert declined["reason"] in command("inspect model.onnx", model)[0]


@pytest.mark.parametrize("where", ["--on cpu", "--on reference", "--target neon"])
def test_inspect_shows_the_variant_that_covers_the_inputs(command, where):
    model = parse("""(float[4, 8] x, int64[N] axes) => (float y) { y = Unsqueeze(x, axes) }""")
    assert command(f"inspect model.onnx {where} --json", model)[0]["is_partial"]
    np.savez("feed.npz", axes=[1])
    line = f"inspect model.onnx {where} --inputs feed.npz --shapes x:4x8 --ir --json"
    report, _ = command(line, model)
    assert not report["is_partial"] and "[4, 1, 8]" in report["ir"]


def test_unsupported_operators_are_a_fault(command):
    graph = "(float[2] x) => (float y) { t = acme.Fold(x)  y = acme.Spindle(t) }"
    model = parse(graph, domains={"acme": 1})
    report, _ = command("inspect model.onnx --json", model, status=1)
    assert report["unsupported"] == ["acme.Fold", "acme.Spindle"]
    assert report["outputs"][0]["name"] == "y"
    assert "acme.Spindle" in command("run model.onnx", model, status=1)[1]


def test_the_demo_covers_every_device(command):
    report, _ = command("demo --json")
    assert {trial["device"] for trial in report["trials"]} ^ set(report["absent"]) == {
        "cpu",
        "cuda",
    }


def test_the_demo_fails_if_a_device_is_too_far_off(command, monkeypatch):
    monkeypatch.setitem(demo.TOLERANCES, "fp32", 0.0)
    assert "cpu in fp32" in command("demo", status=1)[1]
