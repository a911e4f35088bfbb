"""The commands `build` and `cache`, and what `inspect` shows of an engine."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lockstep.cli import options, reports
from lockstep.cli.operators import OperatorFile
from lockstep.cli.options import Mode
from lockstep.cli.terminal import compile_progress, print_json, print_table, say
from lockstep.diagnosis.tolerances import TOLERANCES
from lockstep.program.shapes import parse_shapes
from lockstep.runtime.capacity import describe_bytes
from lockstep.tools.engines import Engine
from lockstep.tools.hub import locate_model

if TYPE_CHECKING:
    from lockstep.tools.building.records import Build


def _shapes_option(which: str) -> object:
    return Option(metavar="NAME:1x3x224x224,...", help=f"The {which} shapes of the inputs.")


def build(
    model: options.Model,
    output: Annotated[Path, Option(metavar="FILE", help="The engine to write.")],
    on: Annotated[str | None, Option(metavar="cpu|cuda", help="By default cpu.")] = None,
    precision: options.Precision = Mode.FP32,
    min_shapes: Annotated[str | None, _shapes_option("smallest")] = None,
    opt_shapes: Annotated[str | None, _shapes_option("usual")] = None,
    max_shapes: Annotated[str | None, _shapes_option("largest")] = None,
    target: Annotated[
        list[str] | None,
        Option(metavar="NAME,...", help="Hardware that need not be present: sm_80, avx2, ..."),
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="Add the fastest code found for the usual shapes.")
    ] = False,
    inputs: options.Inputs = None,
    operators: OperatorFile = None,
    as_json: options.Json = False,
) -> None:
    """Compile a model ahead of time, into one file."""
    from lockstep.tools.building import build_engine

    low, usual, high = (
        None if text is None else parse_shapes(text)
        for text in (min_shapes, opt_shapes, max_shapes)
    )
    path = locate_model(model)
    with compile_progress() as progress:
        result = build_engine(
            path,
            output,
            device=on,
            precision=precision,
            min_shapes=low,
            opt_shapes=usual,
            max_shapes=high,
            targets=[name.strip() for names in target or () for name in names.split(",")],
            tune=tune,
            inputs=inputs,
            progress=progress,
        )
    if as_json:
        print_json(result)
    else:
        _print_build(result)


def _print_build(result: "Build") -> None:
    say(
        f"Wrote {result.output}, {describe_bytes(result.size)}, in {result.seconds:.1f} s: "
        f"{result.variants} variant(s) for {', '.join(result.targets)} in {result.precision}."
    )
    for tuning in result.tunings:
        if not tuning.median_ms:
            say("", f"{tuning.target} is not present, so nothing was timed. Took: {tuning.chosen}.")
            continue
        rows = [
            [name, f"{ms:.3f}", "chosen" * (name == tuning.chosen)]
            for name, ms in tuning.median_ms.items()
        ]
        say("")
        print_table([f"candidate for {tuning.target}", "median ms", ""], rows)
    if result.errors or result.kept_wide:
        say("", f"Kept in fp32: {'; '.join(result.kept_wide) or 'no node needs it'}")
    elif result.precision == "fp16":
        say("", "Nothing was checked for overflow. Give --inputs for that.")
    if result.errors:
        how = "simulated" if result.are_errors_simulated else "measured"
        rows = [
            [name, f"{error:.1e}", "" if error <= TOLERANCES["fp16"] else "large: consider tf32"]
            for name, error in result.errors.items()
        ]
        print_table(["output", f"relative error, {how}", ""], rows)


def show_engine(path: Path, as_json: bool) -> None:
    from lockstep.tools.inspection import inspect_engine

    summary, inspection = inspect_engine(path)
    if as_json:
        setting = {"device": summary.device, "precision": summary.precision}
        print_json(setting, inspection, {"engine": summary})
        return
    say(
        f"An engine of format {summary.format}, {describe_bytes(summary.size)}, built by lockstep "
        f"{summary.lockstep} in {summary.precision}. Its checksums hold.",
        f"Shapes: {summary.shapes or 'any'}",
        *[f"Kept in fp32: {'; '.join(summary.kept_wide)}"] * bool(summary.kept_wide),
        "",
    )
    rows = [
        [x.name, str(x.variants), "yes" if x.is_tuned else "no", x.obstacle or "runs as it is"]
        for x in summary.targets
    ]
    print_table(["target", "variants", "tuned", "on this machine"], rows)
    say("")
    reports.print_inspection(Engine(summary.device, summary.precision), inspection)


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete all that lockstep put there.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show or clear the cache of compiled models."""
    from lockstep.tools.caches import clear_cache, describe_cache

    freed = clear_cache() if clear else 0
    result = describe_cache()
    if as_json:
        print_json(result, {"freed_bytes": freed})
        return
    if clear:
        say(f"Freed {describe_bytes(freed)}.")
    say(
        f"Folder: {result.folder}",
        f"Compiled variants: {result.entries}, with {describe_bytes(result.entry_bytes)} of at "
        f"most {describe_bytes(result.most_bytes)}",
    )
    if result.releases:
        size = describe_bytes(result.release_bytes)
        say(f"Releases of onnxruntime for diagnosis: {', '.join(result.releases)}, with {size}")
