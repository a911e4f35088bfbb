"""Writes what a bug report needs beside a reduced model."""

from __future__ import annotations

import math
import platform
import re
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx

from lockstep.diagnosis.tolerances import differences, flatten
from lockstep.dtypes import DType
from lockstep.tools.archives import write_arrays
from lockstep.tools.diagnose.bisection import Bisection
from lockstep.tools.diagnose.examination import Examination

FILES = ("model.onnx", "inputs.npz", "expected.npz", "repro.py", "report.md")

_MOST_PRINTED_ELEMENTS = 16
_MOST_PRINTED_NODES = 50

_SCRIPT = '''\
"""Runs model.onnx on inputs.npz, and fails unless it gives expected.npz."""

import faulthandler
import os
import sys

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
faulthandler.enable()
faulthandler.dump_traceback_later({seconds}, exit=True)
os.chdir(os.path.dirname(os.path.abspath(__file__)))
path = "model.onnx"


def load(file, names):
    with np.load(file) as arrays:
        return dict(zip(names, [arrays[key] for key in arrays.files]))


def leaves(value):
    if isinstance(value, dict):
        return [np.array(sorted(value)), np.array([value[key] for key in sorted(value)])]
    if isinstance(value, list):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [value]


def is_close(actual, expected, tolerance):
    if actual.shape != expected.shape or not tolerance:
        return np.array_equal(actual, expected)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return False
    gaps, sizes = np.abs(actual[finite] - expected[finite]), np.abs(expected[finite])
    is_near_overall = np.linalg.norm(gaps) <= tolerance * np.linalg.norm(sizes)
    return is_near_overall and gaps.max(initial=0) <= 10 * tolerance * sizes.max(initial=0)


feed = load("inputs.npz", {inputs!a})
{opening}
outputs = leaves(session.run(None, feed))
if session.get_providers()[0] != {provider!a}:
    sys.exit(f"The model ran on {{session.get_providers()[0]}}.")

tolerances = {tolerances}
wanted = load("expected.npz", tolerances)
is_right = len(outputs) == len(wanted)
for actual, (name, expected) in zip(outputs, wanted.items()):
    if not is_close(actual, expected, tolerances[name]):
        print(f"{{name!a}} is wrong.\\nExpected:\\n{{expected}}\\nActual:\\n{{actual}}")
        is_right = False
print("The results are right." if is_right else "The results are wrong.")
sys.exit(not is_right)
'''


def write_reproduction(
    folder: Path, reduced: Examination, cause: Bisection, unscrubbed: list[str] | None
) -> None:
    write_arrays(folder / "inputs.npz", reduced.case.feed)
    write_arrays(folder / "expected.npz", flatten(reduced.expected))
    (folder / "repro.py").write_text(_script(reduced), "utf-8")
    report = _report(reduced, cause, unscrubbed)
    (folder / "report.md").write_text(report, "utf-8", "backslashreplace")


def _script(reduced: Examination) -> str:
    pair, conversions = reduced.pair, []
    # A file of NumPy holds neither objects nor the narrow types.
    for name, array in reduced.case.feed.items():
        if (dtype := DType.of(array.dtype)) is DType.STRING:
            conversions.append(f"feed[{name!a}] = feed[{name!a}].astype(object)")
        elif not hasattr(np, dtype.label):
            conversions += [
                "import ml_dtypes",
                f"feed[{name!a}] = feed[{name!a}].astype('{dtype}')",
            ]
    judged = differences(reduced.expected, reduced.expected, pair.precision, pair.tolerance)
    return _SCRIPT.format(
        seconds=pair.tested.seconds,
        inputs=list(reduced.case.feed),
        opening="\n".join(conversions + pair.tested.opening_lines()),
        provider=pair.tested.providers[0],
        tolerances=ascii({x.name: min(x.tolerance, 1e300) for x in judged}),
    )


def _report(reduced: Examination, cause: Bisection, unscrubbed: list[str] | None) -> str:
    tested, trusted = reduced.pair.tested, reduced.pair.trusted
    model = reduced.search.network.model
    operators = ", ".join(dict.fromkeys(node.op_type for node in model.graph.node))
    suspect = " and ".join(cause.culprits) or re.sub(r"[^\w, ]", "", operators)[:100]
    parts = [
        f"# {tested.version}: {_SYMPTOMS.get(reduced.verdict.kind, 'wrong result')} from {suspect}",
        _fenced(f"{cause.symptom}\n{cause.summary}"),
        "## To reproduce",
        "Run `python repro.py` beside `model.onnx`, `inputs.npz` and `expected.npz`. The expected "
        f"values come from the runner `{trusted.name}` of {trusted.version}.",
    ]
    if len(model.graph.node) <= _MOST_PRINTED_NODES:
        parts.append(_fenced(_as_text(model)))
    actual = flatten(reduced.outcome.outputs)
    for name, expected in flatten(reduced.expected).items():
        if any(x.name == name for x in reduced.outcome.wrong):
            with np.printoptions(threshold=4 * _MOST_PRINTED_ELEMENTS):
                parts.append(
                    _fenced(f"{name!r}, expected:\n{expected}\nactual:\n{actual.get(name)}")
                )
    if cause.workaround:
        lines = ["path = 'model.onnx'", *cause.workaround]
        parts += ["## Workaround", _fenced("\n".join(lines), "python")]
    if unscrubbed is not None:
        left = "\n".join(unscrubbed) or "nothing"
        parts += ["## Data", "Weights, inputs and names are made up, except for:", _fenced(left)]
    system = f"{platform.system()} on {platform.machine()}"
    parts += ["## System", f"{tested.version}, {tested.providers[0]}, {system}"]
    return "\n\n".join(parts) + "\n"


_SYMPTOMS = {
    "error": "error",
    "crash": "crash",
    "hang": "hang",
    "fallback": "fallback to another provider",
    "nan": "NaN or infinity",
    "overflow": "fp16 overflow",
}


def _as_text(model: onnx.ModelProto) -> str:
    """The model in ONNX's text form, with only the type and the shape of large weights."""
    short = deepcopy(model)
    for tensor in short.graph.initializer:
        if math.prod(tensor.dims) > _MOST_PRINTED_ELEMENTS:
            bare = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            tensor.CopyFrom(bare)
    try:
        return onnx.printer.to_text(short)
    except UnicodeError:
        return "The model's names are not valid text."


def _fenced(text: str, language: str = "") -> str:
    """A Markdown code block that no name from the model can break out of."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"
