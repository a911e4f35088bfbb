"""Scores a table of sound numbers a batch at a time, with no work in Python for each row."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from lockstep.batch.columns import as_samples, lengths_of, read_block, stacked_column
from lockstep.dtypes import Array, DType
from lockstep.errors import DeviceError
from lockstep.scoring.merging import Merger
from lockstep.scoring.model import Model, TensorPort
from lockstep.tools.inputs.conversion import convert

# A smaller result of a run is copied faster than Arrow handles a chunk.
_SMALLEST_CHUNK_BYTES = 64 << 10


def score_blocks(model: Model, merger: Merger, columns: dict[TensorPort, Any]) -> list[Any] | None:
    """A column for each output. None if any row fails, or needs a run or a look of its own."""
    if set(columns) != set(model.inputs) or any(x.dtype is DType.STRING for x in model.outputs):
        return None
    try:
        groups, blocks = _rows_of_equal_lengths(list(columns.values())), []
        for rows in groups:
            taken = {
                x: cells if len(groups) == 1 else cells.take(rows) for x, cells in columns.items()
            }
            if (block := _score_block(model, merger, taken)) is None:
                return None
            blocks.append(block)
        if len(blocks) == 1:
            return blocks[0]
        order = np.argsort(np.concatenate(groups))
        return [
            pa.chunked_array([chunk for part in parts for chunk in part.chunks]).take(order)
            for parts in zip(*blocks, strict=True)
        ]
    except DeviceError:
        raise
    except Exception:  # Row by row, it turns out whose error that was.
        return None


def _rows_of_equal_lengths(columns: list[Any]) -> list[Array]:
    lengths = np.stack(list(map(lengths_of, columns)))
    order = np.lexsort(lengths)
    return np.split(order, np.flatnonzero(np.diff(lengths[:, order]).any(axis=0)) + 1)


def _score_block(model: Model, merger: Merger, columns: dict[TensorPort, Any]) -> list[Any] | None:
    feed = {}
    for port, cells in columns.items():
        if not port.shape or (block := read_block(port.name, cells)) is None:
            return None
        feed[port.name] = as_samples(port.shape, convert(port.name, block, port.dtype))
    if not merger.joins_all_inputs({name: x[:1] for name, x in feed.items()}):
        return None
    count, size = len(next(iter(feed.values()))), merger.most_rows
    results = [
        model.run({name: x[start : start + size] for name, x in feed.items()})
        for start in range(0, count, size)
    ]
    return [_chunked_column([x[port.name] for x in results]) for port in model.outputs]


def _chunked_column(batches: list[Array]) -> Any:
    """Large results are not copied, and Parquet then encodes each of them within the caches."""
    if batches[0].nbytes < _SMALLEST_CHUNK_BYTES:
        batches = [np.concatenate(batches)]
    return pa.chunked_array(list(map(stacked_column, batches)))
