"""Scores the rows of a table, or feeds from files. One that fails does not harm the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lockstep.batch.blocks import score_blocks
from lockstep.batch.columns import as_samples, make_column, read_cell
from lockstep.errors import InvalidArgument, LockstepError
from lockstep.scoring.merging import Merger, Outcome, as_outcome
from lockstep.scoring.model import Model, Recipe, TensorPort, Tensors
from lockstep.text import harmless
from lockstep.tools.inputs.conversion import convert
from lockstep.tools.inputs.images import ImageSettings


@dataclass(frozen=True)
class Layout:
    """A job's data layout. `prefix` starts new columns' names. `whole_feeds` have batch axes."""

    prefix: str = ""
    whole_feeds: bool = False
    images: ImageSettings | None = None


class Scorer:
    def __init__(self, recipe: Recipe, layout: Layout, gpu: int = 0) -> None:
        self.model, self.layout = Model(recipe, gpu), layout
        self._merger = Merger(self.model, recipe.batch_size)

    def passed_through(self, names: Collection[str], extra: Sequence[str] = ()) -> list[str]:
        """The names that are no input. Refuses names with which nothing could be scored."""
        if repeated := _repeated(list(names)):
            raise InvalidArgument(f"There are several columns named {repeated}. Rename them.")
        inputs = [port.name for port in self.model.inputs_among(names)]
        others = [name for name in names if name not in inputs]
        if twice := _repeated([*others, *self.added(extra)]):
            raise InvalidArgument(
                f"The result would have {twice} twice. Tell the new names apart with --prefix, "
                "or `prefix` in Python."
            )
        return others

    def added(self, extra: Sequence[str] = ()) -> list[str]:
        return [self.layout.prefix + x for x in (*(x.name for x in self.model.outputs), *extra)]

    def score_feeds(self, feeds: Sequence[Outcome]) -> list[Outcome]:
        """The outcome of each feed. An error in the place of a feed stays there."""
        results = iter(self._merger.run([x for x in feeds if not isinstance(x, LockstepError)]))
        outcomes = [x if isinstance(x, LockstepError) else next(results) for x in feeds]
        prefix = self.layout.prefix
        return [
            x if isinstance(x, LockstepError) else {prefix + name: x[name] for name in x}
            for x in outcomes
        ]

    def score_table(self, table: Any) -> Any:
        """The last column holds each row's error, or null."""
        kept = table.select(self.passed_through(table.column_names, ["error"]))
        ports = self.model.inputs_among(table.column_names)
        columns = {port: table[port.name] for port in ports}
        blocks = (
            None if self.layout.whole_feeds else score_blocks(self.model, self._merger, columns)
        )
        if blocks is None:
            added = self._score_rows(columns, len(table))
        else:
            added = dict(zip(self.added(), blocks, strict=True))
            added[f"{self.layout.prefix}error"] = pa.nulls(len(table), pa.string())
        # The fields are kept too, since the metadata of one may say what its values mean.
        fields = [*kept.schema, *(pa.field(name, x.type) for name, x in added.items())]
        return pa.table([*kept.columns, *added.values()], schema=pa.schema(fields))

    def _score_rows(self, columns: dict[TensorPort, Any], count: int) -> dict[str, Any]:
        outcomes = self.score_feeds([self._feed(columns, row) for row in range(count)])
        if not self.layout.whole_feeds:
            outcomes = list(map(_one_sample, outcomes))
        outcomes = _of_one_rank(list(map(_with_valid_text, outcomes)))
        added = {}
        for name in self.added():
            cells = [None if isinstance(x, LockstepError) else x[name] for x in outcomes]
            added[name] = make_column(cells)
        errors = [harmless(str(x)) if isinstance(x, LockstepError) else None for x in outcomes]
        return added | {f"{self.layout.prefix}error": pa.array(errors, pa.string())}

    def _feed(self, columns: dict[TensorPort, Any], row: int) -> Outcome:
        feed: Tensors = {}
        try:
            for port, column in columns.items():
                array = convert(port.name, read_cell(port.name, column[row]), port.dtype)
                is_whole = (
                    self.layout.whole_feeds or port not in self.model.inputs or not port.shape
                )
                feed[port.name] = array if is_whole else as_samples(port.shape, array[None])
        except Exception as error:
            return as_outcome(error)
        return feed


def _repeated(names: list[str]) -> list[str]:
    return sorted(name for name, count in Counter(names).items() if count > 1)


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
