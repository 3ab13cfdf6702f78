"""What bulk jobs, Spark, shadow trials and captures make of detections."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from agent.errors import UsageError
from agent.shadow import measures
from agent.shadow.plans import make_plans
from agent.shadow.scoring import TrialScore
from model_contracts.shadow import Evidence, ShadowConfig
from model_contracts.tensors import Tensor
from tests.detectors.rig import Rig, bright_spots, scene
from tests.detectors.test_layouts import f32
from tests.frontends.callers import encoded
from tests.spark.test_arrow import answers
from tests.support.predictors import FunctionPredictor

CAT, DOG = (10, 20, 40, 50), (50, 24, 90, 60)
SCENES = [scene(64, 96), scene(64, 96, CAT, DOG), scene(64, 96, CAT)]


@pytest.fixture
def model():
    rig = Rig(bright_spots, 'labels = "l.txt"', files={"l.txt": "=cat\nhünd\nbird"})
    (signature,) = rig.build.signatures
    return FunctionPredictor(rig.ask, *signature.inputs, *signature.outputs)


@pytest.fixture
def pictures(tmp_path):
    """The last three share a call, and so are padded."""
    (tmp_path / "in").mkdir()
    for name, pixels in zip("abcd", [SCENES[0], *SCENES], strict=True):
        (tmp_path / f"in/{name}.png").write_bytes(encoded(pixels))
    (tmp_path / "in/e.png").write_bytes(b"\x89PNG")
    return tmp_path / "in"


def test_json_has_no_padding(model, pictures, tmp_path):
    model.run(pictures, tmp_path / "out.jsonl", batch=4)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert lines[0]["outputs"] == {"boxes": [], "scores": [], "classes": [], "labels": [], "count": 0}
    assert lines[3]["outputs"] == {
        "boxes": [list(CAT)],
        "scores": [0.875],
        "classes": [1],
        "labels": ["=cat"],
        "count": 1,
    }
    assert "error" in lines[4]
    model.run(np.stack(SCENES), tmp_path / "out.json", batch=3)
    (result,) = json.loads((tmp_path / "out.json").read_text("utf-8"))["results"]
    assert result["outputs"]["labels"] == [[], ["=cat", "hünd"], ["=cat"]]
    assert result["outputs"]["count"] == [0, 2, 1]


def test_csv_has_a_line_for_each_detection_and_for_each_picture_with_none(model, pictures, tmp_path):
    model.run(pictures, tmp_path / "out.csv", batch=4)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        titles, *lines = csv.reader(file)
    assert titles == [
        "file",
        "row",
        "count",
        "label",
        "score",
        "class",
        "left",
        "top",
        "right",
        "bottom",
        "version",
        "error",
    ]
    assert [(line[0][-5], *line[2:4]) for line in lines] == [
        ("a", "0", ""), ("b", "0", ""), ("c", "2", "'=cat"), ("c", "2", "hünd"), ("d", "1", "'=cat"), ("e", "", ""),
    ]  # fmt: skip
    assert [float(cell) for cell in lines[3][4:11]] == [0.75, 2, *DOG, 7]
    assert {len(line) for line in lines} == {len(titles)}


def test_arrays_are_padded_to_the_longest_list_of_the_job(model, pictures, tmp_path):
    model.run(pictures, tmp_path / "out.npz", batch=1)
    outcome = model.run(pictures, batch=2)
    for arrays in (np.load(tmp_path / "out.npz"), outcome.outputs):
        assert arrays["count"].tolist() == [0, 0, 2, 1, 0]
        assert arrays["classes"].tolist() == [[-1, -1], [-1, -1], [1, 2], [1, -1], [-1, -1]]
        assert arrays["labels"][3].tolist() == [b"=cat", b""]
        assert arrays["boxes"][2] == pytest.approx(np.array([CAT, DOG]))
    assert [[each.label for each in found] for found in outcome.detections] == [[], [], ["=cat", "hünd"], ["=cat"], []]
    assert model.run(SCENES[0][None]).outputs["boxes"].shape == (1, 0, 4)


def test_boxes_are_drawn_on_files_and_on_arrays(model, pictures, tmp_path):
    def changed(path, pixels):
        return (np.asarray(Image.open(path)) != pixels).any(axis=2)

    model.run(pictures, f"{tmp_path}/drawn/", batch=4)
    assert sorted(path.stem for path in (tmp_path / "drawn").iterdir()) == list("abcd")
    assert not changed(tmp_path / "drawn/a.png", SCENES[0]).any()
    frame = changed(tmp_path / "drawn/d.png", SCENES[2])
    left, top, right, bottom = CAT
    assert frame[top:bottom, [left, right - 1]].all()
    assert frame[bottom - 1, left:right].all()
    assert not frame[top + 2 : bottom - 1, left + 1 : right - 1].any()
    assert not frame[bottom:].any()

    np.save(tmp_path / "x.npy", np.stack(SCENES).astype(np.float32) / 255)
    model.run(tmp_path / "x.npy", f"{tmp_path}/drawn/")
    model.run(pictures / "d.png", tmp_path / "one.png")
    for path in ("drawn/x/2.png", "one.png"):
        assert np.array_equal(changed(tmp_path / path, SCENES[2]), frame)


def test_tiles_are_refused(model, pictures):
    with pytest.raises(UsageError, match="the model gives boxes"):
        model.run(pictures, tile=True)


def test_spark_gets_lists_with_no_padding(model):
    rows = [row["outputs"] for row in answers(model, [encoded(each) for each in [SCENES[0], *SCENES]])]
    assert [row["labels"] for row in rows] == [[], [], ["=cat", "hünd"], ["=cat"]]
    assert rows[3] == {"boxes": [list(CAT)], "scores": [0.875], "classes": [1], "labels": ["=cat"], "count": 1}


def detector(*found, toml="shadow = true"):
    """Gives these (box, score, class) for any picture."""
    table = np.reshape([[*box, score, number] for box, score, number in found], (-1, 6))
    return Rig(f32(y=table), toml=toml, free=[0])


def compared(live, new, picture=SCENES[0]):
    (plan,) = make_plans(new.contents.config.shadow, live.build, new.build).values()
    before, after = ({name: Tensor.from_array(a) for name, a in rig.ask(picture[None]).items()} for rig in (live, new))
    return plan, measures.compare(plan, {"x": Tensor.from_array(picture[None])}, before, after)


BOTH = [(CAT, 0.9, 0), (DOG, 0.8, 1)]
SHIFTED = [((53, 27, 93, 63), 0.95, 1), ((12, 22, 41, 50), 0.6, 0)]
SPECK = (0, 0, 5, 5)


@pytest.mark.parametrize(
    ("old", "new", "agrees"),
    [
        (BOTH, SHIFTED, True),
        (BOTH, [*BOTH, (SPECK, 0.3, 0)], True),
        ([*BOTH, *[(SPECK, 0.2, 0)] * 20], BOTH, True),
        (BOTH, BOTH[:1], False),
        (BOTH[:1], BOTH, False),
        (BOTH, [(CAT, 0.9, 1), (DOG, 0.8, 0)], False),
        (BOTH[:1], [((25, 20, 55, 50), 0.9, 0)], False),
        (BOTH[:1], BOTH[:1] * 2, False),
        (BOTH, [], False),
        ([], BOTH, False),
        ([], [(SPECK, 0.1, 0)], None),
    ],
)
def test_a_shadow_trial_matches_boxes_by_overlap(old, new, agrees):
    outputs = compared(detector(*old), detector(*new))[1].outputs
    assert {name: each.agrees for name, each in outputs.items() if each.measure != "ignore"} == {"boxes": [agrees]}


def test_the_terms_may_name_the_result():
    strict = detector(*SHIFTED, toml="shadow.outputs.found.min_overlap = 0.9")
    assert compared(detector(*BOTH), strict)[1].outputs["boxes"].agrees == [False]


def test_empty_pictures_end_a_trial_but_do_not_carry_a_blind_version():
    def passes(live, new):
        score = TrialScore(ShadowConfig(min_count=40), Evidence())
        for number in range(40):
            picture = scene(64, 96, CAT) if number % 10 == 0 else scene(64, 96)
            picture[0, 0] = number
            score.add("s", compared(live, new, picture)[1])
        return score.verdict(0).passed

    seeing, blind = Rig(bright_spots, toml="shadow = true"), detector()
    assert [passes(seeing, seeing), passes(seeing, blind), passes(blind, blind)] == [True, False, True]


def test_a_capture_goes_by_the_mean_score():
    for found, unsure in (
        ([(CAT, 0.5, 0), (DOG, 0.3, 0), (SPECK, 0.1, 0)], [(0, pytest.approx(0.4))]),
        (BOTH, []),
        ([], []),
    ):
        rig = detector(*found)
        assert measures.unsure_rows(compared(rig, rig)[0].rules, rig.ask(SCENES[0][None]), 1, 0.6) == unsure
