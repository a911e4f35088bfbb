"""An engine runs its own code where that fits, and its portable model everywhere else."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.building import PRODUCT, W, X, build, stored_programs
from support.engines import assert_same
from support.models import parse, random
from support.processes import PRINT_COMPILER_IMPORTS, run_script

import lockstep
from lockstep import InferenceSession, InvalidArgument
from lockstep.cli import main
from lockstep.models.compatibility import Hardware
from lockstep.program.target import CPU_TARGETS
from lockstep.runtime.processor import host_target
from lockstep.store import engine
from lockstep.store.engine import StoredCode
from lockstep.tools.bench import timing
from lockstep.tools.building import build_engine, tuning

# `y = Relu(MatMul(x, w))`, where w is external data and counts from -8 in a shape of 4x4.
FORMAT_1 = Path(__file__).with_name("format-1.engine")
RANGE = {
    "min_shapes": {"x": (1, 32)},
    "opt_shapes": {"x": (3, 32)},
    "max_shapes": {"x": (8, 32)},
}
SUM = parse("(float[N, 32] x, int64[1] axes) => (float y) { y = ReduceSum<keepdims = 0>(x, axes) }")
FOREIGN = "avx2" if host_target().is_arm else "neon"


def assert_multiplies(session, x=X):
    assert_same(session.run(None, {"x": x}), [x @ W])


def test_an_engine_needs_no_model_no_cache_and_no_compiler(tmp_path, cache):
    path = tmp_path / "model.onnx"
    model = onnx.ModelProto.FromString(PRODUCT.SerializeToString())
    onnx.save(model, path, save_as_external_data=True, location="weights")
    steps = []
    build_engine(path, tmp_path / "out.trt", progress=lambda *step: steps.append(step))
    assert steps[-1][0] == steps[-1][1] == len(steps)
    path.unlink(), path.with_name("weights").unlink(), shutil.rmtree(cache, ignore_errors=True)
    script = """
import sys, lockstep
print(lockstep.InferenceSession(sys.argv[1]).run(None, {"x": [[1] * 32]})[0].sum())
"""
    process = run_script(script + PRINT_COMPILER_IMPORTS, tmp_path / "out.trt")
    total, imports = process.stdout.splitlines()
    assert float(total) == pytest.approx(W.sum(), abs=1e-3)
    assert (imports, process.stderr) == ("[]", "")
    # The external data is in it too.
    assert_multiplies(InferenceSession(tmp_path / "out.trt", lockstep.SessionOptions(verify=True)))


def test_an_engine_is_a_model_in_every_way(tmp_path, compiles, caplog):
    path, _ = build(tmp_path)
    del compiles[:]
    session = InferenceSession(path)
    assert session.get_inputs() == [lockstep.NodeArg("x", "tensor(float)", ["N", 32])]
    assert session.get_modelmeta().graph_name == "test"
    as_bytes = InferenceSession(path.read_bytes(), lockstep.SessionOptions(allow_engine_code=True))
    for other in (as_bytes, pickle.loads(pickle.dumps(session))):
        assert_multiplies(other)
    assert not compiles and not caplog.messages


def test_the_engine_of_format_1_still_opens(tmp_path):
    x, w = random(2, 4), np.arange(-8, 8, dtype=np.float32).reshape(4, 4)
    assert_same(InferenceSession(FORMAT_1).run(None, {"x": x}), [np.maximum(x @ w, 0)])
    file = engine.EngineFile(FORMAT_1)
    assert (file.device, file.precision, str(file.shapes)) == ("cpu", "fp32", "x:1x4 to x:8x4")
    assert main(["inspect", str(FORMAT_1)]) == 0


def test_another_release_with_this_interface_runs_the_code(tmp_path, monkeypatch, compiles, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(engine, "release", lambda: "0.0.1")
        path, _ = build(tmp_path)
    del compiles[:]
    assert_multiplies(InferenceSession(path))
    assert not compiles and not caplog.messages


def test_another_interface_compiles_the_portable_model(tmp_path, monkeypatch, compiles, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(engine, "RUNTIME_INTERFACE", 0)
        path, _ = build(tmp_path)
    monkeypatch.setattr(engine, "read_program", None)
    del compiles[:]
    for _ in range(2):
        assert_multiplies(InferenceSession(path))
    assert len(compiles) == 1 and len(caplog.messages) == 2
    assert all("another runtime" in text and "portable model" in text for text in caplog.messages)


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine, "FORMAT", 2)
        path, _ = build(tmp_path)
    with pytest.raises(lockstep.InvalidProtobuf, match=r"format 2.*Upgrade lockstep"):
        InferenceSession(path)


def test_code_for_another_processor_is_never_run(tmp_path, compiles, caplog):
    foreign, _ = build(tmp_path, targets=[FOREIGN])
    both, _ = build(tmp_path, name="both.engine", targets=[FOREIGN, host_target().name])
    del compiles[:]
    assert_multiplies(InferenceSession(both))
    assert not compiles and not caplog.messages
    assert_multiplies(InferenceSession(foreign))
    assert compiles == [host_target()] and f"code for {FOREIGN} needs" in caplog.text


def code(name, capability=None, has_cubins=False, shared_memory=0):
    host = CPU_TARGETS[name if capability is None else "avx2"]
    features = frozenset(host.features.split(","))
    return StoredCode(name, host.triple, features, capability, shared_memory, has_cubins, False, ())


STORED = [
    *map(code, ["avx2", "avx512", "neon"]),
    code("sm_61", 61),
    code("sm_75", 75),
    code("sm_80", 80, True, 150 << 10),
    code("sm_90", 90, True, 200 << 10),
]
AVX2, H100 = CPU_TARGETS["avx2"], Hardware(CPU_TARGETS["avx512"], 90, 227 << 10)


@pytest.mark.parametrize(
    ("hardware", "chosen"),
    [
        (Hardware(AVX2), "avx2"),
        (Hardware(replace(AVX2, triple="x86_64-conda-linux-gnu")), "avx2"),
        (Hardware(replace(AVX2, triple="x86_64-apple-darwin23")), None),
        (Hardware(CPU_TARGETS["avx512-vnni"]), "avx512"),
        (Hardware(CPU_TARGETS["neon"]), "neon"),
        (H100, "sm_90"),
        (replace(H100, allows_tensor_cores=False), "sm_75"),
        (replace(H100, shared_memory=99 << 10), "sm_75"),
        (replace(H100, host=CPU_TARGETS["neon"]), None),
        (replace(H100, capability=89), "sm_80"),
        (replace(H100, capability=89, shared_memory=99 << 10), "sm_75"),
        (replace(H100, capability=87), "sm_75"),
        (replace(H100, capability=120), "sm_75"),
        (replace(H100, capability=70), "sm_61"),
        (replace(H100, capability=52), None),
    ],
)
def test_hardware_takes_the_best_code_that_it_can_run(hardware, chosen):
    assert getattr(hardware.best_of(STORED), "name", None) == chosen


def test_other_options_are_honoured_by_compiling(tmp_path, caplog):
    path, _ = build(tmp_path, parse("(float[N] x) => (float y) { a = Exp(x)  y = Neg(a) }"))
    plain = InferenceSession(path, lockstep.SessionOptions(graph_optimization_level=0))
    assert [len(x.placement()) for x in (InferenceSession(path), plain)] == [1, 2]
    assert "unlike the session's options" in caplog.text


def test_an_engine_brings_its_own_precision(tmp_path, compiles, caplog):
    path, _ = build(tmp_path, precision="bf16")
    del compiles[:]
    assert_same(InferenceSession(path).run(None, {"x": X}), [X @ W], atol=0.2)
    assert not compiles
    assert_multiplies(
        InferenceSession(path, None, [("CPUExecutionProvider", {"precision": "fp32"})])
    )
    assert "is built in bf16, and fp32 is asked for" in caplog.text


def test_a_shape_outside_the_range_compiles_only_if_no_code_covers_it(tmp_path, compiles, caplog):
    ranged, _ = build(tmp_path, **RANGE)
    fixed, _ = build(tmp_path, name="fixed.engine", opt_shapes={"x": (3, 32)})
    del compiles[:]
    for rows in (1, 8, 9):
        assert_multiplies(InferenceSession(ranged), random(rows, 32))
    assert_multiplies(session := InferenceSession(fixed))
    assert not compiles and not caplog.messages
    for rows in (2, 3, 4, 0):
        assert_multiplies(session, random(rows, 32))
    (warning,) = caplog.messages
    assert len(compiles) == 1 and "no code for these inputs (it is built for x:3x32)" in warning
    assert_multiplies(InferenceSession(fixed), random(7, 32))
    assert len(compiles) == 1


def test_a_fixed_size_is_guarded_even_where_no_kernel_runs(tmp_path):
    model = parse("(float[N] x) => (int64 n) { n = Shape(x) }")
    session = InferenceSession(build(tmp_path, model, opt_shapes={"x": (3,)})[0])
    assert [session.run(None, {"x": random(n)})[0].item() for n in (3, 5)] == [3, 5]


def test_the_range_brings_every_variant_that_it_needs(tmp_path, compiles):
    model = parse("(float[A] a, float[B] b) => (float y) { y = Add(a, b) }")
    shapes = [{"a": (4,), "b": (1,)}, {"a": (4,), "b": (4,)}, {"a": (9,), "b": (9,)}]
    path, report = build(tmp_path, model, **dict(zip(RANGE, shapes, strict=True)))
    del compiles[:]
    session = InferenceSession(path)
    for case in shapes:
        feed = {name: random(*shape) for name, shape in case.items()}
        assert_same(session.run(None, feed), [feed["a"] + feed["b"]])
    assert report.variants == 2 and not compiles


def test_inputs_bring_the_variant_that_their_values_need(tmp_path, compiles, caplog):
    build(tmp_path, SUM)
    assert "will compile at its first run" in caplog.text
    path, report = build(tmp_path, SUM, inputs={"x": X, "axes": np.array([0])})
    del compiles[:]
    session = InferenceSession(path)
    assert_same(session.run(None, {"x": X, "axes": [0]}), [X.sum(0)])
    assert report.variants == 1 and not compiles
    # The session keeps the file that it opened.
    path.unlink()
    assert_same(session.run(None, {"x": X, "axes": [1]}), [X.sum(1)])


@pytest.mark.parametrize("gain", [0.5, 1.0])
def test_tuning_keeps_a_variant_only_if_it_is_faster(tmp_path, monkeypatch, compiles, gain):
    def times(calls, *_, **__):
        return {
            name: timing.Timing.of([gain**i]) for i, name in enumerate(calls) if not calls[name]()
        }

    monkeypatch.setattr(tuning, "time_interleaved", times)
    path, report = build(tmp_path, tune=True, **RANGE)
    assert report.tunings[0].chosen == ("fixed shapes" if gain < 1 else "general")
    assert report.tunings[0].median_ms == {"general": 1000, "fixed shapes": 1000 * gain}
    del compiles[:]
    session, used = InferenceSession(path), []
    for rows in (3, 5, 3):
        assert_multiplies(session, random(rows, 32))
        used.append(session.placement())
    assert used[0] == used[2] and (used[0] != used[1]) == (gain < 1) and not compiles

    # The cache remembers it for the model itself.
    session = InferenceSession(tmp_path / "model.onnx")
    for rows, placement in zip((3, 5, 3), used, strict=True):
        assert_multiplies(session, random(rows, 32))
        assert session.placement() == placement


def test_equal_weights_are_stored_once(tmp_path):
    path, report = build(tmp_path, targets=["sm_61", "sm_75"], tune=True, **RANGE)
    assert [x.median_ms for x in report.tunings] == [{}, {}]
    programs = stored_programs(path)
    assert len(programs) == 4 and len({x.weights for x in programs}) == 1
    sections = engine.EngineFile(path)._container.manifest["sections"]
    assert [x["size"] for x in sections].count(programs[0].weight_bytes) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_shapes": {"x": (1, 32)}}, "a min, an opt and a max"),
        (RANGE | {"max_shapes": {"x": (2, 32)}}, "min <= opt <= max"),
        ({"opt_shapes": {"z": (1, 32)}}, r"no input \['z'\]"),
        ({"opt_shapes": {"x": (1, 31)}}, r"declared as \['N', 32\]"),
        (RANGE | {"inputs": {"x": random(9, 32)}}, "outside the range"),
        ({"targets": ["sm_90", "avx2"]}, "for one device"),
        ({"targets": ["sm_90"], "device": "cpu"}, "for one device"),
        ({"targets": ["sm_30"]}, "is no target"),
        ({"precision": "fp16"}, "only on the GPU"),
        ({"name": "model.onnx"}, "the model itself"),
        ({"name": "absent/out"}, "does not exist"),
        ({"name": "."}, "not a regular file"),
    ],
)
def test_a_bad_order_is_refused(tmp_path, settings, message):
    with pytest.raises(InvalidArgument, match=message):
        build(tmp_path, **settings)
    assert not (tmp_path / "out.trt").exists()


def test_shapes_that_the_model_rejects_are_refused(tmp_path):
    model = parse("(float[A, B] x) => (float y) { [square] y = MatMul(x, x) }")
    shapes = dict(zip(RANGE, [{"x": (1, 1)}, {"x": (2, 2)}, {"x": (3, 4)}], strict=True))
    with pytest.raises(InvalidArgument, match=r"inputs x:3x4.*'square'"):
        build(tmp_path, model, **shapes)


def test_the_commands_take_an_engine(tmp_path, monkeypatch, capsys, cache):
    def command(line, status=0):
        assert main(line.split()) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    monkeypatch.chdir(tmp_path)
    onnx.save(PRODUCT, "model.onnx")
    shapes = "--min-shapes x:1x32 --opt-shapes x:3x32 --max-shapes x:8x32"
    assert "2 variant(s) for sm_61, sm_75 in fp16" in command(
        f"build model.onnx --output gpu --target sm_61,sm_75 --precision fp16 {shapes}"
    )
    shown = command("inspect gpu --json")
    assert (shown["device"], shown["precision"], shown["steps"][0]["kind"]) == (
        "cuda",
        "fp16",
        "matmul",
    )
    assert "x:1x32 to x:8x32" in command("inspect gpu")
    assert "matmul" in command("inspect gpu --target sm_61 --ir")
    np.savez("feed.npz", x=X)
    for device in ("cpu", "reference"):
        command(f"run gpu --on {device} --inputs feed.npz --output y.npz")
        assert_same(np.load("y.npz")["y"], X @ W)
    build_engine(Path("gpu"), Path("cpu.engine"))
    assert command("bench cpu.engine --seconds 0 --json")["timings"]["lockstep"]["runs"]
    assert "times the speed" in command("bench cpu.engine --against onnxruntime --seconds 0")

    (cache / "mine.engine").write_text("Not lockstep's.")
    assert command("cache --json")["entries"] == 1
    assert "Compiled variants: 0" in command("cache --clear")
    assert [x.name for x in cache.iterdir()] == ["mine.engine"]
