"""A loaded model on one device: what sessions, tools and tests all run.

The compiler is imported only when something has to be compiled, so a warm start never pays for it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.host.objects import holds_only_str
from lockstep.models.engines import engine_variants
from lockstep.models.feeds import TextCheck, arrange_feed
from lockstep.models.loading import Loader, fork_safe_variants
from lockstep.program.signature import Signature
from lockstep.program.target import Options, Progress
from lockstep.runtime.control import Control
from lockstep.runtime.device import Device
from lockstep.runtime.variants import Variants
from lockstep.store.source import Source
from lockstep.threads import without_forks


@dataclass(frozen=True)
class Runner:
    signature: Signature
    variants: Variants[Any]
    are_texts: TextCheck = field(default=holds_only_str, kw_only=True)

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.signature.outputs]

    def run(self, feed: Mapping[str, Any], *control: Control) -> list[Any]:
        """All outputs, in the model's order. Only a compiled model takes a `Control`."""
        feeds = arrange_feed(self.signature, feed, self.are_texts)
        return self.variants.run(feeds, *control) if control else self.variants.run(feeds)


@without_forks()
def open_compiled(
    given: Source | Path | bytes,
    device: Device,
    options: Options,
    progress: Progress | None = None,
) -> Runner:
    """Loads a model or an engine."""
    source = Source.of(given)
    if source.engine is not None:
        variants = engine_variants(source, device, options, progress)
    else:
        loader = Loader(source, device, options, progress)
        if (tuned := loader.tuned()) is None:
            variants = fork_safe_variants(loader.variant({}), loader.variant, loader.stored())
        else:
            others = itertools.chain(map(loader.variant, [{}]), loader.stored())
            variants = fork_safe_variants(tuned, loader.variant, others, is_preferred=True)
    first = variants.recent[0]
    return Runner(first.program.signature, variants, are_texts=first.holds_only_str)


@without_forks()
def open_reference(source: Source | Path | bytes) -> Runner:
    from lockstep.compiler.frontend.load import load_model
    from lockstep.compiler.reference import ReferenceVariant

    model = load_model(source)
    build = functools.partial(ReferenceVariant, model)
    return Runner(model.signature, fork_safe_variants(build({}), build))
