import pytest

from lockstep.store import folder as storage
from lockstep.store import source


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
    monkeypatch.setattr("lockstep.store.reading._PIECE_BYTES", 2048)
    monkeypatch.setattr("lockstep.store.container._SMALL_BYTES", 0)
    monkeypatch.setattr(storage, "_SETTLING_SECONDS", 0.02)
