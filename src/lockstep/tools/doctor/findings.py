"""What keeps lockstep from running, or from running well, in a described environment."""

from __future__ import annotations

from collections.abc import Iterator

from lockstep import system
from lockstep.diagnosis.tolerances import TOLERANCES
from lockstep.native.installation import COMPILER_ADVICE, LIBPYTHON_ADVICE
from lockstep.program.cards import card_spec
from lockstep.runtime.cuda.card import shortcoming
from lockstep.runtime.processor import TARGET_VARIABLE
from lockstep.tools.doctor.environment import (
    NOTE,
    PROBLEM,
    TENSOR_CORES,
    Cuda,
    Environment,
    Finding,
    NativeLibrary,
    Processor,
    Trial,
)
from lockstep.tools.doctor.peers import peer_findings

_NO_DEVICE, _INVALID_DEVICE = 100, 101
_IN_A_CONTAINER = (
    "Start the container with `--gpus all`, on a host that has driver 525 or newer and the NVIDIA "
    "Container Toolkit."
)
_RESET = "Check `nvidia-smi` and `dmesg` for Xid errors, and reboot if the GPU does not answer."
# What a status of cuInit means, and its fix.
_START_FAILURES = {
    34: (
        "The libcuda.so.1 that loads is the CUDA toolkit's stub, not the driver.",
        "Take the `stubs` folder out of LD_LIBRARY_PATH, and install driver 525 or newer.",
    ),
    802: (
        "The GPUs are joined by NVSwitch, and its fabric is not ready.",
        "Start nvidia-fabricmanager, in the same version as the driver.",
    ),
    803: (
        "The driver's library and its kernel module have different versions.",
        "Reboot if the driver was just updated. Otherwise take other copies of libcuda.so.1, such "
        "as a `compat` folder, out of the library path.",
    ),
    804: (
        "A forward-compatibility libcuda.so.1 is loaded, which this GPU does not support.",
        "Remove the cuda-compat package, or update the host's driver.",
    ),
    999: (
        "The driver fails with an unknown error, as it often does after a suspend.",
        "Reload its module with `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`, or reboot.",
    ),
}


def diagnose(environment: Environment) -> list[Finding]:
    """The findings on an environment, the problems first and then the notes."""
    findings = [
        *_processor_findings(environment.cpu),
        *gpu_findings(environment.cuda),
        *[x for trial in environment.kernel_trials for x in _kernel_findings(trial)],
        *[x for trial in environment.model_trials for x in _model_findings(trial)],
        *peer_findings(environment),
        *(_native_findings(environment.native) if environment.native else ()),
    ]
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.level != PROBLEM)


def _native_findings(native: NativeLibrary) -> Iterator[Finding]:
    """Findings on the stand-in library. They are notes, since Python programs do not need it."""
    effect = "Programs in C++, C# or Node cannot run on lockstep."
    if native.compiler is None:
        yield Finding(
            NOTE, "compiler-missing", f"{effect} There is no C compiler.", COMPILER_ADVICE
        )
    if not native.has_libpython:
        message = f"{effect} {native.libpython} is missing."
        yield Finding(NOTE, "libpython-missing", message, LIBPYTHON_ADVICE)
    if native.failure is not None:
        message = f"{effect} {native.failure.message}"
        yield Finding(NOTE, "native-fails", message, "Try lockstep in a new virtual environment.")


def _processor_findings(cpu: Processor) -> Iterator[Finding]:
    if not cpu.targets:
        yield Finding(
            PROBLEM,
            "cpu-unsupported",
            f"The processor ({cpu.name}) is neither x86-64 with AVX2 and FMA, nor AArch64. "
            "lockstep needs that even to drive a GPU.",
            "In a virtual machine, pass the host's processor through, as with `-cpu host`. "
            "Otherwise use another machine.",
        )
    elif cpu.target != cpu.targets[0]:
        yield Finding(
            NOTE if cpu.target else PROBLEM,
            "cpu-target",
            f"{TARGET_VARIABLE} is {cpu.chosen!r}, and this processor can run "
            f"{', '.join(cpu.targets)}.",
            f"Unset {TARGET_VARIABLE} to get {cpu.targets[0]}.",
        )
    elif "amx-tile" in cpu.features and "amx" not in cpu.targets:
        yield Finding(
            NOTE,
            "amx-refused",
            "The processor has AMX, but the system does not let this process use it. "
            "bf16 and quantized models are slower without it.",
            "Use Linux 5.16 or newer, and let a sandbox pass the system call arch_prctl.",
        )


def gpu_findings(cuda: Cuda) -> list[Finding]:
    """Findings on the driver and the cards. Where no GPU can be used, at least one tells why."""
    if not cuda.gpus:
        return [_absence(cuda)]
    findings = []
    for gpu in cuda.gpus:
        if refusal := shortcoming(gpu, cuda.version or 0):
            message = f"GPU {gpu.ordinal} cannot be used: {refusal[0]}."
            findings.append(Finding(PROBLEM, "gpu-refused", message, f"{refusal[1]}."))
        elif card_spec(gpu.capability).has("tensor cores") and not cuda.triton:
            message = f"Triton is not installed, so the tensor cores of the {gpu.name} stay unused."
            findings.append(Finding(PROBLEM, "triton-missing", message, system.TRITON_ADVICE))
    return findings


def _absence(cuda: Cuda) -> Finding:
    if cuda.failure and cuda.failure.kind in ("crash", "hang"):
        message = f"The NVIDIA driver does not respond: {cuda.failure.message}."
        return Finding(PROBLEM, "driver-broken", message, _RESET)
    has_card = bool(cuda.cards_on_bus or cuda.release)
    if cuda.version is None and has_card:
        message = "This machine has an NVIDIA GPU, but the driver's libcuda.so.1 does not load."
        fix = _IN_A_CONTAINER if cuda.is_in_container else "Install driver 525 or newer."
        return Finding(PROBLEM, "driver-missing", message, fix)
    if cuda.status in _START_FAILURES:
        return Finding(PROBLEM, "driver-broken", *_START_FAILURES[cuda.status])
    if cuda.status in (_NO_DEVICE, _INVALID_DEVICE) and cuda.visible_devices is not None:
        message = f"CUDA_VISIBLE_DEVICES is {cuda.visible_devices!r}, which leaves no GPU visible."
        fix = "Unset it, or list numbers that `nvidia-smi -L` shows, each once."
        is_meant = cuda.visible_devices in ("", "-1")
        return Finding(NOTE if is_meant else PROBLEM, "gpu-hidden", message, fix)
    if cuda.failure and cuda.version is not None and cuda.status != _NO_DEVICE:
        message = f"The NVIDIA driver does not start: {cuda.failure.message}."
        return Finding(PROBLEM, "driver-broken", message, _RESET)
    if has_card:
        message = "This machine has an NVIDIA GPU, but the driver finds none."
        fix = "Load the module with `sudo modprobe nvidia`, and check your access to /dev/nvidia*."
        return Finding(
            PROBLEM, "gpu-unseen", message, _IN_A_CONTAINER if cuda.is_in_container else fix
        )
    driver = "and no NVIDIA driver" if cuda.version is None else "though its driver is installed"
    fix = _IN_A_CONTAINER if cuda.is_in_container else "Install one, with driver 525 or newer."
    return Finding(NOTE, "no-gpu", f"There is no NVIDIA GPU, {driver}.", fix)


def _kernel_findings(trial: Trial) -> Iterator[Finding]:
    subject = f"The test network on {trial.device} ({trial.kernels})"
    if trial.failure:
        message = f"{subject} fails to {trial.stage}: {trial.failure.message.rstrip('.')}."
        yield Finding(PROBLEM, "kernel-fails", message, _kernel_fix(trial))
    elif trial.error is not None and not trial.error <= TOLERANCES["fp32"]:
        message = (
            f"{subject} gives a wrong result: the relative error is {trial.error:.1e}, and "
            f"{TOLERANCES['fp32']:.0e} is allowed."
        )
        yield Finding(PROBLEM, "kernel-wrong", message, _kernel_fix(trial))
    for warning in trial.warnings:
        yield Finding(PROBLEM, "kernel-warns", f"{subject} warns: {warning}", _kernel_fix(trial))


def _kernel_fix(trial: Trial) -> str:
    report = "If that does not help, report this with the output of `lockstep doctor --json`."
    said = trial.failure.message if trial.failure else ""
    if any(sign in said for sign in ("OUT_OF_MEMORY", "has no room", "DEVICE_UNAVAILABLE")):
        return "Stop the programs that hold this GPU, which `nvidia-smi` lists."
    if trial.kernels == TENSOR_CORES:
        return (
            "Run `pip install --force-reinstall triton`. Meanwhile, the provider option "
            f"use_tensor_cores=0 avoids these kernels. {report}"
        )
    if trial.device == "cpu":
        return f"Run `pip install --force-reinstall llvmlite`. {report}"
    return f"{_RESET} {report}"


def _model_findings(trial: Trial) -> Iterator[Finding]:
    for warning in trial.warnings:
        fix = "The warning says what to change, if anything."
        yield Finding(NOTE, "model-warns", f"On {trial.device}: {warning}", fix)
    if trial.failure is None:
        return
    place = "cpu" if trial.device == "cpu" else "cuda"
    fixes = {
        "input": "Give inputs that the model takes, with --shapes or --inputs.",
        "unsupported": "`lockstep inspect MODEL` lists what is unsupported. Export without that.",
        "hang": "Allow more time with --seconds, or give smaller inputs with --shapes.",
        "crash": f"Report this. `lockstep reduce MODEL --on {place} --output DIR` shrinks it.",
    }
    fix = fixes.get(trial.failure.kind, f"Mend that, and try `lockstep run MODEL --on {place}`.")
    message = (
        f"The model does not {trial.stage} on {trial.device}: {trial.failure.message.rstrip('.')}."
    )
    yield Finding(PROBLEM, "model-fails", message, fix)
