"""The class that users give to `Dataset.map_batches`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

from lockstep.batch.columns import as_table
from lockstep.batch.scorer import Layout, Scorer
from lockstep.errors import InvalidArgument
from lockstep.scoring.model import Recipe
from lockstep.tools.engines import Engine
from lockstep.tools.hub import locate_model


class Predictor:
    """Replaces the columns that are named like the model's inputs with its outputs.

    A row is one sample, without the batch axis, unless `whole_feeds` is set. A row that cannot be
    scored keeps its place, with null outputs and the cause in the column `error`. `prefix` goes
    before the name of each new column. `threads` is by default the number of CPUs that Ray gave
    to the actor, and `device` and `precision` are cpu and fp32, or an engine's own.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | None = None,
        precision: str | None = None,
        threads: int | None = None,
        outputs: Sequence[str] = (),
        batch_size: int = 32,
        prefix: str = "",
        whole_feeds: bool = False,
    ) -> None:
        path = locate_model(os.fspath(model))
        actor = _actor_context()
        if threads is None:
            threads = max(int(actor.get_assigned_resources().get("CPU", 1)), 1) if actor else 0
        engine = Engine.suiting(path, device, precision, threads)
        recipe = Recipe(str(path), engine, tuple(outputs), batch_size)
        self._scorer = Scorer(recipe, Layout(prefix, whole_feeds))
        if actor is not None:
            _hold_to_first_digest(actor, self._scorer.model.recipe)

    def __call__(self, batch: Any) -> Any:
        """Takes any of Ray's batch formats, and returns an Arrow table."""
        return self._scorer.score_table(as_table(batch))


def _actor_context() -> Any:
    """None outside of an actor."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or not ray.get_runtime_context().get_actor_id():
        return None
    return ray.get_runtime_context()


def _hold_to_first_digest(actor: Any, recipe: Recipe) -> None:
    """Ray restarts a lost actor with its old arguments. Only the cluster's store outlives it."""
    from ray.experimental import internal_kv

    key = f"lockstep/{actor.get_actor_id()}/{recipe.model!a}"
    if not actor.was_current_actor_reconstructed:
        internal_kv._internal_kv_put(key, recipe.digest)
    elif (first := internal_kv._internal_kv_get(key)) and first.decode() != recipe.digest:
        raise InvalidArgument(
            f"{recipe.model!r} has changed since this actor first loaded it, so after its restart "
            "it would give other answers. Restore the files, or start anew."
        )
