"""Which products with few rows stream their matrix, and up to how many rows."""

from __future__ import annotations

from lockstep.compiler.ir import sizes
from lockstep.compiler.ir.expressions import Load
from lockstep.compiler.schedule.block_formats import BlockFormat
from lockstep.compiler.schedule.formats import FLOAT16, Format, Operand
from lockstep.compiler.schedule.kernels import ContractionKernel, MatVecKernel, has_many_rows
from lockstep.compiler.schedule.operands import Drafts
from lockstep.dtypes import DType
from lockstep.program.abi import VECTOR_BYTES
from lockstep.program.target import Target

# An `mma` instruction takes so many rows at once, and so many threads share a column's depth.
MMA_ROWS, MMA_THREADS_IN_A_COLUMN = 8, 4
# Each pass decodes the weights anew. For more passes, unpacking them once takes less time.
_MOST_FMA_PASSES, _MOST_MMA_PASSES = 8, 3
_SHORTEST_DEPTH, _FEWEST_WEIGHTS = 128, 1 << 18
# A generic kernel has 48 KiB of shared memory.
_MOST_STAGED_BYTES = 46 << 10


def run_of(format: Format) -> int:
    """The weights of one column that a thread loads at once. They lie in one block."""
    if isinstance(format, BlockFormat):
        return min(format.block, 8 * VECTOR_BYTES // format.bits)
    return VECTOR_BYTES // format.planes[0].itemsize


def _decodes_to_halves(format: Format) -> bool:
    if not isinstance(format, BlockFormat) or format.codebook is not None or format.has_offsets:
        return False
    return all(plane is DType.FLOAT16 for plane in format.planes[1:])


def _fills_instructions(kernel: ContractionKernel, format: Format) -> bool:
    return sizes.modulo(kernel.depth.extent, MMA_THREADS_IN_A_COLUMN * run_of(format)) == 0


def suits_mma(kernel: ContractionKernel, streamed: Operand, target: Target) -> bool:
    """Whether the rows are float16, and the weights are codes that decode to float16."""
    fits = _decodes_to_halves(streamed.format) and _fills_instructions(kernel, streamed.format)
    return fits and kernel.left.format is FLOAT16 and target.has("mma")


def suits_tiles(kernel: ContractionKernel, streamed: Operand, target: Target) -> bool:
    """Likewise for any number of rows, in Triton's tiles."""
    are_halves = _decodes_to_halves(streamed.format) and kernel.left.format is FLOAT16
    return are_halves and target.has("tensor cores")


def stages_a_row(kernel: MatVecKernel, target: Target) -> bool:
    """Whether a single row of float16 meets one constant matrix on tensor cores."""
    format, depth = kernel.streamed.format, kernel.depth.extent
    if any(x.tensor.data is None or x.computed for x in kernel.streamed.planes):
        return False
    if kernel.batch or not isinstance(kernel.column.extent, int) or not isinstance(depth, int):
        return False
    fits = _decodes_to_halves(format) or (format is FLOAT16 and _fills_instructions(kernel, format))
    is_short = depth // run_of(format) * staged_run_bytes(format) <= _MOST_STAGED_BYTES
    return fits and is_short and kernel.left.format is FLOAT16 and target.has("mma")


def staged_run_bytes(format: Format) -> int:
    """An odd number of vectors for the activations of a run avoids bank conflicts."""
    return (run_of(format) * DType.FLOAT16.itemsize // VECTOR_BYTES | 1) * VECTOR_BYTES


def few_rows(kernel: ContractionKernel, streamed: Operand, target: Target) -> int:
    """For block-quantized weights."""
    return MMA_ROWS * _MOST_MMA_PASSES if suits_mma(kernel, streamed, target) else _MOST_FMA_PASSES


def _is_worth_streaming(kernel: ContractionKernel) -> bool:
    depth, is_float = kernel.depth.extent, kernel.product.accumulator is DType.FLOAT32
    if not isinstance(depth, int) or depth < _SHORTEST_DEPTH or depth % VECTOR_BYTES:
        return False
    is_large = sizes.high(kernel.column.extent) * depth >= _FEWEST_WEIGHTS
    return is_float and is_large and kernel.name == "matmul" and has_many_rows(kernel, 1) != 1


def always_streams(kernel: ContractionKernel) -> bool:
    return _is_worth_streaming(kernel) and has_many_rows(kernel, 1) == 0


def with_matvec(kernel: ContractionKernel, drafts: Drafts) -> ContractionKernel:
    """For one row, and a large matrix of floats whose depth is contiguous."""
    right = kernel.right.loads[0]
    if not (_is_worth_streaming(kernel) and isinstance(right, Load)):
        return kernel
    if kernel.batch and right.tensor.data is None:
        return kernel
    is_contiguous = sizes.stride_along(drafts.layouts.offset(right), kernel.depth) == 1
    if not (is_contiguous and drafts.ledger.allow("matvec", kernel.origins)):
        return kernel
    return MatVecKernel(**vars(kernel), streamed=kernel.right, few_rows=1)
