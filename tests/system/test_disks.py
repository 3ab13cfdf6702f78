"""Power cuts, full disks and failing ones."""

import os
import shutil
import signal
import subprocess
from functools import partial

import msgspec
import numpy as np
import pytest

from agent.state.document import Document
from agent.state.store import StoredState
from tests.support.processes import Traffic, wait_for, with_hook
from tests.support.releases import ask_line
from tests.system.servers import program

# Loaded into the daemon: it stops itself after each sync, which are the only moments when what a power
# cut would leave can change.
PAUSE_AT_SYNCS = """
import os, signal
real = os.fsync
def fsync(descriptor):
    real(descriptor)
    os.kill(os.getpid(), signal.SIGSTOP)
os.fsync = fsync
"""


def fill(disk, free=0):
    """Each file of the state gets a second link, so that the daemon gains no room by deleting it."""
    shutil.copytree(disk / "state", disk / "links", copy_function=os.link)
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free))


def test_a_power_cut_at_every_step_of_an_update(field, shelf, devices, mounted, tmp_path):
    team, device = field(probation=0)
    image, cuts = tmp_path / "disk.img", []
    subprocess.run([program("mkfs.ext4"), "-q", image, "24M"], check=True, capture_output=True)
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook/sitecustomize.py").write_text(f"import sys\nif 'run' in sys.orig_argv: exec({PAUSE_AT_SYNCS!r})")
    team.publish(shelf.line(2))

    def cut():
        """A copy of the mounted image holds only what has been synced."""
        cuts.append(tmp_path / f"cut-{len(cuts)}.img")
        subprocess.run(["cp", "--sparse=always", image, cuts[-1]], check=True)

    with mounted(tmp_path / "disk", "-o", "loop,commit=300,noauto_da_alloc", image) as disk:
        shutil.copytree(device.state, disk / "state")
        os.sync()
        device.env, device.state = with_hook(tmp_path / "hook"), disk / "state"
        device.launch(state=device.state)

        def step():
            if os.waitid(os.P_PID, device.process.pid, os.WSTOPPED | os.WNOHANG):
                cut()
                device.process.send_signal(signal.SIGCONT)
                return False
            return "version 2 is live" in device.log

        wait_for(step, lambda: device.log)
        cut()
        device.kill()

    served = []
    for number, copy in enumerate(cuts):
        with mounted(tmp_path / "after", "-o", "loop", copy) as disk:
            survivor = devices(store=tmp_path / "gone", root=team.root, state=disk / "state").start()
            served.append(ask_line(survivor.client))
            assert "damaged" not in survivor.log and survivor.model("line")["rejected"] == []
            # A rebuild for each cut would take minutes, so a spread of them finish the update.
            if number % 8 == 0:
                survivor.stop()
                survivor.start(store=team.store).wait_live("line", 2)
            survivor.kill()
    print(f"{len(cuts)} cuts: {served}")
    assert len(cuts) > 20
    assert served == sorted(served) and (served[0], served[-1]) == (1, 2)


@pytest.mark.parametrize("free", [0, 40_000])
def test_a_full_disk_fails_the_update_and_nothing_else(field, shelf, mounted, tmp_path, free):
    """With a little room the download fits, and it is the builder that runs out."""
    team, device = field(2)
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=4m", "tmpfs") as disk:
        shutil.copytree(device.state, disk / "state")
        fill(disk, free)
        team.publish(shelf.line(3))
        device.start(state=disk / "state")
        with Traffic(lambda: ask_line(device.client), threads=1, pause=0.02) as traffic:
            device.wait_problem("line", "space")
            assert device.model("line")["rejected"] == []
            if not free:
                assert "line: version 1" in device.run("rollback", "line").stdout
                device.kill()
                assert ask_line(device.start().client) == 1
                assert [r["version"] for r in device.model("line")["rejected"]] == [2]
            (disk / "filler").unlink()
            traffic.wait_answer_from(3)
        assert [r["version"] for r in device.model("line")["rejected"]] == ([] if free else [2])
        device.kill()


@pytest.mark.parametrize("fault", ["full", "read-only", "read-only, with no scratch folder"])
@pytest.mark.parametrize("engine", ["litert", "tensorflow"])
def test_starting_needs_no_room_on_the_disk(team, shelf, devices, mounted, tmp_path, engine, fault):
    with shelf.once(f"state-on-{engine}") as (kept, fresh):
        if fresh:
            team.publish(shelf.line(1))
            first = devices(team, state=kept / "state", engine=engine, probation=0).start()
            first.wait_live("line", 1)
            first.stop()
            shutil.copy(team.root, kept)
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=4m", "tmpfs") as disk:
        shutil.copytree(kept / "state", disk / "state")
        if "no scratch" in fault:
            shutil.rmtree(disk / "state/scratch")
        if fault == "full":
            fill(disk)
        else:
            subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
        device = devices(store=tmp_path / "gone", root=kept / "root.json", state=disk / "state", engine=engine).start()
        assert ask_line(device.client) == 1
        assert device.model("line")["engine"] == engine
        device.kill()


def test_a_builder_that_keeps_writing_is_stopped_before_the_disk_is_full(field, shelf, mounted, tmp_path):
    team, device = field()
    hoard = "import time\nwith open('hoard', 'wb', 0) as f:\n    while f.write(bytes(10_000)): time.sleep(0.02)"
    team.publish(shelf.line(2, on_import=hoard))
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=8m", "tmpfs") as disk:
        device.start(state=shutil.copytree(device.state, disk / "state"))
        device.wait_problem("line", "almost no space left")
        assert (ask_line(device.client), device.model("line")["rejected"]) == (1, [])
        device.kill()


HOARDING = '[signatures.hoard]\npostprocess = "hooks:hoard"\nresults.y = { dtype = "float32", shape = [-1, 2] }\n'
# It writes on after its request has been answered.
HOARD = """
import tempfile, threading, time

def write(way):
    file = tempfile.TemporaryFile(buffering=0) if way == -2 else open("log", "wb", 0)
    while True:
        for _ in range(10):
            tempfile.NamedTemporaryFile(delete=False).close() if way == -3 else file.write(bytes(15_000))
        time.sleep(0.02)

def hoard(outputs, inputs, pictures):
    if (way := inputs["x"].min()) < 0:
        threading.Thread(target=write, args=(way,), daemon=True).start()
    return outputs
"""


def test_a_worker_that_keeps_writing_is_replaced_before_the_disk_is_full(team, shelf, devices, mounted, tmp_path):
    folder = shutil.copytree(shelf.line_folder(), tmp_path / "hoarding")
    (folder / "hooks.py").write_text(HOARD)
    (folder / "model.toml").write_text((folder / "model.toml").read_text() + HOARDING)
    team.publish(shelf.pack(folder, check=False))
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=48m,nr_inodes=3000", "tmpfs") as disk:
        device = devices(team, state=disk / "state", engine="litert").start()
        device.wait_live("line", 1)
        seen = []

        def is_empty_after(restarts):
            seen.append(os.statvfs(disk))
            return device.model("line")["worker_restarts"] == restarts and not any(disk.glob("state/scratch/*/*"))

        for way in (1, 2, 3):
            device.client.predict("line", np.float32([[-way, 0]]), signature="hoard")
            wait_for(
                partial(is_empty_after, way), lambda: (seen[-1], list(disk.glob("state/scratch/*/*"))[:3], device.log)
            )
            assert ask_line(device.client) == 1
        assert min(min(each.f_bavail, each.f_favail) for each in seen) > 0
        assert (device.log.count("filling the disk"), device.model("line")["rejected"]) == (3, [])
        device.kill()


def test_io_errors_fail_the_update_and_it_is_tried_again(field, shelf):
    team, device = field()
    device.start().wait_polls(1)
    command = [
        program("strace"),
        "-f",
        "-p",
        str(device.process.pid),
        "-e",
        "trace=fsync",
        "-e",
        "inject=fsync:error=EIO",
    ]
    with Traffic(lambda: ask_line(device.client), threads=1, pause=0.02) as traffic:
        with subprocess.Popen([*command, "-o", os.devnull], stderr=subprocess.PIPE) as strace:
            assert b"attached" in strace.stderr.readline()
            team.publish(shelf.line(2))
            device.wait_problem("line", "Input/output error")
            strace.terminate()
            strace.stderr.read()
        traffic.wait_answer_from(2)
    assert device.model("line")["rejected"] == []


def test_a_start_on_probation_is_counted_before_the_model_runs_however_slow_the_disk(field, shelf):
    team, device = field()
    team.publish(shelf.line(2))
    device.start().wait_live("line", 2)
    device.stop()
    slow = ["-e", "trace=fsync", "-e", "inject=fsync:delay_enter=2s"]
    device.wrapper = [program("strace"), "-f", "--seccomp-bpf", "-o", os.devnull, *slow]
    assert ask_line(device.start().client) == 2
    assert Document(device.state / "state.json", StoredState).read().models["line"].short_runs == 1


def test_damaged_blobs_are_fetched_again(field):
    _, device = field()
    for folder in ("blobs", "builds", "releases"):
        for path in (device.state / folder).rglob("*"):
            if path.is_file():
                path.write_bytes(b"rot")
    device.start()
    assert ask_line(device.client) == 1
    assert device.status()["store"]["bytes_downloaded"] > 0


def test_a_build_by_older_software_is_proved_again_and_serves(field):
    _, device = field()
    document = Document(device.state / "state.json", StoredState)
    state = msgspec.to_builtins(document.read())
    state["models"]["line"]["live"]["proved_with"] = "fieldmodel 0.0.1"
    document.write(msgspec.convert(state, StoredState))
    device.start()
    assert ask_line(device.client) == 1
    assert "Taking" not in device.log
    device.stop()
    assert "0.0.1" not in document.read().models["line"].live.proved_with
