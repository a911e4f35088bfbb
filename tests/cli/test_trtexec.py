"""`lockstep trtexec`, on the CPU, on a mock of the driver, and on a GPU."""

import json
import math
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.engines import skip_unless_present
from support.mock_driver import DOWNLOAD_MS, KERNEL_MS, UPLOAD_MS, use_driver
from support.models import parse, random
from support.sessions import LAYERS, layers_of

from lockstep.cli import main
from lockstep.dtypes import DType
from lockstep.errors import InvalidArgument
from lockstep.models.feeds import arrange_feed
from lockstep.models.runner import open_compiled
from lockstep.program.target import Options
from lockstep.runtime.cuda.device import CudaDevice
from lockstep.store.engine import EngineFile
from lockstep.tools.trtexec import specs, summary
from lockstep.tools.trtexec.accuracy import Accuracy
from lockstep.tools.trtexec.measuring import HostLane, Iteration, Measurement, Pace, measure
from lockstep.tools.trtexec.settings import parse_settings
from lockstep.tools.trtexec.streams import gpu_lanes

QUICK = "--warmUp=0 --duration=0"
RANGE = "--minShapes=x:1x64 --optShapes=x:4x64 --maxShapes=x:16x64"
LABELS = [
    *("Throughput", "Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency"),
    *("Total Host Walltime", "Total GPU Compute Time"),
]
# Its output's size depends on the data, and its indices may be bad, so each run waits for the GPU.
WAITING = parse("""(float[N] x, int64[M] i) => (int64 y, float z) {
    y = NonZero(x)
    z = Gather(x, i)
}""")


@pytest.fixture
def trtexec(capsys, tmp_path, monkeypatch):
    """Runs in a folder that holds model.onnx, and gives the log without its timestamps."""
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(LAYERS)

    def run(line, status=0):
        returned, printed = main(["trtexec", *line.split()]), capsys.readouterr()
        assert returned == status, printed.err
        first, *lines, last = printed.out.splitlines()
        assert first.startswith("&&&& RUNNING")
        assert last.startswith("&&&& FAILED" if status else "&&&& PASSED") and last.endswith(line)
        stamp = r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] (\[[IVWE]\] .*)"
        return "\n".join(re.fullmatch(stamp, x)[1] for x in (*lines, *printed.err.splitlines()))

    return run


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    (folder / "model.onnx").write_bytes(LAYERS)
    line = f"--onnx={folder}/model.onnx --saveEngine={folder}/out.trt --on=cpu --buildOnly {RANGE}"
    assert main(["trtexec", *line.split()]) == 0
    return folder / "out.trt"


def read(name):
    return json.loads(Path(name).read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("on", ["cpu", "cuda"])
def test_an_engine_is_saved_and_loaded_at_any_batch(trtexec, on):
    skip_unless_present(on)
    log = trtexec(f"--verbose --onnx=model.onnx --saveEngine=out.trt --on={on} {QUICK}")
    assert "[W] Input x has dynamic dimensions, but no shape was given. It gets 1x64." in log
    assert "[V] Name: " in log and "TensorRT is not involved" in log
    summary_part = log.partition("=== Performance summary ===")[2]
    assert re.findall(r"\[I\] ([\w ]+):", summary_part) == LABELS
    for batch in (1, 5, 16):
        (x := random(batch, 64)).tofile("x.bin")
        log = trtexec(
            f"--loadEngine=out.trt --on={on} --shapes=x:{batch}x64 --loadInputs=x:x.bin {QUICK} "
            "--exportOutput=y.json --exportTimes=times.json --iterations=7"
        )
        assert "compil" not in log
        (y,) = read("y.json")
        assert (y["name"], y["dimensions"]) == ("y", f"{batch}x64")
        np.testing.assert_allclose(y["values"], layers_of(x).ravel(), 1e-4, 1e-5)
        times = read("times.json")
        assert len(times) == 7
        for run in times:
            assert run["computeMs"] == pytest.approx(run["endComputeMs"] - run["startComputeMs"])
            assert run["latencyMs"] == pytest.approx(run["endD2hMs"] - run["startH2dMs"])
            assert run["computeMs"] > 0 and run["endEnqMs"] > run["startEnqMs"]
            assert (run["h2dMs"] > 0, run["d2hMs"] > 0) == (on == "cuda", on == "cuda")


def test_streams_fp16_and_profiles_on_cuda(trtexec):
    skip_unless_present("cuda")
    (x := random(4, 64)).tofile("x.bin")
    layers_of(x).tofile("y.bin")
    log = trtexec(
        f"--onnx=model.onnx --fp16 {RANGE} --loadInputs=x:x.bin --infStreams=3 --noDataTransfers "
        "--loadRefOutputs=y:y.bin --accuracyAlgorithm=lInf --accuracyThreshold=0.02 "
        f"--dumpProfile {QUICK}"
    )
    assert "Precision: FP16" in log and "Timing trace has 30 queries" in log
    assert "H2D Latency: min = 0 ms, max = 0 ms" in log and "=== Profile (10 iterations" in log
    onnx.save(WAITING, "waiting.onnx")
    log = trtexec(f"--onnx=waiting.onnx --shapes=x:9,i:2 --infStreams=2 {QUICK}")
    assert "Output binding for y with dimensions 1x9" in log and "has 20 queries" in log


def test_bf16_builds_an_engine_in_that_precision(trtexec):
    trtexec("--onnx=model.onnx --on=cpu --bf16 --saveEngine=narrow --skipInference")
    assert EngineFile(Path("narrow")).precision == "bf16"


def test_dumps_and_exports(trtexec, engine):
    assert EngineFile(engine).shapes.largest == {"x": (16, 64)}
    log = trtexec(
        f"--loadEngine={engine} --on=cpu {QUICK} --fp16 --int8 --workspace=64 --useCudaGraph "
        "--dumpOutput --dumpProfile --exportProfile=profile.json --dumpLayerInfo --percentile=50 "
        "--exportLayerInfo=layers.json --profilingVerbosity=detailed --avgRuns=5"
    )
    assert "[W] These flags have no effect here: --workspace, --int8, --fp16." in log
    assert len(log.partition("[I] y: (4x64)\n[I] ")[2].splitlines()[0].split()) == 256
    assert log.count("Average on 5 runs") == 2 and log.count("percentile(50%)") == 5
    assert re.search(r"Time\(ms\) +Avg\.\(ms\) +Median\(ms\) +Time\(%\) +Layer", log)
    count, *layers = read("profile.json")
    assert count == {"count": 10} and sum(x["percentage"] for x in layers) == pytest.approx(100)
    assert all(x["timeMs"] == pytest.approx(10 * x["averageMs"]) for x in layers)
    described = read("layers.json")
    assert [x["Name"] for x in described["Layers"]] == [x["name"] for x in layers]
    assert "first" in layers[0]["name"] and described["Bindings"] == ["x", "y"]


def test_outputs_are_checked_against_references(trtexec, engine):
    (x := random(4, 64)).tofile("x.bin")
    line = (
        f"--loadEngine={engine} --on=cpu {QUICK} --loadInputs=x:x.bin --loadRefOutputs=y:y.bin "
        "--atol=1e-4 --accuracyThreshold=0.01"
    )
    (y := layers_of(x)).tofile("y.bin")
    assert "[I] Output y has the l0 loss 0," in trtexec(line)
    y[0] += 1
    y.tofile("y.bin")
    assert "[E] Output y has the l0 loss 0.25," in trtexec(line, status=1)


@pytest.mark.parametrize(
    ("algorithm", "loss"), [("l0", 0.5), ("l1", 2), ("l2", 8), ("lInf", 4), ("cos", 0.4)]
)
def test_losses(algorithm, loss):
    accuracy = Accuracy(algorithm, 0.1, 1e-5, 1e-5)
    assert accuracy.loss(np.array([3.0, 4.0]), np.array([3.0, 0.0])) == pytest.approx(loss)
    assert not accuracy.loss(np.array([3.0, np.nan]), np.array([3.0, 0.0])) <= 0.1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--int8", "--int8 needs scales"),
        ("--fp8", "`lockstep quantize MODEL --inputs FEEDS --to fp8"),
        ("--calib=table", "--calib needs a type"),
        ("--int8 --calib=table", "'table' cannot be read"),
        ("--plugins=a.so", "--plugins is not supported"),
        ("--useDLACore=0", "--useDLACore is not supported"),
        ("--sparsity=force", "--sparsity=force is not supported"),
        ("--precisionConstraints=obey --layerPrecisions=a:fp16", "--layerPrecisions is not"),
        ("--inputIOFormats=fp16:chw", "--inputIOFormats=fp16:chw is not supported"),
        ("--outputIOFormats=fp32:hwc", "--outputIOFormats=fp32:hwc is not supported"),
        ("--fp16", "--fp16 needs the GPU"),
        ("--streams=2", "--infStreams needs the GPU"),
        ("--saveengine=a", "Did you mean --saveEngine?"),
        ("--saveEngine out.trt", "--saveEngine needs a value"),
        ("--fp16=0", "--fp16 takes no value"),
        ("model.onnx", "is no flag"),
        ("--iterations=1.5", "whole number"),
        ("--duration=nan", "--duration must be a number"),
        ("--percentile=101", "from 0 to 100"),
        ("--exportTimes=absent/times.json", "existing folder"),
        ("--minShapes=x:1x64", "needs a min, an opt and a max"),
        ("--shapes=z:1x64", "--shapes names 'z', but the model has ['x']"),
        ("--shapes=x:1,64", "--shapes: Cannot read"),
        ("--useProfile=1", "no shapes for profile 1"),
        ("--loadRefOutputs=y:y.bin", "need each other"),
        ("--loadEngine=model.onnx", "is no engine of lockstep"),
        ("--fp16 --stronglyTyped --inputIOFormats=fp32:chw,fp32:chw", "2 entries for 1 tensors"),
        ("--loadEngine=absent.trt", "does not exist"),
    ],
)
def test_refusals(trtexec, flags, words):
    log = trtexec(f"--onnx=model.onnx --on=cpu {flags}", status=2)
    assert words in log.partition("[E] ")[2]


@pytest.mark.parametrize("head", [b"ftrt", b"ptrt", b"\x08\0\0\0" + b'{"a": 1}' + b"ftrt"])
def test_a_real_plan_is_recognized(trtexec, head):
    Path("real.plan").write_bytes(head + bytes(64))
    for flag in ("loadEngine", "onnx"):
        assert "is a plan of NVIDIA's TensorRT" in trtexec(f"--{flag}=real.plan", status=2)


@pytest.mark.parametrize(
    ("description", "words"),
    [
        ({"status": 803}, "have different versions. Reboot"),
        ({"cards": [("Tesla K80", 37)]}, "Tesla K80 has compute capability 3.7"),
    ],
)
def test_without_a_gpu_it_fails_with_the_diagnosis(
    trtexec, monkeypatch, tmp_path, description, words
):
    use_driver(monkeypatch, tmp_path, **description)
    log = trtexec("--onnx=model.onnx --saveEngine=out.trt", status=2)
    assert words in log and "--on=cpu" in log and not Path("out.trt").exists()


def test_events_enclose_the_copies_and_the_kernels(trtexec, monkeypatch, tmp_path):
    mock = use_driver(monkeypatch, tmp_path)
    (x := random(5, 64)).tofile("x.bin")
    line = f"--shapes=x:5x64 --loadInputs=x:x.bin --exportTimes=times.json {QUICK}"
    log = trtexec(f"--onnx=model.onnx --saveEngine=out.trt {line}")
    times = {(run["h2dMs"], run["computeMs"], run["d2hMs"]) for run in read("times.json")}
    assert times == {(UPLOAD_MS, 3 * KERNEL_MS, DOWNLOAD_MS)}
    assert "Selected Device: Quadro P6000" in log and "Throughput: 148.148 qps" in log
    assert mock.copies[-2] == ("up", x.tobytes()) and len(mock.copies[-1][1]) == x.nbytes
    assert mock.calls.count("cuGraphInstantiateWithFlags") == 1
    trtexec(f"--loadEngine=out.trt --infStreams=2 --noDataTransfers {line}")
    assert [run["latencyMs"] for run in read("times.json")] == [3 * KERNEL_MS] * 20


def test_a_run_that_waits_is_not_queued_behind_another(monkeypatch, tmp_path):
    mock = use_driver(monkeypatch, tmp_path)
    device, feed = CudaDevice(), {"x": random(9), "i": np.array([1, 2])}
    runner = open_compiled(WAITING.SerializeToString(), device, Options())
    runner.run(feed)
    feeds, pace = arrange_feed(runner.signature, feed), Pace(0, 0, 3, 0, 1, True)
    with gpu_lanes(device.card, runner.variants.recent[0], feeds, pace) as (lane,):
        assert [len(lane.submit()), len(lane.submit()), len(lane.drain())] == [0, 1, 1]
    assert mock.thread.gpu is None


def test_an_endless_measurement_ends_with_ctrl_c():
    runs = iter(range(20))

    def run():
        if next(runs, None) is None:
            raise KeyboardInterrupt

    pace = parse_settings(["--onnx=a", "--duration=-1", "--warmUp=0"]).pace
    assert pace.duration == math.inf
    measurement = measure([HostLane(run)], pace)
    assert (measurement.warm_ups, len(measurement.iterations)) == (2, 18)


def test_the_summary_and_its_warnings():
    runs = [Iteration(0, 0.5, 100 * i, 1, i + 1, 9) for i in range(5)]
    lines = list(summary.summary_lines(Measurement(2, runs), [90]))
    assert lines[1] == f"Throughput: {5 / 0.415:g} qps"
    assert lines[2] == (
        "Latency: min = 11 ms, max = 15 ms, mean = 13 ms, median = 13 ms, percentile(90%) = 15 ms"
    )
    assert lines[-2:] == ["Total Host Walltime: 0.415 s", "Total GPU Compute Time: 0.015 s"]
    copies, variation = summary.summary_warnings(Measurement(2, runs), True)
    assert "device-to-host" in copies and "47.1%" in variation
    (enqueue,) = summary.summary_warnings(Measurement(2, [Iteration(0, 0.9, 0, 0, 1, 0)]), True)
    assert "Enqueue Time" in enqueue


def test_names_with_colons_quotes_and_wildcards():
    names = ["input:0", "past.0.key", "past.1.key", "rate", "n"]
    given = {
        "shapes": "'input:0':1x3,past.1.key:2,past.*.key:4x0,rate:scalar,n:",
        "loadInputs": "'input:0':a:b.bin,past*:p.bin",
    }
    assert specs.shapes_of("shapes", given, names) == dict(
        zip(names, [(1, 3), (4, 0), (2,), (), ()], strict=True)
    )
    files = {name: str(x) for name, x in specs.files_of("loadInputs", given, names).items()}
    assert files == {"input:0": "a:b.bin", "past.0.key": "p.bin", "past.1.key": "p.bin"}
    with pytest.raises(InvalidArgument, match="takes NAME:FILE"):
        specs.files_of("loadRefOutputs", {"loadRefOutputs": ","}, names)


def test_profiles_become_one_range():
    line = f"--onnx=a {RANGE} --profile=1 --optShapes=x:32x64 --useProfile=1"
    shapes = specs.range_of(parse_settings(line.split()).profiles, ["x"])
    assert (str(shapes), shapes.optimal) == ("x:1x64 to x:32x64", {"x": (32, 64)})


def test_raw_files(tmp_path):
    path, warnings = tmp_path / "raw", []

    def raw(content, dtype, shape):
        path.write_bytes(content)
        return specs.read_raw(path, "x", dtype, shape, warnings.append).tolist()

    assert raw(b"\0\x07", DType.BOOL, (2,)) == [False, True] and not warnings
    assert raw(np.int32([5, -6]).tobytes(), DType.INT64, (2,)) == [5, -6] and "int32" in warnings[0]
    with pytest.raises(InvalidArgument, match=r"has 16 bytes.*\[2, 2\], which takes 32"):
        raw(np.int64([5, -6]).tobytes(), DType.INT64, (2, 2))
    with pytest.raises(InvalidArgument, match="`tofile`"):
        raw(b"\x93NUMPY", DType.FLOAT32, (2,))
