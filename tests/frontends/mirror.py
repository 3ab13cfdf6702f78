"""The worker's own code, around a numpy engine that gives back what it was given."""

from pathlib import Path

import numpy as np

from agent.builder.views import add_views, hook_files, with_views
from agent.serving.inputs import check_inputs, find_signature
from agent.worker.model import Model
from model_contracts.build import FORMAT, Build, Findings
from model_contracts.model_toml import parse_config
from model_contracts.release import Blob, Contents, File
from model_contracts.tensors import DEFAULT_SIGNATURE, Signature, Tensor, TensorSpec

PHOTO = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
FREE_SIZE = (-1, -1, -1, 3)


class Mirror:
    """`x` goes in; `y` is the same, `means` its mean in each channel, and `first` its first channel."""

    def __init__(self, more="", image="", shape=FREE_SIZE, dtype="float32", independent=True, folder=None):
        text = f'[inputs.x]\ndtype = "{dtype}"\nshape = {list(shape)}\nimage = {{ {image} }}\n'
        text += '[outputs.y]\n[outputs.means]\nlabels = "labels.txt"\n[outputs.first]\n'
        config = parse_config((text + more).encode(), "mirror")
        outputs = TensorSpec("y", dtype, shape), TensorSpec("means", "float64", (-1, 3)), TensorSpec("first", dtype)
        graph = (Signature(DEFAULT_SIGNATURE, (TensorSpec("x", dtype, shape, config.inputs[0].image),), outputs),)
        sources = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.py")} if folder else {}
        files = tuple(File(name, Blob("", 0)) for name in sorted(hook_files(config, sources)))
        self.contents = with_views(Contents(config, files, signatures=graph))
        findings = {DEFAULT_SIGNATURE: Findings(rows_independent=independent)}
        build = Build(FORMAT, graph, findings, (), (), config.acceptance, {"means": ["red", "green", "blue"]})
        self.build = add_views(build, self.contents, folder, folder and folder / "build")
        self.model = Model(self.build, (folder or Path()) / "build", self, lambda: None)
        self.calls = 0

    def run(self, signature, inputs):
        x = inputs["x"]
        self.calls += 1
        means = x.mean((1, 2), np.float64) if x.shape[3:] == (3,) else np.zeros((len(x), 3))
        return {"y": x, "means": means, "first": x[..., :1]}

    def ask(self, x=None, signature=None, **inputs):
        given = inputs | ({} if x is None else {"x": x})
        arrays = {name: np.array(v, object) if isinstance(v, list) else v for name, v in given.items()}
        chosen = find_signature(self.build.signatures, signature)
        tensors = check_inputs(chosen, {name: Tensor.from_array(array) for name, array in arrays.items()})
        outputs = self.model.answer(chosen.name, tensors).outputs
        for spec in chosen.outputs:
            assert (Tensor.from_array(outputs[spec.name]).dtype, spec.fits(outputs[spec.name].shape)) == (
                spec.dtype,
                True,
            )
        return outputs
