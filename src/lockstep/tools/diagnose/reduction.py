"""`reduce`: the smallest model that still has a fault, ready for a bug report."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from lockstep.diagnosis.branches import with_taken_branches
from lockstep.diagnosis.divergence import Search
from lockstep.diagnosis.network import HasFault, Piece
from lockstep.diagnosis.running import Values, save_model, stored
from lockstep.diagnosis.searching import minimize
from lockstep.errors import InvalidArgument, LockstepError
from lockstep.tools.diagnose import scrubbing
from lockstep.tools.diagnose.annotations import without_annotations
from lockstep.tools.diagnose.bisection import find_cause
from lockstep.tools.diagnose.examination import (
    Examination,
    ModelSource,
    Setup,
    open_case,
    open_pair,
)
from lockstep.tools.diagnose.reproduction import FILES, write_reproduction
from lockstep.tools.diagnose.shrinking import shrink_shapes

# Before this version, every initializer has to be an input too.
_IR_WITH_PURE_WEIGHTS = 4


@dataclass(frozen=True)
class Reduction:
    """The report on a reduced model. `unscrubbed` lists what scrubbing had to leave."""

    on: str
    is_fault: bool
    summary: str
    original_nodes: int | None = None
    nodes: int | None = None
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    culprits: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    unscrubbed: list[str] | None = None


def reduce(
    model: ModelSource,
    feed: Values | None = None,
    setup: Setup | None = None,
    *,
    output: str | os.PathLike[str],
    scrub: bool = False,
) -> Reduction:
    """Shrinks a faulty model around its fault, and writes it into the folder `output`.

    `scrub` replaces weights, inputs and names where the fault survives.
    """
    setup, case, folder = setup or Setup(), open_case(model, feed), Path(output)
    _check_folder(folder)
    if setup.on == "reference":
        raise InvalidArgument("A script cannot run the reference. Put it on the trusted side.")
    if not all(isinstance(value, np.ndarray) for value in case.feed.values()):
        raise InvalidArgument("Only tensors can be saved as inputs. Feed no sequences or maps.")
    with open_pair(setup) as pair:
        original = Examination(pair, case)
        if not original.verdict.is_fault:
            return Reduction(
                setup.on, False, f"{original.verdict.text} There is nothing to reduce."
            )
        is_optimizer = original.run(optimize=False).is_good
        has_fault = functools.partial(_has_fault, original, is_optimizer)
        piece = _fewest_nodes(original, has_fault)
        if has_fault(bare := Piece(without_annotations(piece.model), piece.feed)):
            piece = bare
        piece, left = shrink_shapes(piece, has_fault), None
        if scrub:
            piece, left = scrubbing.scrub(piece, has_fault)
        folder.mkdir(parents=True, exist_ok=True)
        save_model(piece.model, folder / "model.onnx")
        # The report comes from the saved model alone, so nothing that was scrubbed gets into it.
        reduced = Examination(pair, open_case(folder / "model.onnx", piece.feed))
        cause = find_cause(reduced)
        write_reproduction(folder, reduced, cause, left)
    return Reduction(
        setup.on,
        True,
        f"{cause.symptom} {cause.summary}",
        len(original.search.network.model.graph.node),
        len(piece.model.graph.node),
        {name: array.shape for name, array in piece.feed.items()},
        cause.culprits,
        [str(folder / name) for name in FILES],
        left,
    )


def _check_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InvalidArgument(f"{str(folder)!r} is not a folder. Choose another place.")
    if taken := [name for name in FILES if (folder / name).exists()]:
        raise InvalidArgument(
            f"{str(folder)!r} already holds {', '.join(taken)}. Choose a new folder, or empty it."
        )


def _has_fault(original: Examination, is_optimizer: bool, piece: Piece) -> bool:
    """Whether a piece fails alike, has the same cure, and does more than amplify rounding."""
    with stored(piece.model) as source:
        try:
            trial = Examination(original.pair, open_case(source, piece.feed))
            if not trial.outcome.shows(original.outcome.failure):
                return False
            if is_optimizer and not trial.run(optimize=False).is_good:
                return False
            return trial.outcome.failure is not None or not _is_harmless(trial)
        except LockstepError:  # The edit has made the model invalid.
            return False


def _is_harmless(trial: Examination) -> bool:
    search, steps = trial.search, trial.search.network.steps
    if any(step.is_random for step in steps):
        return True
    return search.rounding_explains(search.piece(0, len(steps)), trial.outcome.wrong)


def _fewest_nodes(original: Examination, has_fault: HasFault) -> Piece:
    search, divergence = original.search, original.verdict.divergence
    network = search.network

    def cut(kept: Sequence[int], outputs: Sequence[str] | None = None) -> Piece:
        wanted = network.leaving(set(kept)) if outputs is None else outputs
        return network.cut(set(kept), wanted, search.values)

    starts = [divergence.window] if divergence else []
    start = next((x for x in (*starts, range(len(network.steps))) if has_fault(cut(x))), None)
    if start is None:
        return Piece(network.model, network.feed)
    kept = minimize(start, lambda rest: bool(rest) and has_fault(cut(rest)))
    outputs = minimize(
        network.leaving(set(kept)), lambda rest: bool(rest) and has_fault(cut(kept, rest))
    )
    piece = cut(kept, outputs)
    opened = with_taken_branches(piece.model, search.values)
    if opened is not None and has_fault(Piece(opened, piece.feed)):
        with stored(opened) as source:
            return _fewest_nodes(
                Examination(original.pair, open_case(source, piece.feed)), has_fault
            )
    folded = _with_constants_as_weights(piece, search)
    return folded if has_fault(folded) else piece


def _with_constants_as_weights(piece: Piece, search: Search) -> Piece:
    result, network = piece.copy(), search.network
    graph: onnx.GraphProto = result.model.graph
    needed, nodes = {output.name for output in graph.output}, []
    for node in reversed(piece.model.graph.node):
        if not (wanted := [name for name in node.output if name in needed]):
            continue
        step = network.steps[network.writer[wanted[0]]] if wanted[0] in network.writer else None
        arrays: list[Any] = [search.values.get(name) for name in wanted]
        if step is None and node.attribute[0].HasField("t"):
            arrays = [numpy_helper.to_array(node.attribute[0].t)]
        if (step is None or step.is_constant) and all(isinstance(x, np.ndarray) for x in arrays):
            graph.initializer.extend(map(numpy_helper.from_array, arrays, wanted))
        else:
            nodes.append(node)
            needed.update(step.reads if step else ())
    del graph.node[:]
    graph.node.extend(reversed(nodes))
    for entries in (graph.initializer, graph.input, graph.value_info):
        for position in reversed(range(len(entries))):
            if entries[position].name not in needed:
                del entries[position]
    result.model.ir_version = max(result.model.ir_version, _IR_WITH_PURE_WEIGHTS)
    return Piece(result.model, {x: value for x, value in result.feed.items() if x in needed})
