"""`quantize`: calibrates a float32 model on feeds, and writes it as standard quantized ONNX."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep.api.provider_options import require_known
from lockstep.compiler.frontend.load import load_model
from lockstep.errors import InvalidArgument
from lockstep.models.runner import Runner
from lockstep.quantization.codes import OPSETS
from lockstep.quantization.layers import find_layers, is_quantized
from lockstep.quantization.preparing import prepare
from lockstep.store.source import Source
from lockstep.tools.bench.timing import Timing, time_interleaved
from lockstep.tools.destinations import writable
from lockstep.tools.engines import Engine
from lockstep.tools.hub import locate_model
from lockstep.tools.inputs.images import ImageSettings
from lockstep.tools.quantize.accuracy import Judge
from lockstep.tools.quantize.calibration import calibrate
from lockstep.tools.quantize.feeds import Inputs, Sample, Steps, feed_paths, gather_samples
from lockstep.tools.quantize.search import Search

__all__ = ["Quantization", "WideLayer", "quantize_model"]

# Ranking runs the model on each of these once for each layer.
_MOST_RANKING_FEEDS = 8


@dataclass(frozen=True)
class WideLayer:
    """A layer that stays float32. `cost` is the error if it alone is quantized, where measured."""

    node: str
    reason: str
    cost: float | None = None


@dataclass(frozen=True)
class Quantization:
    """The report of `quantize`. `errors` are on the held-out feeds, `timings` on the first."""

    output: str
    to: str
    size: int
    original_size: int
    calibration_feeds: int
    held_out_feeds: int
    quantized_layers: int
    kept_wide: list[WideLayer]
    errors: dict[str, float]
    timings: dict[str, Timing]


def quantize_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    inputs: Inputs,
    *,
    to: str = "int8",
    max_error: float | None = None,
    only: Collection[str] = (),
    images: ImageSettings | None = None,
    device: str = "cpu",
    threads: int = 0,
    seconds: float = 1.0,
    progress: Steps | None = None,
) -> Quantization:
    """Quantizes a model `to` int8, fp8 or int4, on `inputs`: a folder of feeds, or the feeds.

    With `max_error`, the costliest layers stay wide until no output, or none of `only`, is further
    off than that. Both models are timed for so many `seconds`, unless that is 0.
    """
    require_known("quantized type", to := str(to), OPSETS)
    if max_error is not None and not max_error > 0:
        raise InvalidArgument(f"The largest error must be above 0, not {max_error}.")
    engine, steps = Engine(str(device), threads=threads), progress or (lambda *_: None)
    source = Source(path := locate_model(os.fspath(model)))
    loaded = load_model(source)
    if is_quantized(loaded):
        raise InvalidArgument(f"{source.subject} is quantized already. Give its float32 original.")
    for name in only:
        require_known("output of the model", name, [port.name for port in loaded.body.outputs])
    feeds = feed_paths(Path(inputs)) if isinstance(inputs, str | os.PathLike) else []
    target = writable(Path(output), path, feeds)
    graph = prepare(loaded, OPSETS[to])
    data = None
    if graph.is_large or (source.data_locations and not source.engine):
        if target.parent != Path(output).parent.resolve():
            raise InvalidArgument(
                f"The output {os.fspath(output)!r} is a link into another folder, so its external "
                f"data would not be found. Give {str(target)!r} or another path."
            )
        writable(data := target.with_name(f"{target.name}.data"), path, feeds)
    layers, obstacles = find_layers(graph, to)
    samples = gather_samples(loaded.signature, inputs, images, steps)

    steps("Running in float32", 0, 1)
    original = engine.open(source)
    held_out = Judge(original, samples.held_out, only)
    ranges = calibrate(graph, layers, to, samples.calibrating, engine, steps)
    silent = [layer for layer in layers if layer.input not in ranges and to != "int4"]
    if not (layers := [layer for layer in layers if layer not in silent]):
        raise InvalidArgument("Every layer's input is 0 or empty in these feeds. Give real inputs.")
    wide = [WideLayer(*item) for item in obstacles.items()]
    wide += [WideLayer(layer.label, "its input was always 0") for layer in silent]

    steps("Quantizing", 0, 1)
    search = Search(graph, layers, to, ranges, engine, held_out, steps)
    count, chosen = 0, search.candidate()
    if max_error is not None and not chosen.error <= max_error:
        costs = search.costs(Judge(original, _spread(samples.calibrating), only))
        count, chosen = search.within(max_error, ranked := list(costs))
        wide[:0] = [WideLayer(x.label, "it costs accuracy", costs[x]) for x in ranked[:count]]
    steps("Writing", 0, 1)
    chosen.graph.save(target, data)
    steps("Timing", 0, 1)
    return Quantization(
        output=os.fspath(output),
        to=to,
        size=sum(x.stat().st_size for x in (target, data) if x),
        original_size=source.size + sum(x.size for x in loaded.reader.data.values()),
        calibration_feeds=len(samples.calibrating),
        held_out_feeds=len(samples.held_out),
        quantized_layers=len(layers) - count,
        kept_wide=wide,
        errors=chosen.errors,
        timings=_timings({"float32": original, to: chosen.runner}, samples.held_out[0], seconds),
    )


def _spread(samples: Sequence[Sample]) -> Sequence[Sample]:
    return samples[:: -(-len(samples) // _MOST_RANKING_FEEDS)]


def _timings(runners: dict[str, Runner], sample: Sample, seconds: float) -> dict[str, Timing]:
    feed = sample.read()
    calls = {name: functools.partial(runner.run, feed) for name, runner in runners.items()}
    return time_interleaved(calls, seconds) if seconds else {}
