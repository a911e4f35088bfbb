"""What is wrong with an installed onnxruntime or TensorRT, in a described environment."""

from __future__ import annotations

import re
from collections.abc import Iterator

from lockstep.api.providers import CPU, CUDA
from lockstep.diagnosis.tolerances import TOLERANCES
from lockstep.runtime.cuda.card import OLDEST_CAPABILITY, Gpu, spell_capability
from lockstep.runtime.cuda.driver import spell_version
from lockstep.tools.doctor.environment import (
    NOTE,
    PROBLEM,
    Cuda,
    Environment,
    Finding,
    MissingLibrary,
    Onnxruntime,
    ProviderTrial,
    TensorRT,
)
from lockstep.tools.runners.releases import numbers_of

# From which version on a library needs which compute capability.
_MINIMUMS: dict[str, dict[tuple[int, ...], int]] = {
    "TensorRT": {(10,): 70, (10, 5): 75},
    "CUDA": {(12,): 50, (13,): 75},
    "cuDNN": {(9,): 50, (9, 11): 75},
}
_LAST_TENSORRT = {70: "'tensorrt-cu12<10.5'", 60: "'tensorrt<9'", 0: "'tensorrt<8.6'"}
_FIRST_DRIVERS = {11: 450, 12: 525, 13: 580}
_FOR_CUDA_12 = "'onnxruntime-gpu>=1.19,<1.27'"
_OURS = "lockstep needs only the driver: `lockstep exec` runs the same program on it."


def peer_findings(environment: Environment) -> Iterator[Finding]:
    if environment.onnxruntime:
        yield from _onnxruntime_findings(environment.onnxruntime, environment.cuda)
    if environment.tensorrt:
        yield from _tensorrt_findings(environment.tensorrt, environment.cuda)


def _onnxruntime_findings(peer: Onnxruntime, cuda: Cuda) -> Iterator[Finding]:
    names = sorted({wheel.name for wheel in peer.wheels})
    wanted = "onnxruntime-gpu" if cuda.gpus else "onnxruntime"
    reinstall = (
        f"Run `pip uninstall -y {' '.join(names or [wanted])}`, then `pip install {wanted}`."
    )
    if len(names) > 1:
        yield Finding(PROBLEM, "onnxruntime-wheels", _describe_clash(peer), reinstall)
    if peer.missing:
        yield _library_finding("onnxruntime cannot be imported", peer.missing, peer.cuda)
    elif peer.failure:
        message = f"onnxruntime cannot be imported: {peer.failure.message.rstrip('.')}."
        yield Finding(PROBLEM, "onnxruntime-broken", message, reinstall)
    elif cuda.gpus and len(names) <= 1 and CUDA not in peer.providers:
        # Uninstalling one of two wheels can leave the record of one with the files of the other.
        level = PROBLEM if names == ["onnxruntime-gpu"] else NOTE
        message = f"onnxruntime {peer.version} has no {CUDA}, and leaves the GPU unused."
        yield Finding(level, "onnxruntime-cpu-only", message, f"{reinstall} {_OURS}")
    yield from _driver_findings("onnxruntime", peer.cuda, cuda, _FOR_CUDA_12)
    for gpu in cuda.gpus:
        yield from _minimum_findings("onnxruntime's ", "CUDA", peer.cuda, gpu, _FOR_CUDA_12)
        cudnn = "'nvidia-cudnn-cu12<9.11'"
        yield from _minimum_findings("onnxruntime's ", "cuDNN", peer.cudnn, gpu, cudnn)
    for trial in peer.trials:
        yield from _provider_findings(trial, peer, cuda)


def _describe_clash(peer: Onnxruntime) -> str:
    has_one_folder = len({wheel.folder for wheel in peer.wheels}) == 1
    how = "over each other" if has_one_folder else "in different folders, and one hides the other"
    outcome = f" What loads offers {', '.join(peer.providers)}." if peer.providers else ""
    wheels = " and ".join(f"{wheel.name} {wheel.version}" for wheel in peer.wheels)
    return f"{wheels} are installed {how}.{outcome}"


def _provider_findings(trial: ProviderTrial, peer: Onnxruntime, cuda: Cuda) -> Iterator[Finding]:
    subject = f"onnxruntime lists {trial.name}, but"
    if trial.failure:
        what, code = f"{subject} it fails", "provider-fails"
    elif trial.used != trial.name:
        what, code = f"{subject} falls back to {trial.used}", "provider-falls-back"
    elif trial.error is not None and not trial.error <= TOLERANCES["tf32"]:
        what, code = f"{subject} its result is off by {trial.error:.1e}", "provider-wrong"
    else:
        return
    if trial.name != CPU and not cuda.gpus:
        fix = "See the finding on the GPU. Without one, `pip install onnxruntime` is enough."
        yield Finding(NOTE, code, f"{what}, as no GPU can be used.", fix)
    elif trial.missing:
        # Every GPU wheel lists TensorRT's provider, though few of its users want it.
        is_optional = bool(re.match("libnv(infer|onnx)", trial.missing.name))
        level = NOTE if is_optional and not trial.missing.folder else PROBLEM
        yield _library_finding(what, trial.missing, peer.cuda, level)
    else:
        reason = trial.failure.message if trial.failure else trial.log
        fix = f"Mend the other problems first, then reinstall onnxruntime. {_OURS}"
        yield Finding(PROBLEM, code, f"{what}: {reason.rstrip('.') or 'it logs no reason'}.", fix)


def _library_finding(
    what: str, missing: MissingLibrary, built_for: str | None, level: str = PROBLEM
) -> Finding:
    name, major = missing.name, (numbers_of(built_for) or (12,))[0]
    if missing.folder:
        fix = f"It is in {missing.folder}. Add that folder to LD_LIBRARY_PATH."
    elif name.startswith(("libcuda.so", "libnvidia-")):
        fix = "It is a part of the NVIDIA driver. Install that."
    elif name.startswith(("libnvinfer", "libnvonnx")):
        version = name.partition(".so.")[2].partition(".")[0]
        pinned = f"=={version}.*" if version else ""
        fix = (
            f"Run `pip install 'tensorrt-cu{major}{pinned}'`, and add its folder tensorrt_libs to "
            "LD_LIBRARY_PATH."
        )
    elif name.startswith(("libcu", "libnv")):
        library = "the cuDNN that has it" if name.startswith("libcudnn") else f"CUDA {major}"
        fix = (
            f"Install {library}. Or, from onnxruntime 1.21 on, run `pip install "
            "'onnxruntime-gpu[cuda,cudnn]'` and call onnxruntime.preload_dlls() first."
        )
    else:
        fix = "Install the system package that provides it."
    return Finding(level, "library-missing", f"{what}: {name} is not found.", f"{fix} {_OURS}")


def _tensorrt_findings(peer: TensorRT, cuda: Cuda) -> Iterator[Finding]:
    causes = list(_driver_findings("TensorRT", peer.cuda, cuda, "tensorrt-cu12"))
    for gpu in cuda.gpus:
        older = next(x for least, x in _LAST_TENSORRT.items() if gpu.capability >= least)
        own = list(_minimum_findings("", "TensorRT", peer.version, gpu, older))
        causes += own or _minimum_findings("TensorRT's ", "CUDA", peer.cuda, gpu, older)
    yield from causes
    if peer.missing:
        yield _library_finding("TensorRT does not load", peer.missing, peer.cuda)
    elif peer.failure and not causes:
        names = " ".join(wheel.name for wheel in peer.wheels) or "tensorrt"
        yield Finding(
            PROBLEM,
            "tensorrt-broken",
            f"TensorRT does not work: {peer.failure.message.rstrip('.')}.",
            f"Run `pip uninstall -y {names}`, then install one version for the driver's CUDA. "
            "`lockstep trtexec` needs no TensorRT.",
        )


def _driver_findings(user: str, built_for: str | None, cuda: Cuda, older: str) -> Iterator[Finding]:
    """Finds a driver that is too old. Within a major version of CUDA, any will do."""
    needed = numbers_of(built_for)
    if needed and cuda.version and cuda.version // 1000 < needed[0]:
        first = _FIRST_DRIVERS.get(needed[0])
        fix = f"Install driver {first} or newer" if first else "Install a newer driver"
        if cuda.version // 1000 == 12:
            fix += f", or run `pip install {older}`"
        yield Finding(
            PROBLEM,
            "driver-below-minimum",
            f"{user} is built for CUDA {built_for}, but the driver is for CUDA "
            f"{spell_version(cuda.version)}.",
            f"{fix}.",
        )


def _minimum_findings(
    owner: str, library: str, version: str | None, gpu: Gpu, older: str
) -> Iterator[Finding]:
    steps = _MINIMUMS[library].items()
    needed = max([capability for first, capability in steps if numbers_of(version) >= first] or [0])
    if gpu.capability >= needed:
        return
    message = (
        f"{owner}{library} {version} needs compute capability {spell_capability(needed)}, and the "
        f"{gpu.name} has {spell_capability(gpu.capability)}."
    )
    if library == "TensorRT":
        major, minor = divmod(gpu.capability, 10)
        message += f" Builds fail with an error such as `Unsupported SM: {major << 8 | minor:#x}`."
    fix = "Use a newer GPU."
    if gpu.capability >= OLDEST_CAPABILITY:
        fix = f"Run `pip install {older}`, or use lockstep, whose generic kernels suit this card."
    yield Finding(PROBLEM, "card-below-minimum", message, fix)
