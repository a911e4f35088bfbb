"""The quick mode."""

from random import Random

import onnx
import onnxruntime
import pytest
from hypothesis import given
from support.engines import skip_unless_present
from support.models import parse, random

from fuzzing.graphs import cases, generate
from fuzzing.products import long_product, wide_convolution
from fuzzing.properties import examples
from fuzzing.sketch import F32, Case, Sketch
from fuzzing.trial import CPU_ENGINES, GPU_ENGINES, Tally, try_case


def test_cpu_and_onnxruntime_agree_with_the_reference():
    """By seeds: Hypothesis' examples resemble each other, and vary with the imported modules."""
    tally, engines = Tally(), [*CPU_ENGINES, "onnxruntime", "sm_90-generic"]
    for seed in range(100, 130):
        case = generate(Random(seed))
        onnx.shape_inference.infer_shapes(case.model, check_type=True, strict_mode=True)
        tally.add(verdict := try_case(case, engines))
        assert verdict.faults == {}, f"seed {seed}"
    assert tally.shortfalls(engines) == []


def test_onnxruntime_confirms_the_lowering_of_many_graphs():
    """They need no compile, so they are cheap."""
    tally = Tally()
    for seed in range(100):
        tally.add(verdict := try_case(generate(Random(seed)), ["onnxruntime"]))
        assert verdict.faults == {}, f"seed {seed}"
    assert tally.shortfalls(["onnxruntime"]) == []


@pytest.mark.parametrize("engine", [CPU_ENGINES[0], *GPU_ENGINES])
@pytest.mark.parametrize(("move", "count"), [(wide_convolution, 14), (long_product, 5)])
def test_the_fastest_kernels_keep_each_error_to_its_own_terms(move, count, engine):
    skip_unless_present(engine)
    tally = Tally()
    for seed in range(count):
        sketch = Sketch(Random(seed), hard_share=1)
        if result := sketch.attempt(move, sketch.input((), F32)):
            tally.add(verdict := try_case(sketch.case([result]), [engine]))
            assert verdict.faults == {}, f"seed {seed}"
    assert tally.graphs > count / 2 and tally.shortfalls([engine]) == []


@examples(20)
@given(cases)
def test_cuda_agrees_with_the_reference(case):
    skip_unless_present("cuda")
    assert try_case(case, GPU_ENGINES).faults == {}


NEGATION = parse("(float[3] x) => (float y) { y = Neg(x) }"), [{"x": random(3)}]


@pytest.mark.parametrize("method", ["__init__", "run"])
def test_an_error_of_onnxruntime_is_a_finding(monkeypatch, method):
    monkeypatch.setattr(onnxruntime.InferenceSession, method, lambda *arguments: 1 / 0)
    assert "ZeroDivisionError" in try_case(Case(*NEGATION), ["onnxruntime"]).faults["onnxruntime"]


def test_a_run_that_onnxruntime_mostly_skips_falls_short():
    tally = Tally()
    for is_portable in (True, False, False):
        tally.add(try_case(Case(*NEGATION, is_portable), ["onnxruntime"]))
    (shortfall,) = tally.shortfalls(["onnxruntime"])
    assert "ran only 1 of 3 graphs" in shortfall
