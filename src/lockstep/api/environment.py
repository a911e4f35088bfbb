"""onnxruntime's functions that concern the whole process."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.api.providers import CPU, CUDA, TENSORRT, get_available_providers
from lockstep.api.values import OrtValue
from lockstep.errors import InvalidArgument
from lockstep.store.versions import build_info, release

_global_threads = 0


def get_version_string() -> str:
    return release()


def get_build_info() -> str:
    return build_info()


def print_debug_info() -> None:
    print(get_build_info())
    print(f"Available providers: {', '.join(get_available_providers())}")
    print("`lockstep doctor` checks this machine.")


def has_collective_ops() -> bool:
    return False


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """Sets the threads of later sessions whose `use_per_session_threads` is off."""
    global _global_threads
    _global_threads = intra_op_num_threads


def global_threads() -> int:
    return _global_threads


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copies each value into its counterpart, on whichever devices they are."""
    if len(src) != len(dst):
        raise InvalidArgument(f"There are {len(src)} sources, but {len(dst)} destinations.")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


def get_device() -> str:
    """`GPU` if one is usable, and otherwise `CPU`."""
    return "GPU" if CUDA in get_available_providers() else "CPU"


def get_all_providers() -> list[str]:
    """The providers that lockstep has, whether or not they work on this machine."""
    return [TENSORRT, CUDA, CPU]


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Does nothing, as the GPU needs its driver alone."""


def disable_telemetry_events() -> None:
    """Does nothing, as lockstep has no telemetry."""


def enable_telemetry_events() -> None:
    """Does nothing, as lockstep has no telemetry."""
