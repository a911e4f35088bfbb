"""Puts the variants of a model on a device: from the cache, or from the compiler."""

from __future__ import annotations

import contextvars
import functools
import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep.errors import TensorCoresFailed
from lockstep.program.placement import placement_of
from lockstep.program.program import Program, in_one_block
from lockstep.program.target import Options, Progress, Target
from lockstep.runtime.device import Device
from lockstep.runtime.loaded import LoadedProgram
from lockstep.runtime.variants import Variant, Variants
from lockstep.store.cache import TUNED, CachedVariants
from lockstep.store.source import Source
from lockstep.threads import without_forks

if TYPE_CHECKING:
    from lockstep.compiler.frontend.model import Model


# Set for a host that has to survive a fault in LLVM.
compiles_in_child = contextvars.ContextVar("compiles_in_child", default=False)

_WORTH_A_COLLECTION_BYTES = 16 << 20

_log = logging.getLogger("lockstep")


def install(program: Program, device: Device) -> LoadedProgram:
    loaded = LoadedProgram(program, device)
    for warning in program.warnings:
        _log.warning("%s", warning)
    return loaded


def fork_safe_variants(
    first: Variant,
    build: Callable[[Mapping[str, int]], Variant],
    stored: Iterable[Variant] = (),
    *,
    is_preferred: bool = False,
) -> Variants[Variant]:
    """`Variants` that no fork interrupts while they load or compile another one."""
    remaining = iter(stored)
    following = iter(without_forks()(lambda: next(remaining, None)), None)
    return Variants(first, without_forks()(build), following, is_preferred=is_preferred)


def take_over(source: Source) -> Model | None:
    """Finds the external data and keeps all bytes. Returns the model if that took parsing it."""
    model = None
    if not source.recall_data():
        from lockstep.compiler.frontend.load import load_model

        model = load_model(source)
        source.remember_data()
    source.keep()
    return model


def model_digest(path: Path) -> str:
    """The digest of a model's or an engine's bytes, as a session of it has them."""
    with without_forks():
        take_over(source := Source(path))
    return source.digest


def has_same_operators(program: Program, source: Source, options: Options) -> bool:
    """Whether users' operators are defined now as they were when the Program was compiled."""
    recipe = program.recipe
    if not source.operators:
        return not recipe.user_trace
    from lockstep.compiler.frontend.load import load_model
    from lockstep.compiler.pipeline import lower_variant

    model = load_model(source).with_fixed_dimensions(options)
    options = replace(options, fixed_extents=recipe.fixed_extents)
    return lower_variant(model, options, dict(recipe.hints)).user_needs == recipe.user_trace


def needs_child(source: Source) -> bool:
    """Whether to compile in a child, which cannot see a user's own operators."""
    return compiles_in_child.get() and not source.operators


class Loader:
    """Finds a model's compiled variants in the cache, or compiles them.

    An engine stands for the portable model in it.
    """

    def __init__(
        self, source: Source, device: Device, options: Options, progress: Progress | None
    ) -> None:
        self._source, self._device, self._progress = source, device, progress
        self._parsed = take_over(source)
        self._options, self._cache = options, CachedVariants(source, device.target, options)

    def variant(self, hints: Mapping[str, int]) -> LoadedProgram:
        """The variant for a run with these symbols. With none, the one that loading gives."""
        while True:
            program = self._find(hints) or self._compile(hints)
            if (loaded := self._install(program)) is not None:
                return loaded

    def tuned(self) -> LoadedProgram | None:
        program = self._find(TUNED)
        return None if program is None else self._install(program)

    def stored(self, *, first_too: bool = False) -> Iterator[LoadedProgram]:
        """The variants that the cache has from earlier runs."""
        first = self._find({}) if first_too else None
        for programs in (filter(None, [first]), filter(self._is_current, self._cache.others())):
            yield from filter(None, map(self._install, programs))

    def _find(self, hints: Mapping[str, int]) -> Program | None:
        program = self._cache.find(hints)
        return program if program and self._is_current(program) else None

    def _is_current(self, program: Program) -> bool:
        return has_same_operators(program, self._source, self._options)

    def _install(self, program: Program) -> LoadedProgram | None:
        """Loads a Program on the device.

        None if the driver refuses tensor-core kernels, which later compiles then leave out.
        """
        # The model is parsed again for each variant, so that its weights need not stay in memory.
        had_model, self._parsed = self._parsed is not None, None
        if had_model and program.weight_bytes >= _WORTH_A_COLLECTION_BYTES:
            # Cycles among the compiler's objects hold the model's own copy of the weights.
            gc.collect()
        try:
            return install(program, self._device)
        except TensorCoresFailed as failure:
            kernels = placement_of(program, self._device.name)
            refused = [x for x in kernels if not failure.causes.keys().isdisjoint(x.functions)]
            _log.warning("%s", failure.warning("load", [node for x in refused for node in x.nodes]))
            names = tuple(sorted({*self._options.generic_kernels, *failure.causes}))
            self._options = replace(self._options, generic_kernels=names)
            self._cache = self._cache.with_options(self._options)
            return None

    def _compile(self, hints: Mapping[str, int]) -> Program:
        job = functools.partial(_compiled, self._device.target, self._options, hints)
        if needs_child(self._source):
            from lockstep.models.isolation import call_isolated

            self._parsed = None
            in_child = functools.partial(job, self._source.detached())
            program = call_isolated(in_child, self._progress)
            # A pickle does not keep the alignment of the weights.
            program = replace(program, weights=in_one_block(program.weights))
        else:
            from lockstep.compiler.frontend.load import load_model

            self._parsed = self._parsed or load_model(self._source)
            program = job(self._parsed, self._progress)
        self._cache.store(program := program.sharing(self._source.weights), hints)
        return program


def _compiled(
    target: Target,
    options: Options,
    hints: Mapping[str, int],
    given: Model | Source,
    progress: Progress | None,
) -> Program:
    from lockstep.compiler.frontend.load import load_model
    from lockstep.compiler.pipeline import compile_model

    model = load_model(given) if isinstance(given, Source) else given
    fixed = model.with_fixed_dimensions(options)
    return compile_model(fixed, target, options, hints, progress).program
