"""The scaffold of a .tflite or an .onnx file."""

import subprocess
import sys
import tomllib

import numpy as np
import pytest
from onnx.helper import make_node

from agent.builder.scaffold.ready import scaffold_ready_file
from tests.builder.ready.conftest import folder, serve  # noqa: F401
from tests.builder.rig import REPO
from tests.support.ready_files import LABELS, WEIGHTS, classifier, dense_onnx, detector, value, write_onnx


@pytest.fixture
def scaffold(tmp_path, folder):  # noqa: F811
    def written():
        (tmp_path / "work").mkdir()
        scaffold_ready_file(folder, folder, tmp_path / "work", lambda event: None)
        return (folder / "model.toml").read_text()

    return written


def test_it_needs_no_tensorflow():
    code = "import sys, agent.builder.scaffold.ready; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=REPO, check=True)


def test_the_ends_are_named_after_the_samples(scaffold, serve, folder):  # noqa: F811
    dense_onnx(folder / "net.onnx")
    dense_onnx(folder / "net_older.onnx", WEIGHTS * 2)
    (folder / "labels.txt").write_text("\n".join(LABELS))
    rows = np.random.default_rng(0).random((3, 768), np.float32)
    np.savez(folder / "samples.npz", rows=rows, scores=rows @ WEIGHTS.T)
    text = scaffold()
    assert 'file = "net.onnx"  # CONFIRM: the folder also has net_older.onnx' in text
    served = serve()
    assert served.build.labels == {"scores": LABELS}
    assert served.build.acceptance.samples == "samples.npz"
    assert list(served(rows=rows)) == ["scores"]


def test_no_range_is_made_up_for_a_file_that_does_not_give_one(scaffold, serve, folder):  # noqa: F811
    classifier().write(folder / "net.tflite")
    assert "# image = { range = [LOW, HIGH] }" in scaffold()
    assert serve().signature.inputs[0].image is None


def test_a_detector_still_gives_detections(scaffold, serve, folder):  # noqa: F811
    detector().write(folder / "net.tflite")
    scaffold()
    assert "boxes" in [spec.name for spec in serve().signature.outputs]


def test_state_is_paired(scaffold, serve, folder):  # noqa: F811
    nodes = [make_node("Add", ["x", "state"], ["stateN"]), make_node("Relu", ["stateN"], ["y"])]
    inputs, outputs = ([value(name, [1, 4]) for name in names] for names in (("x", "state"), ("y", "stateN")))
    write_onnx(folder / "net.onnx", nodes, inputs, outputs)
    assert tomllib.loads(scaffold())["state"] == {"state": "stateN"}
    assert [spec.name for spec in serve().signature.inputs] == ["x"]
