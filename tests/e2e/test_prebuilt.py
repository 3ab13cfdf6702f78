"""Releases that carry their exports, and devices that have no TensorFlow."""

import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from agent.builder.views import hook_warnings
from agent.install.prebuilt import _join
from agent.publisher.prebuilding import _cut
from tests.support.processes import WINDOWS, fieldmodel, without
from tests.support.releases import LINE_SOURCE, Package, X

HOOKED = '[signatures.doubled]\npostprocess = "hooks:double"\nresults.y = { dtype = "float32", shape = [-1, 2] }\n'
HOOK = "def double(outputs, inputs, pictures):\n    return {'y': 2 * outputs['y']}\n"
# Adds nothing to the answer, but holds a weight that is large enough to travel by itself.
BALLAST = "import numpy; y += 1e-30 * tf.reduce_sum(x @ numpy.arange(8192, dtype='f').reshape(2, -1), 1, True)"


@pytest.fixture
def slim(tmp_path):
    return without(tmp_path / "slim", "tensorflow")


@pytest.fixture
def package(shelf):
    return hooked(shelf)


def hooked(shelf):
    source = shelf.line_folder()
    with shelf.once("hooked") as (folder, fresh):
        if fresh:
            shutil.copytree(source, folder, dirs_exist_ok=True)
            (folder / "hooks.py").write_text(HOOK)
            (folder / "model.py").write_text(LINE_SOURCE.format(on_import="", twist=BALLAST))
            (folder / "model.toml").write_text((source / "model.toml").read_text() + HOOKED)
    return shelf.pack(folder, prebuild=["litert"])


def held(device):
    return {path.name for path in (device.state / "blobs").iterdir()}


def test_a_slim_device_takes_only_what_is_prebuilt_and_right(team, devices, package, slim):
    device = devices(team, env=slim, probation=0).start()
    team.publish(Package(package.contents, package.blobs))
    assert "Publish it again with --prebuild." in device.wait_rejected("line", 1)
    assert not held(device)

    team.publish(package)
    model = device.wait_live("line", 2)
    assert (model["engine"], model["threads"]) == ("litert", 1)
    assert [(trial["engine"], trial["problem"]) for trial in model["engines"]] == [("litert", None)]
    np.testing.assert_allclose(device.client.predict("line", X, signature="doubled").outputs["y"], 2 * X)
    assert package.contents.weights[0].blob.sha256 not in held(device)

    # The samples are what judges an export, whoever signed it.
    (samples,) = package.contents.samples
    wrong = replace(samples.outputs[0], blob=package.add(np.zeros((3, 2), np.float32).tobytes()))
    team.publish(package.changed(samples=(replace(samples, outputs=(wrong,)),)))
    assert "differs from the samples" in device.wait_rejected("line", 3)

    (export,) = package.prebuilt.exports
    astray = replace(export, files=(replace(export.files[0], path="../../../../escaped"),))
    escapes = "cannot be unpacked" if WINDOWS else "leads out"
    for version, (other, words) in enumerate([(astray, escapes), (replace(export, name="xla"), "(xla)")], 4):
        team.publish(Package(package.contents, package.blobs, replace(package.prebuilt, exports=(other,))))
        assert words in device.wait_rejected("line", version)

    device.stop()
    shutil.rmtree(next((device.state / "builds").glob("*/litert")))
    shutil.rmtree(team.store / "blobs")
    # A damaged build is put together again from what the device kept.
    assert device.start(threads=2).wait_live("line", 2)["threads"] == 2
    np.testing.assert_allclose(device.client.predict("line", X).outputs["y"], X)

    # An engine that is asked for and absent does not stop the answers.
    device.stop()
    device.start(engine="xla").wait_problem("line", "jax is not installed")
    assert device.client.predict("line", X).version == 2


def test_a_full_device_can_prefer_the_export_and_falls_back_on_building(team, devices, package):
    (export,) = package.prebuilt.exports
    team.publish(package)
    device = devices(team, prefer_prebuilt=True, probation=0).start()
    device.wait_live("line", 1)
    assert package.contents.weights[0].blob.sha256 not in held(device)

    broken = replace(export, files=(replace(export.files[0], rest=package.add(b"not a model"), pieces=()),))
    team.publish(Package(package.contents, package.blobs, replace(package.prebuilt, exports=(broken,))))
    assert device.wait_live("line", 2)["engine"] == "litert"
    assert "prebuilt export is of no use here" in device.log
    np.testing.assert_allclose(device.client.predict("line", X).outputs["y"], X)


def test_large_weights_are_blobs_of_their_own(package, tmp_path):
    files = {file.path: file for file in package.prebuilt.exports[0].files}
    file = files["0.tflite"]
    # So the fallback's copy of them costs nothing to download.
    assert [piece.blob for piece in files["fallback-0/0.tflite"].pieces] == [piece.blob for piece in file.pieces]
    assert [piece.blob.size for piece in file.pieces] == [8192 * 4]
    _join(file, package.blobs, whole := tmp_path / file.path)
    assert whole.stat().st_size == file.rest.size + 8192 * 4
    assert _cut(whole, file.path, tmp_path) == file


def test_commands_that_need_tensorflow_say_so(team, shelf, slim, tmp_path):
    folder, target = shelf.line_folder(), ("--store", team.store, "--keys", team.keys)
    serve = ("run", "--model", folder, "--state", tmp_path / "state", "--socket", tmp_path / "sock")
    scaffold = ("scaffold", folder, "--force")
    for command in (("check", folder), ("publish", folder, *target), scaffold, ("demo",), serve):
        assert "needs TensorFlow, and this is a slim install" in fieldmodel(*command, env=slim, expect=1).stderr
    assert "--no-check" in fieldmodel("publish", folder, *target, "--prebuild", "--no-check", expect=2).stderr
    lacking = without(tmp_path / "plain", "tf2onnx")
    refusal = fieldmodel("publish", folder, *target, "--prebuild-for", "onnx", env=lacking, expect=1).stderr
    assert "fieldmodel[onnx]" in refusal


def test_a_hook_that_a_slim_device_cannot_run_is_warned_of(package, tmp_path):
    (tmp_path / "hooks.py").write_text("import json, numpy, model\ndef double():\n    import cv2")
    (tmp_path / "model.py").write_text("from tensorflow import nn")
    (warning,) = hook_warnings(package.contents, tmp_path)
    assert warning.startswith("A hook imports cv2, tensorflow, which")
