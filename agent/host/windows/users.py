"""Accounts on Windows. A service's user is the virtual account that has its name."""

import hashlib
import struct
import sys
from pathlib import Path

from agent.host.windows import access, api

assert sys.platform == "win32"

# Everyone, Authenticated Users, Users, and all services.
_GROUPS_OF_A_SERVICE = ("WD", "AU", "BU", "SU", "S-1-5-80-0")

is_root = api.is_administrator


def service_sid(name: str) -> str:
    """That of NT SERVICE\\name, which follows from the name alone. So the service need not be installed."""
    hashed = hashlib.sha1(name.upper().encode("utf-16-le"), usedforsecurity=False).digest()
    return "S-1-5-80-" + "-".join(map(str, struct.unpack("<5I", hashed)))


def owns(user: str, path: Path) -> bool:
    """An administrator makes the service's folders, so this goes by who was let in."""
    try:
        return access.read(path).allows(service_sid(user))
    except OSError:
        return False


def may(user: str, group: str, test: str, path: Path) -> bool:
    if test == "-x":
        # Windows does not check the folders on the way to a file.
        return True
    try:
        security = access.read(path)
    except OSError:
        return True
    return not security.entries or any(map(security.allows, (service_sid(user), *_GROUPS_OF_A_SERVICE)))
