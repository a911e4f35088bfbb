"""Memory that one large run needed goes back."""

import tracemalloc

import numpy as np
import pytest
from support.mock_driver import use_driver
from support.models import parse
from support.sessions import session_on

import lockstep
from lockstep.runtime import retention
from lockstep.runtime.retention import Retention

MIB = 1 << 20
MODEL = parse(
    "(float[N, 256] x) => (float y) { a = CumSum(x, one)  y = CumSum(a, one) }", one=np.array(1)
)
SMALL, LARGE = (np.ones((rows, 256), np.float32) for rows in (1, 16 << 10))


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    return request.param


@pytest.fixture
def held(place, monkeypatch, tmp_path):
    """Gives the MiB that are allocated on the device."""
    if place == "cuda":
        driver = use_driver(monkeypatch, tmp_path)
        yield lambda: sum(nbytes for _, nbytes in driver.allocated.values()) // MIB
    else:
        session_on(place, MODEL)  # The compiler's own memory is not counted.
        tracemalloc.start()
        yield lambda: tracemalloc.get_traced_memory()[0] // MIB
        tracemalloc.stop()


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_streak_of_small_runs_frees_what_a_large_one_needed(place, held, repeats):
    session = session_on(place, MODEL)
    for x in [*[LARGE] * repeats, SMALL]:
        session.run(None, {"x": x})
    assert held() >= 32
    session.run(None, {"x": SMALL})
    assert held() < 2


def test_an_output_that_outlives_the_large_arena_is_freed_too(place, held):
    session = session_on(place, MODEL)
    binding = session.io_binding()
    binding.bind_cpu_input("x", LARGE)
    binding.bind_output("y", place)
    for _ in range(3):
        session.run_with_iobinding(binding)
    for _ in range(2):
        session.run(None, {"x": SMALL})
    del binding
    assert held() < 2


def test_the_run_entry_frees_the_named_devices_memory_at_once(place, held):
    session, names = session_on(place, MODEL), ["cpu:0", "gpu:0"]
    own = names.pop(place == "cuda")
    for value, is_freed in [(names[0], False), (own, True), ("cpu:0;gpu:0", True)]:
        options = lockstep.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", value)
        for _ in range(3):
            session.run(None, {"x": LARGE}, options)
            assert (held() < 2) == is_freed


@pytest.mark.parametrize("place", ["cpu"])
def test_without_the_arena_no_run_keeps_memory(place, held):
    session = session_on(place, MODEL, lockstep.SessionOptions(enable_cpu_mem_arena=False))
    for x in (LARGE, LARGE, LARGE, SMALL, SMALL, SMALL):
        assert session.run(None, {"x": x})[0][-1, -1] == 256 * 257 / 2
        assert held() < 2


def falls(policy, demands):
    count = 0
    for demand in demands:
        before = policy.peak
        policy.note(demand)
        count += policy.peak < before
    return count


@pytest.mark.parametrize(("between", "expected"), [(1, 0), (5, 1), (100, 3)])
def test_sizes_that_alternate_settle_on_keeping_the_memory(monkeypatch, between, expected):
    monkeypatch.setattr(retention.time, "monotonic", lambda: 0)
    assert falls(Retention(), [500 * MIB, *[MIB] * between] * 50) == expected


def test_memory_goes_back_after_some_seconds_whatever_came_before(monkeypatch):
    monkeypatch.setattr(retention.time, "monotonic", lambda: 0)
    falls(policy := Retention(), [500 * MIB, *[MIB] * 100] * 10)
    monkeypatch.setattr(retention.time, "monotonic", lambda: 11)
    assert falls(policy, [MIB]) == 1 and policy.limit < 20 * MIB
