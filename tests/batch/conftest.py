import pytest
from support.scoring import InProcess

from lockstep.batch import processes


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "in").mkdir()
    return folder


@pytest.fixture
def crew(monkeypatch):
    """The command's worker is in this process."""
    crew = InProcess()
    monkeypatch.setattr(processes, "Processes", lambda _: crew)
    return crew
