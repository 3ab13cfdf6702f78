"""Starts `fieldmodel` again as a child. It imports little, so that the first worker can have a head start."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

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

# Does some work in a process that begins as this one is, and shares its confinement. Windows has no fork, and sends
# the work to a new one instead. So the work must be fit to pickle, and may rely on no state but what imports set up.
Fork = _system.Fork

_early: list[_system.Spawned] = []


def own_command() -> list[str]:
    """How to run `fieldmodel` again."""
    return [sys.executable] if getattr(sys, "frozen", False) else [sys.executable, "-P", "-m", "agent"]


def spawn(subcommand: str, folder: str, variables: dict[str, str], sandbox: Sandbox) -> _system.Spawned:
    """The child, and a channel to it. Its first argument is the number of its own end."""
    return _system.spawn([*own_command(), subcommand], [], folder, _environment(variables), sandbox)


def _environment(variables: dict[str, str]) -> dict[str, str]:
    """A child gets nothing else, so no credential can reach a model's code."""
    return _system.inherited_variables() | variables | _FIXED


def start_early_worker() -> None:
    """It loads its code while the supervisor loads its own, and then waits for its setup on the socket."""
    if _system.STARTS_EARLY:
        with suppress(OSError):
            _early.append(_system.spawn([*own_command(), "_worker"], ["--early"], "/", _environment({}), None))


def take_early_worker() -> _system.Spawned | None:
    if _early and _early[0][0].poll() is None:
        return _early.pop()
    return None


def stop_early_worker() -> None:
    while _early:
        process, channel = _early.pop()
        with process, channel:
            process.kill()
