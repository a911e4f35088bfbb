"""One compiled variant of a model."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, replace

from lockstep.dtypes import Array, DType
from lockstep.program.abi import REPEAT
from lockstep.program.memory import aligned_pieces
from lockstep.program.signature import Signature
from lockstep.program.steps import Block, Segment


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
    piece: int
    offset: int


@dataclass(frozen=True, eq=False)
class Weight:
    """A piece of packed weights. Variants share those that have the same `digest`."""

    digest: str
    content: Array


def in_one_block(weights: Sequence[Weight]) -> tuple[Weight, ...]:
    """Copies of the weights in one allocation, aligned as kernels need."""
    places = aligned_pieces([weight.content.size for weight in weights])
    pairs = list(zip(weights, places, strict=False))
    for weight, place in pairs:
        place[:] = weight.content
    return tuple(Weight(weight.digest, place) for weight, place in pairs)


@dataclass(frozen=True)
class Box:
    """The tile that TMA moves at once, and how it lays that out."""

    rows: int
    columns: int
    itemsize: int
    swizzle: int


@dataclass(frozen=True)
class GpuFunction:
    """A compiled GPU kernel, and how it must be launched.

    `image` is PTX or a cubin. `padding` counts null arguments that follow the kernel's own. So many
    blocks as `cluster` start together. One that `waits` for the kernel before it by itself may be
    started early. It has one of the `boxes` for each of a launch's matrices. One that `is_rare` is
    left unloaded until a run needs it, which spares the driver a compile.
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
class Recipe:
    """How a variant was lowered. Doing so again shows whether users' operators have changed."""

    hints: tuple[tuple[str, int], ...]
    fixed_extents: tuple[tuple[int, int, int], ...]
    user_trace: str


@dataclass(frozen=True)
class Program:
    """One variant of a model, compiled for one target: its steps, code and weights.

    `inputs` has an entry for each input of the model, None where this variant is not fed it.
    `objects` is native code for the host. `fault_sites` are the symbols that hold the addresses
    where kernels report bad indices. `labels` name the original nodes, which steps call origins.
    `warnings` tell where it is slower than it should be, and are logged whenever it is loaded.
    Even one for a GPU `is_for_cpu` if its model only handles text.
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
    weights: tuple[Weight, ...]
    recipe: Recipe
    warnings: tuple[str, ...] = ()
    is_for_cpu: bool = False

    @property
    def weight_bytes(self) -> int:
        return sum(weight.content.size for weight in self.weights)

    def sharing(self, loaded: MutableMapping[str, Weight]) -> Program:
        """This Program with the weights that are `loaded` already. It adds the others there."""
        known = dict(loaded)
        new = [weight for weight in self.weights if weight.digest not in known]
        if new and len(new) < len(self.weights):
            # They lie in one block with the duplicates, which they would keep in memory.
            new = list(in_one_block(new))
        loaded.update(known := {weight.digest: weight for weight in new} | known)
        return replace(self, weights=tuple(known[weight.digest] for weight in self.weights))

    def host_functions(self) -> list[str]:
        """The native functions that the runtime calls on every device."""
        return [REPEAT, *(x.plan for x in self.body.all_steps() if isinstance(x, Segment))]
