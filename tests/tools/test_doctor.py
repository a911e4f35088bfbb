"""The doctor's probes, on mocks of the driver and the peers, and the refusal of old cards."""

import json
import textwrap

import onnx
import pytest
from support.compiling import compile_for
from support.engines import skip_unless_present
from support.mock_driver import PASCAL, use_driver
from support.models import parse
from support.sessions import LAYERS, session_on

from lockstep.cli import main
from lockstep.compiler import pipeline
from lockstep.errors import DeviceError
from lockstep.tools.doctor import peer_probing, probe_cuda, probing
from lockstep.tools.doctor.environment import MissingLibrary
from lockstep.tools.doctor.specimen import make_specimen
from lockstep.tools.targets import named_target

KEPLER = ("Tesla K80", 37)


def doctor(capsys, *words, status=0):
    returned, printed = main(["doctor", *map(str, words)]), capsys.readouterr()
    assert returned == status, printed
    return json.loads(printed.out) if "--json" in words else printed.out + printed.err


@pytest.fixture
def no_peers(monkeypatch):
    monkeypatch.setattr(probing, "probe_onnxruntime", lambda *_: None)
    monkeypatch.setattr(probing, "probe_tensorrt", lambda *_: None)
    monkeypatch.setattr(probing, "probe_native", lambda *_: None)


@pytest.mark.parametrize(
    ("description", "words"),
    [
        ({"cards": [KEPLER], "version": 11040}, "Tesla K80 has compute capability 3.7"),
        (
            {"version": 11020, "lacks": ["cuGraphInstantiateWithFlags"]},
            "Quadro P6000 is for CUDA 11.2, and lockstep needs 12.0. Install driver 525",
        ),
        ({"status": 803}, "did not start.*lockstep doctor"),
        ({"is_absent": True}, "driver is not installed"),
    ],
)
def test_refusal_comes_before_any_compile(monkeypatch, tmp_path, description, words):
    use_driver(monkeypatch, tmp_path, **description)
    monkeypatch.setattr(pipeline, "compile_model", lambda *_, **__: pytest.fail("it compiles"))
    with pytest.raises(DeviceError, match=words):
        session_on("cuda", parse("(float[N] x) => (float y) { y = Cosh(x) }"))


def test_each_card_is_described_and_a_wrong_result_is_caught(
    monkeypatch, tmp_path, capsys, no_peers
):
    use_driver(monkeypatch, tmp_path, cards=[KEPLER, PASCAL])
    (model := tmp_path / "model.onnx").write_bytes(LAYERS)
    report = doctor(capsys, model, "--json", status=1)
    assert [
        (x["name"], x["capability"], x["memory"], x["tiers"]) for x in report["cuda"]["gpus"]
    ] == [
        ("Tesla K80", 37, 24 << 30, []),
        ("Quadro P6000", 61, 24 << 30, ["generic"]),
    ]
    assert report["kernel_trials"][0]["error"] < 1e-5
    assert [(x["device"], x["stage"]) for x in report["model_trials"]] == [
        ("cpu", "done"),
        ("cuda:1", "done"),
    ]
    # The mock's kernels compute nothing.
    problems = [x["code"] for x in report["findings"] if x["level"] == "problem"]
    assert problems == ["gpu-refused", "kernel-wrong"]


def test_the_system_is_asked_when_the_driver_does_not_start(monkeypatch, tmp_path):
    use_driver(monkeypatch, tmp_path, status=803)
    files = {"module/nvidia/version": "550.54.15"}
    for slot, vendor, kind in (("a", "10de", "0302"), ("b", "10de", "0403"), ("c", "8086", "0300")):
        files[f"bus/pci/devices/{slot}/vendor"] = f"0x{vendor}\n"
        files[f"bus/pci/devices/{slot}/class"] = f"0x{kind}00\n"
    write(tmp_path / "sys", files)
    cuda = probe_cuda(root=tmp_path)
    assert (cuda.version, cuda.status) == (12040, 803)
    assert (cuda.release, cuda.cards_on_bus, cuda.gpus) == ("550.54.15", 1, [])


def test_a_model_that_cannot_run_and_bad_arguments(monkeypatch, tmp_path, capsys, no_peers):
    use_driver(monkeypatch, tmp_path, is_absent=True)
    model = parse("(float[N] x) => (float y) { y = my.Own(x) }", domains={"my": 1})
    onnx.save(model, path := tmp_path / "model.onnx")
    text = doctor(capsys, path, status=1)
    assert "problem: The model does not load on cpu" in text and "Own" in text
    assert "fix: `lockstep inspect MODEL`" in text
    assert "does not exist" in doctor(capsys, tmp_path / "absent.onnx", status=2)
    path.write_bytes(b"ftrt" + bytes(64))
    assert "plan of NVIDIA's TensorRT" in doctor(capsys, path, status=2)
    assert "Name the MODEL" in doctor(capsys, "--shapes=x:1", status=2)


def test_the_test_network_reaches_the_tensor_cores():
    pytest.importorskip("triton")
    model = onnx.load_from_string(make_specimen().model)
    sources = compile_for(model, named_target("sm_90")).sources.values()
    assert "triton" in {source.language for source in sources}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def wheel(name, owns):
    stem = f"{name.replace('-', '_')}-1.0.dist-info"
    return {f"{stem}/METADATA": f"Name: {name}\nVersion: 1.0\n", f"{stem}/RECORD": f"{owns},,\n"}


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Puts files ahead of the real packages, which are then not looked at."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(peer_probing, "package_folders", lambda: [str(tmp_path)])
    return lambda files: write(tmp_path, files)


FALLING_BACK = """
import os, sys, numpy
__version__ = "1.0"
def get_available_providers():
    return ["TensorrtExecutionProvider", "CUDAExecutionProvider"]
class InferenceSession:
    def __init__(self, model, providers):
        if providers == ["TensorrtExecutionProvider"]:
            os.abort()
        print("\\x1b[1;31m[E:onnxruntime] Failed to load library libonnxruntime_providers_cuda.so "
              "with error: libcublasLt.so.12: cannot open shared object file", file=sys.stderr)
    def run(self, names, feed):
        return [numpy.zeros((2, 32))]
    def get_providers(self):
        return ["CPUExecutionProvider"]
"""


def test_an_onnxruntime_that_falls_back_or_crashes(install, tmp_path):
    install(
        wheel("onnxruntime", "onnxruntime/__init__.py")
        | wheel("onnxruntime-gpu", "onnxruntime/__init__.py")
        | wheel("onnxruntime-genai", "onnxruntime_genai/__init__.py")
        | {
            "onnxruntime/__init__.py": FALLING_BACK,
            "onnxruntime/capi/build_and_package_info.py": "cuda_version = '12.2'",
            "nvidia/cublas/lib/libcublasLt.so.12": "",
        }
    )
    peer = peer_probing.probe_onnxruntime(make_specimen(), 60)
    assert [x.name for x in peer.wheels] == ["onnxruntime", "onnxruntime-gpu"]
    assert (peer.version, peer.cuda) == ("1.0", "12.2")
    fallback, crash = peer.trials
    assert fallback.used == "CPUExecutionProvider" and fallback.log.startswith("[E:onnxruntime]")
    folder = str(tmp_path / "nvidia/cublas/lib")
    assert fallback.missing == MissingLibrary("libcublasLt.so.12", folder)
    assert crash.failure.kind == "crash" and "signal 6" in crash.failure.message


@pytest.mark.parametrize(
    ("source", "seconds", "kind", "missing"),
    [
        ("", 60, "error", None),
        ("import ctypes; ctypes.CDLL('libcudart.so.99')", 60, "error", "libcudart.so.99"),
        ("import threading; threading.Event().wait()", 1, "hang", None),
    ],
)
def test_an_onnxruntime_that_cannot_be_imported(install, source, seconds, kind, missing):
    install({"onnxruntime/__init__.py": source})
    peer = peer_probing.probe_onnxruntime(make_specimen(), seconds)
    assert (peer.failure.kind, peer.missing and peer.missing.name) == (kind, missing)


REFUSING = """
__version__ = "10.0.1"
class ILogger:
    class Severity:
        ERROR = 1
def Builder(logger):
    logger.log(3, "Init CUDA")
    logger.log(1, "Unsupported SM: 0x601")
    raise TypeError("pybind11::init(): factory function returned nullptr")
"""


def test_a_tensorrt_that_cannot_build(install):
    assert peer_probing.probe_onnxruntime(make_specimen(), 60) is None
    install(wheel("tensorrt_cu12_libs", "x") | {"tensorrt/__init__.py": REFUSING})
    peer = peer_probing.probe_tensorrt(True, 60)
    assert (peer.version, peer.cuda, peer.has_built) == ("10.0.1", "12", False)
    assert peer.failure.message == "Unsupported SM: 0x601"


def test_the_real_onnxruntime_is_found_behind_the_stand_in(monkeypatch):
    from lockstep import compat

    monkeypatch.syspath_prepend(compat._SHADOW)
    peer = peer_probing.probe_onnxruntime(make_specimen(), 60)
    assert len(peer.wheels) == 1 and "shadow" not in peer.wheels[0].folder
    assert peer.trials[0].used == "CPUExecutionProvider" and peer.trials[0].error < 1e-5


def test_a_real_gpu_passes_on_cuda(tmp_path, capsys, no_peers):
    skip_unless_present("cuda")
    (model := tmp_path / "model.onnx").write_bytes(LAYERS)
    report = doctor(capsys, model, "--json")
    tried = [x for x in report["kernel_trials"] if x["device"] == "cuda:0"]
    assert [x["kernels"] for x in tried] == report["cuda"]["gpus"][0]["tiers"] != []
    assert all(x["error"] < 1e-4 for x in tried)
    assert report["model_trials"][1]["stage"] == "done"
