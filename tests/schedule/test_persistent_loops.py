"""Loops with small bodies, which the GPU runs as one kernel."""

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target, kinds
from support.engines import (
    assert_matches_onnxruntime,
    assert_same,
    open_model,
    run,
    skip_unless_present,
)
from support.models import parse, random

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(operator, hidden, batch="N"):
    graph = f"""(float[T, {batch}, 5] x, int32[{batch}] lengths, float[2, {batch}, {hidden}] first)
        => (float y, float last) {{
        y, last = {operator} <hidden_size = {hidden}, direction = "bidirectional">
            (x, w, r, b, lengths, first)
    }}"""
    width = GATES[operator] * hidden
    return parse(
        graph, w=random(2, width, 5), r=random(2, width, hidden) / hidden, b=random(2, 2 * width)
    )


def scan(step):
    return parse(f"""(float[3, 6] first, float[T, 3, 6] x) => (float last, float y) {{
        last, y = Scan <num_scan_inputs = 1, body = step (float[3, 6] h, float[3, 6] now)
            => (float[3, 6] next, float[3, 6] out) {{ {step} }}> (first, x)
    }}""")


def kinds_on_a_gpu(model):
    return set(kinds(compile_for(model, gpu_target(75))))


@pytest.mark.parametrize("operator", GATES)
def test_only_a_narrow_layer_is_one_kernel(operator):
    assert kinds_on_a_gpu(layer(operator, 40)) & {"persistent", "loop"} == {"persistent"}
    assert kinds_on_a_gpu(layer(operator, 200)) & {"persistent", "loop"} == {"loop"}


@pytest.mark.parametrize("operator", GATES)
@pytest.mark.parametrize(("hidden", "batch"), [(1, "N"), (7, 1), (70, "N")])
def test_cuda_runs_a_narrow_layer(operator, hidden, batch):
    skip_unless_present("cuda")
    feeds = [
        {
            "x": random(steps, count, 5),
            "lengths": np.int32([steps, 1, steps // 2 + 1][:count]),
            "first": random(2, count, hidden),
        }
        for steps, count in ((1, 1), (9, 1 if batch == 1 else 3))
    ]
    assert_matches_onnxruntime(layer(operator, hidden, batch), feeds, "cuda")


@pytest.mark.parametrize("width", [6, 600])
@pytest.mark.parametrize(
    "step",
    [
        "next = Add(h, now)  other = Mul(h, g)",
        "next = Add(g, now)  other = Neg(h)",
        "turned = Gather <axis = 1> (h, backwards)  next = Add(turned, now)  other = Add(g, next)",
        "sum = Add(h, g)  next = Mul(sum, now)  other = Identity(next)",
    ],
    ids=["read-later", "swapped", "read-elsewhere", "same-twice"],
)
def test_cuda_overwrites_no_state_that_is_still_read(step, width):
    row = f"float[2, {width}]"
    graph = f"""({row} a, {row} b, float[T, 2, {width}] x) => (float c, float d, float y) {{
        c, d, y = Scan <num_scan_inputs = 1, body = step ({row} h, {row} g, {row} now)
            => ({row} next, {row} other, {row} out) {{ {step}  out = Identity(next) }}> (a, b, x)
    }}"""
    model = parse(graph, backwards=np.arange(width)[::-1].copy())
    assert "persistent" in kinds_on_a_gpu(model)
    skip_unless_present("cuda")
    runner = open_model(model, "cuda")
    for steps in (0, 1, 5):
        feed = {"a": random(2, width), "b": random(2, width), "x": random(steps, 2, width)}
        assert_same(runner.run(feed), run(model, feed, "reference"))


@pytest.mark.parametrize(
    ("step", "is_one_kernel"),
    [
        ("sum = Add(h, now)  next = Softmax(sum)  out = Mul(h, next)", True),
        ("sum = Add(h, now)  next = Softmax <axis = 0> (sum)  out = Neg(next)", False),
    ],
)
def test_cuda_keeps_the_loop_where_entries_meet(step, is_one_kernel):
    assert ("persistent" in kinds_on_a_gpu(scan(step))) == is_one_kernel
    skip_unless_present("cuda")
    runner = open_model(scan(step), "cuda")
    for steps in (0, 1, 6):
        feed = {"first": random(3, 6), "x": random(steps, 3, 6)}
        assert_same(runner.run(feed), run(scan(step), feed, "reference"))
