"""The suite's own check that no optimization is undone."""

import os
from pathlib import Path

from support.processes import python

TESTS = """
import logging
import pytest
from support.processes import run_script

PLANT = '''
from support.models import parse
from lockstep import InferenceSession
from lockstep.compiler.rewrite.driver import RULES
RULES["planted"] = lambda graph, step: step.missing
InferenceSession(parse("(float[2] x) => (float y) { y = Neg(x) }").SerializeToString())
'''

def test_here_with_a_silent_log():
    logging.getLogger("lockstep").setLevel(logging.CRITICAL)
    exec(PLANT)

def test_in_a_child():
    run_script(PLANT)

def test_on_purpose(undoes_an_optimization):
    exec(PLANT)

def test_innocent():
    pass
"""


def test_an_undone_optimization_fails_only_the_test_that_did_not_expect_it(tmp_path):
    (tmp_path / "test_planted.py").write_text(TESTS)
    folders = [Path(__file__).parents[1], Path(__file__).parents[2] / "src"]
    path = os.pathsep.join(map(str, folders))
    output = python("-m", "pytest", "-p", "support.undone", tmp_path, PYTHONPATH=path).stdout
    errors = [line.split("::")[1] for line in output.splitlines() if line.startswith("ERROR")]
    assert [x.split()[0] for x in errors] == ["test_here_with_a_silent_log", "test_in_a_child"]
    assert "'planted' was undone" in output and "4 passed" in output
