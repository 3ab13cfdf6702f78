"""One scene is written in each layout, the way its library trains it, and must be read back the same."""

import io
import json
import math
import sys

import numpy as np
import pytest

from model_contracts.errors import ContractError
from tests.detectors.rig import Rig

HEIGHT, WIDTH = 64, 96
SIZE = np.array([WIDTH, HEIGHT] * 2)
# Left, top, right and bottom in the input's pixels. The caller's picture is twice as large.
BOXES = np.array([[10, 6, 38, 28], [50, 30, 90, 58]], np.float64)
SCORES = np.array([0.9, 0.7])
CLASSES = np.array([2, 0])
PICTURE = np.zeros((1, 2 * HEIGHT, 2 * WIDTH, 3), np.uint8)
YX = [1, 0, 3, 2]
PLAIN = "cat\ndog\nbird\n"
PBTXT = "".join(f'item {{\n id: {n}\n name: "{name}"\n}}\n' for n, name in enumerate(PLAIN.split(), 1))
LABELS = 'labels = "labels.txt"\n'
API = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
TFLITE_1 = tuple(f"TFLite_Detection_PostProcess{end}" for end in ("", ":2", ":1", ":3"))
TFLITE_2 = tuple(f"StatefulPartitionedCall:{number}" for number in (3, 1, 2, 0))
COMBINED = ("nmsed_boxes", "nmsed_scores", "nmsed_classes", "valid_detections")
YOLO_ANCHORS = [[[8, 10], [20, 16]], [[30, 24], [44, 36]]]


def f32(**arrays):
    return {name: np.asarray(array, np.float32) for name, array in arrays.items()}


def logit(share):
    return np.log(share / (1 - share))


def centred(boxes):
    return np.concatenate([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def listed(names, boxes=(BOXES / SIZE)[:, YX], first=0, count=2, count_type="float32"):
    """What lies past the count looks like a good detection."""
    padded = [*boxes, boxes[0] / 2], [*SCORES, 0.95], [*CLASSES + first, first]
    return f32(**{n: [each] for n, each in zip(names, padded, strict=False)}) | {
        names[3]: np.array([count], count_type)
    }


def rows(*columns, batch=True):
    table = np.column_stack(columns)
    return f32(output=table[None] if batch else table)


def dense(count):
    """Boxes all over the picture with scores for three classes. The scene's are among them, with a weaker twin."""
    random = np.random.default_rng(0)
    corners = random.uniform(0, 50, (count, 2))
    boxes = np.hstack([corners, corners + random.uniform(4, 14, (count, 2))])
    scores = random.uniform(0.001, 0.05, (count, 3))
    places = [count // 2, 3, count - 1]
    boxes[places] = [*BOXES, BOXES[0] + 1]
    scores[places, [*CLASSES, CLASSES[0]]] = [*SCORES, 0.6]
    return boxes, scores


def yolov8(scale=1, count=126, more=0):
    boxes, scores = dense(count)
    return np.hstack([centred(boxes) / scale, scores, np.full((count, more), 40)])[None].transpose(0, 2, 1)


def yolov5(scale=1, count=378):
    boxes, scores = dense(count)
    return np.hstack(
        [centred(boxes) / scale, np.sqrt(scores.max(1, keepdims=True)), scores / np.sqrt(scores.max(1, keepdims=True))]
    )[None]


def yolox():
    cells = np.array([(x, y, s) for s in (8, 16, 32) for y in range(HEIGHT // s) for x in range(WIDTH // s)])
    table = yolov5(count=len(cells))
    table[0, :, :2] = table[0, :, :2] / cells[:, 2:] - cells[:, :2]
    table[0, :, 2:4] = np.log(table[0, :, 2:4] / cells[:, 2:])
    return table


def yolo_grids(version, reaches=(1, 1)):
    """[1, height, width, anchors, values] for strides of 16 and 32, each with one of the scene's boxes."""
    grids = []
    for place, stride in enumerate((16, 32)):
        grid = np.full((1, HEIGHT // stride, WIDTH // stride, 2, 8), -8.0)
        box = centred(BOXES[place])
        (column, row), offset = np.divmod(box[:2] / stride, 1)
        growth = box[2:] / YOLO_ANCHORS[place][1]
        cell = grid[0, int(row), int(column), 1]
        cell[:2] = logit((offset + (reaches[place] - 1) / 2) / reaches[place])
        cell[2:4] = logit(np.sqrt(growth) / 2) if version == 5 else np.log(growth)
        cell[4] = logit(SCORES[place])
        cell[5 + CLASSES[place]] = 20
        grids.append(grid)
    return grids


def flat(grid):
    return grid.reshape(*grid.shape[:3], -1)


def ssd_anchors():
    """Centre and size in fractions, for strides of 16 and 32 and otherwise the usual parameters."""
    layers = {16: [(0.1, 1), (0.2, 2), (0.2, 0.5)], 32: [*((0.95, r) for r in (1, 2, 0.5, 3, 0.3333)), (0.95**0.5, 1)]}
    return np.array(
        [
            (
                (x + 0.5) * stride / WIDTH,
                (y + 0.5) * stride / HEIGHT,
                scale * math.sqrt(ratio) * HEIGHT / WIDTH,
                scale / math.sqrt(ratio),
            )
            for stride, shapes in layers.items()
            for y in range(HEIGHT // stride)
            for x in range(WIDTH // stride)
            for scale, ratio in shapes
        ]
    )


ANCHORS = ssd_anchors()


def ssd(names=("locations", "confidences"), order=slice(None), activation="softmax", **more):
    boxes, scores = dense(len(ANCHORS))
    wanted = centred(boxes) / SIZE
    encodings = np.hstack(
        [10 * (wanted[:, :2] - ANCHORS[:, :2]) / ANCHORS[:, 2:], 5 * np.log(wanted[:, 2:] / ANCHORS[:, 2:])]
    )
    with_background = np.hstack([1 - scores.sum(1, keepdims=True), scores])
    given = {"softmax": np.log(with_background) + 3, "sigmoid": logit(with_background), "none": with_background}
    return f32(**{names[0]: encodings[None, :, order], names[1]: given[activation][None]}, **more)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def detr():
    boxes, scores = dense(20)
    return f32(
        logits=np.log(np.hstack([scores, 1 - scores.sum(1, keepdims=True)]))[None], pred_boxes=[centred(boxes) / SIZE]
    )


SSD_KEYS = 'box_format = "cxcywh"\nactivation = "softmax"\nbox_scales = [10, 10, 5, 5]\n'
API_RAW = ("raw_outputs/box_encodings", "raw_outputs/class_predictions")
GRID_KEYS = f"anchors = {YOLO_ANCHORS}\nlayout = "
FILES = {
    "anchors.npy": npy(ANCHORS),
    "anchors.csv": "x1;y1;x2;y2\r\n"
    + "\r\n".join(";".join(map(str, np.r_[a[:2] - a[2:] / 2, a[:2] + a[2:] / 2] * SIZE)) for a in ANCHORS),
    "titled.csv": "h,w,y_center,x_center\n" + "\n".join(",".join(map(str, each[::-1])) for each in ANCHORS),
    "anchors.json": json.dumps(ANCHORS.tolist()),
    "yolo.txt": "# 4 anchors\n8,10,  20,16,  30,24,  44,36\n",
    "empty.txt": "none",
}
# The outputs, the keys that they need, and the number of the first class.
READABLE = {
    "object detection api": (listed(API, first=1), "", 1),
    "with its raw outputs": (
        listed(API, first=1)
        | f32(
            raw_detection_boxes=np.ones((1, 9, 4)),
            raw_detection_scores=np.ones((1, 9, 4)),
            detection_anchor_indices=[[5, 6, 7]],
            detection_multiclass_scores=np.ones((1, 3, 4)),
        ),
        "",
        1,
    ),
    "its names, counted from 0": (listed(API), "", 0),
    "tflite from tf1": (listed(TFLITE_1), "", 0),
    "tflite from tf2": (listed(TFLITE_2), "", 0),
    "combined suppression": (listed(COMBINED, count_type="int32"), "", 0),
    "unnamed list": (listed("abcd", BOXES, count_type="int32"), 'box_format = "xyxy"', 0),
    "named by keys": (
        listed("abcd", centred(BOXES)),
        'box_format = "cxcywh"\nboxes = "a"\nscores = "b"\nclasses = "c"\ncount = "d"',
        0,
    ),
    "no batch axis": (
        f32(boxes=BOXES, scores=SCORES) | {"labels": CLASSES + 1},
        'box_format = "xyxy"\nfirst_class = 1',
        1,
    ),
    "rows": (rows(BOXES, SCORES, CLASSES, batch=False), "", 0),
    "rows in fractions, padded": (
        f32(output=np.pad(rows(BOXES / SIZE, SCORES, CLASSES)["output"], [(0, 0), (0, 298), (0, 0)])),
        "",
        0,
    ),
    "rows with the class first": (rows(CLASSES, SCORES, BOXES), 'box_format = "xyxy"', 0),
    "caffe's rows": (f32(output=rows([0, 0], CLASSES, SCORES, BOXES / SIZE)["output"][None]), "", 0),
    "rows by keys": (
        rows(SCORES, [7, 7], BOXES[:, YX], CLASSES),
        'columns = ["score", "skip", "box", "class"]\nbox_format = "yxyx"',
        0,
    ),
    "rows beside classes": (rows(BOXES, SCORES) | {"labels": CLASSES[None]}, 'box_format = "xyxy"', 0),
    "yolov8": (f32(output0=yolov8()), "", 0),
    "yolov8 in fractions": (f32(Identity=yolov8(SIZE)), "", 0),
    "yolov8 with masks": (f32(output0=yolov8(more=8), output1=np.ones((1, 8, 16, 24))), "", 0),
    "yolov8 turned": (f32(output0=yolov8().transpose(0, 2, 1)), 'layout = "yolov8"', 0),
    "yolov5": (f32(output=yolov5()), "", 0),
    "yolov5 of other grids, in fractions": (f32(output=yolov5(SIZE, 50)), "", 0),
    "yolox": (f32(output=yolox()), "", 0),
    "yolov3": (f32(a=flat(yolo_grids(3)[1]), b=flat(yolo_grids(3)[0])), GRID_KEYS + '"yolov3"', 0),
    "yolov3, channels first": (
        f32(**{n: flat(g).transpose(0, 3, 1, 2) for n, g in zip("ab", yolo_grids(3), strict=True)}),
        'layout = "yolov3"\nanchors = "yolo.txt"',
        0,
    ),
    "yolov4": (f32(**dict(zip("ab", yolo_grids(4, (1.05, 1.05)), strict=True))), GRID_KEYS + '"yolov4"', 0),
    "yolov5's grids": (
        f32(**{n: g.transpose(0, 3, 1, 2, 4) for n, g in zip("ab", yolo_grids(5, (2, 2)), strict=True)}),
        GRID_KEYS + '"yolov5"',
        0,
    ),
    "candidates": (f32(a=[dense(40)[0]], b=[dense(40)[1]]), 'box_format = "xyxy"', 0),
    "candidates for onnx's suppression": (f32(a=[dense(40)[0][:, YX]], b=[dense(40)[1].T]), 'box_format = "yxyx"', 0),
    "candidates with their best class": (
        f32(boxes=[dense(1200)[0]], scores=[dense(1200)[1].max(1)], class_idx=[dense(1200)[1].argmax(1)]),
        'box_format = "xyxy"',
        0,
    ),
    "detr": (detr(), 'box_format = "cxcywh"\nactivation = "softmax"', 0),
    "ssd with a file": (ssd(), SSD_KEYS + 'anchors = "anchors.npy"', 1),
    "ssd with corners in pixels": (ssd(), SSD_KEYS + 'anchors = "anchors.csv"', 1),
    "ssd with titled columns": (ssd(), SSD_KEYS + 'anchors = "titled.csv"', 1),
    "ssd with json": (ssd(), SSD_KEYS + 'anchors = "anchors.json"', 1),
    "ssd with parameters": (ssd(API_RAW, YX, "sigmoid"), 'anchors = { strides = [16, 32] }\nactivation = "sigmoid"', 1),
    "ssd with an output": (ssd(API_RAW, YX, "none", anchors=ANCHORS[:, YX]), "", 1),
}


def assert_scene(rig, first, labels=None):
    (found,) = rig.find(PICTURE)
    np.testing.assert_allclose([each.box for each in found], 2 * BOXES, atol=0.01)
    np.testing.assert_allclose([each.score for each in found], SCORES, atol=1e-4)
    assert [each.class_number for each in found] == list(CLASSES + first)
    assert [each.label for each in found] == (labels or [str(number) for number in CLASSES + first])


@pytest.mark.parametrize("name", READABLE)
def test_a_layout_is_read(name):
    outputs, keys, first = READABLE[name]
    assert_scene(Rig(outputs, keys, files=FILES), first)


@pytest.mark.parametrize("text", [PLAIN, PBTXT, "???\n" + PLAIN, "0 __background__\n1 cat\n2 dog\n3 bird"])
def test_a_label_file_fits_every_layout_however_each_counts(text):
    for outputs, keys, first in READABLE.values():
        assert_scene(Rig(outputs, LABELS + keys, files=FILES | {"labels.txt": text}), first, ["bird", "cat"])


@pytest.mark.parametrize("name", ["object detection api", "tflite from tf1", "tflite from tf2", "combined suppression"])
def test_a_known_list_is_read_even_if_nothing_is_in_the_samples(name):
    outputs, keys, first = READABLE[name]
    nothing = {output: np.zeros_like(array) for output, array in outputs.items()}
    assert_scene(Rig(outputs, keys, answers=nothing), first)


def test_rows_are_read_even_if_none_are_in_the_samples():
    for scale in (1, SIZE):
        outputs = rows(BOXES / scale, [0.9, 0.7], CLASSES, batch=False)
        assert_scene(Rig(outputs, answers=f32(output=np.zeros((0, 6))), free=[0]), 0)


def test_candidates_that_the_graph_has_thinned_out_may_be_none():
    nothing = f32(a=np.zeros((1, 0, 4)), b=np.zeros((1, 0, 3)))
    outputs, keys, _ = READABLE["candidates"]
    assert_scene(Rig(outputs, keys, answers=nothing, free=[1]), 0)
    assert Rig(nothing, keys, answers=outputs, free=[1]).find(PICTURE) == [[]]


def test_labels_may_stand_under_the_output_or_come_with_the_graph():
    files = {"labels.txt": PLAIN}
    assert_scene(Rig(f32(y=yolov8()), toml='outputs.y.labels = "labels.txt"', files=files), 0, ["bird", "cat"])
    assert_scene(Rig(listed(TFLITE_2), labels={TFLITE_2[2]: PLAIN.split()}), 0, ["bird", "cat"])


def test_labels_settle_what_shapes_leave_open():
    for outputs in (yolov8().transpose(0, 2, 1), yolov8(more=51), yolov5(count=126)):
        assert_scene(Rig(f32(y=outputs), LABELS, files={"labels.txt": PLAIN}), 0, ["bird", "cat"])


def test_a_class_may_be_called_0_or_background():
    for labels in (["0", "1", "2"], ["background", "dog", "bird"]):
        assert_scene(Rig(f32(y=yolov8()), LABELS, files={"labels.txt": "\n".join(labels)}), 0, labels[::-2])


def test_a_head_for_one_class_is_not_taken_for_rows():
    for count in (378, 50):
        table = yolov5(count=count)[..., :6]
        table[..., 4] **= 2
        table[..., 5] = 1
        (found,) = Rig(f32(y=table), free=[1]).find(PICTURE)
        np.testing.assert_allclose([each.box for each in found], 2 * BOXES, atol=0.01)


def test_yolov2_measures_in_cells_and_shares_out_its_scores():
    grid = yolo_grids(3)[0]
    ((found,),) = Rig(f32(y=flat(grid)), 'layout = "yolov2"\nanchors = [0.5, 0.625, 1.25, 1]').find(PICTURE)
    np.testing.assert_allclose([*found.box, found.score, found.class_number], [*2 * BOXES[0], 0.9, 2], atol=0.01)


def test_mediapipes_boxes_are_blended():
    cells = [
        ((x + 0.5) * s, (y + 0.5) * s)
        for s, n in ((8, 2), (16, 6))
        for y in range(HEIGHT // s)
        for x in range(WIDTH // s)
        for _ in range(n)
    ]
    regressors = np.zeros((1, len(cells), 16))
    logits = np.full((1, len(cells), 1), -200.0)
    for place, box, score in ((5, BOXES[0], 0.9), (300, BOXES[0] + 3, 0.6), (40, BOXES[1], 0.4)):
        regressors[0, place, :4] = centred(box) - [*cells[place], 0, 0]
        logits[0, place] = logit(score)
    ((found,),) = Rig(f32(regressors=regressors, classificators=logits)).find(PICTURE)
    np.testing.assert_allclose([*found.box, found.score], [*2 * (BOXES[0] + 3 * 0.6 / 1.5), 0.9], atol=0.01)


@pytest.fixture
def own_hooks(monkeypatch):
    """A worker mounts one folder of hooks in its life."""
    monkeypatch.setattr(sys, "path_hooks", list(sys.path_hooks))
    yield
    for name in [name for name in sys.modules if name.startswith("_model_hooks")]:
        del sys.modules[name]


def test_a_hook_may_make_the_list(own_hooks):
    hook = "def post(outputs, inputs, pictures):\n    return {'table': outputs['y'][:, ::-1]}\n"
    options = {"toml": 'hooks.postprocess = "boxes_hook:post"', "files": {"boxes_hook.py": hook}}
    outputs = f32(y=rows(BOXES, SCORES, CLASSES, batch=False)["output"][:, ::-1])
    with pytest.raises(ContractError, match="Give it boxes and scores"):
        Rig(outputs, 'of = "table"', **options)
    assert_scene(Rig(outputs, 'of = "table"\ncolumns = ["box", "score", "class"]\nbox_format = "xyxy"', **options), 0)


@pytest.mark.parametrize(
    ("outputs", "keys", "words"),
    [
        (listed(("boxes", "scores", "classes", "count")), "", 'Add to it: box_format = "xyxy" or "yxyx"'),
        (listed(API, BOXES), "", "Add to it: box_format"),
        (listed(COMBINED, BOXES, count_type="int32"), "", "Add to it: box_format"),
        (listed("abcd", count=0, count_type="int32"), "", 'Add to it: scores = "b" or "c"; and box_format'),
        (listed(API), 'boxes = "detection_box"', "Did you mean 'detection_boxes'"),
        (listed(API), 'scores = "num_detections"', "as its scores, but 'num_detections' is [1]"),
        (listed(API, first=3), LABELS, "no label for class 5"),
        (f32(detection_classes=[[1, 2]]), "", "it must name all that are needed"),
        (f32(scores=[np.ones(10) / 10]), "", "needs a detector's boxes and scores, but the outputs are scores [1, 10]"),
        (rows(BOXES, SCORES, CLASSES), 'columns = ["box", "score"]', "columns for 5 values"),
        (rows(centred(BOXES)[:, ::-1], SCORES, CLASSES), "", "Add to it: box_format"),
        (f32(y=yolov8().transpose(0, 2, 1)), "", 'layout = "yolov5" if a box is followed by its objectness'),
        (f32(y=yolov8(more=51)), "", 'labels = "FILE" if other values follow'),
        (f32(y=yolov8()[:, [*range(7), 6]]), LABELS, "has 3 labels, but the graph scores 4 classes"),
        (f32(y=yolov5()[..., :7]), LABELS, "has 3 labels, but the graph scores 2 classes"),
        (f32(y=yolov8()[:, :6]), LABELS, "has 3 labels, but the graph scores 2 classes"),
        (f32(y=yolov5() - [40, 40, 9, 9, 0, 0, 0, 0]), "", "these are only offsets"),
        (
            f32(a=flat(yolo_grids(3)[0])),
            "",
            '"yolov4" or "yolov5", which read such grids differently; and anchors = [[',
        ),
        (f32(a=flat(yolo_grids(3)[0])), 'layout = "yolov3"\nanchors = [1, 2, 3]', "1.5 anchors"),
        (f32(a=flat(yolo_grids(3)[0])), 'layout = "yolov3"\nanchors = [1, 2, 3, 4, 5, 6]', "do not fit the outputs"),
        (f32(a=flat(yolo_grids(3)[0])), 'layout = "yolov3"\nanchors = {}', "YOLO needs anchors = [["),
        (f32(a=[dense(40)[0]], b=[dense(40)[1]]), "", "Add to it: box_format"),
        (ssd(), "", 'Add to it: activation = "sigmoid" or "softmax"'),
        (ssd(), "", "{ min_scale = 0.2, max_scale = 0.95 }; and box_format"),
        (ssd(), SSD_KEYS + "anchors = {}", "anchors of four numbers each, but the graph gives 108 boxes"),
        (ssd(), SSD_KEYS + 'anchors = "lost.npy"', "neither in the folder nor an output"),
        (ssd(), SSD_KEYS + 'anchors = "empty.txt"', "must hold the anchors as finite numbers"),
        (ssd(), 'anchors = "anchors.npy"\nbox_format = "cxcywh"\nactivation = "softmax"', "Add to it: box_scales"),
        (listed(API), "threshold = 50", "threshold must be a share from 0 to 1"),
        (listed(API), 'columns = ["box", "box"]', "columns must be a list"),
        (listed(API), "anchors = { strides = 8 }", "anchors.strides must be a list"),
        (listed(API), '[results.scores]\nof = "detection_scores"', "gives an output 'scores', and so does another"),
        (listed(API), '[results.other]\nlayout = "ssd"', 'layout goes with kind = "detections"'),
    ],
)
def test_what_is_not_settled_is_refused_with_the_keys_to_add(outputs, keys, words):
    with pytest.raises(ContractError) as refusal:
        Rig(outputs, keys, files=FILES | {"labels.txt": PLAIN})
    assert words in str(refusal.value)
