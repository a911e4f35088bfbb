"""Chooses and compiles the variants that an engine needs. Only a build imports this module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.compiler.frontend.load import load_model
from lockstep.compiler.ir import expressions as ex
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.lowering.assumptions import value_under
from lockstep.compiler.pipeline import compile_model, lower_variant
from lockstep.errors import GuardFailed, InvalidArgument
from lockstep.host.randomness import RandomStream
from lockstep.program.program import Program
from lockstep.program.shapes import Shape, ShapeRange, spell_shapes
from lockstep.program.signature import Port, input_symbols
from lockstep.program.target import Options, Progress, Target
from lockstep.runtime.cpu.device import CpuDevice
from lockstep.runtime.loaded import LoadedProgram
from lockstep.runtime.variants import Variants
from lockstep.store.cache import TUNED, CachedVariants, wait_for_writes
from lockstep.store.engine import PortableModel
from lockstep.store.source import Source

Hints = Mapping[str, int]
# Makes the feeds, in the model's order, for a run that only data can decide.
FeedMaker = Callable[[], Sequence[Any]]


class Blueprint:
    """A model, and the variants of it that an engine is to hold for each target."""

    def __init__(
        self,
        source: Source | Path | bytes,
        options: Options,
        shapes: ShapeRange,
        progress: Progress | None = None,
    ) -> None:
        self._source, self._progress = Source.of(source), progress
        self.model = load_model(self._source)
        self.options = replace(options, fixed_extents=shapes.fixed_extents(self.model.signature))
        self._probes = Variants(self._probe({}), self._probe)
        self._at_load = self._probes.recent[0]
        self._needed: dict[_Probe, None] = {}

    def _probe(self, hints: Hints) -> _Probe:
        def load() -> LoadedProgram:
            device = CpuDevice()
            options = replace(self.options, precision="fp32")
            return LoadedProgram(self.compile(device.target, options, hints), device)

        return _Probe(hints, lower_variant(self.model, self.options, hints).graph, load)

    @property
    def is_partial(self) -> bool:
        """Whether the variant for no particular inputs stops where it needs to know them."""
        return self._at_load.is_partial

    def require_possible(self, shapes: Mapping[str, Shape]) -> None:
        self._covering(shapes, None)

    def cover(self, shapes: Mapping[str, Shape], make_feeds: FeedMaker | None = None) -> Hints:
        """Adds the variant for inputs of these shapes. Without feeds, as far as shapes decide."""
        probe = self._covering(shapes, make_feeds)
        self._needed[probe] = None
        return probe.hints

    def _covering(self, shapes: Mapping[str, Shape], make_feeds: FeedMaker | None) -> _Probe:
        ports = self.model.signature.inputs
        symbols = input_symbols([shapes.get(port.name, _only_shape(port)) for port in ports])
        try:
            self._probes.run([symbols, make_feeds])
        except InvalidArgument as error:
            raise InvalidArgument(
                f"The model does not run with the inputs {spell_shapes(shapes)}. {error}"
            ) from None
        return self._probes.recent[0]

    def programs(self, target: Target) -> list[Program]:
        probes = list(self._needed)
        if self._at_load not in probes and not (probes and self._at_load.is_partial):
            probes.append(self._at_load)
        return [self.compile(target, self.options, probe.hints) for probe in probes]

    def compile(self, target: Target, options: Options, hints: Hints) -> Program:
        program = compile_model(self.model, target, options, hints, self._progress).program
        return program.sharing(self._source.weights)

    def remember_as_tuned(self, program: Program, target: Target) -> None:
        """Caches a variant, with which sessions that load the model itself then start."""
        if self._source.engine is None and not self.options.wide_nodes:
            cache = CachedVariants(self._source, target, Options(self.options.precision))
            cache.store(program, TUNED)
            wait_for_writes()

    def portable_model(self) -> PortableModel:
        return PortableModel(self.model.reader.own_bytes, self.model.reader.data)


def _only_shape(port: Port) -> Shape | None:
    """The shape of an input that is always fed and can have no other, or else None."""
    declared = port.type.shape if port.type.kind == "tensor" else ()
    if port.has_default or declared is None:
        return None
    extents = tuple(extent for extent in declared if isinstance(extent, int))
    return extents if len(extents) == len(declared) else None


class _Probe:
    """A variant that is only lowered, which tells for every target whether it covers a run."""

    random_stream: RandomStream

    def __init__(self, hints: Hints, graph: prim.Graph, load: Callable[[], LoadedProgram]) -> None:
        self.hints, self._load = hints, load
        self._loaded: LoadedProgram | None = None
        self._conditions = [x for x in graph.primitives if isinstance(x, prim.Condition)]
        guards = [
            x for x in prim.all_primitives(graph) if isinstance(x, prim.Condition) and not x.message
        ]
        self._has_inner_guards = not set(guards) <= set(self._conditions)
        self.is_partial = any(x.holds is ex.FALSE and not x.message for x in self._conditions)
        self._has_barriers = any(isinstance(x, prim.Barrier) for x in graph.primitives)

    def run(self, feeds: Sequence[Any]) -> list[Any]:
        """Evaluates the conditions. `feeds` are the inputs' symbols and a `FeedMaker`, if any."""
        symbols, make_feeds = feeds
        needs_data = self._has_inner_guards
        for condition in self._conditions:
            holds = value_under(symbols, condition.holds)
            is_blind = condition.holds is ex.FALSE and (self._has_barriers or symbols == self.hints)
            if holds is None or (is_blind and condition.message is None):
                needs_data |= condition.message is None
            elif not holds and needs_data:
                break
            elif not holds and condition.message is None:
                raise GuardFailed(symbols)
            elif not holds:
                values = [value_under(symbols, ex.scalar(size)) for size in condition.values]
                raise InvalidArgument((condition.message or "").format(*values))
        if needs_data and make_feeds is not None:
            self._loaded = self._loaded or self._load()
            self._loaded.run(make_feeds())
        return []
