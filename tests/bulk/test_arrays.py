"""Arrays in, however they were saved, and arrays out."""

import asyncio
import csv
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from agent.bulk import LocalModel
from agent.client import FieldmodelError, InvalidInput, Unavailable
from tests.bulk.kit import TABLE, mask_of
from tests.support.processes import NO_SUCH_FILE

PIXELS = np.random.default_rng(0).integers(0, 256, (3001, 8, 8, 3), np.uint8)
TILES = PIXELS.astype(np.float32) / 255


@pytest.mark.parametrize(
    ("save", "array"),
    [
        (np.save, TILES),
        (np.save, PIXELS),
        (np.save, np.asfortranarray(TILES)),
        (np.save, TILES.astype(">f8")),
        (np.savez_compressed, PIXELS),
        (np.savez, np.asfortranarray(TILES.astype(">f4"))),
    ],
)
def test_rows_come_back_right_and_in_order(model, tmp_path, monkeypatch, save, array):
    monkeypatch.setattr("agent.bulk._readers._SLAB_BYTES", 100_000)
    with (tmp_path / "tiles").open("wb") as file:
        save(file, array)
    model.predict(tmp_path / "tiles", signature="mask", output=tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), mask_of(TILES), atol=1e-5)


def test_a_declared_threshold_gives_masks_of_0_and_255(model):
    masks, exact = model.predict(PIXELS, signature="threshold").outputs["mask"], mask_of(TILES)[..., 0]
    clear = abs(exact - 0.5) > 1e-5
    assert (masks.shape, masks.dtype) == ((3001, 8, 8), np.uint8)
    np.testing.assert_array_equal(masks[clear], (exact > 0.5)[clear] * 255)


def test_empty_arrays_and_single_examples_take_their_places(model, tmp_path):
    for name, array in {"1": TILES[:0], "2": TILES[0], "3": TILES[1:3]}.items():
        np.save(tmp_path / name, array)
    np.testing.assert_allclose(model.predict(tmp_path).outputs["scores"], TILES[:3].mean((1, 2)), atol=1e-5)
    model.predict(tmp_path / "1.npy", signature="mask", output=tmp_path / "out.npy")
    assert np.load(tmp_path / "out.npy").shape == (0, 8, 8, 1)


def test_several_inputs_and_outputs(model, tmp_path):
    a, b = np.arange(2000.0).reshape(-1, 2), np.arange(1000)
    np.savez(tmp_path / "in.npz", b=b, a=a, notes=np.array([{}], object))
    model.predict(tmp_path / "in.npz", signature="pair", output=tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert (saved["sum"].tolist(), saved["twice"].tolist()) == (a.sum(1).tolist(), (b * 2).tolist())
    with pytest.raises(FieldmodelError, match=r"Use \.npz"):
        model.predict(tmp_path / "in.npz", signature="pair", output=tmp_path / "out.npy")
    with pytest.raises(InvalidInput, match="same number of rows"):
        model.predict({"a": a, "b": b[1:]}, signature="pair")
    with pytest.raises(InvalidInput, match="cannot hold these int64 values"):
        model.predict({"a": a[:1], "b": [1 << 40]}, signature="pair")


def test_rows_that_depend_on_one_another_are_neither_split_nor_merged(model, tmp_path):
    parts = [np.arange(count * 2, dtype=np.float32).reshape(-1, 2) for count in (600, 4)]
    for index, part in enumerate(parts):
        np.save(tmp_path / str(index), part)
    outputs = model.predict(tmp_path, signature="centred").outputs
    np.testing.assert_allclose(outputs["centred"], np.concatenate([part - part.mean(0) for part in parts]), atol=1e-2)
    assert outputs["total"].tolist() == [part.sum() for part in parts]
    assert model.predict(parts[1], signature="centred", batch=3).outputs["total"].tolist() == [15, 13]
    np.save(tmp_path / "0", np.full((5, 2), (1 << 24) + 1))
    with pytest.warns(UserWarning, match="cannot hold"):
        outputs = model.predict(tmp_path, signature="centred").outputs
    assert outputs["centred"].shape == (9, 2)
    np.testing.assert_array_equal(outputs["total"], [np.nan, parts[1].sum()])


def test_a_table_repeats_a_scalar_and_refuses_any_other_output_without_rows(model, tmp_path):
    rows, table = np.arange(8, dtype=np.float32).reshape(-1, 2), tmp_path / "out.csv"

    def columns(*names, **options):
        model.predict(rows, output=table, **options)
        return [[float(line[name]) for name in names] for line in csv.DictReader(table.read_text().splitlines())]

    assert columns("centred[0]", "total", signature="centred") == [[-3, 28], [-1, 28], [1, 28], [3, 28]]
    with pytest.raises(FieldmodelError, match=r"'anchors' does not have a row.*--batch 1"):
        columns(signature="anchored")
    assert columns("twice[0]", "anchors[2]", signature="anchored", batch=1) == [[0, 30], [4, 30], [8, 30], [12, 30]]


def test_gray_pictures_get_their_channel_and_a_colour_one_is_no_stack_of_them(model):
    levels = np.arange(5, dtype=np.uint8) * 50
    for signature in ("gray", "gray_free"):
        for side in (8, 12):
            stack = np.broadcast_to(levels[:, None, None], (5, side, side))
            means = model.predict(stack, signature=signature).outputs["mean"]
            np.testing.assert_allclose(means, levels / 255, atol=1e-5)
        with pytest.raises(InvalidInput, match=r"Pixels are shaped \[count, height, width, 1\]"):
            model.predict(PIXELS[0], signature=signature)


def test_a_bad_row_costs_only_itself(model, tmp_path):
    ids = np.arange(500) % 3
    ids[[0, 200, 201]] = 7
    with pytest.warns(UserWarning, match="no answer"):
        outcome = model.predict(ids, signature="lookup")
        model.predict(ids, signature="lookup", output=tmp_path / "out.json")
    assert [row for failure in outcome.failures for row in failure.rows] == [0, 200, 201]
    np.testing.assert_array_equal(outcome.outputs["found"], np.where(ids == 7, np.nan, TABLE[ids % 3]))
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["outputs"]["found"] == [None if each == 7 else TABLE[each] for each in ids]
    assert sum(failed["rows"] for failed in result["failed"]) == 3


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: np.save(path, np.array([None])), "plain arrays"),
        (lambda path: np.save(path, TILES[:, :4]), r"must be float32 \[-1, 8, 8, 3\]"),
        (lambda path: np.save(path, PIXELS[:2].astype(int)), "send them as uint8"),
        (lambda path: path.unlink(), NO_SUCH_FILE),
    ],
)
def test_an_array_of_unknown_length_leaves_the_old_output_alone(model, tmp_path, spoil, words):
    for name in ("good", "bad", "out"):
        np.save(tmp_path / name, TILES[:2])
    spoil(tmp_path / "bad.npy")
    with pytest.raises(InvalidInput, match=f"(?s)bad.npy: .*{words}.*would not match"):
        model.predict([tmp_path / "good.npy", tmp_path / "bad.npy"], output=tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), TILES[:2])


def test_a_folder_that_is_no_model_raises_a_public_error(tmp_path):
    with pytest.raises(FieldmodelError, match="does not exist"):
        LocalModel(tmp_path / "absent")
    for stray in ({"root": "root.json"}, {"channel": "beta"}, {"version": 2}):
        with pytest.raises(FieldmodelError, match="go with store"):
            LocalModel(tmp_path, **stray)


def test_it_works_from_an_event_loop_and_from_threads_and_outlives_a_worker(kit_folder, model):
    def ask(start):
        scores = own.predict(TILES[start : start + 300]).outputs["scores"]
        np.testing.assert_allclose(scores, TILES[start : start + 300].mean((1, 2)), atol=1e-5)

    async def notebook():
        return LocalModel(kit_folder, workers=1)

    before = set(psutil.Process().children())
    with asyncio.run(notebook()) as own, ThreadPoolExecutor(3) as threads:
        (worker,) = set(psutil.Process().children()) - before
        worker.kill()
        list(threads.map(ask, range(6)))
    assert set(psutil.Process().children()) <= before
    with pytest.raises(Unavailable, match="closed"):
        ask(0)


@pytest.mark.parametrize("name", ["out.npy", "out.npz"])
def test_an_array_of_several_files_answers_comes_with_their_names(model, tmp_path, name):
    (tmp_path / "in").mkdir()
    for stem, rows in {"a": 2, "b": 0, "c": 3}.items():
        np.save(tmp_path / "in" / stem, TILES[:rows])
    model.predict(tmp_path / "in", signature="mask", output=tmp_path / name)
    index = tmp_path / f"{name}.files.json"
    listed = [(each["file"][-5:], each["first_row"], each["rows"]) for each in json.loads(index.read_text())]
    assert listed == [("a.npy", 0, 2), ("b.npy", 2, 0), ("c.npy", 2, 3)]
    model.predict(tmp_path / "in/a.npy", signature="mask", output=tmp_path / name)
    assert not index.exists()
