"""Fails every test in which an optimization crashes and is undone, also in a child process.

The results stay right then, so nothing else would show it.
"""

import os
from pathlib import Path

import pytest

from lockstep.compiler.ir.ledger import Ledger


@pytest.fixture(scope="session", autouse=True)
def undone_notes(tmp_path_factory):
    """A file that gets a line for each undone optimization."""
    path, report = tmp_path_factory.mktemp("undone") / "notes", Ledger.report_undone
    path.touch()

    def note_and_report(ledger, rule, origins, error):
        with path.open("a") as notes:
            print(f"The optimization '{rule}' was undone after {error!r}.", file=notes)
        report(ledger, rule, origins, error)

    startup = str(Path(__file__).with_name("startup"))
    with pytest.MonkeyPatch.context() as patch, path.open() as notes:
        patch.setattr(Ledger, "report_undone", note_and_report)
        patch.setenv("UNDONE_OPTIMIZATIONS", str(path))
        patch.setenv("PYTHONPATH", startup, prepend=os.pathsep)
        patch.syspath_prepend(startup)
        yield notes


@pytest.fixture(autouse=True)
def nothing_is_undone(undone_notes):
    yield
    if notes := undone_notes.read():
        pytest.fail(notes, pytrace=False)


@pytest.fixture
def undoes_an_optimization(nothing_is_undone, undone_notes):
    """For a test that plants such a fault."""
    yield
    assert undone_notes.read(), "no optimization was undone"
