"""The arguments and options that several commands share."""

import enum
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from lockstep.errors import InvalidArgument
from lockstep.tools.inputs.images import ImageSettings, parse_image_settings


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


def _image_settings(text: str) -> ImageSettings:
    try:
        return parse_image_settings(text)
    except InvalidArgument as error:
        raise BadParameter(str(error)) from None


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
    Path | None,
    Option(metavar="PATH", help="An .npz, .npy or JSON file, ONNX test data, or images."),
]
Images = Annotated[
    ImageSettings | None,
    Option(
        metavar="KEY=VALUE,...",
        parser=_image_settings,
        help="How images become tensors, as in layout=nchw,colors=rgb,scale=1/255,resize=224x224.",
    ),
]
Shapes = Annotated[
    str | None,
    Option(metavar="NAME:1x3x224x224,...", help="The shapes of inputs to fill with seeded data."),
]
Threads = Annotated[int, Option(min=0, max=4096, help="CPU threads. 0 is one for each core.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]

# Those of `batch` and `serve`.
CompiledOn = Annotated[
    Device | None, Option(metavar="cpu|cuda", help="By default cpu, or an engine's own.")
]
Address = Annotated[str | None, Option(metavar="HOST:PORT", help="A Ray cluster to use, or auto.")]
Only = Annotated[
    list[str] | None, Option(metavar="OUTPUT", help="Give this output alone. May be repeated.")
]
BatchSize = Annotated[int, Option(min=1, help="The most rows that are merged into one run.")]
Workers = Annotated[int, Option(min=0, help="Runs at the same time. 0 chooses by the hardware.")]
WorkerThreads = Annotated[
    int, Option(min=0, max=4096, help="CPU threads of each worker. 0 chooses by the hardware.")
]
