"""Starts a child process and tells it what to do.

Every child reads two frames from its channel: a `ChildSetup`, by which it confines itself, and then its own spec. A
worker then gets one byte that brings descriptors. The rest is frames. `agent.cli.hidden` is the other end.
"""

from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec

from agent.host import transport
from agent.host.children import Child
from agent.host.sandbox import Sandbox
from agent.ipc import frames
from agent.ipc.worker_status import WorkerStatus
from agent.ipc.workers import WorkerSpec


class WorkerProcess(NamedTuple):
    """A worker that has just been started. Its first frame on `child.channel` holds a `LoadResult`."""

    child: Child
    status: WorkerStatus
    # A second stream, for large frames.
    wide: transport.Connection
    # For `lane.grant_lane`.
    grants: transport.Connection


def start_child(subcommand: str, spec: msgspec.Struct, sandbox: Sandbox) -> Child:
    child = Child(subcommand, sandbox)
    # If it has died already, `child.ended` says so.
    with suppress(OSError):
        frames.send(child.channel, child.setup)
        frames.send(child.channel, spec)
    return child


def start_worker(spec: WorkerSpec, sandbox: Sandbox) -> WorkerProcess:
    """Raises OSError."""
    with ExitStack() as theirs, ExitStack() as unless_started:
        page, status = WorkerStatus.create()
        theirs.callback(transport.close, page)
        passed = [page]
        kept = []
        for make_pair in (transport.stream_pair, transport.message_pair):
            our_end, their_end = make_pair()
            kept.append(unless_started.enter_context(our_end))
            passed.append(theirs.enter_context(their_end).fileno())
        child = start_child("_worker", spec, sandbox)
        with suppress(OSError):
            for connection in kept:
                transport.set_peer(connection, child.pid)
            transport.send_with_descriptors(child.channel, b"\0", passed)
        unless_started.pop_all()
    wide, grants = kept
    grants.setblocking(False)
    return WorkerProcess(child, status, wide, grants)
