"""The builder's and the worker's own code for detections, around a numpy function in the place of a graph."""

import tempfile
from pathlib import Path

import msgspec
import numpy as np

from agent.builder.blobs import Blobs
from agent.builder.views import add_views, with_views
from agent.serving.inputs import check_inputs
from agent.worker.model import Model
from model_contracts.build import CASES_FOLDER, FORMAT, Build, Case, Findings
from model_contracts.detections import PLAIN_NAMES
from model_contracts.model_toml import parse_config
from model_contracts.release import Blob, Contents, File
from model_contracts.tensors import DEFAULT_SIGNATURE, Signature, Tensor, TensorSpec


class Rig:
    """`graph` takes the input `x` and gives the outputs, or is the outputs that it always gives."""

    def __init__(self, graph, keys="", *, shape=(1, 64, 96, 3), dtype="float32", image="true", **options):
        self._graph = graph if callable(graph) else lambda _: graph
        self.calls = []
        toml = f'inputs.x.image = {image}\n{options.get("toml", "")}\n[results.found]\nkind = "detections"\n{keys}'
        config = parse_config(toml.encode(), "rig")
        sample = options.get(
            "sample", np.zeros([8 if size < 0 else size for size in shape], dtype.replace("string", "O"))
        )
        answers = options.get("answers") or self._graph(sample)
        free = options.get("free", ())
        outputs = [
            TensorSpec(name, array.dtype.name, tuple(-1 if axis in free else n for axis, n in enumerate(array.shape)))
            for name, array in answers.items()
        ]
        own = (Signature(DEFAULT_SIGNATURE, (TensorSpec("x", dtype, shape, config.inputs[0].image),), tuple(outputs)),)
        files = options.get("files", {})
        self.contents = with_views(Contents(config, tuple(File(name, Blob("", 0)) for name in files), signatures=own))
        findings = Findings(
            rows_independent=options.get("independent", False), baked_batch=1 if shape[0] == 1 else None
        )
        with tempfile.TemporaryDirectory() as work:
            root = Path(work)
            for name, data in files.items():
                (root / name).write_bytes(data if isinstance(data, bytes) else data.encode())
            (root / "build").mkdir()
            samples = Blobs(root / "build" / CASES_FOLDER).put_samples(DEFAULT_SIGNATURE, {"x": sample}, answers)
            cases = (Case("the samples", samples),)
            build = Build(
                FORMAT, own, {DEFAULT_SIGNATURE: findings}, (), cases, config.acceptance, options.get("labels", {})
            )
            # As a worker reads it.
            build = add_views(build, self.contents, root, root / "build")
            self.build = msgspec.json.decode(msgspec.json.encode(build), type=Build)
            self._model = Model(self.build, root / "build", self, lambda: None)

    @property
    def detector(self):
        return self.build.views[0].results[-1].detector

    def run(self, signature, inputs):
        self.calls.append(inputs["x"].shape)
        return self._graph(inputs["x"])

    def ask(self, x):
        signature = self.build.signatures[0]
        tensors = check_inputs(signature, {"x": Tensor.from_array(np.array(x, object) if isinstance(x, list) else x)})
        outputs = self._model.answer(signature.name, tensors).outputs
        assert list(outputs) == [spec.name for spec in signature.outputs]
        for spec in signature.outputs:
            assert Tensor.from_array(outputs[spec.name]).dtype == spec.dtype
            assert spec.fits(outputs[spec.name].shape)
        return outputs

    def find(self, x):
        return PLAIN_NAMES.listed(self.ask(x))


def bright_spots(pixels):
    """A graph that gives the box round what is bright in each channel, as the Object Detection API would."""
    count, height, width, channels = pixels.shape
    boxes = np.zeros((count, channels, 4), np.float32)
    classes = np.zeros((count, channels), np.float32)
    found = np.zeros(count, np.float32)
    for row, channel in np.ndindex(count, channels):
        ys, xs = np.nonzero(pixels[row, ..., channel] > (127 if pixels.dtype == np.uint8 else 0.5))
        if len(ys):
            place = (row, int(found[row]))
            boxes[place] = np.divide([ys.min(), xs.min(), ys.max() + 1, xs.max() + 1], [height, width] * 2)
            classes[place] = channel + 1
            found[row] += 1
    return {
        "detection_boxes": boxes,
        "detection_scores": 1 - classes / 8,
        "detection_classes": classes,
        "num_detections": found,
    }


def scene(height, width, *boxes):
    """Black, with the first box red, the second green and the third blue."""
    pixels = np.zeros((height, width, 3), np.uint8)
    for channel, (left, top, right, bottom) in enumerate(boxes):
        pixels[top:bottom, left:right, channel] = 255
    return pixels
