"""Starts `fieldmodel` again as a child. It imports little, so that the first worker can have a head start."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from agent.host.program import own_command as own_command

if TYPE_CHECKING:
    from agent.host.sandbox_spec import Sandbox

if sys.platform == "win32":
    from agent.host.windows import spawning as _system
else:
    from agent.host.linux import spawning as _system

_FIXED = {
    "PYTHONUTF8": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    # numpy's pool would only hold threads and memory: the engines bring their own.
    "OPENBLAS_NUM_THREADS": "1",
    # TensorFlow turns oneDNN on by itself on some processors. Its kernels drop NaN, answer inputs that are smaller than
    # a window, and take max(2x, x) for a leaky ReLU, so a model would mean something else there.
    "TF_ENABLE_ONEDNN_OPTS": "0",
}

# Does some work in a process that begins as this one is, and shares its confinement. Windows has no fork, and sends the
# work to a new process. So it must be fit to pickle, and rely on no state but the environment and what imports set up.
Fork = _system.Fork
# The subcommand `_fork`, which only Windows uses.
be_fork = _system.be_fork
# The first worker, if `start_early_worker` has started one that is still there.
take_early_worker = _system.take_early_worker
stop_early_worker = _system.stop_early_worker


def spawn(subcommand: str, folder: str, variables: dict[str, str], sandbox: Sandbox) -> _system.Spawned:
    """The child, and a channel to it. Its first argument is the number of its own end."""
    return _system.spawn([*own_command(), subcommand], folder, _environment(variables), sandbox)


def _environment(variables: dict[str, str]) -> dict[str, str]:
    """A child gets nothing else, so no credential can reach a model's code."""
    return _system.inherited_variables() | variables | _FIXED


def start_early_worker() -> None:
    """It loads its code while the supervisor loads its own, and then waits for its setup. Only on Linux."""
    _system.start_early_worker([*own_command(), "_worker"], _environment({}))
