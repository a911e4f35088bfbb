"""What the scripts share: sessions, the check against onnxruntime, and Markdown rows."""

from pathlib import Path
from typing import Any

import lockstep
from benchmarks.zoo.cache import Feed
from benchmarks.zoo.comparisons import worst_difference
from lockstep.diagnosis.tolerances import Difference

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def open_lockstep(
    model: Path, device: str = "cpu", precision: str = "fp32", threads: int = 0
) -> lockstep.InferenceSession:
    options = lockstep.SessionOptions(intra_op_num_threads=threads)
    return lockstep.InferenceSession(
        model, options, [(PROVIDERS[device], {"precision": precision})]
    )


def check(model: str, feed: Feed, ours: Any, theirs: Any, precision: str = "fp32") -> Difference:
    """`ours` and `theirs` are sessions of the zoo's model of that name."""
    names = [output.name for output in theirs.get_outputs()]
    actual, expected = (dict(zip(names, x.run(None, feed), strict=True)) for x in (ours, theirs))
    return worst_difference(model, feed, actual, expected, precision)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
