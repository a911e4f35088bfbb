"""Both commands, in processes of their own, give on a GPU what `run` gives on the CPU."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from numpy.testing import assert_allclose
from support.models import random
from support.scoring import save
from support.serving import call, server, start

import lockstep

GRAPH = "(int64[N] ids) => (float y) { e = Gather(table, ids) p = MatMul(e, w) y = Relu(p) }"
BAD = 77


@pytest.fixture(params=["cuda"])
def on(request):
    """An emulated GPU is in this process alone."""
    if (
        "CUDAExecutionProvider" not in lockstep.get_available_providers()
        or "EMULATE_GPU" in os.environ
    ):
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def case(tmp_path):
    """The model, ids of which one is out of range, and the result for each."""
    model, ids = save(tmp_path, GRAPH, table=random(50, 64), w=random(64, 32)), np.arange(200) % 50
    (wanted,) = lockstep.InferenceSession(model).run(None, {"ids": ids})
    ids[BAD] = 99
    return model, ids, np.delete(wanted, BAD, 0)


def test_serve(on, case):
    model, ids, wanted = case

    def ask(number):
        tensor = {"name": "ids", "datatype": "INT64", "shape": [1], "data": [number]}
        return call(port, "/v2/models/model/infer", {"inputs": [tensor]})

    with server(model, "--on", on) as (_, port), ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(ask, ids.tolist()))
        assert call(port, "/v2/health/ready")[0] == 200
    status, refusal = answers.pop(BAD)
    assert status == 400 and "index 99" in refusal["error"]
    assert_allclose([x["outputs"][0]["data"] for _, x in answers], wanted, 1e-4, 1e-4)


def test_batch(on, case, tmp_path):
    model, ids, wanted = case
    parquet.write_table(pa.table({"ids": ids}), source := tmp_path / "in.parquet")
    with start("batch", model, source, "--output", tmp_path / "out", "--on", on, "--json") as job:
        summary = json.loads(job.stdout.read())
    assert (summary["rows"], [x["row"] for x in summary["first_failures"]]) == (200, [BAD])
    assert_allclose(
        parquet.read_table(tmp_path / "out")["y"].drop_null().to_pylist(), wanted, 1e-4, 1e-4
    )
