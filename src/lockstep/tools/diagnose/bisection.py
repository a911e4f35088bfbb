"""`bisect`: what is to blame for a fault, and how to avoid it."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx.parser

from lockstep.diagnosis.network import Piece
from lockstep.diagnosis.running import RunFailed, Values, stored
from lockstep.errors import InvalidArgument
from lockstep.tools.diagnose import saturation
from lockstep.tools.diagnose.annotations import without_annotations, wrong_annotations
from lockstep.tools.diagnose.culprits import Blame, Decision, blame
from lockstep.tools.diagnose.examination import (
    Examination,
    ModelSource,
    Setup,
    open_case,
    open_pair,
)
from lockstep.tools.diagnose.history import History, search_releases
from lockstep.tools.runners.releases import releases_between
from lockstep.tools.runners.runner import ChildRunner

_DROP_ANNOTATIONS = [
    "import onnx",
    "model = onnx.load(path)",
    "del model.graph.value_info[:]",
    "for output in model.graph.output:",
    "    for dimension in output.type.tensor_type.shape.dim:",
    "        dimension.Clear()",
    "path = model.SerializeToString()",
]


@dataclass(frozen=True)
class Bisection:
    """The cause of a fault, and its cure.

    `cause` is optimizer, kernel, saturation, annotation or setup, and None for a healthy model.
    Switching the `culprits` off cures the fault, and so does each of the `alternatives`. The lines
    of the `workaround` open the model `path` as a `session`. They were run, and gave right results.
    """

    on: str
    is_fault: bool
    cause: str | None
    symptom: str
    summary: str
    culprits: list[str] = field(default_factory=list)
    alternatives: list[list[str]] = field(default_factory=list)
    decision: Decision | None = None
    workaround: list[str] = field(default_factory=list)
    releases: History | None = None


def bisect(
    model: ModelSource,
    feed: Values | None = None,
    setup: Setup | None = None,
    *,
    releases: str | None = None,
) -> Bisection:
    """Finds the cause of a fault. With `releases`, as `1.16.3..1.32.0`, also where it changed."""
    setup, case = setup or Setup("onnxruntime" if releases else "cpu"), open_case(model, feed)
    if releases is None:
        with open_pair(setup) as pair:
            return find_cause(Examination(pair, case))
    if setup.on != "onnxruntime":
        raise InvalidArgument(f"Releases are those of onnxruntime on the CPU, not of {setup.on}.")
    span = releases_between(releases)
    with open_pair(dataclasses.replace(setup, on=f"onnxruntime=={span[-1]}")) as pair:
        newest = Examination(pair, case)
        history = search_releases(newest, span)
        name = f"onnxruntime=={history.bad or span[-1]}"
        with ChildRunner(name, setup.timeout, progress=setup.progress) as runner:
            runner.started()
            bad = Examination(dataclasses.replace(pair, tested=runner), case, newest.expected)
            return dataclasses.replace(find_cause(bad), releases=history)


def find_cause(examination: Examination) -> Bisection:
    tested, verdict = examination.pair.tested, examination.verdict
    result = functools.partial(Bisection, tested.name, verdict.is_fault, symptom=verdict.text)
    if not verdict.is_fault:
        return result(cause=None, summary="There is no fault to bisect.")
    if verdict.kind == "fallback" or not _runs_a_single_relu(tested):
        text = (
            f"The cause is this machine's set-up: {tested.name} cannot run a single Relu as asked."
        )
        return result(cause="setup", summary=f"{text} Check its package, libraries and driver.")
    if lines := saturation.cure_for_saturation(examination):
        return result(cause="saturation", summary=saturation.EXPLANATION, workaround=lines)
    curable = next((x for x in _scopes(examination) if x.run(optimize=False).is_good), None)
    found = Blame() if curable is None else blame(curable)
    remedies = [] if curable is None else [tested.opening_lines(optimize=False)]
    if found.culprits:
        remedies.insert(0, tested.opening_lines(found.culprits))
    if annotation := _guilty_annotation(examination):
        cause, curable = "annotation", examination
        text = f"The cause is a wrong annotation in the model: {annotation}. Correct or remove it."
        remedies.insert(0, _DROP_ANNOTATIONS + tested.opening_lines())
    elif curable is None and _is_cured_by_exposing(examination):
        cause = "optimizer"
        text = "The cause is an optimization that runs at every level and cannot be switched off: "
        text += "the fault goes away once the values between those nodes are outputs."
    elif curable is None:
        cause, node = "kernel", verdict.divergence and verdict.divergence.node
        text = f"The cause is a kernel{f', that of {node}' if node else ''}: "
        text += "the fault remains with every optimization off."
    else:
        cause, text = "optimizer", _describe(found)
        if curable is not examination:
            text += " This was checked on the nodes around the fault: other differences remain."
    return result(
        cause=cause,
        summary=text,
        culprits=found.culprits,
        alternatives=found.alternatives,
        decision=found.decision,
        workaround=_first_that_works(curable or examination, remedies),
    )


def _scopes(examination: Examination) -> Iterator[Examination]:
    """The whole model, then the nodes that show the fault.

    The whole of a model that amplifies rounding, or has a second fault, never looks cured.
    """
    yield examination
    if (divergence := examination.verdict.divergence) is not None:
        piece = examination.search.piece(divergence.window[0], divergence.window[-1] + 1)
        with stored(piece.model) as source:
            if isinstance(source, bytes):
                yield Examination(examination.pair, open_case(source, piece.feed))


def _runs_a_single_relu(runner: ChildRunner) -> bool:
    text = '<ir_version: 4, opset_import: ["": 9]> relu (float[2] x) => (float[2] y) {y = Relu(x)}'
    model = onnx.parser.parse_model(text)
    outputs = Piece(model, {"x": np.array([-1, 1], np.float32)}).run(runner)
    return not isinstance(outputs, RunFailed) and outputs["y"].tolist() == [0, 1]


def _is_cured_by_exposing(examination: Examination) -> bool:
    """Whether making the inner values outputs cures the fault.

    onnxruntime merges casts, for one, even at ORT_DISABLE_ALL.
    """
    search, divergence = examination.search, examination.verdict.divergence
    if divergence is None or len(divergence.window) == 1:
        return False
    written = [name for at in divergence.window for name in search.network.steps[at].writes]
    return search.examine(search.network.cut(divergence.window, written, search.values)).is_good


def _guilty_annotation(examination: Examination) -> str | None:
    """An annotation that is wrong, if the model is cured without its annotations."""
    model = examination.search.network.model
    if wrong := wrong_annotations(model, examination.search.values):
        with stored(without_annotations(model)) as source:
            if examination.run(source).is_good:
                return wrong[0] + (f" (and {len(wrong) - 1} more)" if wrong[1:] else "")
    return None


def _describe(found: Blame) -> str:
    text = "The cause is an optimizer"
    if found.decision is not None:
        rule, nodes = found.decision.rule, "; ".join(found.decision.nodes)
        text += f": decision {found.decision.number}, the rule {rule}, applied to {nodes}"
    if not found.culprits:
        return f"{text}. It cannot be switched off by name, only with all others."
    others = "".join(f" So does switching off {' and '.join(x)}." for x in found.alternatives)
    return f"{text}. Switching off {' and '.join(found.culprits)} cures the fault.{others}"


def _first_that_works(examination: Examination, remedies: Sequence[list[str]]) -> list[str]:
    source = examination.case.source
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        path = source if isinstance(source, Path) else Path(folder, "model.onnx")
        if isinstance(source, bytes):
            path.write_bytes(source)
        return next((x for x in remedies if examination.run(path, lines=x).is_good), [])
