"""Writes docs/operators.md from the registry. Run it after adding an operator."""

from __future__ import annotations

import itertools
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

import onnx

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "operators.md"
sys.path.insert(0, str(ROOT / "src"))

from lockstep.compiler.lowering.registry import ANY_DOMAIN, all_lowerings  # noqa: E402

INTRODUCTION = """\
# Operators

`scripts/list_operators.py` writes this page. Each operator has one definition, from which the code
for every device is generated, so the list is the same for the CPU and the GPU. An operator has the
meaning it had in the model's opset, from opset 7 on. A model with any other operator is refused at
load, unless the model defines it as a function. The node tests of the standard that fail are
listed, with reasons, in `tests/conformance/known_failures.py`.
[Moving from onnxruntime](from-onnxruntime.md) lists where results differ from onnxruntime's.

- An integer division by zero, or an index, position or length out of range, fails the run with an
  error that names the node, on every device.
- Random operators continue their stream from run to run, and a new session starts it again. Those
  without a `seed` attribute draw fresh numbers, unless `lockstep.set_seed(n)` was called before the
  session was made.
- Regular expressions are RE2's, and match in linear time.

The codebooks of the GGUF formats, in `compiler/ops/families/gguf/codebooks.json`, are GGML's
tables: copyright the ggml authors, under the MIT license in `codebooks.LICENSE` beside them.
"""

PLUGINS = """\
## TensorRT's plugins

As in TensorRT, these are found by their names, in any domain. Suppression gives a fixed number of
rows, so nothing is read back from a GPU. They follow the plugins' published descriptions and are
tested against NumPy, not against TensorRT. Known differences:

- Scores are sorted exactly, whatever `scoreBits` says, and equal ones keep their order.
- With `isNormalized=0`, `BatchedNMS` counts one common pixel for any two boxes that lie apart.
  lockstep counts only what they share.
- mmdeploy's `TRTBatchedNMS` gives labels and indices as int64, which is their exported type.
"""


def qualified(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name


def listing(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100) or "None."


def own_operators() -> str:
    """The part of the page that does not depend on the version of onnx."""
    sections = [INTRODUCTION]
    entries = sorted(all_lowerings().items(), key=lambda x: (x[0][0] == ANY_DOMAIN, x[0]))
    for domain, operators in itertools.groupby(entries, lambda entry: entry[0][0]):
        families: dict[str, list[str]] = {}
        for (_, name), versions in operators:
            module = versions[max(versions)].__module__
            families.setdefault(module.partition(".families.")[2], []).append(f"`{name}`")
        rows = [f"| {family} | {', '.join(names)} |" for family, names in sorted(families.items())]
        table = "\n".join(["| Module in `compiler/ops/families` | Operators |", "|---|---|", *rows])
        title = PLUGINS if domain == ANY_DOMAIN else f"## {domain or 'ai.onnx'}\n"
        sections.append(f"{title}\n{table}\n")
    return "\n".join(sections)


def standard_operators() -> str:
    expanded, missing = [], []
    for schema in onnx.defs.get_all_schemas():
        if (schema.domain, schema.name) not in all_lowerings():
            is_function = schema.has_function or schema.has_context_dependent_function
            (expanded if is_function else missing).append(qualified(schema.domain, schema.name))
    return (
        f"## The rest of onnx {onnx.__version__}\n\n"
        f"These run through the standard's function for them:\n\n{listing(expanded)}\n\n"
        f"These are not supported:\n\n{listing(missing)}\n"
    )


def page() -> str:
    return f"{own_operators()}\n{standard_operators()}"


if __name__ == "__main__":
    PAGE.write_text(page())
