"""Tries a sandbox or an import in a child that is confined as a worker is, since either may fail only when used."""

import asyncio
import importlib
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

import msgspec

from agent.errors import DeviceFault
from agent.host import files, transport
from agent.host.sandbox import Sandbox
from agent.ipc import frames
from agent.ipc.children import start_child

_TIMEOUT_SECONDS = 300


class ProbeSpec(msgspec.Struct, frozen=True):
    # To import.
    module: str | None
    # Files that the child should not be able to open: an ordinary one, and one that is private as keys are.
    outside: str
    secret: str


class ProbeResult(msgspec.Struct, frozen=True):
    version: str = ""
    reads_outside: bool = False
    opens_sockets: bool = False
    reads_secrets: bool = False
    writes_outside: bool = False


def attempt(module: str | None, *, confined: bool) -> ProbeResult:
    """Raises DeviceFault with how the child ended, if it gave no answer."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, "scratch")
        scratch.mkdir()
        outside = Path(folder, "outside")
        outside.touch()
        secret = Path(folder, "secret")
        files.write(secret, b"", 0o600)
        sandbox = Sandbox((), str(scratch), confined, "low", oom_score=1000)
        return asyncio.run(_ask(ProbeSpec(module, str(outside), str(secret)), sandbox))


async def _ask(spec: ProbeSpec, sandbox: Sandbox) -> ProbeResult:
    child = start_child("_probe", spec, sandbox)
    with child.channel:
        await asyncio.wait([child.ended], timeout=_TIMEOUT_SECONDS)
        await child.stop()
        # A child that ended before it read its spec resets the connection.
        with suppress(ConnectionError):
            if frame := frames.Decoder(ProbeResult).read(child.channel.recv):
                return frame.header
    raise DeviceFault(child.describe_exit())


def main(spec: ProbeSpec, channel: transport.Connection) -> None:
    if spec.module:
        importlib.import_module(spec.module)
    version = getattr(sys.modules.get((spec.module or "").partition(".")[0]), "__version__", "")
    result = ProbeResult(
        str(version),
        reads_outside=_opens(partial(open, spec.outside, "rb")),
        opens_sockets=_opens(socket.socket),
        reads_secrets=_opens(partial(open, spec.secret, "rb")),
        writes_outside=_opens(partial(open, spec.outside, "ab")),
    )
    frames.send(channel, result)


def _opens(attempt: Callable[[], AbstractContextManager[object]]) -> bool:
    with suppress(OSError), attempt():
        return True
    return False
