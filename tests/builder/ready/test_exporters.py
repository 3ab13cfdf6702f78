"""Files as Ultralytics, MediaPipe, torch.onnx and scikit-learn write them, with little or no model.toml."""

import io
import json
import zipfile

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from agent.builder.detectors.anchors import read_numbers
from model_contracts.detections import PLAIN_NAMES
from model_contracts.errors import ContractError
from tests.support.ready_files import LABELS, Tflite, classifier, value, write_onnx

DETECTIONS = '[results.objects]\nkind = "detections"\n'
NOTES = {"stride": 32, "task": "detect", "imgsz": [64, 64], "names": {0: "cat", 1: "dog's"}}
WIDE = np.zeros((1, 64, 128, 3), np.uint8)


def head(boxes=84, more=0):
    """[1, 4 + classes + more, boxes], with one dog in the middle of a picture of 64 by 64."""
    table = np.zeros((1, 6 + more, boxes), "f")
    table[0, :4] = np.float32([[32], [32], [16], [8]])
    table[0, 4:6] = 0.01
    table[0, 5, 7] = 0.9
    table[0, 6:] = 40
    return table


def write_yolo(folder, table, notes, size=64):
    nodes = [make_node("Identity", ["table"], ["output0"])]
    ends = [value("images", [1, 3, size, size])], [value("output0", table.shape)]
    model = onnx.load(file := write_onnx(folder / "best.onnx", nodes, *ends, {"table": table}))
    onnx.helper.set_model_props(model, {key: str(note) for key, note in notes.items()})
    onnx.save(model, file)


def found(served):
    ((only,),) = PLAIN_NAMES.listed(served(WIDE))
    return only.label, only.box


@pytest.mark.parametrize("size", [64, "free"])
@pytest.mark.parametrize("notes", [NOTES, {"stride": 32, "names": ["cat", "dog's"], "imgsz": [64, 64]}])
def test_an_ultralytics_detector_needs_no_model_toml(serve, folder, size, notes):
    write_yolo(folder, head(), notes, size)
    served = serve()
    assert found(served) == ("dog's", (48, 24, 80, 40))
    assert served.signature.inputs[0].image.fill == 114
    np.testing.assert_array_equal(served(WIDE, "raw")["output0"], head())


def test_its_names_tell_rt_detr_from_yolov5_and_its_pictures_are_stretched(serve, folder):
    write_yolo(folder, head(300).swapaxes(1, 2), NOTES | {"description": "Ultralytics rt-detr-l model"})
    assert found(serve()) == ("dog's", (48, 28, 80, 36))


def test_a_head_with_keypoints_gives_boxes_only_if_asked(serve, folder):
    write_yolo(folder, head(more=6), NOTES | {"task": "pose"})
    assert list(serve()(WIDE)) == ["output0"]
    assert found(serve(DETECTIONS + "[inputs.images]\nimage = true")) == ("dog's", (48, 24, 80, 40))


def test_rotated_boxes_are_not_passed_off_as_upright(serve, folder):
    write_yolo(folder, head(more=1), NOTES | {"task": "obb"})
    with pytest.raises(ContractError, match="gives rotated boxes"):
        serve(DETECTIONS)


@pytest.mark.parametrize("names", ["{0: ", "7", "{[]: 1}"])
def test_a_detector_whose_notes_say_nothing_warns_that_it_takes_no_pictures(serve, folder, names):
    write_yolo(folder, head(), NOTES | {"names": names})
    (warning,) = serve(DETECTIONS).build.warnings
    assert "takes only arrays" in warning
    assert not serve(DETECTIONS + "[inputs.images]\nimage = true").build.warnings


@pytest.mark.parametrize(("name", "written"), [("metadata.json", json.dumps), ("temp_meta.txt", str)])
def test_an_ultralytics_classifier_in_a_tflite_file(serve, folder, name, written):
    file = classifier("int8")
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
        files.writestr(name, written(NOTES | {"task": "classify", "names": dict(enumerate(LABELS))}))
    file.archive = archive.getvalue()
    file.write(folder / "best.tflite")
    served = serve()
    assert served.build.labels == {"scores": LABELS}
    assert served.signature.inputs[0].image.fit == "crop"


def test_a_normalisation_that_the_integers_cannot_hold_is_ignored(serve, folder):
    classifier("uint8").describe([127.5], [127.5], LABELS).write(folder / "net.tflite")
    served = serve()
    pixels = np.random.default_rng(0).integers(0, 256, (1, 16, 16, 3), np.uint8)
    doubled = pixels.repeat(2, 1).repeat(2, 2)
    served_nearest = serve('[inputs.pixels]\nimage = { resize = "pillow-nearest" }')
    np.testing.assert_array_equal(served_nearest(doubled)["scores"], served(np.float32(pixels / 255))["scores"])


def test_a_mediapipe_detector_letterboxes_its_pictures(serve, folder):
    file = Tflite()
    pixels = file.tensor("pixels", (1, 128, 128, 3))
    outputs = [file.tensor(name, (1, 896, width)) for name, width in (("regressors", 16), ("classificators", 1))]
    for output, width in zip(outputs, (16, 1), strict=True):
        file.add("ABS", [file.tensor(f"zeros {width}", value=np.zeros((1, 896, width), "f"))], [output])
    file.ends([pixels], outputs).describe([127.5], [127.5], ["face"], labelled=1).write(folder / "face.tflite")
    image = serve(DETECTIONS).signature.inputs[0].image
    assert (image.fit, image.range) == ("letterbox", (-1, 1))


def test_a_network_that_needs_a_long_recording_is_proved_without_samples(serve, folder):
    nodes = [make_node("Conv", ["sound", "w"], ["y"], strides=[320])]
    ends = [value("sound", ["n", 1, "t"])], [value("y", ["n", 1, "frames"])]
    write_onnx(folder / "net.onnx", nodes, *ends, {"w": np.ones((1, 1, 400), "f")})
    assert serve()(np.ones((1, 1, 720), "f"))["y"].tolist() == [[[400, 400]]]


def test_a_constant_rate_is_the_rate_of_the_sound(serve, folder):
    ends = [value("sound", [1, 512]), value("sr", [], "int64")], [value("y", [1, 512])]
    write_onnx(folder / "net.onnx", [make_node("Abs", ["sound"], ["y"])], *ends)
    assert serve("[graph]\nconstants = { sr = 8000 }").signature.inputs[0].sample_rate == 8000


@pytest.mark.parametrize(
    ("dtype", "known", "second"),
    [(object, {"cats_strings": ["Oslo", "Rome"]}, b"Rome"), ("int64", {"cats_int64s": [7, 9]}, 9)],
)
def test_a_one_hot_encoder_is_proved_on_its_own_categories(serve, folder, dtype, known, second):
    nodes = [
        make_node("Gather", ["city", "first"], ["column"], axis=1),
        make_node("OneHotEncoder", ["column"], ["y"], domain="ai.onnx.ml", zeros=0, **known),
    ]
    ends = [value("city", ["n", 1], dtype)], [value("y", ["n", 2])]
    write_onnx(folder / "net.onnx", nodes, *ends, {"first": np.int64(0)}, ["ai.onnx.ml"])
    assert serve("[inputs.town]")(np.array([[second]], dtype))["y"].tolist() == [[0, 1]]


@pytest.mark.parametrize("locale", [None, "en_US.UTF-8", "C.UTF-8", "en-US"])
def test_text_changes_case_on_a_device_with_no_locales(serve, folder, locale):
    nodes = [make_node("StringNormalizer", ["text"], ["y"], case_change_action="LOWER", locale=locale)]
    write_onnx(folder / "net.onnx", nodes, [value("text", ["n"], object)], [value("y", ["n"], object)])
    assert serve()(np.array(["ÉTÉ".encode()], object))["y"].tolist() == ["été".encode()]


def test_rt_detr_without_labels_is_not_taken_for_yolov5(serve, folder):
    write_yolo(folder, head(300, more=3).clip(0, 0.9).swapaxes(1, 2), {})
    with pytest.raises(ContractError, match='Add to it: labels = "FILE"; or layout'):
        serve(DETECTIONS)


@pytest.mark.parametrize("per_cell", [1, 3], ids=["yolov8", "yolov5"])
def test_a_head_may_have_more_classes_than_small_samples_give_boxes(serve, folder, per_cell):
    table = head(21 * per_cell, more=79)
    table[0, 6:] = 0
    if per_cell == 3:
        table[0, 4] = 1
    nodes = [
        make_node("Shape", ["images"], ["rows"], end=1),
        make_node("Concat", ["rows", "rest"], ["shape"], axis=0),
        make_node("Expand", ["table", "shape"], ["output0"]),
    ]
    table = table if per_cell == 1 else table.swapaxes(1, 2)
    ends = [value("images", ["n", 3, "h", "w"])], [value("output0", ["n", "a", "b"])]
    write_onnx(folder / "net.onnx", nodes, *ends, {"table": table, "rest": np.int64([1, 1])})
    served = serve(DETECTIONS + "[inputs.images]\nimage = true")
    assert found(served) == ("1" if per_cell == 1 else "0", (24, 28, 40, 36))


def test_made_up_samples_have_the_size_that_pictures_are_brought_to(serve, folder):
    """YOLOX's offsets are from a grid, which is made for the samples."""
    table = np.zeros((1, 84, 7), "f")
    table[..., :4] = -0.5
    table[0, 9] = [0.5, 0.5, 0, 0, 0.9, 0, 1]
    write_yolo(folder, table, {}, size="free")
    assert found(serve(DETECTIONS + "[inputs.images]\nimage = { size = [64, 64] }")) == ("1", (16, 8, 32, 16))


def test_a_pytorch_file_is_to_be_exported(serve, folder):
    (folder / "best.pt").write_bytes(b"PK")
    with pytest.raises(ContractError, match=r"holds best\.pt, which is not served\. Export the model as \.onnx"):
        serve()


@pytest.mark.parametrize(
    ("text", "numbers"),
    [("x;y;w;h\n0,5;0,25;1;0,125\n", [0.5, 0.25, 1, 0.125]), ("10,13;20,30;", [10, 13, 20, 30]), ("0,1,2,3", range(4))],
)
def test_a_comma_among_anchors_may_be_a_decimal_mark(folder, text, numbers):
    (folder / "anchors.csv").write_text(text)
    assert read_numbers(folder / "anchors.csv", "anchors.csv", "cxcywh").tolist() == list(numbers)
