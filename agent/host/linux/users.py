"""Accounts on Linux."""

import grp
import os
import pwd
import subprocess
import sys
from pathlib import Path

assert sys.platform == "linux"


def is_root() -> bool:
    return os.geteuid() == 0


def owns(user: str, path: Path) -> bool:
    try:
        owner = path.stat().st_uid
        return owner != 0 and owner == pwd.getpwnam(user).pw_uid
    except (KeyError, FileNotFoundError):
        return False


def may(user: str, group: str, test: str, path: Path) -> bool:
    try:
        account = pwd.getpwnam(user)
        group_id = grp.getgrnam(group).gr_gid
        groups = os.getgrouplist(user, account.pw_gid)
        tried = subprocess.run(["test", test, path], user=account.pw_uid, group=group_id, extra_groups=groups)
    except (KeyError, OSError):
        return True
    return not tried.returncode
