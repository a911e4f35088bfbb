"""The bounds on statistics are six standard deviations or more."""

import numpy as np
import pytest
from support.engines import open_model, run
from support.models import parse
from support.sessions import session_on

import lockstep
from lockstep.host import randomness

COUNT = 40_000
ZEROS = {"x": np.zeros(COUNT, np.float32)}


def like(node, result="float"):
    return parse(f"(float[N] x) => ({result} y, {result} z) {{ y = {node}(x) z = {node}(x) }}")


@pytest.mark.parametrize(("dtype", "name"), [(1, "float"), (10, "float16"), (11, "double")])
def test_uniform_values_fill_their_range(dtype, name, device):
    values, _ = run(like(f"RandomUniformLike<dtype={dtype}>", name), ZEROS, device)
    assert values.min() >= 0 and values.max() < 1
    np.testing.assert_allclose(np.histogram(values, 8, (0, 1))[0], COUNT / 8, rtol=0.09)


def test_normal_values_are_independent(device):
    runner = open_model(like("RandomNormalLike<mean=3.0, scale=2.0>"), device)
    (first, other_node), (other_run, _) = runner.run(ZEROS), runner.run(ZEROS)
    np.testing.assert_allclose([first.mean(), first.std()], [3, 2], atol=0.07)
    assert abs(np.mean(abs(first - 3) < 2) - 0.6827) < 0.015
    for other in (other_node, other_run, np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.035
    # Neighbours come from one draw.
    assert abs(np.corrcoef(abs(first - 3).reshape(-1, 2).T)[0, 1]) < 0.045
    assert runner.run({"x": ZEROS["x"][:0]})[0].shape == (0,)


def test_a_seed_gives_the_same_values_on_every_device(device):
    model = like("RandomUniformLike<seed=7.0>")
    np.testing.assert_array_equal(run(model, ZEROS, device), run(model, ZEROS, "reference"))


def test_each_iteration_draws_anew(device):
    model = parse(
        """(int64 trips) => (float y) {
            y = Loop(trips, "") <body = step (int64 i, bool going) => (bool again, float draws) {
                again = Identity(going)
                draws = RandomUniform<shape=[2], seed=1.0>()
            }>
        }"""
    )
    assert len(np.unique(run(model, {"trips": np.array(5)}, device)[0])) == 10


def test_bernoulli_follows_its_chances(device):
    model = parse("(float[N, 3] x) => (bool y) { y = Bernoulli<dtype=9>(x) }")
    [draws] = run(model, {"x": np.tile(np.float32([0, 0.3, 1]), (COUNT, 1))}, device)
    never, sometimes, always = draws.mean(0)
    assert (never, always) == (0, 1) and abs(sometimes - 0.3) < 0.015


def test_multinomial_follows_its_logits(device):
    model = parse(f"(float[N, C] x) => (int32 y) {{ y = Multinomial<sample_size={COUNT}>(x) }}")
    logits = np.float32([[-np.inf, 1000, 1000, -np.inf], np.log([1, 2, 3, 4])])
    halves, rising = (np.bincount(row, minlength=4) for row in run(model, {"x": logits}, device)[0])
    assert halves[0] == halves[3] == 0
    expected = [[0, 0.5, 0.5, 0], [0.1, 0.2, 0.3, 0.4]]
    np.testing.assert_allclose(np.array([halves, rising]) / COUNT, expected, atol=0.016)


def test_dropout_drops_only_while_training(device):
    model = parse(
        """(float[N] x, float ratio, bool on) => (float y, bool kept) {
            y, kept = Dropout(x, ratio, on)
        }"""
    )
    runner = open_model(model, device)
    feed = {"x": np.ones(COUNT, np.float32), "ratio": np.array(0.75, np.float32)}
    values, kept = runner.run(feed | {"on": np.array(True)})
    assert np.array_equal(values, kept * 4) and abs(kept.mean() - 0.25) < 0.015
    values, kept = runner.run(feed | {"on": np.array(False)})
    assert kept.all() and np.array_equal(values, feed["x"])


SEEDED = like("RandomUniformLike<seed=7.0>")
FEW = {"x": np.zeros(8, np.float32)}


def stream(runner, feeds):
    return np.array([runner.run(feed)[0] for feed in feeds])


def test_a_seeded_stream_continues_and_a_new_session_restarts_it(device):
    samples = stream(open_model(SEEDED, device), [FEW] * 6)
    assert len(np.unique(samples)) == samples.size
    np.testing.assert_array_equal(samples, stream(open_model(SEEDED, "reference"), [FEW] * 6))


def test_a_failed_guard_neither_repeats_nor_skips_samples(device):
    model = parse(
        """(float[N] x, float[M] other) => (float y, float z) {
            y = RandomUniformLike<seed=7.0>(x)
            z = Add(x, other)
        }"""
    )
    steady, changing = (
        stream(open_model(model, device), [FEW | {"other": FEW["x"][:n]} for n in lengths])
        for lengths in ([8, 8, 8, 8, 8], [8, 1, 8, 1, 1])
    )
    np.testing.assert_array_equal(changing, steady)


def test_a_sample_may_decide_an_axis(device):
    model = parse(
        """(float[2, 3] x) => (float y) {
            sample = RandomUniform<shape=[1], high=2.0, seed=3.0>()
            axis = Cast<to=7>(sample)
            y = ReduceSum<keepdims=0>(x, axis)
        }"""
    )
    runner = open_model(model, device)
    assert {len(runner.run({"x": np.ones((2, 3), np.float32)})[0]) for _ in range(16)} == {2, 3}


def test_bound_and_verified_runs_follow_the_same_stream(caplog):
    expected = stream(open_model(SEEDED, "reference"), [FEW] * 4)
    settings = lockstep.SessionOptions()
    settings.verify = True
    verified = session_on("cpu", SEEDED, settings)
    np.testing.assert_array_equal([verified.run(["y"], FEW)[0] for _ in range(4)], expected)
    assert not caplog.records

    session, target = session_on("cpu", SEEDED), np.empty(8, np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEW["x"])
    binding.bind_ortvalue_output("y", lockstep.OrtValue.ortvalue_from_numpy(target))
    for samples in expected:
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(target, samples)


def test_set_seed_fixes_the_streams_of_later_sessions(device, monkeypatch):
    monkeypatch.setattr(randomness, "_default_seed", None)
    model = like("RandomUniformLike")

    def samples(seed, where):
        lockstep.set_seed(seed)
        runner = open_model(model, where)
        lockstep.set_seed(99)
        return stream(runner, [FEW] * 3)

    first = samples(-5, device)
    assert len(np.unique(first)) == first.size
    np.testing.assert_array_equal(first, samples(-5, "reference"))
    assert not np.isin(first, samples(6, "reference")).any()


def test_multinomial_finds_each_likely_class_of_a_large_vocabulary(device):
    model = parse("(float[1, C] x) => (int32 y) { y = Multinomial<sample_size=400>(x) }")
    likely = [0, 47, 48, 2303, 2304, 4607, 4608, 4999]
    logits = np.full((1, 5000), -np.inf, np.float32)
    logits[0, likely] = 0
    assert np.unique(run(model, {"x": logits}, device)[0]).tolist() == likely
