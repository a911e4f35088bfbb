"""One compiled variant of a model."""

from __future__ import annotations

from dataclasses import dataclass

from lockstep.dtypes import Array, DType
from lockstep.program.abi import REPEAT
from lockstep.program.signature import Signature
from lockstep.program.steps import Block, HostCall, Segment


@dataclass(frozen=True)
class ProgramInput:
    value: int
    dtype: DType
    rank: int


@dataclass(frozen=True)
class Constant:
    """A tensor in the weights that a step on the host reads, or that is an output."""

    value: int
    dtype: DType
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Box:
    """The tile that the GPU's copy engine moves at once, and how it lays that out."""

    rows: int
    columns: int
    itemsize: int
    swizzle: int


@dataclass(frozen=True)
class GpuFunction:
    """`image` is PTX or a cubin. `padding` counts null arguments that follow the kernel's own.

    So many blocks as `cluster` start together. One that `waits` for the kernel before it by itself
    may be started early. It has one of the `boxes` for each of a launch's matrices. One that
    `is_rare` is left unloaded until a run needs it, which spares the driver a compile.
    """

    name: str
    image: bytes
    threads: int
    shared_memory: int
    padding: int
    cluster: int = 1
    waits: bool = False
    boxes: tuple[Box, ...] = ()
    is_rare: bool = False

    @property
    def is_cubin(self) -> bool:
        return self.image.startswith(b"\x7fELF")


@dataclass(frozen=True)
class Program:
    """`inputs` has an entry for each input of the model, None where this variant is not fed it.

    `objects` is native code for the host. `fault_sites` are the symbols that hold the addresses
    where kernels report bad indices. `labels` name the original nodes, which steps call origins.
    `warnings` tell where it is slower than it should be, and are logged whenever it is loaded.
    """

    signature: Signature
    inputs: tuple[ProgramInput | None, ...]
    constants: tuple[Constant, ...]
    body: Block
    strings: tuple[str, ...]
    labels: tuple[str, ...]
    fault_sites: tuple[str, ...]
    objects: tuple[bytes, ...]
    gpu_functions: tuple[GpuFunction, ...]
    weights: Array
    warnings: tuple[str, ...] = ()

    def host_functions(self) -> list[str]:
        """The native functions that the runtime calls on every device."""
        every = list(self.body.all_steps())
        plans = [step.plan for step in every if isinstance(step, Segment)]
        return [REPEAT, *plans, *(x.native for x in every if isinstance(x, HostCall) and x.native)]
