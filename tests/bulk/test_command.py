"""The command: through a daemon, from a store, and when it is cut off."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

from agent.bulk import LocalModel
from agent.client import NotFound
from tests.support.processes import COMMAND, WINDOWS, environment, fieldmodel, wait_for
from tests.support.releases import Team

ROWS = np.random.default_rng(0).random((4000, 2), np.float32)


@pytest.fixture
def start(tmp_path):
    """Starts a job that stands still as soon as nobody reads what it prints."""
    np.save(tmp_path / "rows.npy", ROWS)
    with ExitStack() as stack:

        def started(*arguments, stderr=subprocess.PIPE):
            # A shell has its background jobs ignore Ctrl-C, and so would their children.
            reset = [] if WINDOWS else ["env", "--default-signal=INT"]
            command = [*reset, *COMMAND, "predict", *map(str, arguments)]
            job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, cwd=tmp_path, env=environment())
            stack.enter_context(job)
            stack.callback(job.kill)
            return job

        yield started


def test_a_job_keeps_its_version_through_a_swap(field, start, tmp_path):
    _, device = field(2, probation=0)
    device.start().wait_live("line", 2)
    np.save(tmp_path / "few.npy", ROWS[:3])
    assert device.run("predict", "line", tmp_path / "few.npy").stdout.count("(version 2)") == 3
    assert len(device.children("_worker")) == 1

    np.savez(tmp_path / "large.npz", x=ROWS, ballast=np.zeros(100_000))
    job = start("line", "large.npz", "--socket", device.socket, "--output", "-", "--batch", 50)
    lines = [job.stdout.readline()]
    assert len(device.children("_worker")) > 1
    # The job's workers yield to the one that serves other callers.
    serving = device.model("line")["worker_pid"]
    ours = psutil.Process(serving).nice()
    # Under Wine, no priority shows.
    device.wait(lambda: WINDOWS or all(w.nice() > ours for w in device.children("_worker") if w.pid != serving))
    device.run("pin", "line", 1)
    assert device.model("line")["version"] == 1
    records = [json.loads(line) for line in [*lines, *job.stdout]]
    assert job.wait() == 0
    assert {record["version"] for record in records} == {2}
    np.testing.assert_array_equal([record["outputs"]["y"] for record in records], ROWS * 2)
    device.wait(lambda: len(device.children("_worker")) == 1)


def test_a_store_is_verified_before_anything_is_built(field, tmp_path):
    team, _ = field(1)
    np.save(tmp_path / "rows.npy", ROWS)
    source = "--store", team.store, "--root", Team(tmp_path / "other").init().root
    assert "wrong signature" in fieldmodel("predict", "line", tmp_path / "rows.npy", *source, expect=1).stderr
    with pytest.raises(NotFound, match="Did you mean 'line'"):
        LocalModel("lime", store=team.store, root=team.root)


@pytest.fixture
def stalled(model, kit_folder, start, tmp_path):
    """Starts a job that cannot end, since nobody reads its JSON. Gives it and its workers."""

    def started():
        np.save(tmp_path / "ids.npy", np.zeros(50_000, np.int32))
        job = start(kit_folder, "ids.npy", "--signature", "lookup", "--output", "out.npz", "--json", "--workers", 1)
        wait_for(lambda: list(tmp_path.glob(".tmp-*/*")))
        return job, psutil.Process(job.pid).children()

    return started


@pytest.mark.parametrize("ending", ["pipe"] if WINDOWS else [signal.SIGINT, signal.SIGTERM, "pipe"])
def test_a_job_that_is_cut_off_leaves_nothing(stalled, tmp_path, ending):
    (tmp_path / "out.npz").write_text("earlier")
    job, workers = stalled()
    job.stdout.close() if ending == "pipe" else job.send_signal(ending)
    if ending != "pipe":
        job.stdout.read()
    assert job.wait(60) != 0
    assert b"Traceback" not in job.stderr.read()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ids.npy", "out.npz", "rows.npy"]
    assert (tmp_path / "out.npz").read_text() == "earlier"
    assert workers
    assert not psutil.wait_procs(workers, 30)[1]


def test_the_next_job_clears_what_a_killed_one_left_but_not_what_a_live_one_has(model, stalled, tmp_path):
    job, workers = stalled()
    model.predict(np.zeros(1, np.int32), signature="lookup", output=tmp_path / "out.npz")
    assert len(list(tmp_path.glob(".*"))) == 1
    job.kill()
    job.wait()
    assert not psutil.wait_procs(workers, 30)[1]
    (tmp_path / "out.npz").chmod(0o600)
    model.predict(np.zeros(1, np.int32), signature="lookup", output=tmp_path / "out.npz")
    assert not list(tmp_path.glob(".*"))
    assert WINDOWS or (tmp_path / "out.npz").stat().st_mode & 0o777 == 0o600


@pytest.mark.linux
def test_a_disk_that_fills_up_is_named(predict, tmp_path):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    np.save(tmp_path / "in.npy", np.zeros((2000, 8, 8, 3), np.uint8))
    done = predict("in.npy", "--signature", "mask", "--output", "out.npy", expect=1, preexec_fn=limit)
    assert "out.npy was not written: File too large" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.npy"]


@pytest.mark.linux
def test_a_terminal_shows_progress(model, kit_folder, start, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = os.openpty()
    job = start(kit_folder, "rows.npy", "--signature", "centred", "--batch", 400, "--output", "o.npz", stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", 0) as terminal:  # noqa: PTH123
        while part := terminal.read(4096):
            shown += part
    assert job.wait() == 0
    assert b"4000/4000" in shown
