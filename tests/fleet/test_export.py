"""Captures as samples and as pictures, whatever devices wrote."""

import io
import json
import shutil

import imageio.v3 as iio
import msgspec
import numpy as np
import pytest

from agent.errors import FieldmodelError
from agent.feedback.truth import Truth
from agent.fleet.captures import Selection, gather, in_reports
from agent.fleet.export import write_pictures, write_samples
from agent.media.images import from_pixels
from agent.store.folder import FolderStore
from agent.telemetry.capture import CaptureJob, pack
from agent.telemetry.capture_truth import RowTruth, TruthFile
from agent.telemetry.reports import folder_of
from model_contracts.tensors import ImageSpec, Tensor, TensorSpec

SPEC = TensorSpec("pixels", "float32", (-1, 3, 6, 6), ImageSpec(order="bgr", mean=(0.4, 0.5, 0.6), std=(0.25,)))
PICTURES = np.random.default_rng(0).integers(0, 256, (12, 6, 6, 3), np.uint8)


def capture(place, request, inputs, truths=(), device="gate", spec=SPEC):
    folder = place / "captures" / folder_of(device) / "m/1"
    folder.mkdir(parents=True, exist_ok=True)
    about = {"format": 1, "device": device, "reason": "drift", "request": request, "inputs": {"x": spec}}
    tensors = {"inputs": {"x": Tensor.from_array(inputs)}, "outputs": {"y": Tensor.from_array(np.zeros(len(inputs)))}}
    (folder / f"2026-{request}.npz").write_bytes(pack(CaptureJob(about, tensors, True)).data)
    rows = [RowTruth(request, row, truth) for row, truth in enumerate(truths) if truth]
    (folder / f"2027-{request}.truth.json").write_bytes(msgspec.json.encode(TruthFile(1, rows)))
    return folder


def gathered(place, **selection):
    return gather(in_reports(FolderStore(place), "m", Selection(**selection)))


def test_files_pixels_and_scaled_values_become_the_same_samples_and_pictures(tmp_path):
    files = np.array([iio.imwrite("<bytes>", each, extension=".png") for each in PICTURES[:2]], object)
    capture(tmp_path, "a", files, [Truth(1, "dog"), None])
    capture(tmp_path, "b", PICTURES[2:3], [Truth(0, "cat")])
    folder = capture(tmp_path, "c", from_pixels(PICTURES[3:4], SPEC), [Truth(1, "dog")])
    # The same input again, and another device's word on this one's request.
    capture(tmp_path, "d", PICTURES[2:3])
    shutil.copy(folder / "2027-c.truth.json", capture(tmp_path, "c", PICTURES[4:5], device="other") / "x.json")
    (folder / "cut.npz").write_bytes((folder / "2026-c.npz").read_bytes()[:200])
    (folder / "odd.truth.json").write_text("[")

    found = gathered(tmp_path)
    assert "could not be read: 2" in found.remarks[0]
    known, unknown = (np.load(each.path) for each in write_samples(found, tmp_path / "out/s.npz"))
    assert (known["truth"].tolist(), list(unknown)) == ([1, 0, 1], ["pixels"])
    np.testing.assert_allclose(known["pixels"], from_pixels(PICTURES[[0, 2, 3]], SPEC), atol=1e-6)
    assert len(unknown["pixels"]) == 2

    write_pictures(found, tmp_path / "pictures")
    dogs = [iio.imread(path) for path in sorted(tmp_path.glob("pictures/dog/*"))]
    np.testing.assert_array_equal(dogs, PICTURES[[0, 3]])
    assert len(list(tmp_path.glob("pictures/_unlabelled/*"))) == 2
    with pytest.raises(FieldmodelError, match="not an empty folder"):
        write_pictures(found, tmp_path / "pictures")
    assert len(gathered(tmp_path, devices=("other",)).rows) == 1
    assert not gathered(tmp_path, since="2027").rows


def test_each_label_gets_a_folder_of_its_own_inside_the_one_that_was_named(tmp_path):
    labels = [
        "..",
        "../up",
        "/abs",
        "a\\b",
        "a/b",
        "Cat",
        "cat",
        "CON",
        "_unlabelled",
        "index.jsonl",
        "猫" * 300,
        "a\0",
    ]
    capture(tmp_path / "field", "a", PICTURES, [Truth(0, label) for label in labels], device="../../odd\n")
    write_pictures(gathered(tmp_path / "field"), out := tmp_path / "deep/out")
    pictures = list(tmp_path.rglob("*.png"))
    assert {path.parent.parent for path in pictures} == {out}
    assert len({path.parent.name.lower() for path in pictures} - {"_unlabelled", "con"}) == len(labels)
    lines = [json.loads(line) for line in (out / "index.jsonl").read_bytes().splitlines()]
    assert [line["truth"]["label"] for line in lines if (out / line["file"]).exists()] == labels


def test_classes_that_were_numbered_anew_are_not_mixed_up(tmp_path):
    capture(tmp_path, "a", PICTURES[:1], [Truth(0, "cat")])
    capture(tmp_path, "b", PICTURES[1:2], [Truth(0, "dog")])
    with pytest.raises(FieldmodelError, match=r"Class 0 is 'cat' in some captures, and 'dog' in others.*--version"):
        write_samples(gathered(tmp_path), tmp_path / "s.npz")


def test_a_regression_exports_its_numbers_and_no_pictures(tmp_path):
    rows = np.float32([[1, 2], [3, 4]])
    capture(tmp_path, "a", rows, [Truth(1, values=(1,)), Truth(values=(2.5,))], spec=TensorSpec("file"))
    capture(tmp_path, "b", np.float32([[1, 2, 3]]), spec=TensorSpec("file"))
    found = gathered(tmp_path)
    (written,) = write_samples(found, tmp_path / "s.npz")
    saved = np.load(io.BytesIO(written.path.read_bytes()))
    assert (saved["file"].tolist(), saved["truth"].tolist()) == (rows.tolist(), [[1], [2.5]])
    assert "another size" in found.remarks[0]
    with pytest.raises(FieldmodelError, match="no pictures"):
        write_pictures(found, tmp_path / "pictures")


def test_a_string_that_a_sample_would_cut_short_is_left_out(tmp_path):
    capture(tmp_path, "a", np.array([b"ends in\0", b"whole"], object), spec=TensorSpec("text", "string", (-1,)))
    found = gathered(tmp_path)
    (written,) = write_samples(found, tmp_path / "s.npz")
    assert np.load(io.BytesIO(written.path.read_bytes()))["text"].tolist() == [b"whole"]
    assert "ends in a zero byte" in found.remarks[0]
