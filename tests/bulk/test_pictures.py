"""Folders of pictures, and the formats that they end up in."""

import csv
import io
import json
import os

import numpy as np
import pytest
from PIL import Image

from agent.bulk._text_writers import as_text, to_csv
from agent.bulk._types import BulkTask, Item, Span
from agent.client import FieldmodelError, InvalidInput
from model_contracts.tensors import Signature, TensorSpec
from tests.bulk.kit import LABELS, mask_of
from tests.bulk.pictures import noise, save
from tests.support.processes import NO_SUCH_FILE, WINDOWS

# In the order that they are read. None is cut short.
# On Linux, a name need not be UTF-8.
ODD_NAME, ODD_NAME_SHOWN = ("café.png",) * 2 if WINDOWS else (os.fsdecode(b"caf\xe9.png"), r"caf\xe9.png")
NAMES = [
    "0.png",
    "2.PNG",
    "10.png",
    "=cmd.png",
    *map(os.path.normpath, ["a/x.bmp", "a/x.png", "B/x.png"]),
    ODD_NAME,
    "zz",
]
BAD = [0, 2]


PIXELS = noise(len(NAMES), 8, 8, 3)
SCORES = (PIXELS / 255).mean((1, 2))


@pytest.fixture
def album(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index, name in enumerate(NAMES):
        path = save(tmp_path / "in" / name, PIXELS[index], "BMP" if name.endswith("bmp") else "PNG")
        if index in BAD:
            path.write_bytes(path.read_bytes()[:60])
    for other in (".hidden.png", "notes.txt", "labels.npy", "__MACOSX/._2.PNG", "$RECYCLE.BIN/1.png", "Thumbs.db"):
        (tmp_path / "in" / other).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / other).write_text("not a picture")
    (tmp_path / "in/a/loop").symlink_to("..")
    return tmp_path / "in"


def test_the_command_names_what_failed_and_keeps_its_place(predict, album):
    done = predict("in", "--output", "out.npy", "--json", expect=1)
    assert f"in{os.sep}10.png: It is damaged" in done.stderr
    assert "Passed over 2 files" in done.stderr
    expected = SCORES.copy()
    expected[BAD] = np.nan
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-5)
    results = json.loads(done.stdout)["results"]
    assert [result["file"] for result in results] == [f"in{os.sep}{name}" for name in NAMES]
    assert [index for index, result in enumerate(results) if "error" in result] == BAD
    assert results[1]["top"]["scores"][0][0]["label"] == LABELS[SCORES[1].argmax()]


@pytest.mark.filterwarnings("ignore:Some rows", "ignore:Passed over")
def test_lines_and_tables(model, album, monkeypatch):
    monkeypatch.chdir(album)
    for name in ("out.jsonl", "out.csv"):
        assert model.predict("**/*", output=album.parent / name).files[:3] == NAMES[:3]
    lines = [json.loads(line) for line in (album.parent / "out.jsonl").read_text("utf-8").splitlines()]
    rows = list(csv.DictReader(io.StringIO((album.parent / "out.csv").read_text("utf-8-sig"))))
    assert [line["file"] for line in lines] == NAMES
    assert [row["file"] for row in rows] == [*NAMES[:3], "'=cmd.png", *NAMES[4:7], ODD_NAME_SHOWN, "zz"]
    for index, (line, row) in enumerate(zip(lines, rows, strict=True)):
        assert ("error" in line) == bool(row["error"]) == (index in BAD)
        if index not in BAD:
            np.testing.assert_allclose(line["outputs"]["scores"], SCORES[index], atol=1e-5)
            assert [float(row[f"scores[{at}]"]) for at in range(3)] == line["outputs"]["scores"]
            assert row["label_1"] == ["'=1+1", "'007", "grün"][SCORES[index].argmax()]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.json"])
def test_a_mistyped_input_leaves_the_earlier_output_alone(model, tmp_path, name):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(InvalidInput, match=NO_SUCH_FILE):
        model.predict(tmp_path / "phots", output=tmp_path / name)
    assert (tmp_path / name).read_text() == "earlier"


@pytest.mark.linux
def test_a_pipe_among_the_pictures_is_reported_and_not_waited_for(model, tmp_path):
    save(tmp_path / "1.png", PIXELS[0])
    os.mkfifo(tmp_path / "2.png")
    with pytest.warns(UserWarning, match="2.png: It is not a plain file"):
        np.testing.assert_allclose(model.predict(tmp_path).outputs["scores"], [SCORES[0], [np.nan] * 3], atol=1e-5)
    for output, words in (("", "is empty"), (tmp_path / "2.png", "not a plain file")):
        with pytest.raises(FieldmodelError, match=words):
            model.predict(PIXELS, output=output)


def test_paths_may_start_at_home_and_have_brackets(model, tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", str(tmp_path))
    path = save(tmp_path / "scans [2024]/a/1.png", PIXELS[0])
    names = ["~/scans [2024]", "~/scans [2024]/*/[0-9].png", "~/s*/", "~/scans [2024]/a/1.png"]
    assert model.predict(names, output="~/out.npy").files == [str(path)] * 4
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), SCORES[[0] * 4], atol=1e-5)


def test_what_a_spreadsheet_would_change_is_marked_as_text():
    changed = ["=A1", " +1", "-x", "@x", "\tx", "'x", "7", "1e5", "1,5", "50%", "1-2", "3/4", "MARCH1", "9 am", "TRUE"]
    assert [as_text(text) for text in changed] == ["'" + text for text in changed]
    kept = ["cat", "001.png", "may", "a-1", "2024/scan.tif", "e1", "t5", ""]
    assert [as_text(text) for text in kept] == kept


@pytest.mark.filterwarnings("ignore:Some rows", "ignore:Passed over")
def test_masks_inside_the_input_folder_are_never_read_back(model, album):
    for _ in range(2):
        assert len(model.predict(album, signature="threshold", output=album / "masks").files) == len(NAMES)
    names = ["2", "=cmd", "a/x.bmp", "a/x.png", "B/x", NAMES[7][:-4], "zz"]
    written = {path.relative_to(album / "masks").as_posix() for path in (album / "masks").rglob("*") if path.is_file()}
    assert written == {f"{name}.png" for name in names}
    for name, pixels in zip(names, np.delete(PIXELS, BAD, 0), strict=True):
        mask = np.asarray(Image.open(album / f"masks/{name}.png"))
        np.testing.assert_array_equal(mask, (mask_of(pixels / 255)[..., 0] > 0.5) * 255)
    with pytest.raises(FieldmodelError, match="would replace the picture"):
        model.predict(album / "B", signature="threshold", output=album / "B")


@pytest.mark.parametrize("signature", ["threshold", "coloured"])
def test_masks_beside_their_pictures_replace_only_earlier_masks(model, tmp_path, signature):
    for name in ("a.jpg", "b/c.jpg"):
        save(tmp_path / name, PIXELS[0], "JPEG")
    for inputs in (tmp_path, tmp_path, tmp_path / "**/*"):
        assert len(model.predict(inputs, signature=signature, output=tmp_path).files) == 2
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == ["a.jpg", "a.png", "c.jpg", "c.png"]
    assert Image.open(tmp_path / "a.png").size == (8, 8)

    np.save(tmp_path / "rows.npy", PIXELS[:2])
    own = {path: save(path, PIXELS[1]).read_bytes() for path in map(tmp_path.joinpath, ("b/a.png", "rows/1.png"))}
    own[tmp_path / "a.png"] = save(tmp_path / "a.png", PIXELS[1]).read_bytes()
    for inputs, output in (("*.jpg", "."), ("a.jpg", "."), ("*.jpg", "b"), ("rows.npy", ".")):
        with pytest.raises(FieldmodelError, match="would replace the picture"):
            model.predict(tmp_path / inputs, signature=signature, output=tmp_path / output)
    assert {path: path.read_bytes() for path in own} == own


def test_an_outcome_says_which_rows_and_labels_each_input_has(model, tmp_path):
    picture = save(tmp_path / "1.png", PIXELS[0])
    np.save(rows := tmp_path / "rows.npy", PIXELS[1:4])
    with picture.open("rb") as opened, pytest.warns(UserWarning, match="no answer"):
        outcome = model.predict([picture, b"no picture", rows, opened], top=1)
    assert outcome.files == [str(picture), "image-1", str(rows), "image-3"]
    assert outcome.rows == [range(1), range(1, 2), range(2, 5), range(5, 6)]
    wanted = [[] if row is None else [LABELS[SCORES[row].argmax()]] for row in (0, None, 1, 2, 3, 0)]
    assert [[each["label"] for each in best] for best in outcome.top["scores"]] == wanted
    for lone in (io.BytesIO(picture.read_bytes()), Image.fromarray(PIXELS[0])):
        np.testing.assert_allclose(model.predict(lone).outputs["scores"], SCORES[:1], atol=1e-5)
    with pytest.warns(UserWarning, match="A folder gives one kind of file"):
        assert model.predict(tmp_path).files == [str(picture)]


def test_class_numbers_are_given_their_labels(tmp_path):
    task = BulkTask(
        "model", 1, Signature("", (), (TensorSpec("kind", "int64", (-1,)),)), {"kind": ["cat", "dog"]}, True, None, ()
    )
    with to_csv(tmp_path / "out.csv", task, 3) as table:
        table.add(Span(Item("rows", rows=3), 0, 3, {"kind": np.array([1, 0, -1])}))
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [(row["label_1"], row["kind"]) for row in rows] == [("dog", "1"), ("cat", "0"), ("'-1", "-1")]


def test_a_size_after_tile_is_not_taken_for_a_file(predict):
    assert "--tile-size 64" in predict("picture.png", "--tile", 64, expect=2).stderr


def test_pictures_of_different_sizes(model, tmp_path):
    pictures = [noise(5 + index // 3, 9, 3) for index in range(12)]
    files = [save(tmp_path / f"in/{index}.png", pixels).read_bytes() for index, pixels in enumerate(pictures)]
    model.predict(tmp_path / "in", signature="free", output=tmp_path / "out")
    for index, pixels in enumerate(pictures):
        np.testing.assert_array_equal(Image.open(tmp_path / f"out/{index}.png"), pixels.argmax(2))
    with pytest.raises(FieldmodelError, match="no one array"):
        model.predict(files, signature="free", output=tmp_path / "out.npy")
    model.predict(files, signature="coloured", output=tmp_path / "out.npy")
    assert [Image.open(io.BytesIO(file)).height for file in np.load(tmp_path / "out.npy")] == list(map(len, pictures))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out", "out.npy"]


def test_a_graph_with_no_batch_axis_still_gives_a_row_for_each_picture(model, tmp_path):
    pixels = noise(3, 8, 8, 3) // 2
    pixels[1:, 2, 5, 0] = pixels[2, 7, 7, 0] = 255
    files = [save(tmp_path / f"in/{index}.png", each) for index, each in enumerate(pixels)]
    for inputs in (files, pixels, pixels / 255):
        np.testing.assert_allclose(model.predict(inputs, signature="plain").outputs["red"], pixels[..., 0] / 255, 1e-5)
        model.predict(inputs, signature="single", output=tmp_path / "out.jsonl")
        rows = [json.loads(line)["outputs"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
        assert [row["spots"] for row in rows] == [[], [[2, 5]], [[2, 5], [7, 7]]]
        np.testing.assert_allclose([row["red"] for row in rows], pixels[..., 0] / 255, 1e-5)
    model.predict(pixels[0] / 255, signature="plain", output=tmp_path / "mask.png")
    stitched = model.predict(np.hstack(pixels), signature="single", tile=True).outputs["red"]
    np.testing.assert_allclose(stitched, np.hstack(pixels)[None, ..., 0] / 255, 1e-5)
