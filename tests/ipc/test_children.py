"""A worker is told what to do in frames, whether or not it was started early."""

import asyncio

import pytest

from agent.host import spawning
from agent.host.sandbox import Sandbox
from agent.ipc.children import start_worker
from agent.ipc.frames import Decoder, Reply
from agent.ipc.workers import WorkerSpec

# Windows starts no worker early.
pytestmark = pytest.mark.linux

HOOK = """
import sys, threading
with open({log!r}, "a") as log:
    print("--early" in sys.orig_argv, file=log)
if {with_thread} and "--early" in sys.orig_argv:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
"""


@pytest.mark.parametrize(("with_thread", "starts"), [(False, ["True"]), (True, ["True", "False"])])
def test_an_early_worker_begins_again_only_if_confinement_would_miss_a_thread(
    tmp_path, monkeypatch, with_thread, starts
):
    log = tmp_path / "starts"
    (tmp_path / "sitecustomize.py").write_text(HOOK.format(log=str(log), with_thread=with_thread))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    async def first_reply():
        spawning.start_early_worker()
        spec = WorkerSpec(str(tmp_path / "no-such-build"), "litert", 1)
        child, _, wide, grants = start_worker(spec, Sandbox((), str(tmp_path)))
        with child.channel, wide, grants:
            frame = Decoder(Reply).read(child.channel.recv)
            await child.stop()
        return frame.header

    assert "no-such-build" in asyncio.run(first_reply()).result["failure"]["message"]
    assert log.read_text().split() == starts
