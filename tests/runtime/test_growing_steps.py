"""Bound runs whose inputs change while their outputs stay, as the steps of a decoder do."""

import numpy as np
import pytest
from support.engines import assert_same, skip_unless_present
from support.models import parse, random, whole
from support.sessions import calls_to, session_on

from lockstep import OrtValue
from lockstep.errors import InvalidArgument
from lockstep.runtime.cuda.graphs import Graph
from lockstep.runtime.execution import Execution

# It adds a row to a state in place. `scale` broadcasts only in a second variant.
STEP = parse("""(float[8, 4] state, float[T, 4] history, float[S, 4] scale, int64[1, 1] at)
    => (float y, float next) {
    scaled = Mul(history, scale)
    axis = Constant <value_ints = [0]> ()
    row = ReduceSum(scaled, axis)
    next = ScatterND <reduction = "add"> (state, at, row)
    y = ReduceSum(next, axis)
}""")


class Steps:
    def __init__(self, device, inputs_on):
        skip_unless_present(device)
        self.session, self.expected = session_on(device, STEP), np.zeros((8, 4), np.float32)
        self.binding, self._inputs_on = self.session.io_binding(), inputs_on
        self.state = OrtValue.ortvalue_from_numpy(self.expected.copy(), device)
        self.binding.bind_output("y", device)

    def take(self, history, scale, at):
        for name, x in {"history": history, "scale": scale, "at": np.int64([[at]])}.items():
            self.binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(x, self._inputs_on))
        self.binding.bind_ortvalue_input("state", self.state)
        self.binding.bind_ortvalue_output("next", self.state)
        self.session.run_with_iobinding(self.binding)
        self.expected[at] += (history * scale).sum(0)
        assert_same(self.binding.copy_outputs_to_cpu(), [self.expected.sum(0)[None], self.expected])

    def grow(self, lengths):
        for length in lengths:
            self.take(random(length, 4), random(length, 4, seed=1), length % 8)


@pytest.fixture(params=["cpu from cpu", "cuda from cpu", "cuda from cuda"])
def steps(request):
    return Steps(*request.param.split(" from "))


def test_a_step_is_a_replay_whatever_its_length(steps, monkeypatch):
    steps.grow([2, 3])
    stepped = calls_to(monkeypatch, Execution, "run")
    steps.grow([4, 5, 30, 31, 6, 6])
    assert not stepped


def test_a_failed_guard_or_check_updates_nothing(steps):
    steps.grow([2, 3, 4])
    steps.take(random(5, 4), random(1, 4), 1)
    steps.grow([6, 7, 8])
    with pytest.raises(InvalidArgument, match="Mul"):
        steps.take(random(5, 4), random(3, 4), 1)
    steps.grow([9, 10, 11])


def test_an_input_that_moves_onto_an_output_is_read_before_it_is_overwritten(steps):
    steps.grow([2, 3, 8])
    steps.binding.bind_ortvalue_input("history", steps.state)
    steps.session.run_with_iobinding(steps.binding)
    steps.expected[0] += (steps.expected * random(8, 4, seed=1)).sum(0)
    assert_same(steps.state.numpy(), steps.expected)
    steps.grow([4, 5])


def test_a_state_that_is_bound_apart_again_is_copied(steps):
    steps.grow([2, 3, 8])
    other = random(8, 4, seed=2)
    steps.binding.bind_ortvalue_input("state", OrtValue.ortvalue_from_numpy(other.copy()))
    steps.session.run_with_iobinding(steps.binding)
    other[0] += (random(8, 4) * random(8, 4, seed=1)).sum(0)
    assert_same(steps.state.numpy(), other)


def test_one_cuda_graph_serves_every_length(monkeypatch):
    skip_unless_present("cuda")
    layers = "\n".join(f"h{i + 1} = MatMul(h{i}, w)" for i in range(16))
    model = parse(
        f"""(float[16, 32] x, float[T] mask) => (float h16) {{
        length = ReduceSum(mask)
        h0 = Mul(x, length)
        {layers}
    }}""",
        w=np.eye(32, dtype=np.float32)[::-1].copy(),
    )
    session, x = session_on("cuda", model), whole(16, 32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("h16", "cuda")
    built, updated = (calls_to(monkeypatch, Graph, name) for name in ("__init__", "update"))
    # The last lengths take other kernels for their sum.
    for length in [*range(10, 20), 5000, 5001, 3]:
        binding.bind_cpu_input("mask", np.ones(length, np.float32))
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [x * length])
        assert length != 19 or (len(built) == 1 and len(updated) >= 5)
