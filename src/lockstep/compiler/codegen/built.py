"""What a code generator makes of a kernel."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size

# Stands for a function's name until its source is complete, and can be named by its content.
PLACEHOLDER = "lockstep_unnamed"


@dataclass(frozen=True)
class Settings:
    """How a GPU kernel is compiled.

    `stages` of loads are in flight, and a thread has at most `registers`. One that `is_rare` is for
    sizes that hardly ever occur. A generic one that `spreads` has few and busy blocks, which the
    launcher then keeps apart, as it does all that ask for `dynamic_shared_bytes`.
    """

    warps: int
    stages: int = 1
    registers: int | None = None
    cluster: int = 1
    is_rare: bool = False
    spreads: bool = False
    multiplies_bytes: bool = False
    dynamic_shared_bytes: int = 0


@dataclass(frozen=True)
class Source:
    """A function's text: LLVM IR if its `language` is `host` or `ptx`, or else `triton`."""

    language: str
    name: str
    text: str
    settings: Settings | None = None


def named_source(
    language: str, purpose: str, text: str, settings: Settings | None = None
) -> Source:
    digest = hashlib.sha256(f"{settings}{text}".encode()).hexdigest()[:16]
    name = f"{purpose}_{digest}"
    return Source(language, name, text.replace(PLACEHOLDER, name), settings)


@dataclass(frozen=True)
class Matrix:
    """A buffer as a tensor map describes it to TMA. Its rows are `stride` elements apart."""

    buffer: Tensor
    rows: Size
    columns: Size
    stride: Size


@dataclass(frozen=True)
class Built:
    """One way to run a kernel, or one pass of it. Its sizes are in the template's parameters.

    `count` is the number of tasks or thread blocks, and is 0 for sizes at which another way is
    taken. `work` is about the CPU cycles, and `scratch` the bytes that each CPU thread needs, or
    that the GPU's blocks share, and that one pass leaves to the next. On the CPU, passes have
    `shared` bytes for that, whose address is their last argument. A GPU function's last arguments
    are its `pass_number`, if it may serve several passes, and the sizes that are `planned` for it.
    """

    source: Source
    count: Size
    work: Size = 0
    scratch: Size = 0
    helpers: tuple[Source, ...] = ()
    matrices: tuple[Matrix, ...] = ()
    pass_number: int | None = None
    planned: tuple[Size, ...] = ()
    shared: Size = 0
