"""The text of a kernel in Gluon, the dialect of Triton with explicit layouts and barriers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lockstep.compiler.codegen.built import Matrix, Settings
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.request import Request
from lockstep.compiler.codegen.cuda.tensor_cores.tiles import GROUP_ROWS, GROUP_WARPS
from lockstep.compiler.codegen.cuda.tensor_cores.writer import ACROSS, DOWN, Writer
from lockstep.program.abi import VECTOR_BYTES

# The depth of one `wgmma`.
_INSTRUCTION_BYTES = 32


@dataclass(frozen=True, kw_only=True)
class Partition:
    """Warps that run a `function` of their own, which takes the `constants` last."""

    function: str
    constants: tuple[int, ...] = ()
    warps: int
    registers: int


def product_layout(columns: int, itemsize: int) -> str:
    """That in which a warpgroup holds the sums of a product whose operands have the `itemsize`."""
    instruction = [GROUP_ROWS // GROUP_WARPS, columns, _INSTRUCTION_BYTES // itemsize]
    return f"tl.NVMMADistributedLayout([3, 0], [{GROUP_WARPS}, 1], {instruction})"


def vector_layout(columns: int, itemsize: int) -> str:
    """Each thread of a warpgroup has whole vectors, and a warp has whole rows."""
    vector = VECTOR_BYTES // itemsize
    threads = [WARP * vector // columns, columns // vector]
    return f"tl.BlockedLayout([1, {vector}], {threads}, [{GROUP_WARPS}, 1], [1, 0])"


def _swizzled_layout(box: Sequence[int], itemsize: int) -> str:
    return f"NVMMASharedLayout({box[-1] * itemsize}, {8 * itemsize}, 2)"


class GluonWriter(Writer):
    """A kernel and its partitions' functions. The tiles that are made next have the `layout`."""

    # Triton has renamed the two copies.
    _PREAMBLE = """\
from triton.experimental import gluon
from triton.experimental.gluon import language as tl
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language import debug_barrier
from triton.language.extra import libdevice

bulk_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
bulk_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
"""
    _DECORATOR, _RANGE = "@gluon.jit", "range"

    def __init__(self, request: Request, settings: Settings) -> None:
        super().__init__(request, settings)
        self.layout = ""
        self._shared: list[str] = []
        self._functions: dict[str, tuple[Sequence[str], list[str]]] = {}

    def arange(self, count: int, shaping: str = "") -> str:
        layout = f"tl.BlockedLayout([1], [{WARP}], [{GROUP_WARPS}], [0])"
        if shaping:
            layout = f"tl.SliceLayout({[ACROSS, DOWN].index(shaping)}, {self.layout})"
        return f"tl.arange(0, {count}, {layout})"

    def broadcast(self, addresses: str, shape: Sequence[int]) -> str:
        return f"({addresses} + tl.full({list(shape)}, 0, tl.int32, {self.layout}))"

    def staged(self, matrix: Matrix, box: list[int], count: int) -> tuple[str, str]:
        """A descriptor for TMA, and shared memory for `count` of its boxes."""
        descriptor = self.descriptor(matrix, box)
        layout = _swizzled_layout(box, matrix.buffer.dtype.itemsize)
        return descriptor, self._allocate(f"{descriptor}.dtype", [count, *box], layout, "boxes")

    def barriers(self, count: int, arrivals: int, hint: str) -> str:
        """Each of these mbarriers ends a phase after so many `arrivals`."""
        name = self._allocate("tl.int64", [count, 1], "mbarrier.MBarrierLayout()", hint)
        for number in range(count):
            self.line(f"mbarrier.init({name}.index({number}), count={arrivals})")
        return name

    def _allocate(self, dtype: str, shape: list[int], layout: str, hint: str) -> str:
        name = self.let(f"tl.allocate_shared_memory({dtype}, {shape}, {layout})", hint)
        self._shared.append(name)
        return name

    def synchronize(self) -> None:
        """A partition's warps meet, since only one thread arrives at an mbarrier or starts TMA."""
        self.line("debug_barrier()")

    def fence(self) -> None:
        """Lets TMA see what this thread wrote to shared memory."""
        self.line("hopper.fence_async_shared()")

    @contextlib.contextmanager
    def function(self, name: str, *constants: str) -> Iterator[None]:
        """It sees the kernel's arguments and all shared memory, but no other variable."""
        outer, self._lines = self._lines, []
        yield
        self._functions[name], self._lines = (constants, self._lines), outer

    def specialize(self, own: Partition, *added: Partition) -> None:
        """The block's `own` warps get the registers that the `added` ones leave."""
        calls = [f"({x.function}, ({self._arguments(x.constants)}))" for x in (own, *added)]
        warps, registers = [x.warps for x in added], [x.registers for x in added]
        self.line(f"tl.warp_specialize([{', '.join(calls)}], {warps}, {registers})")

    def _arguments(self, constants: Sequence[str | int]) -> str:
        return ", ".join([*self._signature(), *self._shared, *map(str, constants)])

    def _definitions(self) -> list[str]:
        lines = []
        for name, (constants, body) in self._functions.items():
            lines += [self._DECORATOR, f"def {name}({self._arguments(constants)}):", *body, ""]
        return [*lines, *super()._definitions()]

    def _descriptor_type(self, matrix: Matrix, box: list[int]) -> str:
        layout = _swizzled_layout(box, matrix.buffer.dtype.itemsize)
        return f"{super()._descriptor_type(matrix, box)},{layout}"
