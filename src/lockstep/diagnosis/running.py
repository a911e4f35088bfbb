"""What a diagnosis needs of an engine, and the ways in which a run can fail."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx

from lockstep.errors import LockstepError

Values = Mapping[str, Any]
# Runs a model on a feed, and gives its outputs in order. It raises a LockstepError if it cannot.
Execute = Callable[[Path | bytes, Values], list[Any]]

# Protocol buffers end at 2 GiB.
_MOST_INLINE_BYTES = 1 << 30


class RunFailed(LockstepError):
    """A run that gave no outputs.

    `kind` is error, crash, hang, fallback (to another provider) or absent (engine or device).
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind

    def resembles(self, other: RunFailed) -> bool:
        """Whether both are the same fault, though met in other models or at other sizes."""
        if self.kind != other.kind or self.kind != "error":
            return self.kind == other.kind
        ours, theirs = _words(str(self)), _words(str(other))
        return len(ours & theirs) >= 0.8 * len(ours | theirs)


def _words(message: str) -> set[str]:
    """A message's words, without numbers, paths, and names in quotes or brackets."""
    general = re.sub(r"'[^']*'|\"[^\"]*\"|\([^()]*\)|\S*/\S*", " ", message)
    return set(re.findall("[A-Za-z]{2,}", general))


def attempt(
    execute: Execute, source: Path | bytes, names: list[str], feed: Values
) -> dict[str, Any] | RunFailed:
    """The outputs under their `names`, or what kept the engine from giving them."""
    try:
        return dict(zip(names, execute(source, feed), strict=True))
    except RunFailed as failure:
        return failure
    except LockstepError as error:
        return RunFailed("error", str(error))


@contextlib.contextmanager
def stored(model: onnx.ModelProto) -> Iterator[Path | bytes]:
    if _is_small(model):
        yield model.SerializeToString()
        return
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        save_model(model, Path(folder, "model.onnx"))
        yield Path(folder, "model.onnx")


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """Writes a model, and a large one's weights into a second file beside it."""
    if _is_small(model):
        path.write_bytes(model.SerializeToString())
        return
    weights = path.with_name(f"{path.name}.data")
    weights.unlink(missing_ok=True)
    onnx.save_model(deepcopy(model), path, save_as_external_data=True, location=weights.name)


def _is_small(model: onnx.ModelProto) -> bool:
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer) < _MOST_INLINE_BYTES
