"""A machine and its installed packages, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from lockstep.program.cards import card_spec
from lockstep.runtime.cuda.card import Gpu, shortcoming

GENERIC, TENSOR_CORES = "generic", "tensor cores"
PROBLEM, NOTE = "problem", "note"


@dataclass(frozen=True)
class Finding:
    """A problem or a mere `note`, with its fix. `code` is a stable name for scripts."""

    level: str
    code: str
    message: str
    fix: str


@dataclass(frozen=True)
class Failure:
    """How a probe failed: error, crash, hang, unsupported, or input if a feed is rejected."""

    kind: str
    message: str


@dataclass(frozen=True)
class Processor:
    """The CPU, with the `targets` that it can run, the best first, and the user's `chosen` one."""

    name: str
    features: Sequence[str]
    targets: Sequence[str]
    threads: int
    chosen: str | None = None

    @property
    def target(self) -> str | None:
        if self.chosen:
            return self.chosen if self.chosen in self.targets else None
        return next(iter(self.targets), None)


@dataclass(frozen=True)
class Cuda:
    """The NVIDIA driver and its cards.

    `version` is 12040 for CUDA 12.4, or None if the library does not load. `status` is what
    starting it returned. `release` is that of the kernel module, such as 550.54.15.
    """

    version: int | None = None
    status: int = 0
    failure: Failure | None = None
    release: str | None = None
    gpus: Sequence[Gpu] = ()
    cards_on_bus: int = 0
    visible_devices: str | None = None
    is_in_container: bool = False
    triton: str | None = None

    def tiers(self, gpu: Gpu) -> list[str]:
        """The kinds of kernels that run on the card. A session takes the last."""
        if shortcoming(gpu, self.version or 0):
            return []
        has_tensor_cores = card_spec(gpu.capability).has("tensor cores") and self.triton
        return [GENERIC, TENSOR_CORES] if has_tensor_cores else [GENERIC]


@dataclass(frozen=True)
class Trial:
    """A run on a `device`, such as cpu or cuda:0, with the `kernels` of a CPU target or a tier.

    `stage` is how far it came: load, run or done. `error` is the distance from the right result,
    where that is known. `warnings` are those that lockstep logged meanwhile.
    """

    device: str
    kernels: str
    stage: str = "done"
    failure: Failure | None = None
    error: float | None = None
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    folder: str


@dataclass(frozen=True)
class MissingLibrary:
    """A library that does not load, and any `folder` that has it where the loader does not look."""

    name: str
    folder: str | None = None


@dataclass(frozen=True)
class ProviderTrial:
    """A run that asked for the provider `name` and got `used`. `log` is the gist of its log."""

    name: str
    used: str | None = None
    error: float | None = None
    failure: Failure | None = None
    missing: MissingLibrary | None = None
    log: str = ""


@dataclass(frozen=True)
class Onnxruntime:
    """An installed onnxruntime. `failure` is that of the import.

    `cuda` is what it was built for, and `cudnn` what it finds.
    """

    wheels: Sequence[Wheel] = ()
    version: str | None = None
    failure: Failure | None = None
    missing: MissingLibrary | None = None
    cuda: str | None = None
    cudnn: str | None = None
    providers: Sequence[str] = ()
    trials: Sequence[ProviderTrial] = ()


@dataclass(frozen=True)
class TensorRT:
    """An installed TensorRT. `failure` is that of the import, or of building a small engine."""

    wheels: Sequence[Wheel] = ()
    version: str | None = None
    cuda: str | None = None
    failure: Failure | None = None
    missing: MissingLibrary | None = None
    has_built: bool = False


@dataclass(frozen=True)
class NativeLibrary:
    """The stand-in for onnxruntime's library. `failure` is that of building or starting it."""

    compiler: str | None
    libpython: str
    has_libpython: bool
    failure: Failure | None = None


@dataclass(frozen=True)
class Environment:
    """All that the probes found. An absent peer is None, and so is `native` outside Linux."""

    cpu: Processor
    cuda: Cuda = field(default_factory=Cuda)
    kernel_trials: Sequence[Trial] = ()
    model_trials: Sequence[Trial] = ()
    onnxruntime: Onnxruntime | None = None
    tensorrt: TensorRT | None = None
    native: NativeLibrary | None = None
