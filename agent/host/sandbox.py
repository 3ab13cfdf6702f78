"""Confinement: a child's life is tied to its parent's, and it is shut in.

Builders and workers run a model's code, and the offload process parses what strangers send. None of that may run before
`enter` returns. On both systems the child and its descendants then die with the parent, however that dies. They write
only in `Sandbox.writable` and `Sandbox.cache`, can read `Sandbox.readable` but none of the daemon's secrets, and hold
no privilege. Each side's module says what else it forbids.

`Sandbox.confined` switches off all but that death, the priority and the ban on crash dumps. `missing_confinement` names
what this machine lacks, so that the daemon can report that or refuse to start. docs/security.md says what this does not
defend against.
"""

import os
import sys
import tempfile

from agent.host.sandbox_spec import ChildSetup as ChildSetup
from agent.host.sandbox_spec import Priority as Priority
from agent.host.sandbox_spec import Sandbox as Sandbox

if sys.platform == "win32":
    from agent.host.windows import sandbox as _system
else:
    from agent.host.linux import sandbox as _system

# What a child must be able to read, to learn about other processes than itself.
PROCESS_TABLE = _system.PROCESS_TABLE

# What `doctor` says, if it finds so.
IF_CONFINING_FAILS = _system.IF_CONFINING_FAILS
IF_IT_READS = _system.IF_IT_READS
IF_IT_READS_SECRETS = _system.IF_IT_READS_SECRETS
IF_IT_WRITES = _system.IF_IT_WRITES
IF_IT_OPENS_SOCKETS = _system.IF_IT_OPENS_SOCKETS

missing_confinement = _system.missing_confinement
# Whether this process has a thread that `enter` would leave free.
has_other_threads = _system.has_other_threads


def enter(setup: ChildSetup) -> None:
    _system.go_to(setup.folder)
    os.environ.update(setup.variables)
    # Otherwise Python tests the folder by writing to it, and libraries cannot even be imported on a full disk.
    tempfile.tempdir = setup.folder
    _system.enter(setup.sandbox)
