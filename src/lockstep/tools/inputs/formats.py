"""Tells the format of a file by its first bytes, whatever its name."""

from __future__ import annotations

import enum
import re


class Format(enum.Enum):
    PARQUET = rb"PAR1"
    NPZ = rb"PK\x03\x04|PK\x05\x06"
    NPY = rb"\x93NUMPY"
    # PNG, JPEG, GIF, TIFF, WebP and BMP.
    IMAGE = rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0"
    # The zeros are those of UTF-16 and UTF-32.
    JSON = rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[\[{]"


HEAD_BYTES = 256
# The files of an ONNX `test_data_set` folder.
TEST_DATA_FILE = re.compile(r"(?P<role>input|output)_(?P<position>\d+)\.pb")


def format_of(head: bytes) -> Format | None:
    return next((x for x in Format if re.match(x.value, head, re.DOTALL)), None)
