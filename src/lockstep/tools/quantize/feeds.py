"""The feeds that a model is calibrated on, and those that are held out to judge the result."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.diagnosis.tolerances import flatten
from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument, unreadable
from lockstep.models.feeds import arrange_feed, host_feed
from lockstep.models.runner import Runner
from lockstep.program.signature import Signature
from lockstep.tools.inputs.images import ImageSettings
from lockstep.tools.inputs.reading import is_test_input, read_feed

Inputs = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
# Told what is being done, and how many of how many steps of that are done.
Steps = Callable[[str, int, int], None]

# One feed in so many is held out, so there must be at least as many.
_HELD_OUT_OF = 4


@dataclass(frozen=True, eq=False)
class Sample:
    """A feed that is read anew for each run, as a folder may hold more than memory does."""

    name: str
    read: Callable[[], Mapping[str, Any]]

    def run(
        self, runner: Runner, more: Mapping[str, Array] | None = None, only: Collection[str] = ()
    ) -> dict[str, Array]:
        """All outputs, or `only` those. `more` are inputs beside the feed's."""
        feed = {**self.read(), **(more or {})}
        try:
            outputs = zip(runner.output_names, runner.run(feed), strict=True)
        except InvalidArgument as error:
            raise InvalidArgument(f"{self.name}: {error}") from None
        return flatten({name: value for name, value in outputs if not only or name in only})


@dataclass(frozen=True)
class Samples:
    calibrating: list[Sample]
    held_out: list[Sample]


def gather_samples(
    signature: Signature, inputs: Inputs, images: ImageSettings | None, steps: Steps
) -> Samples:
    """Checks and splits the feeds. Of equal ones, the first counts, so none is on both sides."""
    if isinstance(inputs, str | os.PathLike):
        subject, paths = repr(os.fspath(inputs)), feed_paths(Path(inputs))
        samples = [
            Sample(str(path), functools.partial(read_feed, signature, path, images))
            for path in paths
        ]
    else:
        subject, feeds = "`inputs`", [inputs] if isinstance(inputs, Mapping) else inputs
        samples = [Sample(f"Feed {at}", _snapshot(feed).copy) for at, feed in enumerate(feeds)]
    distinct: dict[bytes, Sample] = {}
    for done, sample in enumerate(samples):
        steps("Reading feeds", done, len(samples))
        distinct.setdefault(_checked_digest(signature, sample), sample)
    if len(distinct) < _HELD_OUT_OF:
        repeats = f", but only {len(distinct)} different" if len(distinct) < len(samples) else ""
        raise InvalidArgument(
            f"{subject} has {len(samples)} feed(s){repeats}. Calibration needs at least "
            f"{_HELD_OUT_OF} different ones, and is better with a hundred. Give a folder of real "
            "inputs, each in a file of its own, as `numpy.savez(file, name=array)` writes it."
        )
    kept = list(distinct.values())
    held_out = kept[_HELD_OUT_OF - 1 :: _HELD_OUT_OF]
    return Samples([x for x in kept if x not in held_out], held_out)


def _snapshot(feed: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a feed, since a generator may fill the same arrays for each."""
    if not isinstance(feed, Mapping):
        raise InvalidArgument(
            f"A feed must be a dict from input names to arrays, not a {type(feed).__name__}."
        )
    return {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in feed.items()}


def feed_paths(path: Path) -> list[Path]:
    """The files and the `test_data_set` folders at any depth, apart from hidden ones."""
    try:
        return list(_walk(path, ()))
    except OSError as error:
        raise unreadable(error.filename, error) from None


def _walk(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    real = path.resolve(strict=True)
    if not path.is_dir() or any(map(is_test_input, os.listdir(path))):
        yield path
    elif real not in ancestors:
        entries = sorted(x for x in path.iterdir() if not x.name.startswith("."))
        # ONNX's test data lies beside its model.
        is_test_case = any(x.name.startswith("test_data_set") for x in entries)
        for entry in (x for x in entries if not (is_test_case and x.suffix == ".onnx")):
            yield from _walk(entry, (*ancestors, real))


def _checked_digest(signature: Signature, sample: Sample) -> bytes:
    feed, digest = sample.read(), hashlib.sha256()
    try:
        arrange_feed(signature, feed)
    except InvalidArgument as error:
        raise InvalidArgument(f"{sample.name}: {error}") from None
    for name, array in sorted(flatten(host_feed(feed)).items()):
        dtype = DType.of(array.dtype)
        if dtype.is_float and np.isnan(array).any():
            raise InvalidArgument(
                f"{sample.name}: Input {name!r} holds NaN, which has no range. Remove this feed."
            )
        digest.update(repr((name, array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.digest()
