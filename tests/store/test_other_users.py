"""The cache holds machine code, so it takes no file that another user can have written."""

import os

import pytest
from support.stored import assert_sums, store
from support.systems import IS_WINDOWS, let_everybody_write

from lockstep import InferenceSession, system
from lockstep.store.folder import recall, remember, replacing
from lockstep.store.reading import File


def test_an_entry_that_others_can_write_is_compiled_again(tmp_path, cache):
    InferenceSession(path := store(tmp_path / "model"))
    (entry,) = cache.glob("*.program")
    first = File(entry)
    InferenceSession(path)
    assert first.is_trusted() and os.path.samestat(first.status, entry.stat())
    let_everybody_write(entry)
    assert not first.is_trusted()
    session = InferenceSession(path)
    assert File(entry).is_trusted() and not os.path.samestat(first.status, entry.stat())
    assert_sums(session)


def test_a_note_that_others_can_write_is_not_believed(cache):
    remember("subject", "text")
    assert recall("subject") == "text"
    let_everybody_write(*cache.iterdir())
    assert recall("subject") is None


def test_a_private_file_is_trusted_in_a_folder_for_everybody(tmp_path):
    let_everybody_write(tmp_path)
    with replacing(path := tmp_path / "entry", is_private=True) as file:
        file.write(b"\r\n\n")
    assert File(path).is_trusted() and path.read_bytes() == b"\r\n\n"
    with pytest.raises(FileExistsError):
        system.create_private(path)
    let_everybody_write(path)
    system.make_trusted(path)
    assert File(path).is_trusted()


def test_another_users_file_is_not_trusted(tmp_path, monkeypatch):
    os.close(system.create_private(path := tmp_path / "entry"))
    if IS_WINDOWS:
        monkeypatch.setattr(system.access_lists, "_our_accounts", lambda: ("S-1-5-21-1-2-3-4",))
        monkeypatch.setattr(system.access_lists, "_writers", lambda acl: set())
    elif os.geteuid() == 0:
        os.chown(path, 4321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    assert not File(path).is_trusted()


def test_a_file_system_without_owners_gets_a_warning(tmp_path, cache, monkeypatch, caplog):
    monkeypatch.setattr(system, "is_trusted", lambda descriptor: False)
    assert_sums(InferenceSession(store(tmp_path / "model")))
    assert "cannot keep other users out" in caplog.text
    assert not list(cache.iterdir())
