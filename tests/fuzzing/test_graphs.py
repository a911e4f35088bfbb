"""The quick mode, and the proof that its comparison is neither loose nor jumpy."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from support.engines import skip_unless_present
from support.models import parse, random

from fuzzing.graphs import cases
from fuzzing.judging import Judge
from fuzzing.properties import examples
from fuzzing.trial import CPU_ENGINES, GPU_ENGINES, try_case


@examples(30)
@given(cases)
def test_cpu_and_onnxruntime_agree_with_the_reference(case):
    onnx.shape_inference.infer_shapes(case.model, check_type=True, strict_mode=True)
    assert try_case(case, [*CPU_ENGINES, "onnxruntime", "sm_90-generic"]).faults == {}


@examples(20)
@given(cases)
def test_cuda_agrees_with_the_reference(case):
    skip_unless_present("cuda")
    assert try_case(case, GPU_ENGINES).faults == {}


def test_the_judge_sees_a_small_error_in_one_element():
    model = parse("(float[M, 64] x) => (float y) { p = MatMul(x, w) y = Tanh(p) }", w=random(64, 8))
    expectation = Judge(model).expect({"x": random(50, 64) / 8})
    (y,) = expectation.results
    assert expectation.fault_in([np.nextafter(y, np.float32(2))]) is None
    for wrong in (y[7, 3] + 5e-5, np.nan):
        spoilt = y.copy()
        spoilt[7, 3] = wrong
        assert "at (7, 3)" in expectation.fault_in([spoilt])


@pytest.mark.parametrize(("guess", "is_allowed"), [([0, 1], True), ([1, 1], True), ([0, 0], False)])
def test_the_judge_lets_rounding_decide_only_a_tie(guess, is_allowed):
    graph = (
        "(float[2, 3] x) => (int64 y) { p = MatMul(x, w) y = ArgMax<axis = 1, keepdims = 0>(p) }"
    )
    model = parse(graph, w=np.float32([[0.1, 0.3], [0.2, 0.2], [0.3, 0.1]]))
    expectation = Judge(model).expect({"x": np.float32([[1, 1, 1], [1.001, 1, 1]])})
    assert (expectation.fault_in([np.array(guess)]) is None) == is_allowed
