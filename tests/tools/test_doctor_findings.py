"""What the doctor makes of described environments."""

import math
from dataclasses import replace

import pytest

from lockstep.runtime.cuda.card import Gpu
from lockstep.tools.doctor import diagnose
from lockstep.tools.doctor.environment import (
    Cuda,
    Environment,
    Failure,
    MissingLibrary,
    Onnxruntime,
    Processor,
    ProviderTrial,
    TensorRT,
    Trial,
    Wheel,
)

CPU, CUDA, TRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
ZEN = Processor("Zen 5", ["avx2", "avx512f"], ["avx512", "avx2"], 8)
CARDS = {37: "Tesla K80", 52: "GTX 980", 61: "Quadro P6000", 70: "V100", 75: "T4", 90: "H100"}
GPU_WHEEL = Wheel("onnxruntime-gpu", "1.22.0", "/site")
HEALTHY = Onnxruntime(
    [GPU_WHEEL],
    "1.22.0",
    cuda="12.2",
    cudnn="9.10.2",
    providers=[TRT, CUDA, CPU],
    trials=[ProviderTrial(CUDA, CUDA, 3e-4)],
)


def machine(*capabilities, version=13000, triton="3.6.0", **rest):
    gpus = [Gpu(i, CARDS[x], x, 16 << 30, 40, 48 << 10) for i, x in enumerate(capabilities)]
    return Environment(ZEN, Cuda(version, gpus=gpus, triton=triton), **rest)


def sole(environment, level, code):
    """The one finding, as its message and its fix."""
    (finding,) = diagnose(environment)
    assert (finding.level, finding.code) == (level, code)
    assert finding.message.endswith(".") and finding.fix.endswith(".")
    return f"{finding.message} {finding.fix}"


@pytest.mark.parametrize(
    ("capability", "tiers"),
    [(52, ["generic"]), (61, ["generic"]), (75, ["generic"]), (90, ["generic", "tensor cores"])],
)
def test_a_sound_machine_has_no_findings(capability, tiers):
    environment = machine(capability, version=12000, onnxruntime=HEALTHY)
    assert diagnose(environment) == []
    assert environment.cuda.tiers(environment.cuda.gpus[0]) == tiers


def test_processors():
    old = replace(machine(90), cpu=Processor("Xeon E5-2670", ["avx"], [], 8))
    assert "Xeon E5-2670" in sole(old, "problem", "cpu-unsupported")
    for chosen, level in (("avx2", "note"), ("neon", "problem")):
        narrowed = replace(machine(90), cpu=replace(ZEN, chosen=chosen))
        assert "Unset LOCKSTEP_CPU_TARGET to get avx512" in sole(narrowed, level, "cpu-target")
    refused = replace(machine(90), cpu=replace(ZEN, features=["avx512f", "amx-tile"]))
    assert "arch_prctl" in sole(refused, "note", "amx-refused")


FAILED = Failure("error", "cuInit failed with CUDA_ERROR_SOMETHING")


@pytest.mark.parametrize(
    ("cuda", "level", "code", "words"),
    [
        (Cuda(failure=FAILED), "note", "no-gpu", "no NVIDIA driver"),
        (Cuda(12040, 100, FAILED), "note", "no-gpu", "driver is installed"),
        (Cuda(failure=FAILED, cards_on_bus=1), "problem", "driver-missing", "Install driver 525"),
        (Cuda(release="550.54", is_in_container=True), "problem", "driver-missing", "--gpus all"),
        (Cuda(0, 34, FAILED), "problem", "driver-broken", "stubs"),
        (Cuda(12040, 802, FAILED), "problem", "driver-broken", "fabricmanager"),
        (Cuda(12040, 803, FAILED), "problem", "driver-broken", "Reboot"),
        (Cuda(12040, 804, FAILED), "problem", "driver-broken", "cuda-compat"),
        (Cuda(12040, 999, FAILED), "problem", "driver-broken", "nvidia_uvm"),
        (Cuda(12040, 3, FAILED), "problem", "driver-broken", "CUDA_ERROR_SOMETHING"),
        (Cuda(12040, 0, Failure("hang", "no answer")), "problem", "driver-broken", "no answer"),
        (Cuda(12040, 100, FAILED, visible_devices=""), "note", "gpu-hidden", "DEVICES is ''"),
        (Cuda(12040, 100, FAILED, visible_devices="4"), "problem", "gpu-hidden", "DEVICES is '4'"),
        (Cuda(12040, 100, FAILED, cards_on_bus=1), "problem", "gpu-unseen", "modprobe nvidia"),
    ],
)
def test_why_there_is_no_gpu(cuda, level, code, words):
    assert words in sole(Environment(ZEN, cuda), level, code)


def test_cards_and_drivers_below_our_minimum():
    # No driver from 525 on supports this card, so advice to install one would be wrong.
    kepler = sole(machine(37, version=11040), "problem", "gpu-refused")
    assert "Tesla K80 has compute capability 3.7" in kepler and "525" not in kepler
    old = machine(75, version=11080)
    assert "T4 is for CUDA 11.8, and lockstep needs 12.0" in sole(old, "problem", "gpu-refused")
    assert old.cuda.tiers(old.cuda.gpus[0]) == []
    assert "GPU 1 cannot" in sole(machine(90, 37), "problem", "gpu-refused")


def test_triton_is_missed_only_where_it_helps():
    assert "extra [cuda]" in sole(machine(90, 90, triton=None), "problem", "triton-missing")
    assert diagnose(machine(75, triton=None)) == []


@pytest.mark.parametrize(
    ("trial", "code", "words"),
    [
        (Trial("cuda:0", "generic", error=0.3), "kernel-wrong", "3.0e-01"),
        (Trial("cpu", "avx2", error=math.nan), "kernel-wrong", "llvmlite"),
        (Trial("cuda:0", "tensor cores", "load", FAILED), "kernel-fails", "use_tensor_cores=0"),
        (Trial("cuda:0", "tensor cores", warnings=["No ptxas."]), "kernel-warns", "No ptxas"),
        (
            Trial("cuda:0", "generic", "load", Failure("error", "CUDA_ERROR_OUT_OF_MEMORY")),
            "kernel-fails",
            "Stop the programs",
        ),
    ],
)
def test_kernels_that_fail(trial, code, words):
    assert words in sole(machine(90, kernel_trials=[trial]), "problem", code)


@pytest.mark.parametrize(
    ("kind", "words"),
    [("input", "--shapes"), ("unsupported", "inspect"), ("hang", "--seconds"), ("crash", "reduce")],
)
def test_a_model_that_fails_on_one_device(kind, words):
    trials = [Trial("cpu", "avx2"), Trial("cuda:0", "generic", "run", Failure(kind, "why"))]
    text = sole(machine(75, model_trials=trials), "problem", "model-fails")
    assert "does not run on cuda:0: why." in text and words in text


def with_onnxruntime(*capabilities, version=13000, **changes):
    return machine(*capabilities, version=version, onnxruntime=replace(HEALTHY, **changes))


@pytest.mark.parametrize(("folder", "words"), [("/site", "over each other"), ("/user", "hides")])
def test_two_wheels(folder, words):
    wheels = [Wheel("onnxruntime", "1.21.0", folder), GPU_WHEEL]
    both = with_onnxruntime(90, wheels=wheels, providers=[CPU], trials=[])
    text = sole(both, "problem", "onnxruntime-wheels")
    assert words in text
    assert "uninstall -y onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`" in text


@pytest.mark.parametrize(
    ("name", "level"), [("onnxruntime", "note"), ("onnxruntime-gpu", "problem")]
)
def test_a_cpu_build_beside_a_gpu(name, level):
    wheels = [Wheel(name, "1.22.0", "/site")]
    environment = with_onnxruntime(90, wheels=wheels, providers=[CPU], trials=[])
    assert "leaves the GPU unused" in sole(environment, level, "onnxruntime-cpu-only")


@pytest.mark.parametrize(
    ("provider", "missing", "level", "words"),
    [
        (CUDA, MissingLibrary("libcudnn.so.9"), "problem", "Install the cuDNN"),
        (CUDA, MissingLibrary("libcublasLt.so.12"), "problem", "preload_dlls"),
        (CUDA, MissingLibrary("libcufft.so.11", "/lib"), "problem", "It is in /lib. Add"),
        (TRT, MissingLibrary("libnvinfer.so.10"), "note", "'tensorrt-cu12==10.*'"),
        (TRT, MissingLibrary("libnvinfer.so.10", "/lib"), "problem", "LD_LIBRARY_PATH"),
    ],
)
def test_libraries_that_do_not_load(provider, missing, level, words):
    environment = with_onnxruntime(90, trials=[ProviderTrial(provider, CPU, missing=missing)])
    text = sole(environment, level, "library-missing")
    assert f"falls back to {CPU}: {missing.name} is not found" in text and words in text


@pytest.mark.parametrize(
    ("trial", "code", "words"),
    [
        (ProviderTrial(CUDA, CPU, log="CUDA failure 2"), "provider-falls-back", "CUDA failure 2"),
        (ProviderTrial(CUDA, failure=Failure("crash", "signal 11")), "provider-fails", "signal 11"),
        (ProviderTrial(CUDA, CUDA, 0.5), "provider-wrong", "off by 5.0e-01"),
    ],
)
def test_providers_that_are_listed_but_do_not_work(trial, code, words):
    assert words in sole(with_onnxruntime(90, trials=[trial]), "problem", code)


def test_without_a_gpu_a_fallback_is_no_problem():
    findings = diagnose(with_onnxruntime(trials=[ProviderTrial(CUDA, CPU)]))
    assert [(x.level, x.code) for x in findings] == [
        ("note", "no-gpu"),
        ("note", "provider-falls-back"),
    ]


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"cuda": "13.0"}, "<1.27"), ({"cudnn": "9.11.0"}, "nvidia-cudnn-cu12<9.11")],
)
def test_cuda_13_and_cudnn_9_11_need_turing(changes, words):
    for capability in (61, 70):
        text = sole(with_onnxruntime(capability, **changes), "problem", "card-below-minimum")
        assert "needs compute capability 7.5" in text and words in text
    assert diagnose(with_onnxruntime(75, **changes)) == []


def test_a_driver_too_old_for_a_peer():
    environment = with_onnxruntime(90, version=12080, cuda="13.0")
    assert "driver 580" in sole(environment, "problem", "driver-below-minimum")
    assert diagnose(with_onnxruntime(90, version=12000, cuda="12.8")) == []


@pytest.mark.parametrize(
    ("version", "capability", "needed"),
    [
        ("8.6.1", 61, None),
        ("10.0.1", 61, "7.0"),
        ("10.4.0", 70, None),
        ("10.5.0", 70, "7.5"),
        ("10.16.0.72", 70, "7.5"),
        ("11.1.0", 75, None),
    ],
)
def test_tensorrt_minimums(version, capability, needed):
    environment = machine(capability, tensorrt=TensorRT(version=version))
    if needed is None:
        assert diagnose(environment) == []
    else:
        assert f"needs compute capability {needed}" in sole(
            environment, "problem", "card-below-minimum"
        )


def test_a_p6000_is_named_as_the_cause_of_a_failed_build():
    failed = TensorRT(version="10.8.0", cuda="13", failure=Failure("crash", "signal 11"))
    text = sole(machine(61, tensorrt=failed), "problem", "card-below-minimum")
    assert "Quadro P6000 has 6.1" in text and "`Unsupported SM: 0x601`" in text
    assert "'tensorrt<9'" in text and "generic kernels" in text
    assert "signal 11" in sole(machine(90, tensorrt=failed), "problem", "tensorrt-broken")
