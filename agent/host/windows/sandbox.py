"""Confinement on Windows, which the parent applies as it starts a child: see `spawning`, `tokens` and `jobs`.

The child runs as our own user, but it and its descendants:

- have no privilege, and no administrator's rights;
- have low integrity, so they cannot open the daemon's process or pipe, or read a file that `files` made private;
- write only where a SID is let in that stands for one of their own folders (a write-restricted token);
- have no console, and a desktop that holds none of the user's windows;
- cannot leave their job, which kills them when the parent dies.

They can use the network, and read whatever else that user can. Only an AppContainer forbids those, and it could read
neither a Python installation nor a model folder in a user's profile unless we rewrote their access lists.
"""

import os
import sys
from typing import Any

from agent.host.program import use_fine_clock
from agent.host.sandbox_spec import Gap, Sandbox
from agent.host.windows import api, exits

assert sys.platform == "win32"

# Nothing needs to be opened for that.
PROCESS_TABLE: tuple[str, ...] = ()

_LONGEST_WORKING_FOLDER = 248

IF_CONFINING_FAILS = 'Install fieldmodel where every user may read it, or set `confinement = "off"`.'
_USE_NTFS = "Keep the state and the temporary folder on NTFS. Wine enforces none of this."
IF_IT_READS_SECRETS = Gap("A model's code can read the daemon's keys and state.", _USE_NTFS)
IF_IT_WRITES = Gap("A model's code can write outside its own folder.", _USE_NTFS)
IF_IT_READS = Gap(
    "On Windows a model's code can read the other models' builds, and the ordinary files of the daemon's user.",
    "Run the daemon as the service, whose account has no such files. Keep secret models on separate devices.",
)
IF_IT_OPENS_SOCKETS = Gap(
    "On Windows a model's code can use the network.",
    "Let fieldmodel reach only its store, with a rule in the firewall.",
)


def missing_confinement() -> list[str]:
    return ["a sandbox for the network"]


def has_other_threads() -> bool:
    """The token binds them all."""
    return False


def go_to(folder: str) -> None:
    # With a longer one as the working folder, no program can be started and some libraries do not load.
    if len(folder) <= _LONGEST_WORKING_FOLDER:
        os.chdir(folder)


def enter(sandbox: Sandbox) -> None:
    settle_in()


def settle_in() -> None:
    exits.mark_running()
    use_fine_clock()
    api.allow_long_paths()
    # A folder with mode 700, such as any temporary one, gets an access list of its own. That lacks the SID by which we
    # may write in it. So the mode does nothing here, as chmod does nothing on Linux.
    make_folder = os.mkdir

    def inheriting(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        make_folder(path, dir_fd=dir_fd)

    os.mkdir = inheriting
