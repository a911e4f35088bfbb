"""Calibration tables, which give TensorRT the largest magnitude of each value of a float model."""

from __future__ import annotations

import codecs
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lockstep.compiler.frontend.model import Model
from lockstep.errors import InvalidArgument, NoSuchFile
from lockstep.quantization.codes import OPSETS, Range
from lockstep.quantization.graph import Graph, kind_of
from lockstep.quantization.layers import find_layers
from lockstep.quantization.preparing import prepare
from lockstep.quantization.writing import quantized

# A table has a line for each value, so anything larger is some other file.
_MOST_BYTES = 64 << 20
# TensorRT stores the scale of a signed byte.
_LARGEST_CODE = 127

Entries = Iterator[tuple[str, float]]


@dataclass(frozen=True)
class TableResult:
    """A model that was quantized by a table.

    `unlisted` are the labels of the layers that stay wide, as the table lacks their inputs.
    """

    graph: Graph
    layers: int
    unlisted: list[str]

    @property
    def warning(self) -> str:
        return (
            f"The calibration table has no scale for the inputs of {len(self.unlisted)} of "
            f"{self.layers} layers, which are not quantized: {', '.join(self.unlisted)}."
        )


def quantize_by_table(model: Model, table: Path, to: str) -> TableResult:
    peaks = read_table(table)
    graph = prepare(model, OPSETS[to])
    layers, _ = find_layers(graph, to)
    # Their codes need no sign, which halves the step.
    positive = {node.output[0] for node in graph.nodes if kind_of(node) == "Relu"}
    ranges = {name: Range(0 if name in positive else -x, x) for name, x in peaks.items() if x}
    if not (listed := [layer for layer in layers if layer.input in ranges]):
        raise InvalidArgument(
            f"The calibration table {str(table)!r} has no scale for any layer's input, such as "
            f"{layers[0].input!r}, so it is another model's. Make a table for this model, or "
            "calibrate it with `lockstep quantize`."
        )
    unlisted = [layer.label for layer in layers if layer not in listed]
    return TableResult(quantized(graph, listed, to, ranges), len(layers), unlisted)


def read_table(path: Path) -> dict[str, float]:
    """Reads TensorRT's cache, or any file of onnxruntime's `write_calibration_table`."""
    subject = f"The calibration table {str(path)!r}"
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise NoSuchFile(
            f"{subject} cannot be read: {error.strerror}. Check the path, or calibrate the model "
            "with `lockstep quantize`."
        ) from None
    try:
        if len(content) > _MOST_BYTES:
            raise ValueError(f"it has more than {_MOST_BYTES >> 20} MiB")
        if not (peaks := dict(_entries(content))):
            raise ValueError("it has no entries")
        if unfit := [name for name, peak in peaks.items() if math.isnan(peak)]:
            raise ValueError(f"the entry of {unfit[0]!r} is NaN")
    except (ValueError, struct.error, RecursionError) as error:
        raise InvalidArgument(
            f"{subject} is neither TensorRT's nor onnxruntime's, or is damaged: {error}. Make it "
            "again, or calibrate the model with `lockstep quantize`."
        ) from None
    # A mask may hold infinities, and has no scale then.
    return {name: abs(peak) for name, peak in peaks.items() if math.isfinite(peak)}


def _entries(content: bytes) -> Entries:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if b"\0" in content[:4] and not is_utf16:
        return _flatbuffer_entries(content)
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig").strip()
    if text.startswith("{"):
        return _json_entries(text)
    return _line_entries([x.strip() for x in text.replace("\r", "\n").split("\n") if x.strip()])


def _line_entries(lines: list[str]) -> Entries:
    """TensorRT has a header and a scale's bits, `name: 3c010a14`. onnxruntime has `name 1.5`."""
    is_native = bool(lines) and lines[0].startswith("TRT-")
    for line in lines[is_native:]:
        try:
            name, number = line.rsplit(":" if is_native else " ", 1)
            if is_native:
                # Only a zero has fewer than eight digits, unless the file is cut off.
                (scale,) = struct.unpack(
                    ">f", bytes.fromhex(number) if int(number, 16) else bytes(4)
                )
                yield name, scale * _LARGEST_CODE
            else:
                yield name, float(number)
        except (ValueError, struct.error):
            raise ValueError(f"the line {line[:80]!r} is no name with a number") from None


def _json_entries(text: str) -> Entries:
    """`{"data": {name: {"lowest": ..., "highest": ...}}}`, or the older `{name: [low, high]}`."""
    table = json.loads(text)
    entries = table["data"] if isinstance(table.get("data"), dict) and "CLS" in table else table
    for name, entry in entries.items():
        try:
            ends = [entry["lowest"], entry["highest"]] if isinstance(entry, dict) else entry[:2]
            numbers = [x["data"] if isinstance(x, dict) else x for x in ends]
            yield name, float(np.abs(np.array(numbers, float)).max())
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"the entry of {name!r} is no range") from None


def _flatbuffer_entries(content: bytes) -> Entries:
    """The root's one field is a vector of tables, each with a name and a number as strings."""

    def number(form: str, at: int) -> int:
        if at < 0:
            raise ValueError("an offset points before its start")
        return int(struct.unpack_from(form, content, at)[0])

    def follow(at: int) -> int:
        return at + number("<I", at)

    def field(table: int, position: int) -> int:
        fields = table - number("<i", table)
        return follow(table + number("<H", fields + 4 + 2 * position))

    def string(at: int) -> str:
        return str(struct.unpack_from(f"{number('<I', at)}s", content, at + 4)[0].decode())

    vector = field(follow(0), 0)
    for position in range(number("<I", vector)):
        entry = follow(vector + 4 + 4 * position)
        yield string(field(entry, 0)), float(string(field(entry, 1)))
