"""DequantizePacked, which decodes the block formats of GGUF files."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from lockstep.compiler.frontend.tensors import element_type
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import narrow
from lockstep.compiler.ir.expressions import Expr, Tensor
from lockstep.compiler.ir.sizes import Size
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.families.gguf import codebook_formats, scalar_formats
from lockstep.compiler.ops.families.gguf.blocks import Block
from lockstep.compiler.ops.shared import views
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.compiler.ops.shared.block_weights import decoded_when_used
from lockstep.compiler.ops.shared.requirements import require_shape
from lockstep.dtypes import DType

_FORMATS = {
    f"gguf:{name}": layout
    for name, layout in (scalar_formats.FORMATS | codebook_formats.FORMATS).items()
}


@operator("DequantizePacked")
def dequantize_packed(
    b: Builder,
    payload: Tensor,
    *,
    format: str,
    shape: Sequence[int],
    output_dtype: int = DType.FLOAT32.value,
) -> Tensor:
    require_choice(b, "format", format, _FORMATS)
    layout, dtype = _FORMATS[format], element_type(output_dtype, b.label)
    if payload.dtype is not DType.UINT8:
        raise ex.TypeMismatch("its input must be uint8")
    if not shape or min(shape) < 0 or shape[-1] % layout.elements:
        raise b.invalid(f"rows of the shape {list(shape)} are not blocks of {layout.elements}")
    count = math.prod(shape) // layout.elements
    require_shape(b, payload, (count * layout.size,), "the payload")
    blocks = views.reshape(b, payload, (count, layout.size))

    def element(block: Size, position: Size) -> Expr:
        value = layout.decode(Block(b, blocks, block), position)
        return narrow.round_to(value, dtype)

    is_matrix = len(shape) == 2 and dtype.computed is DType.FLOAT32
    define = functools.partial(decoded_when_used, b) if is_matrix else b.map
    return views.reshape(b, define(dtype, (count, layout.elements), element), shape)
