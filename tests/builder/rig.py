"""Drives the builder and the engines in real processes."""

import itertools
import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from agent.ipc.jobs import BuildJob, Done, Event, JobFailed, PackJob, ScaffoldJob, Stage
from model_contracts.build import read_build
from model_contracts.release import Contents

REPO = Path(__file__).parents[2]
MODELS = REPO / "tests" / "models"
PUBLIC = REPO.parent / "shared" / "public"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
    return folder


@dataclass
class Outcome:
    out: Path
    events: list

    @property
    def done(self):
        assert isinstance(self.events[-1], Done), self.events[-1]
        return self.events[-1]

    @property
    def refusal(self):
        assert isinstance(self.events[-1], JobFailed), self.events[-1]
        assert self.events[-1].fault == "release", self.events[-1]
        return self.events[-1].message

    @property
    def stages(self):
        return [event.name for event in self.events if isinstance(event, Stage)]

    @property
    def contents(self):
        assert self.done
        return msgspec.json.decode((self.out / "contents.json").read_bytes(), type=Contents)

    @property
    def files(self):
        return [file.path for file in self.contents.files]

    @property
    def build(self):
        assert self.done
        return read_build(self.out / "build")

    @property
    def findings(self):
        return self.build.findings[self.build.signatures[0].name]

    @property
    def litert_problem(self):
        return self.build.exports[0].problem


class Rig:
    def __init__(self, scratch):
        self._scratch, self._count = scratch, itertools.count()
        self._server = subprocess.Popen(
            [sys.executable, "-c", "from tests.builder.server import serve; serve()"],
            cwd=REPO,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        self._server.communicate()

    def _fresh(self):
        # Brackets and spaces, because TensorFlow reads paths as patterns.
        folder = self._scratch / f"job [{next(self._count)}]"
        folder.mkdir()
        return folder

    def _ask(self, **request):
        log = self._scratch / "log"
        print(json.dumps({**request, "log": log}, default=str), file=self._server.stdin, flush=True)
        assert self._server.stdout.readline().strip() == "exit status 0", log.read_text("utf-8", "replace")
        # Shown by pytest when the test fails.
        print(log.read_text("utf-8", "replace")[-6000:])

    def python(self, folder, code):
        """Run `code` in `folder`, as a training team would."""
        folder.mkdir(parents=True, exist_ok=True)
        start = "import sys; sys.path.insert(0, '.'); import numpy as np, tensorflow as tf; v1 = tf.compat.v1\n"
        self._ask(cwd=folder, code=start + textwrap.dedent(code))

    def reading(self, folder, code):
        """Run `code` with the names of `reading.py`, which builds many models in that one process."""
        self.python(folder, "from tests.builder.reading import *\n" + code)

    def _job(self, job):
        out = Path(job.out)
        self._ask(cwd=out, job=msgspec.to_builtins(job), events=out / "events")
        events = [msgspec.json.decode(line, type=Event) for line in (out / "events").read_bytes().splitlines()]
        assert events[0] == Stage("start")
        assert [isinstance(event, Stage) for event in events] == [True] * (len(events) - 1) + [False]
        return Outcome(out, events)

    def pack(self, folder, check=True, exports=("litert",)):
        """With no `exports`, a build skips the stress cases and the converter, which are most of a small one's time."""
        return self._job(PackJob(str(folder), str(self._fresh()), check, exports))

    def job(self, make):
        """`make` is given the folder for the results."""
        return self._job(make(str(self._fresh())))

    def build(self, packed, exports=("litert",)):
        assert packed.done
        return self.job(
            lambda out: BuildJob(str(packed.out / "contents.json"), str(packed.out / "blobs"), out, exports)
        )

    def on_device(self, folder, exports=("litert",)):
        """Publish unchecked, and build as a device would: half the work of `pack`."""
        return self.build(self.pack(folder, check=False), exports)

    def try_scaffold(self, folder):
        return self._job(ScaffoldJob(str(folder), str(self._fresh())))

    def scaffold(self, folder):
        outcome = self.try_scaffold(folder)
        assert outcome.done
        return (outcome.out / "model.toml").read_text("utf-8")

    def answers(self, outcome, engine, inputs, signature=None):
        """Move the build, prove `engine` on every case as a worker does, and then ask it about `inputs`."""
        assert {export.engine: export.problem for export in outcome.build.exports}[engine] is None
        folder = self._fresh()
        np.savez(folder / "inputs.npz", **inputs)
        moved = (outcome.out / "build").rename(folder / "moved")
        try:
            self.python(folder, f"from tests.builder.serving import serve; serve({engine!r}, {signature!r})")
        finally:
            moved.rename(outcome.out / "build")
        return dict(np.load(folder / "outputs.npz"))

    def assert_publishes(self, folder, toml, engine="litert"):
        """With this model.toml the folder is published, and the engine gives the answers in its samples.npz."""
        write(folder, {"model.toml": toml + '[acceptance]\nsamples = "samples.npz"\n'})
        packed = self.pack(folder, exports=() if engine == "tensorflow" else (engine,))
        self.assert_serves(packed, engine, folder)
        return packed

    def assert_serves(self, outcome, engine, folder):
        """The engine gives the answers in the folder's samples.npz."""
        samples, signature = dict(np.load(folder / "samples.npz")), outcome.build.signatures[0]
        got = self.answers(outcome, engine, {spec.name: samples[spec.name] for spec in signature.inputs})
        assert list(got) == [spec.name for spec in signature.outputs]
        for name, array in got.items():
            np.testing.assert_allclose(array, samples[name], atol=1e-4 * max(1, np.abs(samples[name]).max()), rtol=0)
