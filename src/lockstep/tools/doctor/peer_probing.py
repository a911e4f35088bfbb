"""Describes an installed onnxruntime and TensorRT, neither of which enters this process."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import re
from pathlib import Path

from lockstep.api.providers import CPU, CUDA
from lockstep.children.process import package_folders
from lockstep.diagnosis.tolerances import relative_error
from lockstep.tools.doctor.asking import Answer, ask
from lockstep.tools.doctor.environment import (
    MissingLibrary,
    Onnxruntime,
    ProviderTrial,
    TensorRT,
    Wheel,
)
from lockstep.tools.doctor.specimen import Specimen

_TRIED_PROVIDERS = (CPU, CUDA, "TensorrtExecutionProvider")
_NOT_FOUND = re.compile(r"([\w.+-]+\.so[\d.]*): cannot open shared object file")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_MOST_OF_A_LOG = 400
_LIBRARY_FOLDERS = ("nvidia/*/lib", "tensorrt_libs", "torch/lib")


def probe_onnxruntime(specimen: Specimen, seconds: float) -> Onnxruntime | None:
    # Packages such as onnxruntime-genai have a like name, but a folder of their own.
    wheels = _wheels("onnxruntime|ort-", "onnxruntime/__init__.py")
    folder = _package_folder("onnxruntime")
    if not wheels and folder is None:
        return None
    answer = ask("peer_probe", "onnxruntime_build", seconds)
    providers = answer.facts.get("providers", [])
    runs = {
        name: ask("peer_probe", "provider", seconds, name=name, model=specimen.model, x=specimen.x)
        for name in _TRIED_PROVIDERS
        if name in providers
    }
    return Onnxruntime(
        wheels,
        answer.facts.get("version"),
        answer.failure,
        _missing(answer) if answer.failure else None,
        _built_for(folder),
        runs[CUDA].facts.get("cudnn") if CUDA in runs else None,
        providers,
        [_provider_trial(name, run, specimen) for name, run in runs.items()],
    )


def _provider_trial(name: str, answer: Answer, specimen: Specimen) -> ProviderTrial:
    used = answer.facts.get("used")
    error = None if answer.failure else relative_error(answer.facts["y"], specimen.y)
    if used == name and not answer.failure:
        return ProviderTrial(name, used, error)
    lines = _COLOURS.sub("", answer.printed).splitlines()
    # The first error is the cause, and its line starts with a long way through the source.
    gist = next((x for x in lines if re.search(r"\[E:|EP Error [^*]", x)), "".join(lines[:1]))
    log = gist.rpartition("[ONNXRuntimeError] :")[2].strip()[-_MOST_OF_A_LOG:]
    return ProviderTrial(name, used, error, answer.failure, _missing(answer), log)


def probe_tensorrt(has_gpu: bool, seconds: float) -> TensorRT | None:
    wheels = _wheels(r"tensorrt(-cu\d+)?(-libs|-bindings)?$")
    if wheels or _package_folder("tensorrt"):
        answer = ask("peer_probe", "tensorrt_package", seconds, builds=has_gpu)
    else:
        answer = ask("peer_probe", "tensorrt_library", seconds)
        if not answer.facts and not answer.failure:
            return None
    majors = (found[1] for wheel in wheels if (found := re.search(r"-cu(\d+)", wheel.name)))
    return TensorRT(
        wheels,
        answer.facts.get("version") or next((wheel.version for wheel in wheels), None),
        next(majors, None),
        answer.failure,
        _missing(answer) if answer.failure else None,
        answer.facts.get("has_built", False),
    )


def _wheels(pattern: str, owned_file: str | None = None) -> list[Wheel]:
    wheels = []
    for found in importlib.metadata.distributions(path=package_folders()):
        name = re.sub("[-_.]+", "-", found.name or "").lower()
        if not re.match(pattern, name):
            continue
        # The record itself is read, since a file that it lists may have been removed.
        record = found.read_text("RECORD")
        if owned_file is None or record is None or f"\n{owned_file}," in f"\n{record}":
            wheels.append(Wheel(name, found.version, str(found.locate_file(""))))
    return sorted(set(wheels), key=lambda wheel: (wheel.name, wheel.folder))


def _package_folder(name: str) -> Path | None:
    spec = importlib.machinery.PathFinder.find_spec(name, package_folders())
    return Path(spec.origin).parent if spec and spec.origin else None


def _built_for(folder: Path | None) -> str | None:
    """onnxruntime's CUDA version, read as text, since the package may be impossible to import."""
    for file in folder.glob("capi/build_and_package_info.py") if folder else ():
        text = file.read_text("utf-8")
        if found := re.search(r"^cuda_version = ['\"]([\d.]+)", text, re.MULTILINE):
            return found[1]
    return None


def _missing(answer: Answer) -> MissingLibrary | None:
    found = _NOT_FOUND.search(
        f"{answer.failure.message if answer.failure else ''} {answer.printed}"
    )
    if found is None:
        return None
    places = [(Path(x), inner) for x in package_folders() for inner in _LIBRARY_FOLDERS]
    places.append((Path("/usr/local"), "cuda*/lib64"))
    files = (file for base, inner in places for file in base.glob(f"{inner}/{found[1]}"))
    return MissingLibrary(found[1], next((str(file.parent) for file in files), None))
