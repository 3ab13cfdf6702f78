"""Imports TensorFlow once, and then forks for each request, so that every job gets a fresh process at little cost.

Windows has no fork, so each job imports it there.
"""

import json
import os
import sys
import traceback
from functools import partial
from pathlib import Path

import msgspec

from agent.builder.main import import_runtime, main
from agent.host.spawning import Fork
from agent.ipc.jobs import Job
from tests.support.processes import WINDOWS


def run_job(job, events):
    with Path(events).open("wb", buffering=0) as file:
        main(msgspec.convert(job, Job), lambda event: file.write(msgspec.json.encode(event) + b"\n"))


def run_code(code):
    exec(compile(code, "<test>", "exec"), {"__name__": "__main__"})


def do(request, _pipe):
    try:
        os.chdir(request["cwd"])
        log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        if "code" in request:
            import_runtime()
            run_code(request["code"])
        else:
            run_job(request["job"], request["events"])
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def serve():
    if not WINDOWS:
        import_runtime()
        # The children inherit these, which saves each of them a lazy import.
        from agent.builder.sources.compat import libraries

        libraries.for_dialect("tf1", False)
    for line in sys.stdin:
        print(Fork(partial(do, json.loads(line))).wait(), flush=True)
