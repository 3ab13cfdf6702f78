"""Who may use a file: its access list, and its integrity label.

Both are read and written as SDDL. A child runs as our own user, so an access list cannot keep it out. A label can,
since the child's integrity is low: it writes only where the label is low too, and does not read where the label says
"no read up".
"""

import functools
import re
import sys
from ctypes import byref, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from pathlib import Path
from typing import NamedTuple

from agent.host.windows import api

assert sys.platform == "win32"

_FILE_OBJECT = 1
_OWNER = 1
_ACCESS_LIST = 4
_LABEL = 0x10
_READ_CONTROL = 0x20000
_WRITE_DAC = 0x40000
_WRITE_OWNER = 0x80000
_PROTECTED = 0x80000000
_UNPROTECTED = 0x20000000
# Read, write and delete, but not change who else may.
_MODIFY = "0x1301bf"
# The SIDs that stand for scratch folders belong to no account.
SCRATCH_SID_PREFIX = "S-1-0-1-"

_get = api.declare(api.advapi32, "GetNamedSecurityInfoW", DWORD, LPCWSTR, DWORD, DWORD, *[c_void_p] * 5)
_set = api.declare(api.advapi32, "SetSecurityInfo", DWORD, HANDLE, DWORD, DWORD, *[c_void_p] * 4)
_list_in = api.declare(api.advapi32, "GetSecurityDescriptorDacl", BOOL, *[c_void_p] * 4)
_label_in = api.declare(api.advapi32, "GetSecurityDescriptorSacl", BOOL, *[c_void_p] * 4)


class Entry(NamedTuple):
    kind: str
    flags: str
    rights: str
    sid: str

    def __str__(self) -> str:
        return f"({self.kind};{self.flags};{self.rights};;;{self.sid})"


class Security(NamedTuple):
    owner: str
    # It inherits no entries from the folder above.
    is_protected: bool
    entries: list[Entry]
    label: Entry | None

    @classmethod
    def parse(cls, sddl: str) -> "Security":
        owner = re.match(r"O:(S-[-\d]+|\w\w)", sddl)
        found = [Entry(*fields) for fields in re.findall(r"\((\w+);(\w*);(\w*);[^;]*;[^;]*;([-\w]+)\)", sddl)]
        return cls(
            owner[1] if owner else "",
            bool(re.search(r"D:(A[IR])*P", sddl)),
            [entry for entry in found if entry.kind != "ML"],
            next((entry for entry in found if entry.kind == "ML"), None),
        )

    def allows(self, sid: str) -> bool:
        return any(entry.kind == "A" and entry.sid == sid for entry in self.entries)


def read(path: Path) -> Security:
    descriptor = api.LocalMemory()
    parts = _OWNER | _ACCESS_LIST | _LABEL
    _check(_get(str(path), _FILE_OBJECT, parts, None, None, None, None, byref(descriptor)), path)
    return Security.parse(api.sddl_of(descriptor, parts))


def write(path: Path, sddl: str) -> None:
    """Replace the parts that `sddl` has. What lies below a folder inherits them."""
    descriptor = api.descriptor_of(sddl)
    entries = list_in(descriptor)
    owner = api.owner_in(descriptor)
    label = c_void_p()
    unused = byref(BOOL())
    _label_in(descriptor, unused, byref(label), unused)
    inheritance = _PROTECTED if "D:P" in sddl else _UNPROTECTED
    # One at a time, since the access list gives the right to change the other two.
    steps = (
        (entries, _ACCESS_LIST | inheritance, _WRITE_DAC),
        (owner, _OWNER, _WRITE_OWNER),
        (label, _LABEL, _WRITE_OWNER),
    )
    for value, part, right in steps:
        if value:
            with api.open_path(path, _READ_CONTROL | right) as handle:
                _check(_set(handle, _FILE_OBJECT, part, owner, None, entries, label), path)


def list_in(descriptor: c_void_p) -> c_void_p:
    """Its access list, which lasts as long as it does."""
    entries = c_void_p()
    _list_in(descriptor, byref(BOOL()), byref(entries), byref(BOOL()))
    return entries


def _check(code: int, path: Path) -> None:
    if code:
        raise api.error_of(code, path)


@functools.cache
def _us() -> str:
    return api.as_in_sddl(api.own_sid())


def _trusted() -> list[str]:
    return list(dict.fromkeys(("SY", "BA", _us())))


def private_list(*, is_folder: bool) -> str:
    """For the system, administrators and ourselves."""
    flags = "OICI" if is_folder else ""
    return "D:P" + "".join(str(Entry("A", flags, "FA", sid)) for sid in _trusted())


def _label(rights: str, *, is_folder: bool) -> str:
    # A folder's label is only for the files below it. Libraries look at every folder on the way to a file.
    return f"S:{Entry('ML', 'OIIO' if is_folder else '', rights, 'ME')}"


def secret_label(*, is_folder: bool) -> str:
    """No child may read it."""
    return _label("NRNW", is_folder=is_folder)


def make_private(path: Path) -> None:
    now = read(path)
    is_folder = path.is_dir()
    strangers = {entry.sid for entry in now.entries if not entry.sid.startswith(SCRATCH_SID_PREFIX)} - {*_trusted()}
    # An owner can always change the access list.
    owner = "" if now.owner in _trusted() else f"O:{_us()}"
    if owner or strangers or not now.is_protected or not now.label:
        write(path, owner + private_list(is_folder=is_folder) + secret_label(is_folder=is_folder))


def let_children_read(path: Path) -> None:
    """It changes nothing that they can read already, such as a user's model folder."""
    now = read(path)
    is_folder = path.is_dir()
    changes = ""
    # Python opens a temporary folder only to its owner. For an administrator that is the group, which a child lacks.
    if now.allows("OW") and not now.allows(_us()):
        changes += _list_with(now, Entry("A", "OICI" if is_folder else "", "FA", _us()))
    if now.label and "NR" in now.label.rights:
        changes += _label("NW", is_folder=is_folder)
    if changes:
        write(path, changes)


def let_children_write(folder: Path, sid: str) -> None:
    """Only those whose tokens name `sid`."""
    now = read(folder)
    if not (now.allows(sid) and now.label and now.label.sid == "LW"):
        entries = _list_with(now, Entry("A", "OICI", "FA", _us()), Entry("A", "OICI", _MODIFY, sid))
        write(folder, f"{entries}S:{Entry('ML', 'OICI', 'NW', 'LW')}")


def _list_with(now: Security, *added: Entry) -> str:
    # Windows puts the inherited entries back by itself.
    own = [entry for entry in now.entries if "ID" not in re.findall("..", entry.flags)]
    return ("D:P" if now.is_protected else "D:") + "".join(map(str, dict.fromkeys((*own, *added))))
