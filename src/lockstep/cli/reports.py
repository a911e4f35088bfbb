"""The text form of each command's result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from lockstep.cli.terminal import print_table, say
from lockstep.dtypes import Array
from lockstep.program.shapes import spell_shape, spell_shapes
from lockstep.tools.bench.comparison import Benchmark
from lockstep.tools.bench.kernel_times import Profile
from lockstep.tools.engines import Engine
from lockstep.tools.outputs import Summary

if TYPE_CHECKING:
    from lockstep.tools.demo import Demo
    from lockstep.tools.inspection import Declaration, Inspection


def spell_feed(feed: Mapping[str, Array]) -> str:
    """A feed's shapes, as `--shapes` takes them."""
    return spell_shapes({name: x.shape for name, x in feed.items()}) or "none"


def _statistics(output: Summary) -> list[str]:
    return ["-" if x is None else f"{x:.4g}" for x in (output.minimum, output.mean, output.maximum)]


def print_run(
    engine: Engine,
    feed: Mapping[str, Array],
    outputs: Sequence[Summary],
    load_seconds: float,
    run_seconds: float,
) -> None:
    say(f"Inputs: {spell_feed(feed)}", "")
    rows = [
        [x.name, x.type, spell_shape(x.shape), *_statistics(x), str(x.not_finite)] for x in outputs
    ]
    print_table(["output", "type", "shape", "min", "mean", "max", "not finite"], rows)
    say(
        "",
        f"On {engine.device} in {engine.precision}: loaded in {load_seconds:.2f} s, "
        f"first run in {1000 * run_seconds:.1f} ms.",
    )


def print_benchmark(engine: Engine, feed: Mapping[str, Array], result: Benchmark) -> None:
    peer = f"; onnxruntime on its {result.peer_provider}" if result.peer_provider else ""
    say(f"Inputs: {spell_feed(feed)}")
    say(f"On {engine.device} in {engine.precision}, {result.threads} CPU thread(s){peer}.")
    if result.differences:
        say("")
        rows = [[x.name, f"{x.error:.1e}", f"{x.tolerance:.1e}"] for x in result.differences]
        print_table(["output", "relative error", "allowed"], rows)
    if result.verdict is not None:
        say("", result.verdict.text)
    if result.timings:
        say("")
        rows = [
            [name, *(f"{ms:.3f}" for ms in (x.median_ms, x.fastest_ms, x.slow_ms)), str(x.runs)]
            for name, x in result.timings.items()
        ]
        print_table(["engine", "median ms", "fastest ms", "90% within ms", "runs"], rows)
    if "onnxruntime" in result.timings:
        ratio = result.timings["onnxruntime"].median_ms / result.timings["lockstep"].median_ms
        say("", f"lockstep has {ratio:.2f} times the speed of onnxruntime.")


def print_profile(result: Profile) -> None:
    if result.peaks is not None:
        gflops, bandwidth = result.peaks.gflops, result.peaks.gigabytes_per_second
        say("", f"Measured peaks: {gflops:.0f} GFLOP/s, and {bandwidth:.0f} GB/s from main memory.")
    total = sum(kernel.median_ms for kernel in result.kernels)
    rows = [
        [
            f"{x.median_ms:.3f}",
            f"{x.median_ms / total:.1%}",
            f"{x.gflops:.1f}",
            "-" if x.share_of_peak is None else f"{x.share_of_peak:.0%}",
            f"{x.gigabytes_per_second:.1f}",
            x.kind if x.calls == 1 else f"{x.kind} ({x.calls} calls)",
            "; ".join(x.nodes),
        ]
        for x in result.kernels
    ]
    say("")
    print_table(["ms", "of the run", "GFLOP/s", "of the peak", "GB/s", "kind", "nodes"], rows)


def print_inspection(engine: Engine, result: Inspection) -> None:
    rows = [_port_row("optional" if x.has_default else "input", x) for x in result.inputs]
    print_table(
        ["", "name", "type", "shape"], rows + [_port_row("output", x) for x in result.outputs]
    )
    say("", f"Unsupported operators: {', '.join(result.unsupported) or 'none'}")
    if result.rows is not None and result.rows.is_proved:
        say("Rows are proved independent, so `batch` and `serve` merge them.")
    elif result.rows is not None:
        say(f"Rows are not proved independent, as {result.rows.obstacle}.")
    if result.target is not None:
        _print_steps(engine, result)
    if result.is_partial:
        say("", "This is only a part: the rest depends on the inputs. Give --shapes or --inputs.")
    for text in filter(None, (result.ir, result.schedule)):
        say("", *text.split("\n"))
    for code in result.code or ():
        comment = "#" if code.language == "triton" else ";"
        say("", f"{comment} {code.name} ({code.language})", *code.text.expandtabs().split("\n"))


def _port_row(role: str, port: Declaration) -> list[str]:
    extents = ", ".join("?" if extent is None else str(extent) for extent in port.shape or ())
    return [role, port.name, port.type, "unknown" if port.shape is None else f"[{extents}]"]


def _print_steps(engine: Engine, result: Inspection) -> None:
    on_host = sum(step.device == "host" for step in result.steps)
    say(
        f"{result.nodes} node(s) became {len(result.steps) - on_host} kernel(s) for "
        f"{result.target} in {engine.precision}, and {on_host} step(s) on the host.",
        "",
    )
    rows = [
        [str(number), x.device, x.kind, "; ".join(x.nodes)]
        for number, x in enumerate(result.steps, 1)
    ]
    header = ["step", "device", "kind", "nodes"]
    if result.code is not None:
        header.insert(3, "functions")
        for row, step in zip(rows, result.steps, strict=True):
            row.insert(3, " ".join(step.functions))
    print_table(header, rows)
    if result.declined:
        say("")
        rows = [[x.rule, x.reason, "; ".join(x.nodes)] for x in result.declined]
        print_table(["declined rewrite", "reason", "nodes"], rows)


def print_demo(result: Demo) -> None:
    say("Two convolutions, layer normalization, attention and a classifier, on two images.", "")
    rows = [
        [
            x.device,
            x.target,
            x.precision,
            f"{x.load_seconds:.2f}",
            f"{x.median_ms:.3f}",
            f"{x.error:.1e}",
            f"{x.tolerance:.0e}",
        ]
        for x in result.trials
    ]
    header = ["device", "target", "precision", "load s", "run ms", "from reference", "allowed"]
    print_table(header, rows)
    for device, reason in result.absent.items():
        say("", f"Not run on {device}. {reason}")
