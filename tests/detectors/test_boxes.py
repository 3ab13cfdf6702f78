"""Boxes come back in the caller's own picture, whatever it was sent as and with."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from agent.errors import InvalidInput
from agent.media.boxes import Found, suppress
from agent.publisher.compatibility import changes_between
from model_contracts.interface import describe
from model_contracts.labels import LabelFile
from tests.detectors.rig import Rig, bright_spots, scene
from tests.detectors.test_layouts import API, PICTURE, f32, listed, yolov8, yolox
from tests.frontends.callers import decoded, encoded

BOXES = [(80, 30, 120, 60), (100, 70, 130, 90)]
WIDE = scene(120, 200, *BOXES)
TALL = scene(300, 100, (20, 130, 70, 170))
EMPTY = scene(10, 10)
GRAPHS = {
    "takes one picture": {},
    "may mix its rows": {"shape": (-1, 64, 96, 3), "free": [0]},
    "independent rows": {"shape": (-1, 64, 96, 3), "independent": True, "free": [0]},
    "any size": {"shape": (-1, -1, -1, 3), "dtype": "uint8", "free": [0]},
    "bytes of one size": {"dtype": "uint8"},
}


def assert_boxes(pictures, wanted, atol=2.5):
    assert [len(found) for found in pictures] == [len(boxes) for boxes in wanted]
    for found, boxes in zip(pictures, wanted, strict=True):
        np.testing.assert_allclose([each.box for each in found], boxes, atol=atol)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("image", ["true", '{ fit = "letterbox" }', '{ fit = "crop", crop = 0.9 }'])
def test_pictures_of_any_size_get_their_own_boxes_in_any_company(graph, image):
    rig = Rig(bright_spots, image=image, **GRAPHS[graph])
    files = [encoded(each) for each in (WIDE, EMPTY, TALL)]
    together = rig.find(files)
    assert_boxes(together, [BOXES, [], [(20, 130, 70, 170)]])
    assert together == [rig.find([file])[0] for file in files]
    assert_boxes(rig.find(np.stack([WIDE, 0 * WIDE])), [BOXES, []])


def test_lists_are_padded_to_the_longest_and_may_be_empty():
    rig = Rig(bright_spots)
    outputs = rig.ask([encoded(each) for each in (TALL, WIDE)])
    assert outputs["count"].tolist() == [1, 2]
    assert outputs["classes"].tolist() == [[1, -1], [1, 2]]
    assert outputs["labels"].tolist() == [[b"1", b""], [b"1", b"2"]]
    assert (outputs["scores"][0, 1], outputs["boxes"][0, 1].tolist()) == (0, [0] * 4)
    assert [array.shape for array in rig.ask(EMPTY[None]).values()] == [(1, 0, 4), (1, 0), (1, 0), (1, 0), (1,)]
    assert describe(rig.build, 1).unbatched == {}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_are_in_the_picture_as_it_is_shown(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(WIDE)
    stored.info["exif"] = exif.tobytes()
    shown = np.asarray(ImageOps.exif_transpose(stored))
    wanted = [[Image.fromarray(shown[..., channel]).getbbox() for channel in (0, 1)]]
    file = encoded(WIDE, exif=exif)
    assert_boxes(Rig(bright_spots, image='{ fit = "letterbox" }').find([file]), wanted)

    def decodes_for_itself(files):
        return bright_spots(decoded(files[0])[None])

    rig = Rig(decodes_for_itself, shape=(-1,), dtype="string", image="false", sample=np.array([file], object))
    assert_boxes(rig.find([file, file]), 2 * wanted, atol=1e-3)


@pytest.mark.parametrize("image", ["true", "false"])
def test_a_plain_tensor_is_its_own_picture(image):
    pixels = (scene(64, 96, (10, 20, 40, 30)) / 255).astype(np.float32)
    wanted = [[(10, 20, 40, 30)]]
    assert_boxes(Rig(bright_spots, image=image).find(np.stack([pixels, pixels])), 2 * wanted, atol=1e-3)
    planes = Rig(lambda x: bright_spots(x.transpose(0, 2, 3, 1)), shape=(1, 3, 64, 96), image=image)
    assert_boxes(planes.find(pixels.transpose(2, 0, 1)[None]), wanted, atol=1e-3)
    alone = Rig(lambda x: bright_spots(x[None]), shape=(64, 96, 3), image=image)
    assert_boxes(alone.find(pixels), wanted, atol=1e-3)


def test_a_detectors_bytes_are_pixels_with_no_word_in_model_toml():
    assert_boxes(Rig(bright_spots, dtype="uint8", image="false").find([encoded(WIDE)]), [BOXES])


def test_anchors_are_not_used_at_another_size():
    rig = Rig(f32(y=yolox()), shape=(1, -1, -1, 3), sample=np.zeros((1, 64, 96, 3), np.float32))
    assert rig.ask(scene(64, 96)[None])["count"] == [2]
    with pytest.raises(InvalidInput, match=r"anchors are for an input of \[64, 96\], not \[96, 64\]"):
        rig.ask(scene(96, 64)[None])


def test_a_bad_file_is_named_by_its_place():
    with pytest.raises(InvalidInput, match="Image 1 of input 'x' is not an image"):
        Rig(bright_spots).ask([encoded(WIDE), b"text"])


def test_boxes_end_at_the_pictures_edge_and_nonsense_is_dropped():
    table = [[-5, 10, 20, 40, 0.9, 0], [0, 0, 90, 15, 0.8, 0], [0, 20, np.inf, 30, 0.8, 0], [1, 20, 9, 30, np.nan, 0]]
    rig = Rig(f32(y=table), image='{ fit = "letterbox" }', answers=f32(y=table[:2]), free=[0])
    assert_boxes(rig.find(np.zeros((1, 32, 96, 3), np.uint8)), [[(0, 0, 20, 24)]], atol=1e-3)


@pytest.mark.parametrize(
    ("outputs", "keys", "scores"),
    [
        (f32(y=yolov8()), "threshold = 0.8", [0.9]),
        (f32(y=yolov8()), "top = 1", [0.9]),
        (f32(y=yolov8()), "max_overlap = 0.9", [0.9, 0.7, 0.6]),
        (f32(y=yolov8()), 'suppression = "none"', [0.9, 0.7, 0.6]),
        (listed(API, count=3), "", [0.95, 0.9, 0.7]),
        (listed(API, count=3), "threshold = 0.9\ntop = 5", [0.95, 0.9]),
        (listed(API) | f32(detection_scores=[[0.01, 0.1, 1]]), "", [0.1, 0.01]),
    ],
)
def test_the_keys_choose_among_the_boxes(outputs, keys, scores):
    assert Rig(outputs, keys).ask(PICTURE)["scores"][0] == pytest.approx(scores)


def test_a_crowd_is_counted_up_to_the_limit():
    xs, ys = np.mgrid[0:96, 0:64].reshape(2, -1) + 0.5
    head = f32(y=np.stack([xs, ys, *np.ones((3, len(xs)))])[None])
    assert Rig(head).ask(PICTURE)["count"].tolist() == [1000]
    assert Rig(head, "top = 1500").ask(PICTURE)["count"].tolist() == [1500]


@given(st.integers(0, 1000), st.sampled_from(["per-class", "all"]), st.sampled_from([0, 0.3, 0.6]))
def test_a_box_is_kept_unless_a_better_one_that_was_kept_covers_it(seed, how, limit):
    random = np.random.default_rng(seed)
    corners = random.integers(0, 6, (20, 2))
    boxes = np.hstack([corners, corners + random.integers(1, 6, (20, 2))])
    classes = random.integers(0, 2, 20)
    cells = [{(x, y) for x in range(left, right) for y in range(top, bottom)} for left, top, right, bottom in boxes]
    kept = []
    for at, own in enumerate(cells):
        rivals = [cells[other] for other in kept if how == "all" or classes[other] == classes[at]]
        if all(len(own & rival) / len(own | rival) <= limit for rival in rivals):
            kept.append(at)
    found = suppress(Found(boxes.astype(float), -np.arange(20), classes), how, limit, None)
    assert (-found.scores).tolist() == kept


def test_a_second_result_has_its_name_in_front():
    rig = Rig(listed(API), '[results.sure]\nkind = "detections"\nthreshold = 0.8\n[results.num_detections]')
    outputs = rig.ask(PICTURE)
    assert [outputs[name].tolist() for name in ("count", "sure_count", "num_detections")] == [[2], [1], [2]]


def test_another_layout_breaks_no_caller_but_other_labels_do():
    def changes(text):
        old, new = (
            Rig(each, 'labels = "l.txt"', files={"l.txt": "a\nb\nc"}) for each in (listed(API), f32(y=yolov8()))
        )
        assert "detections" in new.contents.requires
        assert new.build.of_graph().labels == {"labels": ["a", "b", "c"]}
        files = [{"labels": LabelFile(each, "l.txt")} for each in ("a\nb\nc", text)]
        return changes_between(old.contents, files[0], new.contents, files[1])

    assert changes("a\nb\nc\nd") == []
    assert changes("b\na\nc") == ["in the labels of output 'labels', class 0 changed from 'a' to 'b'"]
