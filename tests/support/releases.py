"""Releases for tests. Each model folder is packed once in a run; variants of it then need no TensorFlow."""

import itertools
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from agent.host import files
from agent.publisher import checking, publishing, roots
from agent.publisher.keys import Keyring
from agent.publisher.repository import Repository
from agent.settings.access import Access
from agent.store.locations import open_writer
from model_contracts.release import Blob, Contents, Prebuilt, StoredTensor, digest
from tests.support.processes import REPO

MODELS = REPO / "tests/models"

# The model "line" multiplies by one weight, so an answer shows which release gave it.
LINE_TOML = """
name = "line"
[inputs.x]
dtype = "float32"
shape = [-1, 2]
[outputs.y]
[acceptance]
samples = "samples.npz"
"""
LINE_SOURCE = """
import tensorflow as tf
{on_import}

def inference(x):
    y = x * tf.get_variable("slope", ())
    {twist}
    return y
"""
_SAVE_LINE = """
import sys, tensorflow as tf
tf.raw_ops.SaveV2(prefix=sys.argv[1], tensor_names=["slope"], shape_and_slices=[""], tensors=[tf.constant(1.0)])
"""
X = np.array([[1, 2]], np.float32)


def ask_line(client, x=X):
    """Call "line", whose slope tests set to its version. Returns the version, once the answer is seen to be its."""
    answer = client.predict("line", x)
    np.testing.assert_allclose(answer.outputs["y"], x * answer.version, rtol=1e-6)
    return answer.version


@dataclass(frozen=True)
class Package:
    contents: Contents
    blobs: Path
    prebuilt: Prebuilt | None = None

    def add(self, data):
        if not (path := self.blobs / digest(data)).exists():
            path.write_bytes(data)
        return Blob(digest(data), len(data))

    def changed(self, **changes):
        return Package(replace(self.contents, **changes), self.blobs, self.prebuilt)

    def with_file(self, path, text):
        changed = [replace(f, blob=self.add(text.encode())) if f.path == path else f for f in self.contents.files]
        return self.changed(files=tuple(changed))

    def with_weight(self, name, array):
        blob = self.add(array.tobytes())
        return self.changed(
            weights=tuple(replace(w, blob=blob) if w.name == name else w for w in self.contents.weights)
        )

    def named(self, name):
        return self.changed(config=replace(self.contents.config, name=name))


class Shelf:
    """Shared by all test processes of one run."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir(exist_ok=True)

    @contextmanager
    def once(self, name):
        """Yields a folder, and whether it is the caller's job to fill it."""
        folder, done = self._folder / name, self._folder / f"{name}.done"
        with (self._folder / f"{name}.lock").open("ab") as lock:
            files.lock(lock)
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
            yield folder, not done.exists()
            done.touch()

    def pack(self, model, *, check=True, prebuild=()):
        with self.once("-".join([model.name, str(check), *prebuild])) as (work, fresh):
            if fresh:
                packed = checking.pack(model, work, check=check, on_stage=lambda _: None, prebuild=prebuild)
                (work / "packed.json").write_bytes(msgspec.json.encode([packed.contents, packed.prebuilt]))
        parts = msgspec.json.decode((work / "packed.json").read_bytes(), type=tuple[Contents, Prebuilt | None])
        return Package(parts[0], work / "pack/blobs", parts[1])

    def line_folder(self):
        with self.once("line") as (folder, fresh):
            if fresh:
                (folder / "model.toml").write_text(LINE_TOML)
                (folder / "model.py").write_text(LINE_SOURCE.format(on_import="", twist=""))
                np.savez(folder / "samples.npz", x=np.array([[1, 2], [3, 4], [5, 6]], np.float32))
                subprocess.run(
                    [sys.executable, "-c", _SAVE_LINE, folder / "line.ckpt"], check=True, capture_output=True
                )
        return folder

    def line(self, slope, on_import="", twist=""):
        package = self.pack(self.line_folder(), check=False).with_weight("slope", np.float32(slope))
        return package.with_file("model.py", LINE_SOURCE.format(on_import=on_import, twist=twist))


class Team:
    """A training team: a store and its keys."""

    def __init__(self, folder, location=None, access=None):
        self.folder, self.keys = folder, folder / "keys"
        self.store = location or folder / "store"
        self.root = self.keys / "root.json"
        self._access = access or Access()
        self._counter = itertools.count()

    def init(self, expires_days=None):
        roots.init(self.repository.store, Keyring(self.keys), expires_days)
        return self

    @property
    def repository(self):
        return Repository(open_writer(str(self.store), self._access), Keyring(self.keys))

    def publish(self, package, **terms):
        (work := self.folder / f"work-{next(self._counter)}").mkdir(parents=True)
        try:
            terms = publishing.PublishOptions(**terms)
            return publishing.publish(self.repository, package.contents, package.blobs, work, terms, package.prebuilt)
        finally:
            shutil.rmtree(work)

    def copy_to(self, folder):
        shutil.copytree(self.folder, folder)
        return Team(folder)


def heavy(shelf, step):
    """Releases whose one large tensor drifts a little with each step."""
    values = np.random.default_rng(0).normal(size=20_000).astype(np.float32) * np.float32(1 + step * 1e-5)
    package = shelf.line(1)
    return package.changed(weights=(StoredTensor("w", "float32", values.shape, package.add(values.tobytes())),))
