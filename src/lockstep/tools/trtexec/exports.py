"""Outputs, times, profiles and layers, as the records of trtexec's JSON files and as its lines."""

from __future__ import annotations

import itertools
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument
from lockstep.models.runner import Runner
from lockstep.program.placement import Placement
from lockstep.program.shapes import spell_shape
from lockstep.tools.bench.kernel_times import observed_run
from lockstep.tools.trtexec.measuring import Iteration

Record = dict[str, Any]


def write_json(path: Path, content: object) -> None:
    """Writes JSON with infinity as 1e999, which parsers read as that."""
    try:
        with path.open("w", encoding="ascii") as file:
            for piece in json.JSONEncoder().iterencode(content):
                is_infinite = piece.endswith("Infinity")
                file.write(piece.replace("Infinity", "1e999") if is_infinite else piece)
            file.write("\n")
    except OSError as error:
        raise InvalidArgument(f"Cannot write {str(path)!r}: {error.strerror}.") from None


def _elements(array: Array) -> list[Any]:
    dtype = DType.of(array.dtype)
    if dtype is DType.STRING:
        return list(map(str, array.flat))
    return list(
        array.astype("uint8" if dtype is DType.BOOL else dtype.computed.numpy).ravel().tolist()
    )


def output_records(outputs: Mapping[str, Array]) -> list[Record]:
    """The outputs as trtexec exports them. JSON has no NaN, which becomes null."""
    return [
        {
            "name": name,
            "dimensions": spell_shape(array.shape),
            "values": [
                None if isinstance(x, float) and math.isnan(x) else x for x in _elements(array)
            ],
        }
        for name, array in outputs.items()
    ]


def output_lines(outputs: Mapping[str, Array]) -> Iterator[str]:
    yield "Output Tensors:"
    for name, array in outputs.items():
        yield f"{name}: ({spell_shape(array.shape)})"
        yield " ".join(f"{x:g}" if isinstance(x, float) else str(x) for x in _elements(array))


def time_record(run: Iteration) -> Record:
    start, uploaded, computed, end = itertools.accumulate(
        [run.start, run.h2d, run.compute, run.d2h]
    )
    return {
        "startEnqMs": run.enqueue_start,
        "endEnqMs": run.enqueue_start + run.enqueue,
        "startH2dMs": start,
        "endH2dMs": uploaded,
        "startComputeMs": uploaded,
        "endComputeMs": computed,
        "startD2hMs": computed,
        "endD2hMs": end,
        "h2dMs": run.h2d,
        "computeMs": run.compute,
        "d2hMs": run.d2h,
        "latencyMs": run.latency,
    }


def _layer_name(layer: Placement) -> str:
    return " + ".join(layer.nodes) or layer.kind


def profile_records(runner: Runner, feed: Mapping[str, Array], runs: int) -> list[Record]:
    """The count of runs, and then each layer. One in a loop counts with all its iterations."""
    times: dict[Placement, list[float]] = defaultdict(lambda: [0.0] * runs)
    for run in range(runs):
        for layer, spent in observed_run(runner, feed).items():
            times[layer][run] = spent.nanoseconds / 1e6
    total = sum(map(sum, times.values()))
    layers = [
        {
            "name": _layer_name(layer),
            "timeMs": sum(own),
            "averageMs": sum(own) / runs,
            "medianMs": statistics.median(own),
            "percentage": 100 * sum(own) / total if total else 0.0,
        }
        for layer, own in times.items()
    ]
    return [{"count": runs}, *layers]


def profile_lines(records: Sequence[Record]) -> Iterator[str]:
    head, *layers = records
    fields = ("timeMs", "averageMs", "medianMs", "percentage")
    total = {"name": "Total"} | {name: sum(x[name] for x in layers) for name in fields}
    yield f"=== Profile ({head['count']} iterations ) ==="
    yield f"{'Time(ms)':>11}{'Avg.(ms)':>13}{'Median(ms)':>13}{'Time(%)':>10}   Layer"
    for x in (*layers, total):
        yield (
            f"{x['timeMs']:11.2f}{x['averageMs']:13.4f}{x['medianMs']:13.4f}"
            f"{x['percentage']:10.1f}   {x['name']}"
        )


def layer_record(layer: Placement) -> Record:
    return {
        "Name": _layer_name(layer),
        "LayerType": layer.kind,
        "Device": layer.device,
        "Nodes": layer.nodes,
        "Functions": layer.functions,
    }
