"""Bound runs replay through copies, branches, loops and sizes that come from data."""

import numpy as np
import pytest
from support.engines import assert_same, skip_unless_present
from support.models import parse, random
from support.sessions import calls_to, session_on

import lockstep
from lockstep import OrtValue
from lockstep.runtime.execution import Execution


class Bound:
    """Inputs that keep their memory, and outputs that are bound to a device alone."""

    def __init__(self, place, model, results_on=None):
        skip_unless_present(place)
        self.place, self.session, self.inputs = place, session_on(place, model), {}
        self.binding = self.session.io_binding()
        for output in self.session.get_outputs():
            self.binding.bind_output(output.name, results_on or place)

    def run(self, **feed):
        for name, array in ((name, np.array(x)) for name, x in feed.items()):
            if name in self.inputs and tuple(self.inputs[name].shape()) == array.shape:
                self.inputs[name].update_inplace(array)
            else:
                self.inputs[name] = OrtValue.ortvalue_from_numpy(array, self.place)
                self.binding.bind_ortvalue_input(name, self.inputs[name])
        self.session.run_with_iobinding(self.binding)
        return self.binding.copy_outputs_to_cpu()


@pytest.fixture
def stepped(monkeypatch):
    return calls_to(monkeypatch, Execution, "run")


@pytest.mark.parametrize("results_on", ["cuda", "cpu"])
def test_cuda_copies_inputs_weights_and_twins_in_a_replay(results_on, stepped):
    text = """(float[N] x) => (float same, float y, float twin, float fixed) {
        same = Identity(x) y = Neg(x) twin = Identity(y) fixed = Identity(w) }"""
    bound = Bound("cuda", parse(text, w=random(3)), results_on)
    for seed, length in enumerate([5] * 5 + [9] * 5):
        x = random(length, seed=seed)
        assert_same(bound.run(x=x), [x, -x, -x, random(3)], rtol=0, atol=0)
    assert len(stepped) == 4


def test_cuda_copies_from_an_input_that_is_bound_anew():
    bound = Bound("cuda", parse("(float[N] x) => (float y) { y = Identity(x) }"))
    for seed in range(8):
        if seed > 3:
            bound.inputs.clear()
        np.testing.assert_array_equal(bound.run(x=random(5, seed=seed)), [random(5, seed=seed)])


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_branch_writes_straight_into_the_output(place, stepped):
    model = parse("""(float[N] x, bool flag) => (float y) {
        y = If(flag) <
            then_branch = first() => (float r) { r = Relu(x) },
            else_branch = second() => (float s) { s = Neg(x) }
        >
    }""")
    bound = Bound(place, model)
    for seed, flag in enumerate([True] * 5 + [False] * 5):
        x = random(7, seed=seed)
        np.testing.assert_array_equal(bound.run(x=x, flag=flag), [np.maximum(x, 0) if flag else -x])
    assert len(stepped) == 3


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_size_from_data_is_assumed_only_until_it_changes(place, stepped):
    bound = Bound(place, parse("(bool[N] x) => (int64 y) { y = NonZero(x) }"))
    for shift, count in enumerate([3] * 6 + [4] * 3 + [0, 3]):
        x = np.roll(np.arange(9) < count, shift)
        np.testing.assert_array_equal(bound.run(x=x)[0], np.nonzero(x))
    assert len(stepped) == 2 + 5


def test_cuda_replays_a_loop_and_follows_its_trips(stepped):
    model = parse("""(float[N] x, int64 trips) => (float last, float y) {
        last = Loop(trips, "", x) <body = body (int64 i, bool go, float[N] a)
            => (bool again, float[N] b) {
            again = Identity(go) number = Cast<to = 1>(i) b = Add(a, number) }>
        y = Neg(last)
    }""")
    bound = Bound("cuda", model)
    for seed, trips in enumerate([6] * 8 + [5, 0, 6]):
        x = random(5, seed=seed)
        last = x + np.float32(trips * (trips - 1) // 2)
        assert_same(bound.run(x=x, trips=trips), [last, -last])
    assert len(stepped) == 2 + 3
    assert bound.run(x=random(8), trips=6)[0].shape == (8,)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_replay_draws_new_samples(place, stepped):
    model = parse("(float[N] x) => (float y) { y = RandomNormalLike<seed = 1.0>(x) }")
    bound, x = Bound(place, model), random(6)
    found = [bound.run(x=x) for _ in range(6)]
    assert len(stepped) == 2
    plain = lockstep.InferenceSession(model.SerializeToString())
    assert_same(found, [plain.run(None, {"x": x}) for _ in range(6)])
