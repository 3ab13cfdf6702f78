import shutil
import tomllib

import numpy as np
import pytest

from tests.builder.rig import MODELS, PUBLIC, write

needs_public = pytest.mark.skipif(not PUBLIC.is_dir(), reason="other people's models are not here")


def stripped(source, tmp_path, *more):
    """A scratch copy of all but model.toml."""
    ignore = shutil.ignore_patterns("model.toml", *more)
    return shutil.copytree(source, tmp_path / source.name, ignore=ignore, copy_function=shutil.copyfile)


@pytest.mark.parametrize(
    "source",
    [MODELS / name for name in ("digits", "digits_meta", "sensor_tf2", "fusion_batchstats", "tiles_keras")],
    ids=lambda source: source.name,
)
def test_the_scaffold_needs_no_editing(rig, tmp_path, source):
    folder = stripped(source, tmp_path)
    text = rig.scaffold(folder)
    built = rig.on_device(write(folder, {"model.toml": text}), exports=())
    written, original = tomllib.loads(text), tomllib.loads((source / "model.toml").read_text())
    assert list(written["inputs"]) == list(original["inputs"])
    for name, output in original["outputs"].items():
        assert written["outputs"][name].get("labels") == output.get("labels")
    # The builder held TensorFlow's answers to the samples, or there would be no build.
    assert built.build.acceptance.samples == "samples.npz"


@needs_public
@pytest.mark.parametrize("name", ["emotion", "upscale"])
def test_the_scaffold_of_a_public_model_agrees_with_its_own(rig, name):
    # Scaffolding never reads a model.toml that is already there.
    written, original = (
        tomllib.loads(rig.scaffold(PUBLIC / name)),
        tomllib.loads((PUBLIC / name / "model.toml").read_text()),
    )
    assert (written["graph"], written["acceptance"]) == (original["graph"], original["acceptance"])
    for group in ("inputs", "outputs"):
        assert [(k, v.get("node")) for k, v in written[group].items()] == [
            (k, v.get("node")) for k, v in original[group].items()
        ]


@pytest.mark.parametrize("name", ["digits", "digits_meta"])
def test_without_samples_the_training_graph_gives_the_shapes(rig, tmp_path, name):
    written = tomllib.loads(rig.scaffold(stripped(MODELS / name, tmp_path, "samples.npz")))
    ((_, given),), ((_, answer),) = written["inputs"].items(), written["outputs"].items()
    assert (given["dtype"], given["shape"], answer["labels"]) == ("float32", [-1, 32, 32, 3], "labels.txt")


def test_sizes_come_from_the_checkpoint_and_guesses_are_marked(rig, tmp_path):
    lines = rig.scaffold(stripped(MODELS / "segment_slim", tmp_path, "samples.npz")).splitlines()
    marked = {line.partition("  # CONFIRM:")[0] for line in lines if "  # CONFIRM:" in line}
    assert "shape = [-1, -1, -1, 3]" in lines
    assert marked == {
        "averages = true",
        "arguments = { classes = 3, is_training = false }",
    }


def test_a_checkpoint_alone_is_explained(rig, tmp_path):
    folder = stripped(MODELS / "motion_lstm", tmp_path, "*.py")
    assert "holds only weights" in rig.try_scaffold(folder).refusal


def test_what_cannot_be_known_is_said(rig, tiny):
    source = (
        "class Net:\n def __init__(self, is_training, width, depth=2): ...\n def inference(self, x): return x.missing"
    )
    text = rig.scaffold(tiny(files={"model.py": source}))
    assert text.startswith("# CONFIRM: this file was tried, and needs mending. model.py, line 3: AttributeError")
    assert "the folder does not give width" in text
    assert tomllib.loads(text)["graph"]["init"]["is_training"] is False


@pytest.mark.parametrize("name", ["scaffold_entry", "scaffold_loss", "scaffold_two_outputs"])
def test_the_right_entry_and_all_heads_are_found_without_samples(rig, tmp_path, name):
    folder = stripped(MODELS / "scaffold" / name, tmp_path, "samples.npz")
    text = rig.scaffold(folder)
    assert list(tomllib.loads(text)["inputs"]) == ["x"]
    write(folder, {"model.toml": text})
    samples = dict(np.load(MODELS / "scaffold" / name / "samples.npz"))
    np.savez(tmp_path / "inputs.npz", samples.pop("x"))
    np.savez(tmp_path / "answers.npz", *samples.values())
    rig.python(tmp_path, f"from tests.builder.scaffold.making import *; assert_answers(Path({name!r}))")


def test_a_scope_that_cannot_be_named_is_not_left_out_in_silence(rig, tiny):
    script = "import model\nwith slim.arg_scope([slim.conv2d], padding='VALID'):\n    model.inference(x)\n"
    folder = tiny(files={"train.py": script})
    text = rig.scaffold(folder)
    assert "train.py, line 2 calls the entry inside an arg_scope" in text
    assert "graph.arg_scope" in rig.pack(write(folder, {"model.toml": text}), exports=()).refusal
