"""The wider trials of old libraries' layers, and old models on their whole way from publisher to engine."""

import shutil

import numpy as np
import pytest

from tests.builder.conftest import rig  # noqa: F401
from tests.builder.rig import MODELS

# ruff: noqa: F811


def test_keras_1_and_cudnn(rig, tmp_path):
    code = """
for name in ("branches_k122", "towers_k122"):
    assert_as_trained(name, "whole")
    assert_as_trained(name, "source and whole")
assert_as_trained("parallel_k106", "json")
assert_as_trained("parallel_k106", "source")
assert_as_trained("mobile_k215", "source")
assert_as_trained("cudnn_k224", "whole")
assert_as_trained("cudnn_k224", "source and whole", "", lambda source: source + "build = on_gpu")
"""
    rig.reading(tmp_path, code)


def test_contrib_and_tensorflow_before_1(rig, tmp_path):
    rig.reading(tmp_path, 'for name in ("contrib_tf115", "early_tf012"): assert_as_trained(name, "checkpoint")')


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("cudnn_h5", "litert"),
        ("lambda_h5", "litert"),
        ("python2_source", "litert"),
        ("folder_is_package", "tensorflow"),
    ],
)
def test_published_without_answers(rig, tmp_path, name, engine):
    original = MODELS / "legacy" / name
    folder = shutil.copytree(original, tmp_path / "download")
    np.savez(folder / "samples.npz", x=np.load(original / "samples.npz")["x"])
    rig.assert_serves(rig.pack(folder, exports=("litert",) if engine == "litert" else ()), engine, original)
