import itertools

import msgspec
import numpy as np
import pytest

from agent.builder.ready import pipeline
from agent.ipc.workers import WorkerSpec
from agent.serving.inputs import check_inputs, find_signature
from agent.worker.main import load
from model_contracts.build import read_build
from model_contracts.release import Contents
from model_contracts.tensors import Tensor


class Served:
    """A ready file, packed, built and proved in this process."""

    def __init__(self, path, out, check):
        (out / "work").mkdir(parents=True)
        self.out = out
        self.left_out = pipeline.pack(path, out, out / "work", check, lambda event: None)
        self.contents = msgspec.json.decode((out / "contents.json").read_bytes(), type=Contents)
        if check:
            self._load()
        else:
            self.build_again()

    def build_again(self, contents=None):
        """As a device does."""
        (self.out / "contents.json").write_bytes(msgspec.json.encode(contents or self.contents))
        (work := self.out / f"device-{len(list(self.out.iterdir()))}").mkdir()
        pipeline.build_release(self.out / "contents.json", self.out / "blobs", self.out / "build", work, lambda _: None)
        self._load()

    def _load(self):
        self.build = read_build(self.out / "build")
        self.signature = self.build.signatures[0]
        self.model, self.proof = load(
            WorkerSpec(str(self.out / "build"), self.build.exports[0].engine, 1), lambda: None
        )

    def __call__(self, array=None, signature=None, **named):
        chosen = find_signature(self.build.signatures, signature)
        tensors = {name: Tensor.from_array(np.asarray(each)) for name, each in (named or {"": array}).items()}
        return self.model.answer(chosen.name, check_inputs(chosen, tensors)).outputs


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


@pytest.fixture
def serve(tmp_path, folder):
    numbers = itertools.count()

    def served(toml=None, path=folder, check=True, **samples):
        if samples:
            np.savez(folder / "samples.npz", **samples)
            toml = f"{toml or ''}\n" + ("" if "[acceptance]" in (toml or "") else "[acceptance]\n")
            toml += 'samples = "samples.npz"\n'
        if toml:
            (folder / "model.toml").write_text(toml, "utf-8")
        return Served(path, tmp_path / f"out-{next(numbers)}", check)

    return served
