"""The command `quantize`."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lockstep.cli import options
from lockstep.cli.operators import OperatorFile
from lockstep.cli.terminal import print_json, print_table, say, step_progress

if TYPE_CHECKING:
    from lockstep.tools.quantize import Quantization

# Past this, a result without `--max-error` comes with the advice to use that.
_LARGE_ERROR = 0.1


class Narrow(enum.StrEnum):
    INT8 = "int8"
    FP8 = "fp8"
    INT4 = "int4"


def quantize(
    model: options.Model,
    inputs: Annotated[
        Path, Option(metavar="FOLDER", help="Real inputs, each feed in a file of its own.")
    ],
    output: Annotated[Path, Option(metavar="FILE", help="The .onnx file to write.")],
    to: Annotated[Narrow, Option(help="int4 is for weights alone.")] = Narrow.INT8,
    max_error: Annotated[
        float | None,
        Option(metavar="E", help="Keep layers in float32 until the relative error is at most E."),
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="OUTPUT", help="Judge this output alone. May be repeated.")
    ] = None,
    images: options.Images = None,
    on: options.On = None,
    threads: options.Threads = 0,
    seconds: Annotated[float, Option(min=0, help="How long to time each model.")] = 1.0,
    operators: OperatorFile = None,
    as_json: options.Json = False,
) -> None:
    """Calibrate a model on feeds, and write it as quantized ONNX."""
    from lockstep.tools.quantize import quantize_model

    with step_progress() as progress:
        result = quantize_model(
            model,
            output,
            inputs,
            to=to,
            max_error=max_error,
            only=only or (),
            images=images,
            device=on or "cpu",
            threads=threads,
            seconds=seconds,
            progress=progress,
        )
    if as_json:
        print_json({"device": on or "cpu"}, result)
        return
    _print_result(result, on or "cpu")
    if max_error is None and max(result.errors.values(), default=0) > _LARGE_ERROR:
        say("", "That error is large. --max-error E keeps the layers that cause it in float32.")


def _print_result(result: "Quantization", device: str) -> None:
    layers = result.quantized_layers + len(result.kept_wide)
    size, original_size = (f"{x / 1e6:.1f} MB" for x in (result.size, result.original_size))
    say(
        f"Wrote {result.output}: {size}, from {original_size}.",
        f"{result.quantized_layers} of {layers} layer(s) are {result.to}, calibrated on "
        f"{result.calibration_feeds} feeds.",
        "",
    )
    if result.kept_wide:
        rows = [
            [x.node, "-" if x.cost is None else f"{x.cost:.1e}", x.reason] for x in result.kept_wide
        ]
        print_table(["kept in float32", "error if it alone is quantized", "reason"], rows)
        say("")
    header = ["output", f"error on {result.held_out_feeds} held-out feed(s)"]
    print_table(header, [[name, f"{error:.1e}"] for name, error in result.errors.items()])
    if result.timings:
        wide, narrow = (result.timings[name].median_ms for name in ("float32", result.to))
        say(
            "",
            f"On {device}, a run takes {narrow:.3f} ms, and {wide:.3f} ms in float32: "
            f"{wide / narrow:.2f} times the speed.",
        )
