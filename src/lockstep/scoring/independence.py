"""Whether a model's rows are proved independent, at no cost to a warm start."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lockstep.store.folder import recall, remember
from lockstep.store.source import Source
from lockstep.store.versions import compiler_digest

if TYPE_CHECKING:
    from lockstep.compiler.rows.prover import Prover

Shapes = tuple[tuple[str, tuple[int, ...]], ...]

_MOST_REMEMBERED_SHAPES = 4096


class Independence:
    """Cached proofs about the bytes that `source` keeps, whatever becomes of its files."""

    def __init__(self, source: Source, outputs: Sequence[str]) -> None:
        self._source, self._outputs = source, tuple(outputs)
        self._prover: Prover | None = None
        self._proving, self._preparing = threading.RLock(), threading.Lock()
        self._obstacles: dict[Shapes, str | None] = {}

    @functools.cached_property
    def usual(self) -> tuple[str | None, bool]:
        """The obstacle in the variant that is made at load, and whether that variant is partial."""
        if self._source.operators:
            return (proof := self._prepared().usual).obstacle, proof.is_partial
        subject = "rows", self._source.digest, self._outputs, compiler_digest()
        try:
            obstacle, is_partial = json.loads(recall(subject) or "")
        except ValueError:
            proof = self._prepared().usual
            obstacle, is_partial = proof.obstacle, proof.is_partial
            remember(subject, json.dumps([obstacle, is_partial]))
        return obstacle, is_partial

    def is_prepared(self) -> bool:
        """Whether `obstacle` needs no import of the compiler. If it does, a thread begins that."""
        if self._prover is None and self._preparing.acquire(blocking=False):
            threading.Thread(target=self._prepared, name="lockstep-proof").start()
        return self._prover is not None

    def obstacle(self, shapes: Shapes) -> str | None:
        """Why a feed of these shapes is not proved to keep its rows apart. None if it is."""
        with self._proving:
            if shapes not in self._obstacles:
                if len(self._obstacles) == _MOST_REMEMBERED_SHAPES:
                    self._obstacles.clear()
                self._obstacles[shapes] = self._prepared().obstacle(dict(shapes))
            return self._obstacles[shapes]

    def _prepared(self) -> Prover:
        with self._proving:
            if self._prover is None:
                from lockstep.compiler.frontend.load import load_model
                from lockstep.compiler.rows.prover import Prover

                self._prover = Prover(functools.partial(load_model, self._source), self._outputs)
            return self._prover
