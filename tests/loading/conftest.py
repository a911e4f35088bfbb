import pytest

from lockstep.program import source, storage


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """A large model's files are copied into the cache, and their digests are noted."""
    if request.param == "large":
        request.getfixturevalue("large")


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(source, "_MOST_KEPT_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("lockstep.program.reading._PIECE_BYTES", 2048)
    monkeypatch.setattr("lockstep.program.container._SMALL_BYTES", 0)
    monkeypatch.setattr(storage, "_SETTLING_SECONDS", 0.02)
