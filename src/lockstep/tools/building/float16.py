"""Prepares a model for `fp16` on a sample of its inputs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.compiler.frontend.model import Model
from lockstep.compiler.overflow import HalfRounder, OverflowFinder
from lockstep.compiler.reference import InterpreterMaker, ReferenceVariant
from lockstep.dtypes import Array
from lockstep.runtime.variants import Variants
from lockstep.tools.outputs import compare, named_arrays


@dataclass(frozen=True)
class Float16Model:
    """A model with the nodes that must stay wide. `expected` are its unrounded outputs."""

    model: Model
    feeds: Sequence[Any]
    wide_nodes: tuple[str, ...]
    expected: Mapping[str, Array]

    @staticmethod
    def of(model: Model, feeds: Sequence[Any]) -> Float16Model:
        found: set[str] = set()
        outputs = _interpret(model, feeds, functools.partial(OverflowFinder, found=found))
        wide = tuple(label for label in dict.fromkeys(model.labels) if label in found)
        return Float16Model(model, feeds, wide, named_arrays(model.signature, outputs))

    def simulate(self) -> list[Any]:
        rounder = functools.partial(HalfRounder, wide=self.wide_nodes)
        return _interpret(self.model, self.feeds, rounder)

    def errors_of(self, outputs: Sequence[Any]) -> dict[str, float]:
        actual = named_arrays(self.model.signature, outputs)
        return {x.name: x.error for x in compare(actual, self.expected, "fp16")}


def _interpret(model: Model, feeds: Sequence[Any], interpreter: InterpreterMaker) -> list[Any]:
    build = functools.partial(ReferenceVariant, model, interpreter=interpreter)
    return Variants(build({}), build).run(feeds)
