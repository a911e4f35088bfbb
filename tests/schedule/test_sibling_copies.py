"""Many copies of one shape share their launches on the GPU."""

import numpy as np
import pytest
from support.compiling import compile_for, gpu_target
from support.engines import assert_equal, run
from support.models import parse, random


def split(kind, shape, axis, count):
    names = [f"y{number}" for number in range(count)]
    return parse(f"""({kind}[{shape}] x) => ({", ".join(f"{kind} {x}" for x in names)}) {{
        {", ".join(names)} = Split<axis = {axis}, num_outputs = {count}>(x)
    }}""")


def kinds_on_the_gpu(model):
    (segment,) = compile_for(model, gpu_target(90)).schedule.steps
    return [kernel.template.kernel.kind for kernel in segment.kernels]


@pytest.mark.parametrize(
    ("kind", "declared", "shape", "axis"),
    [
        ("float", "N, 21, 8", (5, 21, 8), 1),
        ("float", "N, 21, M", (5, 21, 3), 1),
        ("float", "N, 21", (300, 21), 1),
        ("float16", "42, 8", (42, 8), 0),
        ("bool", "N, 84", (9, 84), 1),
        ("int64", "N, 21, 2", (0, 21, 2), 1),
    ],
)
def test_a_split_into_many_gives_each_piece(device, kind, declared, shape, axis):
    x = (9 * random(*shape)).clip(0).astype({"float": "f4"}.get(kind, kind))
    model = split(kind, declared, axis, 21)
    assert_equal(run(model, {"x": x}, device), np.split(x, 21, axis))
    assert len(kinds_on_the_gpu(model)) <= 6


def test_a_few_copies_keep_their_own_kernels():
    assert kinds_on_the_gpu(split("float", "N, 3, 8", 1, 3)) == ["map"] * 3


def test_copies_of_each_other_keep_their_order(device):
    nodes = " ".join(f"y{i + 1} = Slice(y{i}, last, far, axis, back)" for i in range(7))
    outputs = ", ".join(f"float y{i + 1}" for i in range(7))
    numbers = {"last": -1, "far": -99, "axis": 1, "back": -1}
    constants = {name: np.array([number]) for name, number in numbers.items()}
    model, x = parse(f"(float[5, 8] y0) => ({outputs}) {{ {nodes} }}", **constants), random(5, 8)
    assert_equal(run(model, {"y0": x}, device), [x[:, ::-1], x] * 3 + [x[:, ::-1]])
