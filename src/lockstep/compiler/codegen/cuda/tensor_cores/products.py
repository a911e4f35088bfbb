"""The emitters of products on tensor cores: how two tiles are multiplied."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lockstep.compiler.codegen.cuda.tensor_cores.writer import Writer, instruction, type_name
from lockstep.compiler.ir import sizes
from lockstep.compiler.schedule.formats import (
    FLOAT32,
    HALF_TF32_PLACE,
    TF32,
    TF32_BITS,
    Format,
)
from lockstep.compiler.schedule.kernels import ContractionKernel, volume
from lockstep.compiler.schedule.products import Product

# From here on, rounding to TF32 could overflow.
_HUGE = 2.0**127
_LEAST_FLOAT16, _BEYOND_ANY_REST = 2.0**-24, 2.0**64
# Each block of a long sum drains the pipeline, and their total takes registers. So blocks are as
# long as the operands' precision allows, and a sum of a few is taken whole.
_BLOCK_TERMS, _BLOCK_TERMS_OF_ROUNDED_OPERANDS, _MOST_MERGED_BLOCKS = 1024, 4096, 8


def terms_of_a_block(kernel: ContractionKernel) -> int | None:
    """Those that a long sum of floats adds up apart, or None for a sum that is taken whole."""
    product = kernel.product
    block = _BLOCK_TERMS if product.precision is None else _BLOCK_TERMS_OF_ROUNDED_OPERANDS
    is_short = sizes.high(volume((*kernel.taps, kernel.depth))) <= _MOST_MERGED_BLOCKS * block
    return None if is_short or product.accumulator.is_integer else block


def reads_as_stored(kernel: ContractionKernel) -> bool:
    """Whether the operands need no conversion, besides the split of a float32 on the left."""
    product = kernel.product
    pairs = (kernel.left.format, product.left), (kernel.right.format, product.right)
    return product.right is not FLOAT32 and all(stored is taken for stored, taken in pairs)


def converted(writer: Writer, product: Product, tile: str, stored: Format = FLOAT32) -> str:
    """A tile that was loaded in the `stored` format, in the type that the product multiplies."""
    if product.left.itemsize == 1:
        return tile
    tile = f"{tile}.to({type_name(product.left.planes[0])})"
    if product.left is TF32 and stored is not TF32:
        # The tensor cores would cut the low bits off, which biases every product towards zero.
        tile = instruction("cvt.rna.tf32.f32").format(tile)
    return writer.let(tile, "operand")


def dot(
    writer: Writer, product: Product, left: str, right: Sequence[str], addend: str | None
) -> str:
    """`right` has a tile for each plane."""
    return EMITTERS[product.instruction](writer, left, *right, addend)


def wait_for(writer: Writer, product: Product, sums: str) -> None:
    """Ends a step's `wgmma` within the step, as Triton does for sums that something reads.

    Before CUDA 13.3, the assembler lets the next step overwrite a left operand in registers that
    a running product has yet to read. Only a busy multiprocessor then gives wrong sums.
    """
    if not (product.has_partial_sums or product.has_rough_sums):
        writer.line(f"{sums} = {instruction('mov.b32', product.accumulator).format(sums)}")


def accurate_dot(writer: Writer, product: Product, left: str, right: str, addend: str) -> str:
    """`left` is float32 from 0 to 1. It keeps its accuracy as two float16 halves."""
    # Infinities must come from the high half alone, so that is zero only where `left` is.
    lifted = f"tl.where({left} > 0, tl.maximum({left}, {_LEAST_FLOAT16}), {left})"
    high = converted(writer, product, lifted)
    low = converted(writer, product, f"({left} - {high})")
    rest = writer.let(dot(writer, product, low, [right], None), "rest")
    # These drop NaN too, and take fewer instructions than a test does.
    finite_rest = f"tl.minimum(tl.maximum({rest}, {-_BEYOND_ANY_REST}), {_BEYOND_ANY_REST})"
    return dot(writer, product, high, [right], f"{addend} + {finite_rest}")


def _dot(writer: Writer, left: str, right: str, addend: str | None = None, mode: str = "") -> str:
    precision = f', input_precision="{mode}"' if mode else ""
    return f"tl.dot({left}, {right}, {addend}{precision})"


def _high_half(writer: Writer, tile: str) -> str:
    """The nearest TF32 numbers, which are finite wherever the float32 ones are."""
    bits = writer.let(f"{tile}.to(tl.int32, bitcast=True)", "bits")
    rounded = f"tl.where(tl.abs({tile}) < {_HUGE}, {bits} + {HALF_TF32_PLACE}, {bits})"
    return writer.let(f"({rounded} & {TF32_BITS}).to(tl.float32, bitcast=True)", "high")


def tf32_halves(writer: Writer, tile: str) -> tuple[str, str]:
    """The nearest TF32 numbers, and what they leave of the float32 ones."""
    high = _high_half(writer, tile)
    low = f'tl.where(tl.abs({tile}) == float("inf"), 0.0, {tile} - {high})'
    return high, writer.let(low, "low")


def _three_dots(writer: Writer, left: str, right: str, addend: str | None) -> str:
    """3xTF32. Triton's own `tf32x3` rounds the largest float32 numbers up to infinity."""
    let, single = writer.let, functools.partial(_dot, writer, mode="tf32")
    high, upper = _high_half(writer, left), _high_half(writer, right)
    rest = let(single(high, f"{right} - {upper}", single(f"{left} - {high}", upper)), "rest")
    # The low half of an infinity is NaN, and the high halves alone give such a product.
    step = let(single(high, upper, f"tl.where({rest} == {rest}, {rest}, 0.0)"), "products")
    return step if addend is None else f"tl.fma({step}, 1.0, {addend})"


def _dot_with_halves(writer: Writer, left: str, upper: str, lower: str, addend: str) -> str:
    """3xTF32 with a right operand that is split already."""
    let, single = writer.let, functools.partial(_dot, writer, mode="tf32")
    high, low = tf32_halves(writer, left)
    step = single(high, upper, single(low, upper, single(high, lower)))
    # Tensor cores round their sums towards zero, which would add up over a long sum. Triton would
    # move a plain addition back into them.
    return f"tl.fma({let(step, 'products')}, 1.0, {addend})"


def _dot_of_bytes(writer: Writer, left: str, right: str, addend: str) -> str:
    """Triton takes only signed bytes, so `worker.py` tells the instruction that `left` has none."""
    return f"tl.dot({left}, {right}, {addend}, out_dtype=tl.int32)"


def _promoted_dot(writer: Writer, left: str, right: str, addend: str) -> str:
    """Each step's sums leave the tensor cores, which keep only about 14 bits of them in fp8."""
    return f"tl.fma({writer.let(_dot(writer, left, right), 'products')}, 1.0, {addend})"


EMITTERS: dict[str, Callable[..., str]] = {
    "e4m3": _promoted_dot,
    "bytes": _dot_of_bytes,
    "16 bits": _dot,
    "tf32": functools.partial(_dot, mode="tf32"),
    "tf32x3": _three_dots,
    "split": _dot_with_halves,
}
