"""A forked step, which on Windows is a new process."""

import os
import subprocess
import sys
import time

_PARENT = """
import functools, os, sys
from agent.host.spawning import Fork
from tests.host.test_fork import describe, fail, hang
os.environ["SET_HERE"] = "yes"
os.chdir(sys.argv[1])
for work in (functools.partial(describe, "argument"), fail):
    child = Fork(work)
    print(child.output.read().decode(), child.wait(), flush=True)
child = Fork(hang)
print(child.read(600), child.read(0.01))
child.kill()
print(child.wait())
"""


def describe(given, pipe):
    print("not for the pipe", file=sys.stderr)
    pipe.write(f"{given} {os.environ['SET_HERE']} {os.listdir()}".encode())  # noqa: PTH208


def fail(pipe):
    os._exit(1)


def hang(pipe):
    pipe.write(b"begun")
    pipe.flush()
    time.sleep(600)


def test_it_has_our_folder_and_environment_and_a_failure_is_told_from_a_kill(tmp_path):
    (tmp_path / "here").touch()
    # In a process of its own, since pytest's has threads.
    done = subprocess.run([sys.executable, "-c", _PARENT, tmp_path], capture_output=True, text=True)
    expected = ["argument yes ['here'] exit status 0", " exit status 1", "b'begun' None", "None"]
    assert (done.stdout.splitlines(), done.stderr) == (expected, "not for the pipe\n")
