"""Which model a folder means, when an .onnx file has other files beside it."""

import pytest

from model_contracts.folder import own_ready_files, read_config


def folder_with(tmp_path, names):
    for name in ("net.onnx", "model.toml", *names):
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize("other", ["epoch=9-step=500.ckpt", "voices.index", "net.onnx.meta"])
def test_files_that_only_look_like_a_checkpoint_leave_the_ready_file_the_model(tmp_path, other):
    folder = folder_with(tmp_path, [other])
    assert read_config(folder).graph.file == "net.onnx"
    assert own_ready_files(folder) == ["net.onnx"]


@pytest.mark.parametrize(
    "checkpoint",
    [["best.index", "best.data-00000-of-00001"], ["model.ckpt-5", "model.ckpt-5.meta"], ["model.ckpt", "checkpoint"]],
)
def test_a_ready_file_beside_a_checkpoint_is_its_export(tmp_path, checkpoint):
    folder = folder_with(tmp_path, checkpoint)
    assert read_config(folder).graph.file is None
    assert own_ready_files(folder) == []
