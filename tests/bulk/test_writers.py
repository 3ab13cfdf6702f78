"""What each kind of output holds, for answers of every shape."""

import csv
import io
import json

import numpy as np
import pytest
from PIL import Image

from agent.bulk._outputs import OutputPath, is_mask, staging
from agent.errors import FieldmodelError, ModelFailure, UsageError
from model_contracts.tensors import STRING, TensorSpec
from tests.support.predictors import FunctionPredictor

X, Y = TensorSpec("x", "float32", (-1,)), TensorSpec("y", "float32")
ROWS = np.array([-1, 1, 2], np.float32)


def giving(row, *more, spec=Y):
    """A model whose answer to x is `row(x)`, and which fails on a negative x."""

    def answer(x):
        if (x < 0).any():
            raise ModelFailure("It is negative.")
        rows = np.stack([row(int(each)) for each in x])
        return {each.name: rows for each in (spec, *more)}

    return FunctionPredictor(answer, X, spec, *more)


def test_a_row_that_failed_keeps_its_place_in_every_format(tmp_path):
    model = giving(lambda x: np.array([x, np.inf]))
    for name in ("out.npy", "out.json", "out.jsonl", "out.csv"):
        model.run(ROWS, tmp_path / name)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), [[np.nan, np.nan], [1, np.inf], [2, np.inf]])
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["outputs"] == {"y": [None, [1, None], [2, None]]}
    assert result["failed"] == [{"row": 0, "rows": 1, "error": "It is negative."}]
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(line["row"], "error" in line) for line in lines] == [(0, True), (1, False), (2, False)]
    assert list(csv.reader(io.StringIO((tmp_path / "out.csv").read_text())))[:3] == [
        ["file", "row", "y[0]", "y[1]", "version", "error"],
        ["array", "0", "", "", "", "It is negative."],
        ["array", "1", "1.0", "", "7", ""],
    ]


def test_strings_are_text_where_they_can_be(tmp_path):
    model = giving(lambda x: np.array([b"", b"text", b"\xff"][x], object), spec=TensorSpec("y", STRING, (-1,)))
    for name in ("out.npy", "out.json", "out.csv"):
        model.run(ROWS, tmp_path / name)
    assert np.load(tmp_path / "out.npy").tolist() == [b"", b"text", b"\xff"]
    assert json.loads((tmp_path / "out.json").read_text())["results"][0]["outputs"]["y"] == [
        None,
        "text",
        {"b64": "/w=="},
    ]
    assert '"/w=="' in (tmp_path / "out.csv").read_text()


def test_rows_too_large_to_write_at_once_come_out_whole(tmp_path):
    wide = np.arange(70_000)
    giving(lambda _: wide[None]).run(ROWS[1:], tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[1])["outputs"]["y"] == [wide.tolist()]
    wider = np.arange(600_000)
    giving(lambda _: wider).run(ROWS[1:], tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), [wider, wider])


@pytest.mark.parametrize(
    ("answer", "pixels"),
    [
        (np.array([[0.4, 0.6]]), [[0, 255]]),
        (np.array([[3, 200]], np.uint8), [[3, 200]]),
        (np.array([[3, 9]]), [[3, 9]]),
        (np.array([[3, 300]]), [[3, 300]]),
        (np.array([[[0.1, 0.9], [0.8, 0.2]]]), [[1, 0]]),
    ],
)
def test_a_mask_holds_shades_or_class_numbers(tmp_path, answer, pixels):
    giving(lambda _: answer).run(ROWS[1:2], tmp_path / "mask.png")
    with Image.open(tmp_path / "mask.png") as mask:
        assert np.array(mask).tolist() == pixels
    assert is_mask(tmp_path / "mask.png")


def test_several_masks_of_an_array_are_numbered_in_a_folder_each(tmp_path):
    giving(lambda _: np.ones((2, 2)), TensorSpec("z")).run(ROWS, tmp_path / "masks")
    found = sorted(path.relative_to(tmp_path / "masks").as_posix() for path in tmp_path.rglob("*.png"))
    assert found == ["y/array/1.png", "y/array/2.png", "z/array/1.png", "z/array/2.png"]


@pytest.mark.parametrize(
    ("model", "rows", "name", "words"),
    [
        (giving(np.ones), 2, "out.npy", "make no one array"),
        (giving(np.ones), 2, "out.csv", "make no one table"),
        (giving(lambda _: np.ones(20_000)), 1, "out.csv", "more than a spreadsheet's columns"),
        (giving(np.ones, TensorSpec("z")), 1, "out.npy", "Use .npz"),
        (giving(np.ones), 1, "out.png", "no mask"),
        (giving(lambda _: np.array([[-1, 0]])), 1, "out.png", "cannot hold classes"),
        (giving(lambda _: np.ones((2, 2)), TensorSpec("z")), 1, "out.png", "gives y, z"),
        (giving(lambda _: np.ones((2, 2))), 2, "out.png", "there are 2 pictures"),
    ],
)
def test_answers_that_do_not_suit_the_output_leave_the_earlier_one(tmp_path, model, rows, name, words):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(FieldmodelError, match=words):
        model.run(ROWS[1:][:rows], tmp_path / name, batch=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_an_input_is_never_the_output(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    with pytest.raises(UsageError, match="one of the inputs"):
        giving(np.ones).run(tmp_path / "rows.npy", tmp_path / "rows.npy")


@pytest.mark.parametrize(
    ("name", "words"),
    [("", "is empty"), ("out.xls", "must end in"), ("file/", "not a folder"), ("no/out.npy", "no folder")],
)
def test_an_output_that_cannot_be_written_is_refused_at_once(tmp_path, monkeypatch, name, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(FieldmodelError, match=words):
        OutputPath.named(name)


def test_staging_clears_what_a_dead_job_left_but_not_what_a_live_one_has(tmp_path):
    with staging(tmp_path) as live:
        dead = live.with_name(live.name[:-1] + "x")
        dead.mkdir()
        (dead / "partial").touch()
        with staging(tmp_path) as second:
            assert set(tmp_path.iterdir()) == {live, second}
    assert not list(tmp_path.iterdir())
