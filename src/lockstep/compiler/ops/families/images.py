"""Image files."""

from __future__ import annotations

from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.lowering.builder import Builder
from lockstep.compiler.lowering.registry import operator
from lockstep.compiler.ops.shared.attributes import require_choice
from lockstep.dtypes import DType

_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


@operator("ImageDecoder")
def image_decoder(b: Builder, encoded: Tensor, *, pixel_format: str = "RGB") -> list[Tensor]:
    require_choice(b, "pixel_format", pixel_format, _CHANNELS)
    if encoded.dtype is not DType.UINT8:
        raise ex.TypeMismatch("its input must be the bytes of a file")
    image = DType.UINT8, (None, None, _CHANNELS[pixel_format])
    return b.host("decode_image", [encoded], [image], pixel_format=pixel_format)
