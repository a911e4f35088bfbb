"""Decoding image files, for which Pillow is needed."""

from __future__ import annotations

import importlib
import io

import numpy as np

from lockstep.dtypes import Array
from lockstep.errors import UnsupportedModel
from lockstep.host.calling import host_function

# Pillow knows many more, and hands some of those to outside programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@host_function
def decode_image(encoded: Array, *, pixel_format: str) -> Array:
    """Decodes to `[height, width, channels]`, which the standard has empty for a bad file."""
    try:
        pillow = importlib.import_module("PIL.Image")
    except ImportError as error:
        message = "The operator ImageDecoder needs Pillow. Install it with `pip install pillow`."
        raise UnsupportedModel(message) from error
    is_gray = pixel_format == "Grayscale"
    try:
        with pillow.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit gray to 255, where other decoders keep the high byte.
                image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = np.atleast_3d(np.asarray(image.convert("L" if is_gray else "RGB")))
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError):
        return np.zeros((0, 0, 1 if is_gray else 3), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
