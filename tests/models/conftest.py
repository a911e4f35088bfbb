import pytest

from lockstep.compiler import pipeline
from lockstep.models import building


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Gets the target of each compile in this process."""
    targets, compile_model = [], pipeline.compile_model

    def counted(model, target, *rest):
        targets.append(target)
        return compile_model(model, target, *rest)

    for module in (pipeline, building):
        monkeypatch.setattr(module, "compile_model", counted)
    return targets
