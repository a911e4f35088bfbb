"""Engines on the GPU. Decisions are tested on a mock driver, and results on a real one."""

import ctypes
import importlib.metadata
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import networks
from support.building import PRODUCT, W, X, build, flipped, stored_programs
from support.compiling import compile_for, gpu_target, kinds
from support.engines import assert_same, relative_error, run, skip_unless_present
from support.mock_driver import MockDriver, use_driver
from support.models import parse, random

import lockstep
from lockstep import InferenceSession, InvalidArgument
from lockstep.compiler.codegen import toolchain
from lockstep.compiler.codegen.cuda.tensor_cores import compiling as triton_pool
from lockstep.errors import TensorCoresFailed
from lockstep.program.program import Box, GpuFunction
from lockstep.runtime.cuda import card as cards_module
from lockstep.runtime.cuda import device as cuda
from lockstep.runtime.cuda.workspace import CudaWorkspace
from lockstep.store.engine import EngineFile
from lockstep.tools.building.tile_tuning import measure_tile_ranks

CPU, CUDA, TENSORRT = (f"{x}ExecutionProvider" for x in ("CPU", "CUDA", "Tensorrt"))
HOPPER, BAD_IMAGE = ("NVIDIA H100", 90), 200


@pytest.fixture
def card(tmp_path, monkeypatch):
    def insert(*cards):
        driver = use_driver(monkeypatch, tmp_path, cards=cards, is_absent=not cards)
        monkeypatch.setattr(cards_module, "open_card", cards_module.Card)
        return driver

    return insert


@pytest.fixture
def no_cubins(monkeypatch):
    """Triton's work is replaced by images that no real driver takes."""

    def compile_cubins(sources, target, advance):
        image, box = b"\x7fELF" + bytes(1024), Box(64, 64, 2, 3)
        return [
            GpuFunction(x.name, image, 128, 0, 0, boxes=(box,) * x.text.count("tensordesc<"))
            for x in sources
        ]

    monkeypatch.setattr(toolchain, "compile_cubins", compile_cubins)


@pytest.fixture
def real_gpu():
    skip_unless_present("cuda")


def has_cubins(session):
    return any(x.is_cubin for x in session._runner.variants.recent[0].program.gpu_functions)


def test_an_engine_built_without_a_gpu_needs_no_triton_on_one(
    tmp_path, monkeypatch, card, no_cubins, compiles, caplog
):
    card()
    with pytest.raises(lockstep.DeviceError, match="--target sm_90"):
        build(tmp_path, device="cuda")
    path, _ = build(tmp_path, targets=["sm_61", "sm_90"], precision="fp16")
    assert_same(InferenceSession(path).run(None, {"x": X}), [X @ W])
    assert "runs on the CPU" in caplog.text and "portable model" in caplog.text

    monkeypatch.setattr(cuda, "_triton_version", None)
    for name, capability in [HOPPER, ("Quadro P6000", 61), ("Tesla T4", 75), ("L4", 89)]:
        del compiles[:]
        caplog.clear()
        driver = card((name, capability))
        session = InferenceSession(path)
        session.run(None, {"x": X})
        assert session.get_providers()[0] == CUDA and "cuLaunchKernelEx" in driver.calls
        assert not compiles and has_cubins(session) == (capability == 90)
        assert ["Add --target sm_89" in x for x in caplog.messages] == [True] * (capability == 89)


def test_kernels_for_sizes_beyond_32_bits_are_not_loaded_ahead(card, no_cubins):
    driver = card(HOPPER)
    session = InferenceSession(PRODUCT.SerializeToString(), providers=[CUDA])
    session.run(None, {"x": X})
    functions = session._runner.variants.recent[0].program.gpu_functions
    assert driver.calls.count("cuModuleLoadData") == len(functions) - 1


def test_another_card_or_precision_compiles(tmp_path, card, no_cubins, compiles, caplog):
    card(("Quadro P6000", 61))
    newer, _ = build(tmp_path, targets=["sm_90"])
    narrow, _ = build(tmp_path, name="narrow.engine", device="cuda", precision="fp16")
    del compiles[:]
    assert not has_cubins(InferenceSession(newer))
    InferenceSession(narrow, providers=[(CUDA, {"precision": "tf32"})])
    assert [x.capability for x in compiles] == [61, 61]
    assert "sm_90 does not run on sm_61" in caplog.text and "tf32 is asked for" in caplog.text


def test_cubins_that_do_not_load_give_way_to_generic_kernels(
    tmp_path, monkeypatch, card, no_cubins, compiles, caplog
):
    def load(self, result, image):
        return BAD_IMAGE if ctypes.string_at(image, 4) == b"\x7fELF" else 0

    monkeypatch.setattr(MockDriver, "_ModuleLoadData", load, raising=False)
    card(HOPPER)
    path, _ = build(tmp_path, device="cuda")
    for source in (path, tmp_path / "model.onnx"):
        for is_warm in (False, True):
            del compiles[:]
            caplog.clear()
            assert not has_cubins(InferenceSession(source, providers=[CUDA]))
            assert "MatMul node 'product' did not load, so slower generic" in caplog.text
            assert bool(compiles) != is_warm


@pytest.mark.parametrize("ending", ["raise SystemExit(3)", "import os; os.abort()"])
def test_kernels_that_crash_triton_give_way_to_generic_ones(tmp_path, monkeypatch, ending):
    (tmp_path / "worker.py").write_text(f"def compile_kernel(report, job): {ending}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(triton_pool, "_SCRIPT", tmp_path / "worker.py")
    monkeypatch.setattr(triton_pool, "_compiled", {})
    program = compile_for(PRODUCT, gpu_target(90)).program
    assert {x.is_cubin for x in program.gpu_functions} == {False}
    (warning,) = program.warnings
    assert "'product' did not compile" in warning and "the process ends with" in warning
    assert importlib.metadata.version("triton") in warning


def failing(monkeypatch, kind):
    """The first tensor-core kernel of that kind does not compile."""
    compile_cubins, broken = toolchain.compile_cubins, {}

    def compile_but_one(sources, target, advance):
        first = next((x.name for x in sources if x.name.startswith(kind)), None)
        if first is not None and broken.setdefault(kind, first) in [x.name for x in sources]:
            raise TensorCoresFailed({broken[kind]: "planted"})
        return compile_cubins(sources, target, advance)

    monkeypatch.setattr(toolchain, "compile_cubins", compile_but_one)


@pytest.mark.parametrize("kind", ["matmul", "attention"])
def test_only_the_kernel_that_fails_is_replaced(monkeypatch, no_cubins, kind):
    failing(monkeypatch, kind)
    compilation = compile_for(networks.bert_layer(), gpu_target(90))
    assert ("attention" in kinds(compilation)) == (kind != "attention")
    assert len(compilation.program.warnings) == 1
    assert any(x.is_cubin for x in compilation.program.gpu_functions)


def test_a_replaced_kernel_is_reported_at_every_load(
    tmp_path, monkeypatch, card, no_cubins, caplog
):
    card(HOPPER)
    failing(monkeypatch, "matmul")
    path, _ = build(tmp_path, device="cuda")
    InferenceSession(path)
    assert ["did not compile" in x for x in caplog.messages] == [True, True]


# fp16

LOUD = parse(
    """(float[N, 32] x) => (float y, float masked) {
        [first] a = MatMul(x, w)  [boost] b = Mul(a, gain)  [second] c = MatMul(b, w)
        [damp] d = Div(c, gain)  [third] y = MatMul(d, w)  [mask] masked = Add(y, lowest)
    }""",
    w=W,
    gain=np.linspace(1e5, 2e5, 32, dtype=np.float32),
    lowest=np.float32(-3e38),
)
LOUD_CONVOLUTION = parse(
    """(float[N, 16, 4, 4] x) => (float y) {
        [loud] a = Conv(x, w)  [heavy] b = Conv(x, huge)  [sum] c = Add(a, b)
        [pool] y = GlobalAveragePool(c)
    }""",
    w=random(16, 16, 1, 1) * 4000,
    huge=random(16, 16, 1, 1) * 1e5,
)
OVERFLOWING = [
    (LOUD, X, ["second"]),
    (LOUD_CONVOLUTION, random(2, 16, 4, 4) * 4, ["loud", "heavy", "sum"]),
]


@pytest.mark.parametrize(("model", "x", "wide"), OVERFLOWING)
def test_fp16_keeps_what_would_overflow_wide(tmp_path, card, model, x, wide):
    card()
    path, report = build(tmp_path, model, targets=["sm_61"], precision="fp16", inputs={"x": x})
    assert [label.split("'")[1] for label in report.kept_wide] == wide
    assert report.are_errors_simulated and report.errors["y"] < 2e-3
    assert EngineFile(path).wide_nodes == tuple(report.kept_wide)
    # Only `third` and `first` still round.
    (program,) = stored_programs(path)
    has_halves = any(b"f16" in function.image for function in program.gpu_functions)
    assert has_halves == (model is LOUD) == (report.errors["y"] > 0)


def test_a_wide_node_multiplies_in_fp32_and_stays_wide_on_another_card(
    tmp_path, card, no_cubins, monkeypatch
):
    card(HOPPER)
    path, _ = build(tmp_path, LOUD, targets=["sm_61"], precision="fp16", inputs={"x": X})
    wide = EngineFile(path).wide_nodes
    compilation = compile_for(LOUD, cuda.CudaDevice().target, precision="fp16", wide_nodes=wide)
    program = compilation.program
    for launch in program.body.steps[0].launches:
        if (source := compilation.sources[launch.function]).language == "triton":
            is_wide = wide[0] in [program.labels[origin] for origin in launch.origins]
            assert (source.text.count('input_precision="tf32"') >= 3) == is_wide
            assert not (is_wide and "fp16" in source.text)
    monkeypatch.setattr("lockstep.store.engine.RUNTIME_INTERFACE", 0)
    functions = InferenceSession(path)._runner.variants.recent[0].program.gpu_functions
    assert sum(x.name in compilation.sources for x in functions if x.is_cubin) >= 3


# TensorrtExecutionProvider


def tensorrt(model, **options):
    return InferenceSession(model, providers=[(TENSORRT, options), CUDA, CPU])


PROFILE = {f"trt_profile_{x}_shapes": f"x:{n}x32" for x, n in [("min", 1), ("opt", 3), ("max", 8)]}


def test_the_provider_keeps_engines_and_replaces_stale_ones(tmp_path, card, compiles, caplog):
    card(("Quadro P6000", 61))
    model = onnx.ModelProto.FromString(PRODUCT.SerializeToString())
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, location="data")
    options = {"trt_engine_cache_enable": True, "trt_engine_cache_path": tmp_path / "a" / "b"}
    options |= PROFILE | {"trt_fp16_enable": "1", "trt_engine_cache_prefix": "mine"}
    assert lockstep.get_available_providers() == [TENSORRT, CUDA, CPU]
    for _ in range(2):
        assert tensorrt(path, **options).get_providers() == [TENSORRT, CUDA, CPU]
    assert all("TensorRT library is not involved" in text for text in caplog.messages)
    (file,) = (tmp_path / "a" / "b").glob("mine_*_sm_61.engine")
    assert (EngineFile(file).precision, str(EngineFile(file).shapes)) == (
        "fp16",
        "x:1x32 to x:8x32",
    )
    assert len(compiles) == 1 and len(caplog.messages) == 2

    file.write_bytes(flipped(file.read_bytes(), 300))
    tensorrt(path, **options)
    assert len(compiles) == 2 and "is damaged, and is built again" in caplog.text
    (tmp_path / "data").write_bytes((-W).tobytes())
    tensorrt(path, **options)
    assert len(compiles) == 3 and list(file.parent.iterdir()) == [file]


def test_the_provider_runs_without_a_folder_for_engines(tmp_path, monkeypatch, card, cache, caplog):
    card(("Quadro P6000", 61))
    monkeypatch.chdir(tmp_path)
    model = PRODUCT.SerializeToString()
    tensorrt(model, trt_dla_enable=True), tensorrt(model, **PROFILE)
    assert "does not have trt_dla_enable" in caplog.text and not cache.exists()
    onnx.save(PRODUCT, "model.onnx")
    tensorrt("model.onnx", **PROFILE)
    assert len(list(cache.glob("*.engine"))) == 1 and not list(tmp_path.glob("*.engine"))
    monkeypatch.setenv("ORT_TENSORRT_ENGINE_CACHE_ENABLE", "1")
    (tmp_path / "file").touch()
    assert tensorrt(model, trt_engine_cache_path="file").get_providers()[0] == TENSORRT
    assert "runs without one" in caplog.text
    tensorrt(model)
    assert len(list(tmp_path.glob("*.engine"))) == 1


def test_the_provider_replaces_an_engine_that_others_can_write(tmp_path, card, compiles):
    card(("Quadro P6000", 61))
    options = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(tmp_path)}
    for _ in range(2):
        tensorrt(PRODUCT.SerializeToString(), **options)
    (file,) = tmp_path.glob("*.engine")
    file.chmod(0o666)
    tensorrt(PRODUCT.SerializeToString(), **options)
    assert len(compiles) == 2 and not file.stat().st_mode & 0o022


def test_the_provider_without_a_gpu_falls_back_only_if_allowed(card, caplog):
    card()
    assert tensorrt(PRODUCT.SerializeToString(), trt_fp16_enable=True).get_providers() == [CPU]
    assert f"{TENSORRT} cannot be used: the NVIDIA driver" in caplog.text
    with pytest.raises(lockstep.DeviceError, match="NVIDIA driver"):
        InferenceSession(PRODUCT.SerializeToString(), providers=[TENSORRT])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trt_fp16_enabled": 1}, "Did you mean 'trt_fp16_enable'"),
        ({"trt_fp16_enable": "yes"}, "0 or 1"),
        ({"trt_profile_opt_shapes": "x:1x32"}, "Give all of"),
        (PROFILE | {"trt_profile_max_shapes": "x:2x32"}, "min <= opt <= max"),
        (PROFILE | {"trt_profile_max_shapes": "x=8x32"}, "Cannot read the shapes"),
        ({"trt_extra_plugin_lib_paths": "libplugin.so"}, "cannot load TensorRT's plugins"),
    ],
)
def test_wrong_options_of_the_provider_are_refused(options, message):
    with pytest.raises(InvalidArgument, match=message):
        tensorrt(PRODUCT.SerializeToString(), **options)


# On a real GPU

RANGE = {f"{x}_shapes": {"x": (n, 32)} for x, n in [("min", 1), ("opt", 3), ("max", 8)]}


def test_cuda_tuning_takes_each_kernels_fastest_tile(real_gpu, monkeypatch):
    device, measure = cuda.CudaDevice(), CudaWorkspace.milliseconds_of
    model, calls = (
        parse("(float[64, 2048] x) => (float y) { y = MatMul(x, w) }", w=random(2048, 64)),
        [],
    )

    def third_is_fastest(*arguments):
        calls.append(measure(*arguments))
        return abs(len(calls) - 3) + 1

    def compile_with(ranks):
        return compile_for(model, device.target, tile_ranks=ranks).program

    monkeypatch.setattr(CudaWorkspace, "milliseconds_of", third_is_fastest)
    assert measure_tile_ranks(compile_with, device, [random(64, 2048)]) == (2,)
    assert len(calls) > 3 and min(calls) > 0


@pytest.mark.parametrize("settings", [{"targets": ["sm_50"]}, {"device": "cuda", "tune": True}])
def test_cuda_runs_stored_code(real_gpu, tmp_path, compiles, settings):
    path, _ = build(tmp_path, **RANGE, **settings)
    del compiles[:]
    session = InferenceSession(path)
    for x in (X, random(5, 32), X):
        assert_same(session.run(None, {"x": x}), [x @ W])
    assert session.get_providers()[0] == CUDA and not compiles


@pytest.mark.parametrize(("model", "x", "wide"), OVERFLOWING)
def test_cuda_fp16_overflows_only_without_inputs(real_gpu, tmp_path, model, x, wide):
    path, report = build(tmp_path, model, device="cuda", precision="fp16", inputs={"x": x})
    expected = run(model, {"x": x}, "reference")[0]
    error = relative_error(InferenceSession(path).run(None, {"x": x})[0], expected)
    assert error < 2e-3 and report.errors["y"] == pytest.approx(error, rel=1e-3)
    assert not report.are_errors_simulated
    if model is LOUD:
        assert not np.isfinite(run(model, {"x": x}, "cuda", precision="fp16")[0]).all()


@pytest.mark.parametrize("fault", ["load", "matmul", "attention"])
def test_cuda_generic_kernels_in_place_of_others_are_right(real_gpu, monkeypatch, caplog, fault):
    if not cuda.CudaDevice().target.triton:
        pytest.skip("the GPU has no tensor cores")

    def compile_for_another_card(sources, target, advance):
        other = replace(target, capability=80 if target.capability >= 90 else 90)
        return triton_pool.compile_cubins(sources, other, advance)

    if fault == "load":
        monkeypatch.setattr(toolchain, "compile_cubins", compile_for_another_card)
    else:
        failing(monkeypatch, fault)
    model, feed = networks.bert_layer(), networks.bert_feed(2, 19)
    assert_same(run(model, feed, "cuda"), run(model, feed, "reference"), atol=1e-4)
    assert "generic kernels take their place" in caplog.text


def test_cuda_runs_under_the_tensorrt_provider(real_gpu, tmp_path, compiles):
    options = PROFILE | {"trt_engine_cache_enable": True, "trt_engine_cache_path": tmp_path}
    for _ in range(2):
        session = tensorrt(PRODUCT.SerializeToString(), **options)
        assert_same(session.run(None, {"x": X}), [X @ W])
    assert session.get_providers()[0] == TENSORRT and len(compiles) == 1
