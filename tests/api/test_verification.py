"""Planted faults of the optimizer are undone, or else found by `SessionOptions.verify`."""

import dataclasses

import numpy as np
import pytest
from support.compiling import compile_for
from support.engines import assert_same, run
from support.models import parse, random

import lockstep
from lockstep.api import verification
from lockstep.compiler.ir import primitives as prim
from lockstep.compiler.ir.expressions import Tensor
from lockstep.compiler.ir.sizes import Index
from lockstep.compiler.ir.verify import verify_primitives
from lockstep.compiler.rewrite.driver import RULES
from lockstep.compiler.rewrite.neighbourhood import whole
from lockstep.compiler.schedule import epilogues
from lockstep.dtypes import DType
from lockstep.errors import CompilerError

GRAPH = """(float[N, 8] x, float[M, 8] bias) => (float y) {
    [first] active = Relu(x)
    [product] sums = MatMul(active, w)
    [last] y = Add(sums, bias)
}"""
MODEL, FEED = parse(GRAPH, w=random(8, 8)), {"x": random(5, 8), "bias": random(5, 8, seed=1)}


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path))


def plant(monkeypatch, change):
    def rule(graph, step):
        return change(step) if isinstance(step, prim.MatMul) else None

    monkeypatch.setitem(RULES, "planted", rule)


def verifying(model, provider="CPUExecutionProvider"):
    options = lockstep.SessionOptions(verify=True)
    return lockstep.InferenceSession(model.SerializeToString(), options, [provider])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda step: [dataclasses.replace(step, left=step.output)], "before it is defined"),
        (lambda step: [dataclasses.replace(step, left=step.right)], "wrong shape"),
        (lambda step: [step, step], "a second time"),
        (lambda step: [], "does not define"),
        (lambda step: step.missing, "AttributeError"),
    ],
)
@pytest.mark.usefixtures("undoes_an_optimization")
def test_a_broken_rewrite_is_undone_with_a_warning(monkeypatch, caplog, change, reason):
    plant(monkeypatch, change)
    assert_same(run(MODEL, FEED, "cpu"), run(MODEL, FEED, "reference"))
    assert "'planted' was undone" in caplog.text and reason in caplog.text


@pytest.mark.parametrize(
    "merge",
    [lambda contraction, reader, load: reader, lambda *parts: parts[3]],
    ids=["wrong", "raises"],
)
@pytest.mark.usefixtures("undoes_an_optimization")
def test_a_broken_fusion_is_undone_and_the_others_stay(monkeypatch, caplog, merge):
    monkeypatch.setattr(epilogues, "_merged", merge)
    model = parse(
        "(float[N, 8] x) => (float y) { a = Neg(x) b = Relu(a) p = MatMul(b, w) y = Relu(p) }",
        w=random(8, 20),
    )
    feed = {"x": FEED["x"]}
    assert_same(run(model, feed, "cpu"), run(model, feed, "reference"))
    assert "was undone" in caplog.text
    assert {x.rule for x in compile_for(model).ledger.applied} == {"fuse_map"}


def tensor(*shape, dtype=DType.FLOAT32):
    return Tensor("t", dtype, shape, np.zeros(shape, dtype.numpy))


def result(*shape, dtype=DType.FLOAT32):
    return Tensor("r", dtype, shape)


def broken_primitives():
    row, flag, count = tensor(4), tensor(dtype=DType.BOOL), tensor(dtype=DType.INT64)
    no_graph, foreign = prim.Graph((), (), (count,)), row[Index("other", 4)]
    inner = prim.Graph((), (prim.Map(result(4), foreign),), ())
    return [
        prim.Map(result(4), foreign),
        prim.Reduce(result(4), "sub", (2,), whole(row)),
        prim.MatMul(result(2, 5), tensor(2, 3), tensor(4, 5)),
        prim.Conv(result(1, 2, 4), tensor(1, 3, 4), tensor(2, 4, 1), (1,), (1,), (0,), 1),
        prim.Attention(result(2, 5), tensor(2, 3), tensor(3, 4), tensor(6, 5), row[0]),
        prim.Scan(result(4), "add", row, 1),
        prim.Sort(result(4, dtype=DType.INT64), row),
        prim.Scatter(result(4), row, (2,), (0, 0), row[0], flag[()], None),
        prim.Condition(foreign < 0),
        prim.ReadBack((), frozenset(), count, ()),
        prim.If((result(),), frozenset(), flag, (no_graph, no_graph)),
        prim.Loop((), frozenset(), count, None, (), None, frozenset(), inner),
    ]


@pytest.mark.parametrize("step", broken_primitives(), ids=lambda step: type(step).__name__)
def test_the_verifier_checks_every_primitive(step):
    with pytest.raises(CompilerError):
        verify_primitives([step], ())


def test_verify_names_the_first_wrong_node_at_every_run(monkeypatch):
    plant(monkeypatch, lambda step: [prim.Map(step.output, whole(step.left), origins=step.origins)])
    session = verifying(MODEL)
    for run_options in (None, lockstep.RunOptions()):
        with pytest.raises(
            CompilerError, match=r"output 'y' differs.* MatMul node 'product' is wrong"
        ):
            session.run(None, FEED, run_options)


@pytest.mark.parametrize("provider", lockstep.get_available_providers(), ids=str.lower)
def test_verify_checks_each_variant_once(monkeypatch, provider):
    checked, reference = [], verification.open_reference
    monkeypatch.setattr(
        verification, "open_reference", lambda *x: checked.append(x) or reference(*x)
    )
    session = verifying(MODEL, provider)
    for rows, bias_rows, count in [(5, 5, 1), (7, 7, 1), (5, 1, 2), (5, 5, 2), (3, 1, 2)]:
        feed = {"x": random(rows, 8), "bias": random(bias_rows, 8)}
        assert_same(session.run(None, feed), run(MODEL, feed, "reference"))
        assert len(checked) == count


def test_verify_lets_random_numbers_differ():
    model = parse("(float[N] x) => (float y) { r = RandomNormalLike(x) y = Add(x, r) }")
    assert verifying(model).run(None, {"x": random(50)})[0].shape == (50,)
