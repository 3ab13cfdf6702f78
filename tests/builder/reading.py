"""Builds model folders inside a TensorFlow process that a test has started, many in a row."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from agent.builder.context import BuildContext, Weights
from agent.builder.folder import Folder
from agent.builder.pipeline import make_network
from agent.builder.samples import SampleArrays
from agent.builder.sources.table import split_model
from model_contracts.errors import ContractError
from model_contracts.folder import read_config
from tests.builder.rig import MODELS, write

OLD = MODELS / "old_keras"


def scratch():
    return Path(tempfile.mkdtemp(dir=Path.cwd()))


class Read:
    """The network that a folder gives, or why it is refused. `answers` are those of the team's samples."""

    def __init__(self, folder, x=None, answers=()):
        work = scratch()
        files = Folder(folder, work)
        files.mirror(work / "folder")
        self.context = BuildContext(read_config(folder), work / "folder", Weights(), work, lambda _: None)
        self.split = split_model(files, self.context)
        self.network = self.refusal = None

        def samples(signature):
            outputs = dict(zip((spec.name for spec in signature.outputs), answers, strict=False))
            return {} if x is None else {signature.name: SampleArrays({signature.inputs[0].name: x}, outputs)}

        try:
            self.network = make_network(self.context, samples)
        except ContractError as error:
            self.refusal = str(error)

    def run(self, x):
        assert self.network, self.refusal
        (signature,) = self.network.signatures
        return list(self.network.start().run(signature.name, {spec.name: x for spec in signature.inputs}).values())

    def assert_answers(self, x, wanted):
        for index, (got, right) in enumerate(zip(self.run(x), wanted, strict=True)):
            np.testing.assert_allclose(got, right, atol=1e-4, rtol=1e-5, err_msg=f"output {index}")
        return self


def recorded(name):
    """The input, and the answers that the old library gave."""
    arrays = np.load(OLD / f"{name}.npz")
    return arrays["x"], [arrays[f"y{index}"] for index in range(len(arrays) - 1)]


def old_folder(name, form, keys="", edit=lambda source: source):
    """One of tests/models/old_keras, handed over in this form."""
    folder, module = scratch(), name.rpartition("_")[0]
    for file in OLD.glob(f"{name}.*"):
        shutil.copy(file, folder)
    toml = {
        "whole": f'file = "{name}.h5"',
        "json": f'file = "{name}.json"\nweights = "{name}.weights.h5"',
        "source": f'entry = "net:build"\nweights = "{name}.weights.h5"',
        "source and whole": f'entry = "net:build"\nweights = "{name}.h5"',
        "checkpoint": '[inputs.x]\ndtype = "float32"\nshape = [-1, 4, 3]\n[outputs.y]',
    }[form]
    source = edit((OLD / f"{module}.py").read_text())
    # A Lambda layer finds its globals in the file that it was compiled from.
    file = f"{module}.py" if form == "whole" else "net.py"
    return write(folder, {"model.toml": f"[graph]\n{keys}\n{toml}\n", file: source})


def assert_as_trained(name, form, *more):
    """With no answers among the samples, the model gives those of the library that saved it."""
    return Read(old_folder(name, form, *more)).assert_answers(*recorded(name))
