"""Turns an image into a tensor, by settings that the user states, since no file records them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from lockstep.dtypes import Array
from lockstep.errors import InvalidArgument

_EXAMPLE = "--images layout=nchw,colors=rgb,scale=1/255,resize=224x224"
NEEDS_SETTINGS = f"It is an image. Say how it becomes a tensor, as in {_EXAMPLE}."
_REQUIRED = ("layout", "colors", "scale", "resize")
_LAYOUTS = ("nchw", "nhwc", "chw", "hwc", "nhw", "hw")
_MODES = {"rgb": "RGB", "bgr": "RGB", "gray": "L", "rgba": "RGBA"}
_FILTERS = ("bilinear", "bicubic", "nearest", "lanczos")
_MOST_PIXELS = 1 << 27


@dataclass(frozen=True)
class ImageSettings:
    """How an image becomes a tensor.

    A pixel from 0 to 255 becomes `(pixel * scale - mean) / std`, in the order of `colors`. `resize`
    is a height and a width, the length of the shorter side alone, or empty. `crop` is a height and
    a width, which are then cut from the middle.
    """

    layout: str
    colors: str
    scale: float
    resize: tuple[int, ...]
    crop: tuple[int, ...] = ()
    filter: str = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


def parse_image_settings(text: str) -> ImageSettings:
    given: dict[str, Any] = {}
    for entry in text.lower().split(","):
        key, _, value = (part.strip() for part in entry.partition("="))
        if key not in _PARSERS or key in given:
            raise InvalidArgument(
                f"--images cannot take {entry!r}. Give each of {', '.join(_PARSERS)} at most once, "
                "as KEY=VALUE, with colons between the values for the channels."
            )
        parse, advice = _PARSERS[key]
        try:
            given[key] = parse(value)
        except (ValueError, ZeroDivisionError):
            raise InvalidArgument(f"--images has {entry!r}, but {key} is {advice}.") from None
    if missing := [key for key in _REQUIRED if key not in given]:
        raise InvalidArgument(
            f"--images lacks {' and '.join(missing)}, which a model does not record: {_EXAMPLE}."
        )
    settings = ImageSettings(**given)
    channels = len(_MODES[settings.colors])
    if {len(settings.mean), len(settings.std)} - {1, channels} or 0 in settings.std:
        raise InvalidArgument(
            f"In --images, mean and std need one value or {channels}, and no std may be 0."
        )
    if "c" not in settings.layout and channels > 1:
        raise InvalidArgument(f"In --images, layout={settings.layout} needs colors=gray.")
    return settings


def _number(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    if not math.isfinite(number := float(numerator) / float(denominator if slash else 1)):
        raise ValueError
    return number


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(_number, text.split(":")))


def _extents(pattern: str, text: str) -> tuple[int, ...]:
    if not re.fullmatch(pattern.replace("N", r"[1-9]\d{0,4}"), text):
        raise ValueError
    return tuple(map(int, re.findall(r"\d+", text)))


def _choice(*choices: str) -> tuple[Any, str]:
    return lambda text: choices[choices.index(text)], f"one of {', '.join(choices)}"


_FOR_CHANNELS = _numbers, "a number, or one for each channel such as 0.5:0.4:0.4"
_PARSERS: dict[str, tuple[Any, str]] = {
    "layout": _choice(*_LAYOUTS),
    "colors": _choice(*_MODES),
    "scale": (_number, "a factor such as 1 or 1/255"),
    "resize": (lambda x: _extents("none|N|NxN", x), "none, HEIGHTxWIDTH or the shorter side"),
    "crop": (lambda x: _extents("NxN", x), "HEIGHTxWIDTH"),
    "filter": _choice(*_FILTERS),
    "mean": _FOR_CHANNELS,
    "std": _FOR_CHANNELS,
}


def read_image(file: IO[bytes], settings: ImageSettings | None) -> Array:
    """An image as a tensor, with a batch of one if the layout has that axis."""
    if settings is None:
        raise InvalidArgument(NEEDS_SETTINGS)
    try:
        from PIL import Image
    except ImportError:
        raise InvalidArgument("Images need Pillow. Install the extra [image].") from None
    try:
        image = _upright(Image.open(file), _MODES[settings.colors])
    except InvalidArgument:
        raise
    except Exception as error:  # A damaged file makes the decoders raise anything.
        raise InvalidArgument(f"It is not an image that can be read: {error}.") from None
    if settings.resize:
        size = _resized(image.size, settings.resize)
        image = image.resize(size, Image.Resampling[settings.filter.upper()])
    pixels = _cropped(np.atleast_3d(np.asarray(image)), settings.crop)
    pixels = pixels[..., ::-1] if settings.colors == "bgr" else pixels
    values = (pixels * settings.scale - settings.mean) / settings.std
    return np.ascontiguousarray(np.einsum(f"nhwc->{settings.layout}", values[None]))


def _upright(image: Any, mode: str) -> Any:
    """The image upright and in `mode`. Refuses what that conversion would silently lose."""
    from PIL import ImageOps

    # The further frames of a camera's JPEG are previews.
    if image.format != "MPO" and (frames := getattr(image, "n_frames", 1)) > 1:
        raise InvalidArgument(f"It has {frames} frames. Save each as an image of its own.")
    if image.mode.startswith(("I", "F")):
        raise InvalidArgument("It has more than 8 bits in a channel. Save it as an .npy file.")
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if mode != "RGBA" and image.getextrema()[3][0] < 255:
            raise InvalidArgument(
                "It has transparent pixels. Put it on a background, or give colors=rgba."
            )
    return image.convert(mode)


def _resized(size: tuple[int, int], wanted: tuple[int, ...]) -> tuple[int, ...]:
    """The new size, with the width first, as in Pillow."""
    new = wanted[::-1] if len(wanted) == 2 else tuple(x * wanted[0] // min(size) for x in size)
    if math.prod(new) > _MOST_PIXELS:
        raise InvalidArgument(f"Resized, it would have {new[1]}x{new[0]} pixels: too many.")
    return new


def _cropped(pixels: Array, crop: tuple[int, ...]) -> Array:
    if not crop:
        return pixels
    (height, width, _), (rows, columns) = pixels.shape, crop
    if rows > height or columns > width:
        raise InvalidArgument(f"Its {height}x{width} pixels are too few for crop={rows}x{columns}.")
    top, left = round((height - rows) / 2), round((width - columns) / 2)
    return pixels[top : top + rows, left : left + columns]
