"""The steps of a Program. They pass tensors to each other by number."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lockstep.dtypes import DType


@dataclass(frozen=True)
class Check:
    """A condition on sizes. Without a message it is a guard. `values` are slots."""

    message: str | None
    values: tuple[int, ...]


@dataclass(frozen=True)
class SizeCheck:
    """A check that a node's tensor has at most `MOST_ELEMENTS`. `shape` are slots of doubles."""

    origin: int | None
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    """One call of a kernel. `arguments`, `count` and `work` are slots of the segment's table.

    `count` is the number of tasks or thread blocks, and 0 skips the launch: a kernel with several
    tilings has a launch for each, all with one `kernel` number. `work` is about the CPU cycles.
    `effort` has the slot of its arithmetic operations, then those of its buffers' bytes. One that
    `copies` from the address in one slot to that in another is skipped where the two are equal.

    On the GPU, the kernels of one `group` may run at once, and each but the first `follows`.
    `matrices` are read through TMA: the slot of an address, and the first of a shape.
    """

    kernel: int
    kind: str
    origins: tuple[int, ...]
    function: str
    arguments: tuple[int, ...]
    count: int
    work: int
    effort: tuple[int, ...] = ()
    group: int = 0
    follows: bool = False
    matrices: tuple[tuple[int, int], ...] = ()
    copies: tuple[int, int] | None = None

    def runs_with(self, table: Sequence[int]) -> bool:
        """Whether the launch functions would start it."""
        is_needless = self.copies is not None and table[self.copies[0]] == table[self.copies[1]]
        return table[self.count] > 0 and not is_needless


@dataclass(frozen=True)
class SegmentOutput:
    """A tensor that a segment writes. `address` and `shape` are slots.

    It may be given the memory of the input that it `updates`, which no later step reads. If it
    `takes_over`, that input was made by an earlier segment, and belongs to nobody else.
    """

    value: int
    dtype: DType
    address: int
    shape: tuple[int, ...]
    updates: int | None = None
    takes_over: bool = False


@dataclass(frozen=True)
class Segment:
    """Kernels that run in one native call, over a table of 64-bit slots.

    The runtime fills in the slots that `abi.py` fixes, the `symbols`, and the addresses of inputs,
    outputs and `weights` (a slot, a piece and an offset). The function `plan` fills in the rest,
    and returns 0, or one more than the position of the first check that fails. `buffers` pairs a
    node with the slot of the bytes that it writes, to tell which one needs the most memory.
    """

    plan: str
    slots: int
    symbols: tuple[tuple[str, int], ...]
    inputs: tuple[tuple[int, int], ...]
    outputs: tuple[SegmentOutput, ...]
    weights: tuple[tuple[int, int, int], ...]
    checks: tuple[Check | SizeCheck, ...]
    launches: tuple[Launch, ...]
    buffers: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Result:
    """A tensor that a step on the host makes.

    An extent is a number, the name of a symbol that this tensor binds, or None for any other.
    """

    value: int
    dtype: DType
    shape: tuple[int | str | None, ...]

    @functools.cached_property
    def bound_axes(self) -> tuple[tuple[int, str], ...]:
        """The axes that bind a symbol, with its name."""
        return tuple((axis, x) for axis, x in enumerate(self.shape) if isinstance(x, str))


@dataclass(frozen=True)
class ReadBack:
    origin: int
    source: int
    symbols: tuple[str, ...]


@dataclass(frozen=True)
class HostCall:
    """A call of a function in `lockstep.host`."""

    origin: int
    function: str
    arguments: tuple[int, ...]
    attributes: Mapping[str, Any]
    results: tuple[Result, ...]


@dataclass(frozen=True)
class Branch:
    origin: int
    condition: int
    blocks: tuple[Block, Block]
    results: tuple[Result, ...]


@dataclass(frozen=True)
class Repeat:
    """A loop, as the IR's `Loop` defines it.

    `empty_stacks` gives the stacks when no iteration runs. A body that `is_uniform` is a single
    segment whose buffers have the same sizes in every iteration, so it can repeat natively.
    """

    origin: int
    trips: int
    condition: int | None
    initial: tuple[int, ...]
    iteration: str
    carried: tuple[Result, ...]
    body: Block
    empty_stacks: Block
    results: tuple[Result, ...]
    is_uniform: bool


Step: TypeAlias = Segment | ReadBack | HostCall | Branch | Repeat


@dataclass(frozen=True)
class Block:
    """A sequence of steps. `released[i]` lists the tensors that nothing needs after step `i`."""

    steps: tuple[Step, ...]
    released: tuple[tuple[int, ...], ...]
    outputs: tuple[int, ...]

    def all_steps(self) -> Iterator[Step]:
        """The steps, with those of nested blocks."""
        for step in self.steps:
            yield step
            if isinstance(step, Branch):
                yield from (inner for block in step.blocks for inner in block.all_steps())
            elif isinstance(step, Repeat):
                yield from step.body.all_steps()
                yield from step.empty_stacks.all_steps()
