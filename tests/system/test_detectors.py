"""Detections against references that others made: MediaPipe's face detectors, and TensorFlow's suppression."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from agent.bulk import LocalModel
from agent.media.boxes import Found, suppress
from tests.detectors.rig import scene
from tests.detectors.test_example import EXAMPLE, FILES
from tests.frontends.callers import encoded
from tests.support.processes import REPO

MEDIAPIPE = REPO / ".tools/mediapipe"
FACES = """
inputs.picture.image = { fit = "letterbox", range = [-1, 1] }
results.faces.kind = "detections"
"""


def portraits(folder, side):
    """Their longer side is the model's, since MediaPipe scales pictures in a way of its own."""
    portrait = Image.open(MEDIAPIPE / "matplotlib/mpl-data/sample_data/grace_hopper.jpg")
    pair = Image.new("RGB", (1200, 600))
    pair.paste(portrait, (30, 0))
    pair.paste(ImageOps.mirror(portrait).resize((440, 516)), (700, 40))
    pictures = {"one": portrait.crop((0, 0, 450, 600)), "two": pair, "none": Image.new("RGB", (90, 90))}
    for name, picture in pictures.items():
        ImageOps.contain(picture, (side, side)).save(folder / f"{name}.png")
        yield folder / f"{name}.png"


@pytest.mark.parametrize(("far", "file", "side"), [(0, "short_range", 128), (1, "full_range_sparse", 192)])
def test_mediapipes_face_detectors_give_mediapipes_faces(far, file, side, tmp_path):
    paths = list(portraits(tmp_path, side))
    script = REPO / "tests/system/mediapipe_faces.py"
    theirs = json.loads(subprocess.check_output([sys.executable, script, MEDIAPIPE, str(far), *paths]))
    folder = tmp_path / "faces"
    folder.mkdir()
    shutil.copy(MEDIAPIPE / f"mediapipe/modules/face_detection/face_detection_{file}.tflite", folder)
    # MediaPipe asks more of far faces.
    (folder / "model.toml").write_text(FACES + ("results.faces.threshold = 0.6" if far else ""))
    with LocalModel(folder, workers=1) as model:
        ours = model.predict(paths).detections
    assert [len(faces) for faces in ours] == [1, 2, 0]
    for found, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose([[*each.box, each.score] for each in found], wanted, atol=1e-3)


def test_suppression_keeps_what_tensorflows_does():
    import tensorflow as tf

    random = np.random.default_rng(0)
    for count, limit in ((1, 0.5), (50, 0.1), (3000, 0.45), (3000, 0.7)):
        corners = random.uniform(0, 100, (count, 2))
        boxes = np.hstack([corners, corners + random.uniform(1, 40, (count, 2))]).astype(np.float32)
        found = Found(boxes, np.linspace(1, 0.01, count, dtype=np.float32), random.integers(0, 3, count))
        kept = tf.image.non_max_suppression(boxes, found.scores, 200, limit).numpy()
        assert suppress(found, "all", limit, 200).boxes.tolist() == boxes[kept].tolist()
        scores = np.eye(3, dtype=np.float32)[found.classes] * found.scores[:, None]
        wanted = tf.image.combined_non_max_suppression(
            boxes[None, :, None], scores[None], count, count, limit, 0.001, clip_boxes=False
        )
        kept = wanted.nmsed_boxes[0, : wanted.valid_detections[0]].numpy()
        assert suppress(found, "per-class", limit, None).boxes.tolist() == kept.tolist()


def test_a_saved_model_in_the_object_detection_apis_form(tmp_path):
    """It takes one uint8 picture of any size, and suppresses boxes itself."""
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec((1, None, None, 3), tf.uint8, "input_tensor")])
    def detect(input_tensor):
        is_bright = tf.cast(input_tensor[0] > 127, tf.float32)
        starts, ends = [], []
        for axis in (1, 0):
            line = tf.reduce_max(is_bright, axis)
            size = tf.cast(tf.shape(line)[0], tf.float32)
            places = tf.range(size)[:, None]
            starts.append(1 - tf.reduce_max(line * (size - places), 0) / size)
            ends.append(tf.reduce_max(line * (places + 1), 0) / size)
        scores = tf.linalg.diag(tf.reduce_max(is_bright, [0, 1]) * [0.875, 0.75, 0.625])
        found = tf.image.combined_non_max_suppression(
            tf.stack(starts + ends, 1)[None, :, None], scores[None], 5, 5, 0.5, 0.1
        )
        return {
            "detection_boxes": found.nmsed_boxes,
            "detection_scores": found.nmsed_scores,
            "detection_classes": found.nmsed_classes + 1,
            "num_detections": tf.cast(found.valid_detections, tf.float32),
        }

    tf.saved_model.save(tf.Module(), str(tmp_path / "api"), detect)
    (tmp_path / "api/map.pbtxt").write_text(
        'item { id: 1 name: "red" }\nitem { id: 2 name: "green" }\nitem { id: 3 name: "blue" }'
    )
    (tmp_path / "api/model.toml").write_text(
        'inputs.input_tensor.image = true\nresults.spots = { kind = "detections", labels = "map.pbtxt" }'
    )
    pictures = [scene(30, 50, (5, 6, 20, 22), (30, 2, 41, 9)), scene(20, 20), scene(70, 40, (1, 2, 3, 4))]
    with LocalModel(tmp_path / "api", workers=1) as model:
        found = model.predict([encoded(each) for each in pictures], batch=3).detections
    assert [[each.label for each in row] for row in found] == [["red", "green"], [], ["red"]]
    np.testing.assert_allclose(
        [each.box for each in found[0] + found[2]], [(5, 6, 20, 22), (30, 2, 41, 9), (1, 2, 3, 4)], atol=1e-3
    )


def test_a_device_stops_a_detector_whose_boxes_are_elsewhere(team, shelf, devices, tmp_path):
    def publish(name, keys):
        folder = shutil.copytree(EXAMPLE / "shapes", tmp_path / f"shapes-{name}")
        with (folder / "model.toml").open("a") as toml:
            toml.write(f"{keys}\n[shadow]\nshare = 1\nmin_count = 3\nmin_agreement = 0.9\n")
        team.publish(shelf.pack(folder).named("shapes"))

    def until(condition):
        device.wait(lambda: [device.client.predict("shapes", [file]) for file in FILES] and condition())

    publish("first", "")
    device = devices(team, probation=0).start()
    device.wait_live("shapes", 1)
    publish("turned", 'box_format = "cycxhw"')
    until(lambda: device.model("shapes")["rejected"])
    assert "'boxes' had enough overlap for 0 of" in device.wait_rejected("shapes", 2)
    publish("stricter", "threshold = 0.5")
    until(lambda: device.model("shapes")["version"] == 3)
