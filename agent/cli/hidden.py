"""The hidden subcommands by which the supervisor starts its children. `agent.ipc.children` is the other end."""

import os
import sys
from functools import partial
from typing import Any, NoReturn

from agent.host import sandbox, transport
from agent.ipc import frames

_MAX_DESCRIPTORS = 3


def run_child(subcommand: str, descriptor: str, *options: str) -> NoReturn:
    channel = transport.adopt(int(descriptor))
    if "--early" in options:
        _load_worker_early(channel)
    channel.set_inheritable(False)
    receive = partial(_receive, channel)
    sandbox.enter(receive(sandbox.ChildSetup))
    del sys.argv[1:]
    if subcommand == "_worker":
        from agent.ipc.workers import WorkerSpec
        from agent.worker.main import main as serve

        spec = receive(WorkerSpec)
        _, passed = transport.receive_with_descriptors(channel, 1, _MAX_DESCRIPTORS)
        serve(spec, channel, passed)
    elif subcommand == "_offload":
        from agent.frontends import offload

        offload.main(receive(offload.OffloadSpec), channel)
    elif subcommand == "_verify":
        from agent.store import chain

        chain.main(receive(chain.ChainJob), channel)
    elif subcommand == "_probe":
        from agent.doctor import probe

        probe.main(receive(probe.ProbeSpec), channel)
    else:
        from agent.builder.main import main as build
        from agent.ipc.jobs import Job

        build(receive(Job), partial(frames.send, channel))
    sys.stdout.flush()
    # A thread or exit handler that the model left behind must not keep the process alive.
    os._exit(0)


def _receive(channel: transport.Connection, kind: Any) -> Any:
    """The header of the next frame."""
    frame = frames.Decoder(kind).read(channel.recv)
    if frame is None:
        # Our parent has gone.
        os._exit(0)
    return frame.header


def _load_worker_early(channel: transport.Connection) -> None:
    """Load the worker's code, and wait until it is needed. Only our own code and numpy's runs before it is confined."""
    import agent.worker.main  # noqa: F401

    transport.wait_for_data(channel)
    if sandbox.has_other_threads():
        # Confinement would miss a thread that some library has started, so begin again.
        from agent.host.spawning import own_command

        os.execv(sys.executable, [*own_command(), "_worker", str(channel.fileno())])
