"""Turns the cells of Arrow columns into arrays, and arrays into columns of nested lists."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument

_LIST_ARRAYS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
_PLAIN_TYPES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)


def read_cell(name: str, cell: Any) -> Array:
    """An array from an Arrow scalar: a number, a string, nested lists or a tensor."""
    try:
        return _read_cell(name, cell)
    except (UnicodeDecodeError, pa.ArrowException, OverflowError) as error:
        raise InvalidArgument(f"Column {name!r} cannot be read: {error}.") from None


def _read_cell(name: str, cell: Any) -> Array:
    if not cell.is_valid:
        raise InvalidArgument(f"Column {name!r} is null.")
    if isinstance(cell, pa.FixedShapeTensorScalar):
        return np.asarray(_tensors(name, cell.type, cell.value.values, count=1)[0])
    if not isinstance(cell, pa.ListScalar):
        value = cell.as_py()
        # NumPy's own string types drop trailing zeros.
        return np.asarray(value, object if isinstance(value, str | bytes) else None)
    values, shape = _flattened(name, cell.values)
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)


def read_block(name: str, column: Any) -> Array | None:
    """All cells of a chunked column, which have one shape. None unless they are plain numbers."""
    cells = column.combine_chunks()
    if isinstance(cells, pa.FixedShapeTensorArray):
        return _tensors(name, cells.type, cells.storage, len(cells))
    values, shape = _flattened(name, cells)
    if not any(test(values.type) for test in _PLAIN_TYPES):
        return None
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)


def _tensors(name: str, kind: Any, stored: Any, count: int) -> Array:
    """Tensors from their elements. pyarrow's conversion has wrong strides for permuted axes."""
    order = np.array(kind.permutation or range(len(kind.shape)), np.int64)
    if (order[order] != np.arange(len(order))).any():
        raise InvalidArgument(
            f"Column {name!r} holds tensors with the permutation {order.tolist()}, which writers "
            "disagree about. Make the arrays contiguous before they go into the column."
        )
    values = _flattened(name, stored)[0].to_numpy(zero_copy_only=False)
    return np.asarray(values).reshape(count, *kind.shape).transpose(0, *order + 1)


def lengths_of(column: Any) -> Array:
    """The length of each cell's outermost list, or zeros."""
    if not (pa.types.is_list(column.type) or pa.types.is_large_list(column.type)):
        return np.zeros(len(column), np.int64)
    return np.concatenate([np.diff(chunk.offsets.to_numpy()) for chunk in column.chunks])


def as_samples(declared: Sequence[int | None], cells: Array) -> Array:
    """Cells as samples. A flat list may stand for a fixed shape, a number for a list of one."""
    extents = [extent for extent in declared[1:] if extent is not None]
    is_fixed = len(extents) == len(declared) - 1
    if is_fixed and cells.ndim <= 2 and math.prod(cells.shape[1:]) == math.prod(extents):
        return cells.reshape(len(cells), *extents)
    return cells


def _flattened(name: str, values: Any) -> tuple[Any, list[int]]:
    """The elements of nested lists, and the shape that they form."""
    shape = [len(values)]
    while isinstance(values, _LIST_ARRAYS) and not values.null_count:
        lengths = set(values.value_lengths().unique().to_pylist())
        if len(lengths) > 1:
            raise InvalidArgument(
                f"Column {name!r} holds lists of the unequal lengths {sorted(lengths)[:10]}."
            )
        shape.append(lengths.pop() if lengths else 0)
        values = values.flatten()
    if values.null_count:
        raise InvalidArgument(f"Column {name!r} holds a null.")
    return values, shape


def stacked_column(cells: Array) -> Any:
    """What `make_column` gives for the cells along the first axis."""
    column = _flat_column(cells.ravel())
    for axis in reversed(range(1, cells.ndim)):
        offsets = np.arange(math.prod(cells.shape[:axis]) + 1) * cells.shape[axis]
        column = pa.LargeListArray.from_arrays(offsets, column)
    return column


def make_column(cells: Sequence[Array | None]) -> Any:
    """The arrays have one rank and one type. With none, the column has the type null."""
    arrays = [cell for cell in cells if cell is not None]
    if not arrays:
        return pa.nulls(len(cells))
    column = _flat_column(np.concatenate([array.ravel() for array in arrays]))
    for axis in reversed(range(arrays[0].ndim)):
        counts = [math.prod(array.shape[:axis]) for array in arrays]
        lengths = np.repeat([array.shape[axis] for array in arrays], counts)
        column = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), column)
    if len(arrays) == len(cells):
        return column
    positions = itertools.count()
    return column.take(pa.array([None if cell is None else next(positions) for cell in cells]))


def _flat_column(values: Array) -> Any:
    """Types that Arrow lacks, such as bfloat16, are widened, which is exact."""
    if values.dtype.kind in "SMm":
        return pa.array(values)
    dtype = DType.of(values.dtype)
    if dtype is DType.STRING:
        return pa.array(values, pa.large_string())
    return pa.array(values if hasattr(np, dtype.label) else values.astype(dtype.computed.numpy))


def as_table(batch: Any) -> Any:
    """An Arrow table from such a table, a dict of NumPy arrays or a pandas data frame."""
    if isinstance(batch, pa.Table):
        return batch
    return pa.table({name: _as_column(name, batch[name]) for name in batch})


def _as_column(name: str, column: Any) -> Any:
    values = np.asarray(column)
    cells = values.flat if values.dtype == object else ()
    ranks = {cell.ndim for cell in cells if isinstance(cell, np.ndarray)}
    if len(ranks) > 1:
        raise InvalidArgument(f"Column {name!r} holds arrays of the unequal ranks {sorted(ranks)}.")
    if values.ndim > 1 or max(ranks, default=0) > 1:
        return make_column(list(values))
    # NumPy would turn pandas' nullable integers into floats.
    is_numpy = isinstance(getattr(column, "dtype", values.dtype), np.dtype)
    return pa.array(values if is_numpy or ranks else column)
