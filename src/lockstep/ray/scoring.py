"""Scores the rows of a table, or feeds from files. One that fails does not harm the others."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lockstep.dtypes import Array
from lockstep.errors import InvalidArgument, LockstepError
from lockstep.ray.columns import make_column, read_cell
from lockstep.ray.merging import Merger, Outcome, as_outcome
from lockstep.ray.models import Model, Recipe, TensorPort, Tensors
from lockstep.text import harmless
from lockstep.tools.inputs.conversion import convert


@dataclass(frozen=True)
class Layout:
    """`prefix` starts the name of each new column. `whole_feeds` have their batch axis already."""

    prefix: str = ""
    whole_feeds: bool = False


class Scorer:
    def __init__(self, recipe: Recipe, layout: Layout) -> None:
        self.model, self._layout = Model(recipe), layout
        self._merger = Merger(self.model, recipe.batch_size)

    def passed_through(self, names: Collection[str], extra: Sequence[str] = ()) -> list[str]:
        """Those that are no input. Refuses names with which nothing could be scored."""
        if repeated := _repeated(list(names)):
            raise InvalidArgument(f"There are several columns named {repeated}. Rename them.")
        inputs = [port.name for port in self.model.inputs_among(names)]
        others = [name for name in names if name not in inputs]
        added = [*(port.name for port in self.model.outputs), *extra]
        result = [*others, *(self._layout.prefix + name for name in added)]
        if twice := _repeated(result):
            raise InvalidArgument(
                f"The result would have {twice} twice. Tell the new names apart with --prefix, "
                "or `prefix` in Python."
            )
        return others

    def score_feeds(self, feeds: Sequence[Outcome]) -> list[Outcome]:
        """An error in the place of a feed stays there."""
        results = iter(self._merger.run([x for x in feeds if not isinstance(x, LockstepError)]))
        outcomes = [x if isinstance(x, LockstepError) else next(results) for x in feeds]
        prefix = self._layout.prefix
        return [
            x if isinstance(x, LockstepError) else {prefix + name: x[name] for name in x}
            for x in outcomes
        ]

    def score_table(self, table: Any) -> Any:
        """The last column holds each row's error, or null."""
        kept = table.select(self.passed_through(table.column_names, ["error"]))
        ports = self.model.inputs_among(table.column_names)
        columns = {port: table[port.name] for port in ports}
        outcomes = self.score_feeds([self._feed(columns, row) for row in range(len(table))])
        if not self._layout.whole_feeds:
            outcomes = list(map(_one_sample, outcomes))
        outcomes = _of_one_rank(list(map(_with_valid_text, outcomes)))
        added = {}
        for name in (self._layout.prefix + port.name for port in self.model.outputs):
            cells = [None if isinstance(x, LockstepError) else x[name] for x in outcomes]
            added[name] = make_column(cells)
        errors = [harmless(str(x)) if isinstance(x, LockstepError) else None for x in outcomes]
        added[f"{self._layout.prefix}error"] = pa.array(errors, pa.string())
        # The fields are kept too, since the metadata of one may say what its values mean.
        fields = [*kept.schema, *(pa.field(name, x.type) for name, x in added.items())]
        return pa.table([*kept.columns, *added.values()], schema=pa.schema(fields))

    def _feed(self, columns: dict[TensorPort, Any], row: int) -> Outcome:
        feed: Tensors = {}
        try:
            for port, column in columns.items():
                array = convert(port.name, read_cell(port.name, column[row]), port.dtype)
                is_whole = self._layout.whole_feeds or port not in self.model.inputs
                feed[port.name] = array if is_whole else _as_batch(port, array)
        except Exception as error:
            return as_outcome(error)
        return feed


def _repeated(names: list[str]) -> list[str]:
    return sorted(name for name, count in Counter(names).items() if count > 1)


def _as_batch(port: TensorPort, sample: Array) -> Array:
    """A flat list may stand for a sample of a fixed shape, and a number for a list of one."""
    if not port.shape:
        return sample
    extents = [extent for extent in port.shape[1:] if extent is not None]
    is_fixed = len(extents) == len(port.shape) - 1
    if is_fixed and sample.ndim <= 1 and sample.size == math.prod(extents):
        return sample.reshape(1, *extents)
    return sample[None]


def _one_sample(outcome: Outcome) -> Outcome:
    if isinstance(outcome, LockstepError):
        return outcome
    for name, array in outcome.items():
        if array.ndim and len(array) != 1:
            return InvalidArgument(
                f"Output {name!r} has the shape {list(array.shape)} for one row, so its first "
                "axis is no batch. With --whole-feeds, or `whole_feeds` in Python, inputs and "
                "outputs keep all their axes."
            )
    return {name: array.reshape(array.shape[1:]) for name, array in outcome.items()}


def _with_valid_text(outcome: Outcome) -> Outcome:
    """A model passes on bytes that are not UTF-8, which a column of strings cannot hold."""
    if isinstance(outcome, LockstepError):
        return outcome
    for name, array in outcome.items():
        try:
            "".join(array.flat if array.dtype == object else ()).encode()
        except UnicodeEncodeError:
            return InvalidArgument(
                f"Output {name!r} holds a string that is not UTF-8. Convert the row's text to it."
            )
    return outcome


def _of_one_rank(outcomes: list[Outcome]) -> list[Outcome]:
    """A column has one depth of lists, though the rank of an output may depend on the data."""
    ranks: dict[str, int] = {}

    def checked(outputs: Tensors) -> Outcome:
        for name, array in outputs.items():
            if ranks.setdefault(name, array.ndim) != array.ndim:
                return InvalidArgument(
                    f"Output {name!r} has {array.ndim} axes, but {ranks[name]} in an earlier "
                    "row, and a column cannot hold both. Score .npz files instead."
                )
        return outputs

    return [x if isinstance(x, LockstepError) else checked(x) for x in outcomes]
