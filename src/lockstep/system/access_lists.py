"""File ownership and access control lists (ACLs) on Windows."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_int
from ctypes.wintypes import BOOL, BYTE, DWORD, HANDLE, LPCWSTR, LPVOID, LPWSTR, WORD

from lockstep.system import win32

assert sys.platform == "win32"

_SYSTEM, _ADMINISTRATORS = "S-1-5-18", "S-1-5-32-544"
# In an entry, these stand for whoever owns the file.
_CREATOR_OWNER, _OWNER_RIGHTS = "S-1-3-0", "S-1-3-4"
_FILE_OBJECT, _OWNER, _DACL = 1, 1, 4
_TOKEN_QUERY, _TOKEN_USER, _SDDL_REVISION = 8, 1, 1
_ALLOWS, _DENIES, _INHERIT_ONLY = 0, 1, 8
# To write, to append, to change the ACL and to take ownership, then GENERIC_ALL and GENERIC_WRITE.
_RIGHTS_TO_CHANGE = 0x2 | 0x4 | 0x4_0000 | 0x8_0000 | 0x1000_0000 | 0x4000_0000

_in_kernel, _in_security = win32.library("kernel32"), win32.library("advapi32")
_get_security = _in_security("GetSecurityInfo", DWORD, HANDLE, c_int, DWORD, *[LPVOID] * 5)
_set_security = _in_security("SetFileSecurityW", BOOL, LPCWSTR, DWORD, LPVOID)
_get_entry = _in_security("GetAce", BOOL, LPVOID, DWORD, LPVOID)
_open_token = _in_security("OpenProcessToken", BOOL, HANDLE, DWORD, LPVOID)
_read_token = _in_security("GetTokenInformation", BOOL, HANDLE, c_int, LPVOID, DWORD, LPVOID)
_spell_sid = _in_security("ConvertSidToStringSidW", BOOL, LPVOID, LPVOID)
_FROM_SDDL = "ConvertStringSecurityDescriptorToSecurityDescriptorW"
_parse_sddl = _in_security(_FROM_SDDL, BOOL, LPCWSTR, DWORD, LPVOID, LPVOID)
_free = _in_kernel("LocalFree", LPVOID, LPVOID)
_close = _in_kernel("CloseHandle", BOOL, HANDLE)


class _List(ctypes.Structure):
    _fields_ = (("revision", WORD), ("size", WORD), ("count", WORD))


class _Entry(ctypes.Structure):
    """The start of an ACE. In one that allows or denies, the account's SID comes next."""

    _fields_ = (("kind", BYTE), ("flags", BYTE), ("size", WORD), ("rights", DWORD))


def only_we_can_write(handle: int) -> bool:
    """Whether the owner and every writer is this user, an administrator or the system."""
    owner, acl, descriptor = LPVOID(), LPVOID(), LPVOID()
    results = byref(owner), None, byref(acl), None, byref(descriptor)
    if _get_security(handle, _FILE_OBJECT, _OWNER | _DACL, *results):
        return False
    try:
        # A file without an ACL, as on FAT, is open to everybody.
        if not (owner.value and acl.value):
            return False
        writers = _writers(acl.value) - {_CREATOR_OWNER, _OWNER_RIGHTS}
        return {_text_of(owner.value), *writers}.issubset(_our_accounts())
    finally:
        _free(descriptor)


def _writers(acl: int) -> set[str | None]:
    """The accounts that may change a file. None stands for an entry of an unusual kind."""
    writers, address = set(), LPVOID()
    for number in range(_List.from_address(acl).count):
        win32.checked(_get_entry(acl, number, byref(address)))
        entry = _Entry.from_address(win32.checked(address.value))
        grants = entry.kind != _DENIES and not entry.flags & _INHERIT_ONLY
        if grants and entry.rights & _RIGHTS_TO_CHANGE:
            account = ctypes.addressof(entry) + ctypes.sizeof(entry)
            writers.add(_text_of(account) if entry.kind == _ALLOWS else None)
    return writers


def private_acl() -> str:
    """In SDDL, an ACL that admits only our accounts, and inherits nothing from the folder."""
    return "D:P" + "".join(f"(A;;FA;;;{account})" for account in _our_accounts())


@contextlib.contextmanager
def security_descriptor(sddl: str) -> Iterator[LPVOID]:
    descriptor = LPVOID()
    win32.checked(_parse_sddl(sddl, _SDDL_REVISION, byref(descriptor), None))
    try:
        yield descriptor
    finally:
        _free(descriptor)


def set_acl(path: str, sddl: str) -> None:
    with security_descriptor(sddl) as descriptor:
        win32.checked(_set_security(path, _DACL, descriptor))


@functools.cache
def _our_accounts() -> tuple[str, ...]:
    # A TOKEN_USER starts with a pointer to the SID, which follows it and has at most 68 bytes.
    token, user = HANDLE(), (LPVOID * 32)()
    win32.checked(_open_token(win32.THIS_PROCESS, _TOKEN_QUERY, byref(token)))
    try:
        win32.checked(_read_token(token, _TOKEN_USER, user, ctypes.sizeof(user), byref(DWORD())))
    finally:
        _close(token)
    return _text_of(win32.checked(user[0])), _ADMINISTRATORS, _SYSTEM


def _text_of(sid: int) -> str:
    text = LPWSTR()
    win32.checked(_spell_sid(sid, byref(text)))
    try:
        return str(text.value)
    finally:
        _free(text)
