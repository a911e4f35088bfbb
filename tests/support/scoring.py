"""A model for the tests of batch jobs and serving: the sum of each row's embeddings."""

import json

import onnx
import pyarrow as pa
import pyarrow.parquet as parquet
from numpy.testing import assert_allclose

from lockstep.batch.worker import Worker
from lockstep.scoring.model import Model
from support.models import parse, random

TABLE = random(10, 4)
SUM = "(int64[N, T] ids) => (float y) { e = Gather(w, ids) y = ReduceSum<keepdims=0>(e, axes) }"


def save(folder, graph=SUM, **weights):
    weights = {"w": TABLE, "axes": [1]} | weights if graph is SUM else weights
    onnx.save(parse(graph, **weights), path := folder / "model.onnx")
    return path


def sample(key):
    """Rows of three lengths, of which 30 in a row all differ."""
    return [key % 10] * (1 + key % 3)


def expected(ids):
    return TABLE[ids].sum(axis=-2)


def count_runs(monkeypatch):
    """A list that gets the feed of every run from now on."""
    feeds, run = [], Model.run

    def counted(model, feed):
        feeds.append(feed)
        return run(model, feed)

    monkeypatch.setattr(Model, "run", counted)
    return feeds


def write_rows(path, keys, bad=(), group=10):
    path.parent.mkdir(exist_ok=True)
    ids = [[99] if key in bad else sample(key) for key in keys]
    parquet.write_table(pa.table({"key": keys, "ids": ids}), path, row_group_size=group)


def assert_scored(output, count, bad):
    """The folder has each of the rows of `write_rows` once and in order, and nothing else."""
    rows = parquet.read_table(output).to_pydict()
    assert rows["key"] == list(range(count))
    assert [key for key, error in enumerate(rows["error"]) if error] == bad
    good = [key for key in range(count) if key not in bad]
    assert_allclose([rows["y"][key] for key in good], [expected(sample(key)) for key in good], 1e-6)
    failures = map(json.loads, (output / "_failures.jsonl").read_text().splitlines())
    assert [failure["row"] for failure in failures] == bad
    others = {path.name for path in output.iterdir() if path.suffix != ".parquet"}
    assert others == {"_failures.jsonl", "_SUCCESS"}


def own_job(folder):
    """The words of a job with four pieces, whose model is the operator of `save_operators`."""
    model = parse("(float[N] x) => (float[N] y) { y = acme.Own(x) }", domains={"acme": 1})
    onnx.save(model, path := folder / "own.onnx")
    parquet.write_table(pa.table({"x": [1.0, 2.0, 3.0, 4.0]}), source := folder / "own.parquet")
    return ["batch", path, source, "--output", folder / "out", "--batch-size", 1, "--workers", 1]


def save_operators(folder, factor, top="", crashes_while=""):
    """It multiplies by the expression `factor`. While that file exists, the last row crashes it."""
    (file := folder / "operators.py").write_text(
        f"""
import functools, os, tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import numpy as np
HERE = Path(__file__).parent
{top}
def own(x):
    if 4 in x and os.path.exists({str(crashes_while)!r}):
        os._exit(1)
    return x * {factor}
def register(options):
    options.add_numpy_operator('acme', 'Own', own)
"""
    )
    return file


def own_results(folder):
    """The factor in each row that `own_job` has scored so far."""
    rows = parquet.read_table(folder / "out")["y"].to_pylist()
    return [y / x for x, y in enumerate(rows, 1)]


class InProcess:
    """A crew with a new worker for each call. `scored` has the numbers of all its pieces."""

    def __init__(self):
        self.scored, self._stops = [], []

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        pass

    def stop_after(self, pieces, error, action=lambda: None, times=1):
        self._stops += [(pieces, error, action)] * times

    def check(self, assignment, tables):
        return Worker(assignment).check(tables)

    def score(self, assignment, pieces):
        worker = Worker(assignment)
        for piece in pieces:
            if self._stops and self._stops[0][0] == len(self.scored):
                _, error, action = self._stops.pop(0)
                action()
                raise error
            self.scored.append(piece.number)
            yield worker.score(piece)
