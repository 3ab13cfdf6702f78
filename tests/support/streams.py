"""The model "sums", whose answer shows all that its stream was sent, and which release gave it."""

import msgspec
import numpy as np
from onnx.helper import make_node

from agent.builder.ready import pipeline
from model_contracts.release import Contents
from tests.support.ready_files import value, write_onnx
from tests.support.releases import Package

PAIR = '[state]\ntotal = "new_total"\n'


def write_sums(folder, gain=1, limit=1e9):
    """y is `gain` times the sum of every x so far. It is NaN once that sum passes `limit`."""
    nodes = [
        make_node("Add", ["x", "total"], ["new_total"]),
        make_node("Sub", ["limit", "new_total"], ["room"]),
        make_node("Sqrt", ["room"], ["root"]),
        make_node("Sub", ["root", "root"], ["zero"]),
        make_node("Mul", ["new_total", "gain"], ["scaled"]),
        make_node("Add", ["scaled", "zero"], ["y"]),
    ]
    inputs = [value(name, ["rows", 2]) for name in ("x", "total")]
    outputs = [value(name, ["rows", 2]) for name in ("new_total", "y")]
    write_onnx(folder / "sums.onnx", nodes, inputs, outputs, {"gain": np.float32(gain), "limit": np.float32(limit)})


def sums(scratch, gain=1, limit=1e9, toml=""):
    folder = scratch / f"sums-{gain}-{limit}"
    write_sums(folder / "model", gain, limit)
    (folder / "model/model.toml").write_text(f'name = "sums"\n{PAIR}{toml}')
    (folder / "work").mkdir()
    pipeline.pack(folder / "model", folder, folder / "work", True, lambda event: None)
    return Package(msgspec.json.decode((folder / "contents.json").read_bytes(), type=Contents), folder / "blobs")


def chunk(number):
    return np.float32([[number, 0]])


def read(prediction):
    assert list(prediction.outputs) == ["y"]
    return prediction.version, float(prediction.outputs["y"][0, 0])


def send(stream, number, **options):
    return read(stream.predict(chunk(number), **options))
