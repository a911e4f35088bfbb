"""The arguments and options that several commands share."""

import enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Device(enum.StrEnum):
    CPU = "cpu"
    CUDA = "cuda"
    REFERENCE = "reference"


class Mode(enum.StrEnum):
    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"


class Peer(enum.StrEnum):
    ONNXRUNTIME = "onnxruntime"


Model = Annotated[
    str, Argument(metavar="MODEL", help="An .onnx file, an engine, or hf://owner/repo/file.onnx.")
]
On = Annotated[
    Device | None, Option(help="The device, by default cpu. reference is the NumPy interpreter.")
]
_PRECISIONS = "tf32 and fp16 are for the GPU alone."
Precision = Annotated[Mode, Option(help=_PRECISIONS)]
OwnPrecision = Annotated[
    Mode | None, Option(help=f"By default fp32, or an engine's own. {_PRECISIONS}")
]
Inputs = Annotated[
    Path | None, Option(metavar="FEED.npz", help="Arrays named like the model's inputs.")
]
Shapes = Annotated[
    str | None,
    Option(metavar="NAME:1x3x224x224,...", help="The shapes of inputs to fill with seeded data."),
]
Threads = Annotated[int, Option(min=0, max=4096, help="CPU threads. 0 is one for each core.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
