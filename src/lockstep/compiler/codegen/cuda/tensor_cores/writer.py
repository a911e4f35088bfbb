"""The text of one Triton function: its signature, its lines, and its place among its neighbours."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lockstep.compiler.codegen.built import PLACEHOLDER, Built, Matrix, Settings, named_source
from lockstep.compiler.codegen.cuda.geometry import WARP
from lockstep.compiler.codegen.cuda.request import LINE_BYTES, Request
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.schedule.formats import E4M3, UINT8
from lockstep.compiler.schedule.kernels import ProductKernel
from lockstep.dtypes import DType

BLOCK, BLOCKS, SCRATCH = "tl.program_id(0)", "tl.num_programs(0)", "scratch"
# The subscripts that lay a vector along one side of a tile.
DOWN, ACROSS = "[:, None]", "[None, :]"


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is DType.BOOL else f"tl.{dtype}"


def stored(dtype: DType) -> DType:
    return DType.UINT8 if dtype is DType.BOOL else dtype


# Unsigned bytes are declared in the type that `tl.dot` takes, as a later bitcast would take each
# tile through the registers.
_MULTIPLIED_AS = {E4M3: "fp8e4nv", UINT8: "i8"}


def _signature_name(dtype: DType) -> str:
    if dtype is DType.BFLOAT16:
        return "bf16"
    return f"{'fp' if dtype.is_float else 'i' if dtype.is_signed else 'u'}{dtype.bits}"


def instruction(name: str, dtype: DType = DType.FLOAT32) -> str:
    """The form for a PTX instruction from one value of 32 bits to another."""
    kind = type_name(dtype)
    return f'tl.inline_asm_elementwise("{name} $0, $1;", "=r,r", [{{}}], {kind}, True, 1)'


def packing(*lines: str) -> str:
    """The form for PTX from four float32, `$1` to `$4`, to the four bytes of `$0`."""
    text = " ".join(["{{", *lines, "}}"])
    return f'tl.inline_asm_elementwise("{text}", "=r,r,r,r,r", [{{}}], tl.uint8, True, 4)'


class Writer:
    """A value is the name of a variable, or a literal."""

    _PREAMBLE = (
        "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
    )
    _DECORATOR, _RANGE = "@triton.jit", "tl.range"

    def __init__(self, request: Request, settings: Settings) -> None:
        kernel = request.template.kernel
        assert isinstance(kernel, ProductKernel)
        self.accumulator = kernel.product.accumulator
        self.retyped = {
            x.load.tensor: _MULTIPLIED_AS[x.format]
            for x in kernel.operands
            if x.format in _MULTIPLIED_AS
        }
        self._request = request
        self._settings = replace(settings, multiplies_bytes=self.accumulator.is_integer)
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()
        self._descriptors: dict[str, tuple[Matrix, list[int]]] = {}

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, text: str, hint: str = "value") -> str:
        name = f"{hint}{next(self._numbers)}"
        self.line(f"{name} = {text}")
        return name

    @contextlib.contextmanager
    def _nested(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def loop(self, *bounds: str | int) -> Iterator[str]:
        name = f"step{next(self._numbers)}"
        with self._nested(f"for {name} in {self._RANGE}({', '.join(map(str, bounds))})"):
            yield name

    def when(self, condition: str) -> contextlib.AbstractContextManager[None]:
        return self._nested(f"if {condition}")

    def arange(self, count: int, shaping: str = "") -> str:
        """A vector of the numbers below `count`, which is to take the subscript `shaping`."""
        return f"tl.arange(0, {count})"

    def broadcast(self, addresses: str, shape: Sequence[int]) -> str:
        return f"tl.broadcast_to({addresses}, {tuple(shape)})"

    def effect(self, assembly: str, *addresses: str) -> None:
        """PTX without a result. Triton wants one all the same, and a comment takes it."""
        constraints, listed = ",".join(["=r", *"l" * len(addresses)]), ", ".join(addresses)
        self.line(
            f'tl.inline_asm_elementwise("{assembly} // $0", "{constraints}", [{listed}], '
            "tl.int32, False, 1)"
        )

    def descriptor(self, matrix: Matrix, box: list[int]) -> str:
        """An argument through which the copy engine loads tiles of the shape `box`."""
        name = f"matrix{len(self._descriptors)}"
        self._descriptors[name] = matrix, box
        return name

    def take_over(self) -> None:
        """Fetches weights, waits for the kernel before this one, and lets the next one start."""
        if not self._request.target.overlaps_kernels:
            return
        threads = self._settings.warps * WARP
        for buffer, lines in self._request.lines_to_fetch:
            with self.loop(BLOCK, -(-lines // threads), BLOCKS) as piece:
                line = f"tl.minimum({piece} * {threads} + {self.arange(threads)}, {lines - 1})"
                address = f"{buffer.name}.to(tl.int64) + {line} * {LINE_BYTES}"
                self.effect("prefetch.global.L2 [$1];", address)
        self._wait_if("follows == 0")
        self.effect("griddepcontrol.launch_dependents;")

    def _wait_if(self, condition: str) -> None:
        with self.when(condition):
            self.effect("griddepcontrol.wait;")

    def built(self, blocks: Size, scratch: Size = 0) -> Built:
        if self._request.target.overlaps_kernels:
            # A kernel that follows must not end before the one that it runs beside.
            self._wait_if(f"{BLOCK} == 0")
        kind = self._request.template.kernel.kind
        source = named_source("triton", kind, self._text(), self._settings)
        matrices = tuple(matrix for matrix, _ in self._descriptors.values())
        return Built(source, blocks, scratch=scratch, matrices=matrices)

    def _element_name(self, buffer: Tensor) -> str:
        return self.retyped.get(buffer) or _signature_name(stored(buffer.dtype))

    def _text(self) -> str:
        """A module with the function, its signature, and the arguments that are aligned."""
        signature = self._signature()
        names = [SCRATCH, *(buffer.name for buffer in self._request.aligned_buffers)]
        aligned = [position for position, name in enumerate(signature) if name in names]
        described = f"SIGNATURE = {signature}\nALIGNED = {aligned}\n"
        return "\n".join([self._PREAMBLE, described, *self._definitions(), ""])

    def _definitions(self) -> list[str]:
        header = f"def {PLACEHOLDER}({', '.join(self._signature())}):"
        return [self._DECORATOR, header, *self._lines]

    def _signature(self) -> dict[str, str]:
        template = self._request.template
        signature = {x.name: f"*{self._element_name(x)}" for x in template.buffers}
        signature |= {size.name: "i64" for size in template.sizes}
        signature |= {SCRATCH: f"*{_signature_name(self.accumulator)}", "follows": "i64"}
        for name, (matrix, box) in self._descriptors.items():
            signature[name] = f"tensordesc<{self._descriptor_type(matrix, box)}>"
        return signature

    def _descriptor_type(self, matrix: Matrix, box: list[int]) -> str:
        return f"{self._element_name(matrix.buffer)}{box}"
