"""From a model's file to a Program. Only a compile imports this module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from lockstep.api.declarations import metadata_of, read_outline, with_fixed_dimensions
from lockstep.compiler.frontend.model import Model
from lockstep.compiler.pipeline import compile_model
from lockstep.program.program import Program
from lockstep.program.signature import Metadata
from lockstep.program.target import Options, Target


@dataclass(frozen=True)
class Compilable:
    model: Model
    metadata: Metadata

    @staticmethod
    def of(model: Model, options: Options) -> Compilable:
        outline = read_outline(model.reader.own_bytes.data)
        return Compilable(with_fixed_dimensions(model, outline, options), metadata_of(outline))

    def compile(
        self,
        target: Target,
        options: Options,
        hints: Mapping[str, int],
        progress: Callable[[int, int], None] | None = None,
    ) -> Program:
        program = compile_model(self.model, target, options, hints, progress).program
        return replace(program, signature=replace(program.signature, metadata=self.metadata))
