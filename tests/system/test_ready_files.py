"""Files that other people made, and those of TensorFlow's own converter, give their own runtime's answers."""

import os

import numpy as np
import pytest

from agent.bulk import LocalModel
from agent.errors import ReleaseFault
from tests.builder.rig import Rig
from tests.support.processes import REPO, fieldmodel, without
from tests.support.ready_files import interpret

MEDIAPIPE = REPO / ".tools/mediapipe/mediapipe/modules"
BASIC_PITCH = REPO / ".tools/models/basic_pitch/saved_models/icassp_2022"

CONVERT = """
keras = tf.keras
keras.utils.set_random_seed(0)

def write(name, converter):
    open(name + ".tflite", "wb").write(converter.convert())

lstm = keras.Sequential([keras.layers.Input((5, 3), batch_size=1), keras.layers.LSTM(4)])
write("fused", tf.lite.TFLiteConverter.from_keras_model(lstm))

dense = keras.Sequential([keras.layers.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(3)])
for name, types in (("float16", [tf.float16]), ("dynamic", [])):
    converter = tf.lite.TFLiteConverter.from_keras_model(dense)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = types
    write(name, converter)

determinant = tf.function(tf.linalg.det).get_concrete_function(tf.TensorSpec((2, 2)))
converter = tf.lite.TFLiteConverter.from_concrete_functions([determinant], tf.Module())
converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
write("flex", converter)
"""


def chord():
    seconds = np.arange(43844) / 22050
    notes = sum(np.sin(2 * np.pi * pitch * seconds) for pitch in (261.63, 329.63, 392.0))
    # Without any noise, the model would take the logarithm of rounding errors.
    hiss = np.random.default_rng(0).normal(0, 0.01, len(seconds))
    return (notes / 4 + hiss).astype(np.float32)[None, :, None]


def test_mediapipes_face_detector_and_selfie_segmenter(team, devices, tmp_path):
    slim = without(tmp_path / "slim", "tensorflow")
    device = devices(team, env=slim, threads=1).start()
    for name, folder, side, low in (
        ("face_detection_short_range", "face_detection", 128, -1),
        ("selfie_segmentation", "selfie_segmentation", 256, 0),
    ):
        file = MEDIAPIPE / folder / f"{name}.tflite"
        fieldmodel("publish", file, "--store", team.store, "--keys", team.keys, env=slim)
        device.wait_live(name, 1)
        blocks = np.random.default_rng(0).integers(0, 256, (1, 8, 8, 3), np.uint8)
        pixels = blocks.repeat(side // 8, 1).repeat(side // 8, 2)
        # The file's metadata says how pixels are scaled.
        got = device.client.predict(name, pixels).outputs
        own = interpret(file, (pixels / 255 * (1 - low) + low).astype(np.float32))
        for ours, theirs in zip(got.values(), own, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
    assert device.client.describe("selfie_segmentation")["labels"] == {"activation_10": ["selfie"]}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("builder"))
    yield rig
    rig.close()


def test_basic_pitch_in_its_three_forms(rig, tmp_path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    sound = chord()
    np.save(tmp_path / "sound.npy", sound)
    serve = f"tf.saved_model.load({str(BASIC_PITCH / 'nmp')!r})"
    rig.python(
        tmp_path, f"m = {serve}; np.savez('own', **m.signatures['serving_default'](tf.constant(np.load('sound.npy'))))"
    )
    session = onnxruntime.InferenceSession(BASIC_PITCH / "nmp.onnx")
    names = [each.name for each in session.get_outputs()]
    own = {
        "nmp": dict(np.load(tmp_path / "own.npz")),
        "nmp.tflite": dict(
            zip(("onset", "note", "contour"), interpret(BASIC_PITCH / "nmp.tflite", sound), strict=True)
        ),
        "nmp.onnx": dict(zip(names, session.run(None, {session.get_inputs()[0].name: sound}), strict=True)),
    }
    for form, answers in own.items():
        with LocalModel(BASIC_PITCH / form, workers=1) as model:
            got = model.predict(sound).outputs
        assert got.keys() == answers.keys()
        for name, answer in answers.items():
            np.testing.assert_allclose(got[name], answer, atol=1e-3 if form == "nmp" else 1e-6, err_msg=form)
    # Middle C, E and G, counted from a piano's lowest key.
    assert sorted(own["nmp.tflite"]["note"][0, 86].argsort()[-3:]) == [39, 43, 46]


def test_what_tensorflows_converter_makes(rig, tmp_path):
    rig.python(tmp_path, CONVERT)
    for name, shape in (("fused", (5, 3)), ("float16", (64,)), ("dynamic", (64,))):
        rows = np.random.default_rng(0).random((3, *shape), np.float32)
        file = tmp_path / f"{name}.tflite"
        with LocalModel(file, workers=1) as model:
            (got,) = model.predict(rows).outputs.values()
        # Each from a new interpreter, so that no row's answer holds anything of the one before.
        np.testing.assert_allclose(got, [interpret(file, row[None])[0][0] for row in rows], atol=1e-6)
    with pytest.raises(ReleaseFault, match="LiteRT lacks: MatrixDeterminant"):
        LocalModel(tmp_path / "flex.tflite")
