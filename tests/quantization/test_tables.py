"""Calibration tables, and the TensorRT flags and options that quantize."""

import json
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import write_calibration_table
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData
from support.engines import assert_same, relative_error, run, run_onnxruntime
from support.mock_driver import use_driver
from support.models import parse, random
from support.quantizing import feeds_for, products, save_feeds

from lockstep import InferenceSession, InvalidArgument, NoSuchFile
from lockstep.cli import main
from lockstep.quantization.tables import read_table
from lockstep.runtime.cuda import card

W, X = random(16, 4), random(5, 16)
LAYER = parse("(float[N, 16] x) => (float y) { [dense] y = MatMul(x, w) }", w=W)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(LAYER, "model.onnx")


def native(**peaks):
    lines = [f"{name}: {struct.pack('>f', peak / 127).hex()}" for name, peak in peaks.items()]
    return "\n".join(["TRT-8601-EntropyCalibration2", *lines, ""])


def clipped_product(peak):
    return np.clip(X, -peak, peak) @ W


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_tensorrts_table(encoding, newline):
    peaks = {"input:0": 2.5, "(Unnamed Layer* 3) [Shuffle]_output": 127, "größe": 0.01}
    Path("table").write_text(native(**peaks) + "silent: 0\n", encoding, newline=newline)
    assert read_table(Path("table")) == pytest.approx(peaks | {"silent": 0})


@pytest.mark.parametrize("suffix", ["flatbuffers", "cache", "json"])
def test_onnxruntimes_tables(suffix):
    ranges = {"a b": (-1, 2.5), "/layer/out:0": (0, 40)}
    data = {name: tuple(map(np.float32, ends)) for name, ends in ranges.items()}
    write_calibration_table(TensorsData(CalibrationMethod.MinMax, data))
    assert read_table(Path(f"calibration.{suffix}")) == {"a b": 2.5, "/layer/out:0": 40}


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"TRT-8601-MinMaxCalibration\n", native(x=1).encode()[:-3], b"x nan", b"x"),
        *(b'{"x": 3}', b'{"CLS": "TensorsData"}', b"\x0c\0\0\0\xff\xff", LAYER.SerializeToString()),
    ],
    ids=range(9),
)
def test_a_damaged_table_is_refused(content):
    Path("table").write_bytes(content)
    with pytest.raises(InvalidArgument, match="'table' is neither TensorRT's nor onnxruntime's"):
        read_table(Path("table"))


@pytest.fixture
def trtexec(capsys):
    def run(flags, status=0):
        line = f"trtexec --onnx=model.onnx --on=cpu --skipInference --saveEngine=out.plan {flags}"
        returned, printed = main(line.split()), capsys.readouterr()
        assert returned == status, printed.err
        return printed.out + printed.err

    return run


def test_trtexec_builds_with_the_scales_of_a_table(trtexec, device):
    Path("table").write_text(native(x=1))
    assert "Quantized 1 layer(s) to int8" in trtexec("--int8 --calib=table")
    (y,) = run(Path("out.plan"), {"x": X}, device)
    assert relative_error(y, clipped_product(1)) < 0.02 < 0.2 < relative_error(y, X @ W)


def test_trtexec_calibrates_on_a_folder_and_takes_a_quantized_model_as_it_is(trtexec):
    save_feeds(feeds_for(LAYER, rows=64))
    assert "In fp8, output y has an error of" in trtexec("--fp8 --calib=feeds")
    assert 0.01 < relative_error(run(Path("out.plan"), {"x": X}, "cpu")[0], X @ W) < 0.08
    line = "quantize model.onnx --inputs feeds --output own.onnx --on reference --seconds 0"
    assert main(line.split()) == 0
    assert "has scales of its own" in trtexec("--onnx=own.onnx --int8 --fp8")
    assert_same(run(Path("out.plan"), {"x": X}, "cpu"), run_onnxruntime("own.onnx", {"x": X}))


def test_trtexec_invents_no_scales_and_spares_the_model(trtexec):
    Path("table").write_text(native(other=1))
    assert "so it is another model's" in trtexec("--int8 --calib=table", 2)
    assert "--int4 needs scales" in trtexec("--int4 --calib=table", 2)
    Path("table").write_text(native(x=1))
    assert "is the model itself" in trtexec("--int8 --calib=table --saveEngine=model.onnx", 2)
    assert not Path("out.plan").exists()


def tensorrt(model="model.onnx", **options):
    return InferenceSession(model, providers=[("TensorrtExecutionProvider", options)])


def test_the_provider_quantizes_by_a_table(tmp_path, monkeypatch, caplog):
    use_driver(monkeypatch, tmp_path, cards=[("Quadro P6000", 61)])
    monkeypatch.setattr(card, "open_card", card.Card)
    with pytest.raises(InvalidArgument, match=r"trt_int8_enable needs scales.*lockstep quantize"):
        tensorrt(trt_int8_enable=True)
    options = {"trt_int8_enable": True, "trt_int8_calibration_table_name": "table"}
    options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": "engines"}
    with pytest.raises(NoSuchFile, match="engines/table"):
        tensorrt(**options)
    Path("engines").mkdir()
    for peak in (1, 0.5):
        before = set(Path("engines").glob("*.engine"))
        Path("engines/table").write_text(json.dumps({"x": [-peak, peak]}))
        tensorrt(**options)
        (engine,) = set(Path("engines").glob("*.engine")) - before
        assert relative_error(run(engine, {"x": X}, "reference")[0], clipped_product(peak)) < 0.02
    onnx.save(products(), "products.onnx")
    tensorrt("products.onnx", **options)
    assert "2 of 3 layers, which are not quantized: Gemm 'second', MatMul 'third'" in caplog.text
