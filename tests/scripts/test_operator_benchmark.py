"""The benchmark that times each operator."""

from pathlib import Path

import numpy as np
import pytest
from support.engines import skip_unless_present
from support.sessions import calls_to

from lockstep.compiler.lowering.registry import all_lowerings
from lockstep.runtime.replay import Replay


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])


def spelled(domain, name):
    return f"ms.{name}" if domain == "com.microsoft" else name


def operators_in(nodes):
    for node in nodes:
        yield spelled(node.domain, node.op_type)
        for attribute in node.attribute:
            yield from operators_in(attribute.g.node)


def test_every_operator_has_a_case_or_a_reason_for_having_none():
    from benchmarks.operators.cases import CASES, LEFT_OUT, control

    timed = {name.split()[0] for name in CASES}
    timed |= {name for case in control.cases() for name in operators_in(case.nodes())}
    excused = {name for names in LEFT_OUT.values() for name in names}
    registered = {spelled(*key) for key in all_lowerings()}
    assert registered - timed - excused == set()
    assert excused <= registered


def test_no_case_hides_another_of_the_same_name():
    from benchmarks.operators.cases import CASES, FAMILIES

    assert [case.name for family in FAMILIES for case in family.cases()] == list(CASES)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_right_result_is_timed_and_a_wrong_one_is_not(place, tmp_path, monkeypatch):
    from benchmarks.operators import measuring

    skip_unless_present(place)
    name, forms = "Reshape 1x128x768", ("fixed", "free")
    settings = measuring.Settings(
        device=place, threads=1, is_busy=True, seconds=0.001, forms=forms, lock=tmp_path / "lock"
    )
    replays = calls_to(monkeypatch, Replay, "run")
    right = measuring.measure(name, settings)
    assert replays, "a real model's repeated runs take this path"
    assert not right.faults and right.milliseconds.keys() >= set(forms)
    assert right.nbytes == 2 * 128 * 768 * 4 + 4 * 8

    def wrong_outputs(self):
        return [np.zeros((1, 128, 12, 64), np.float32)]

    for runner in (measuring.OnHost, measuring.Bound):
        monkeypatch.setattr(runner, "outputs", wrong_outputs)
    wrong = measuring.measure(name, settings)
    assert len(wrong.faults) == 2 and not wrong.milliseconds.keys() & set(forms)
