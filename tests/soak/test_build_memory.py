"""Every source is built within the bound on memory, with weights large enough that a fifth copy would break it."""

import shutil

import pytest

from tests.system.build_memory import assert_within_bound, write_models

SOURCES = ["tf1", "meta", "frozen", "module", "saved", "keras2", "keras3", "tflite", "onnx"]


@pytest.mark.parametrize("network", ["convolutions", "dense", "embedding"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_build_takes_at_most_600_mb_and_four_times_its_weights(tmp_path, source, network):
    name = f"{source}-{network}"
    write_models(tmp_path, 400, [name])
    assert_within_bound(tmp_path / name, tmp_path / "work")
    shutil.rmtree(tmp_path)
