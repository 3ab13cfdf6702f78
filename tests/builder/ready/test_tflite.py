"""A .tflite file as a model folder."""

import io
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from agent.builder.blobs import Blobs
from agent.errors import InvalidInput
from agent.publisher.compatibility import changes_between
from model_contracts.errors import ContractError
from model_contracts.folder import read_config
from tests.support.ready_files import LABELS, WEIGHTS, Tflite, classifier, detector, interpret, one_operator

PIXELS = np.random.default_rng(1).integers(0, 256, (3, 16, 16, 3), np.uint8)
REAL = (PIXELS / 255).astype(np.float32)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return np.array([file.getvalue()], object)


def own_answers(file, rows):
    return np.concatenate([interpret(file, row[None])[0] for row in rows])


def test_a_file_alone_is_a_model_and_is_put_together_byte_for_byte(serve, folder):
    file = classifier().write(folder / "My Net.tflite")
    for served in (serve(), serve(path=file), serve(check=False)):
        assert (served.out / "build/litert/0.tflite").read_bytes() == file.read_bytes()
        np.testing.assert_array_equal(served(REAL)["scores"], own_answers(file, REAL))
    assert read_config(file).name == "My_Net"
    shutil.make_archive(folder, "zip", folder)
    assert serve(path=folder.with_suffix(".zip")).contents.config.graph.file == file.name


def test_a_fixed_batch_that_was_not_run_is_not_taken_to_break_callers(serve, folder):
    classifier().write(folder / "net.tflite")
    checked = serve().contents
    unchecked = serve(check=False).contents
    assert [each.signatures[0].inputs[0].shape[0] for each in (checked, unchecked)] == [-1, 1]
    assert changes_between(checked, None, unchecked, None) == []
    # One that was run, and still takes only one row, does break them.
    assert changes_between(checked, None, replace(checked, signatures=unchecked.signatures), None)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantised_model_takes_floats_pictures_and_its_own_integers_and_gives_floats(serve, folder, dtype):
    file = classifier(dtype).write(folder / "net.tflite")
    least = np.iinfo(dtype).min
    raw = (PIXELS.astype(int) + least).astype(dtype)
    expected = (own_answers(file, raw).astype(int) - least - 128) * np.float32(0.05)
    served = serve()
    assert [spec.dtype for spec in (*served.signature.inputs, *served.signature.outputs)] == ["float32"] * 2
    for given in (REAL, raw, PIXELS):
        got = served(given)["scores"]
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, expected, rtol=1e-6)
    np.testing.assert_allclose(served(png(PIXELS[0]))["scores"], expected[:1], rtol=1e-6)
    larger = PIXELS[:1].repeat(2, 1).repeat(2, 2)
    assert served(larger)["scores"].shape == (1, 10)
    # Beyond its range a value is clipped, and does not wrap round.
    np.testing.assert_array_equal(served(REAL + 5)["scores"], served(np.ones_like(REAL))["scores"])
    with pytest.raises(InvalidInput, match="'pixels' holds NaN"):
        served(np.where(REAL > 0.999, np.nan, REAL))
    with pytest.raises(InvalidInput, match=f"or quantised, as {dtype}"):
        served(raw.astype(np.int16))


def test_pixels_are_not_guessed_for_a_model_that_scales_them_some_other_way(serve, folder):
    classifier("int8", scale=0.0186, zero=114).write(folder / "net.tflite")
    with pytest.raises(InvalidInput, match="declare `image`"):
        serve()(png(PIXELS[0]))
    served = serve('[inputs.pixels]\ndtype = "int8"\nimage = { mean = 0.45, std = 0.22 }')
    expected = served(((REAL - 0.45) / 0.22).astype("f"))["scores"]
    np.testing.assert_allclose(served(PIXELS)["scores"], expected, atol=0.051)


@pytest.mark.parametrize(("steps", "passes"), [(2, True), (8, False)])
def test_a_device_may_differ_from_the_publisher_by_a_few_steps(serve, folder, steps, passes):
    classifier("int8").write(folder / "net.tflite")
    served = serve()
    blobs = Blobs(served.out / "blobs")
    (samples,) = served.contents.samples
    moved = blobs.put_array("scores", blobs.array(samples.outputs[0]) + np.float32(steps * 0.05))
    contents = replace(served.contents, samples=(replace(samples, outputs=(moved,)),))
    if passes:
        served.build_again(contents)
        assert served.proof.error == pytest.approx(steps * 0.05, rel=1e-3)
    else:
        with pytest.raises(ContractError, match=r"'scores' differs from the samples by 0\.4"):
            served.build_again(contents)


def test_the_teams_samples_and_accuracy_hold(serve, folder):
    file = classifier("int8").write(folder / "net.tflite")
    raw = (PIXELS.astype(int) - 128).astype(np.int8)
    answers = own_answers(file, raw)
    strict = "[acceptance]\nmin_accuracy = 1\n"
    assert serve(strict, pixels=raw, scores=answers, truth=answers.argmax(1)).proof.accuracy == 1
    with pytest.raises(ContractError, match=r"Accuracy on the samples is 0\.0%"):
        serve(strict, pixels=PIXELS, truth=answers.argmin(1))
    with pytest.raises(ContractError, match=r"differs from the samples.* is quantised"):
        serve(pixels=REAL, scores=REAL.reshape(3, -1) @ WEIGHTS.T + 1)


@pytest.mark.parametrize(("mean", "std"), [([127.5], [127.5]), ([120, 110, 100], [60, 57, 58])])
def test_metadata_gives_the_normalisation_and_the_labels(serve, folder, mean, std):
    file = classifier().describe(mean, std, LABELS).write(folder / "net.tflite")
    expected = own_answers(file, ((PIXELS - np.float32(mean)) / np.float32(std)).astype("f"))
    for toml in (None, '[inputs.photo]\nimage = { fit = "crop" }\n[outputs.kinds]'):
        served = serve(toml)
        (name,) = served.build.labels
        assert served.build.labels[name] == LABELS
        np.testing.assert_allclose(served(PIXELS)[name], expected, atol=1e-4)
    assert name == "kinds"
    told = serve("[inputs.pixels]\nimage = { range = [0, 1] }")
    np.testing.assert_allclose(told(PIXELS)["scores"], own_answers(file, REAL), atol=1e-5)


def test_damaged_metadata_costs_only_what_it_says(serve, folder):
    classifier().note("TFLITE_METADATA", b"\xff" * 40).write(folder / "net.tflite")
    assert "metadata is damaged" in serve().build.warnings[0]


def test_a_label_file_beside_the_model_is_taken_if_it_fits(serve, folder):
    classifier().write(folder / "net.tflite")
    (folder / "labels.txt").write_text("\n".join(f"{number} {label}" for number, label in enumerate(LABELS)))
    assert serve().build.labels == {"scores": LABELS}
    (folder / "labels.txt").write_text("\n".join(LABELS[:4]))
    served = serve()
    assert not served.build.labels
    assert "No labels are taken from labels.txt" in served.build.warnings[0]


def test_each_signature_runs_its_own_subgraph(serve, folder):
    file = Tflite()
    for key, operator in (("negate", "NEG"), ("serving_default", "ABS")):
        if key != "negate":
            file.subgraph()
        x, y = (file.tensor(f"{key}_{name}:0", (-1, 2)) for name in "xy")
        file.add(operator, [x], [y])
        file.ends({"x": x}, {"y": y}, key)
    file.write(folder / "net.tflite")
    given = np.float32([[-1, 2], [3, -4], [5, 6]])
    served = serve(**{"serving_default_x:0": given})
    assert served(given)["y"].tolist() == np.abs(given).tolist()
    assert served(given, "negate")["y"].tolist() == (-given).tolist()
    # Nothing has looked inside, so requests are not merged.
    assert served.build.findings["negate"].probed_only


def test_large_rows_run_one_at_a_time(serve, folder):
    file = Tflite()
    x, y = (file.tensor(name, (-1, 5000)) for name in "xy")
    file.add("NEG", [x], [y])
    file.ends([x], [y]).write(folder / "net.tflite")
    served = serve()
    findings = served.build.findings["serving_default"]
    assert (findings.rows_independent, findings.baked_batch, findings.probed_only) == (True, 1, False)
    assert served(np.ones((3, 5000), "f"))["y"].sum() == -15000


def test_a_detector_needs_no_model_toml_and_shows_nothing_of_an_earlier_picture(serve, folder):
    detector().describe([0], [255], ["cat", "dog"], labelled=3).write(folder / "net.tflite")
    served = serve()
    busy = np.zeros((1, 16, 16, 3), np.uint8)
    busy.reshape(-1)[:6] = [0, 250, 200, 0, 0, 150]
    found = served(busy)
    assert found["labels"].tolist() == [[b"dog", b"cat", b"dog"]]
    np.testing.assert_allclose(found["boxes"][0, 0], [0, 4, 4, 12], atol=1e-4)
    served(busy, "raw")
    empty = served(np.zeros_like(busy), "raw")
    assert list(empty) == ["detection_boxes", "detection_classes", "detection_scores", "num_detections"]
    assert not any(array.any() for array in empty.values())
    assert served(np.zeros_like(busy))["count"].tolist() == [0]


def test_a_detector_with_a_further_output_shows_nothing_of_an_earlier_picture_and_keeps_that_whole(serve, folder):
    file = detector()
    extra = file.tensor("all boxes", (1, 192, 4))
    file.add("RESHAPE", [file.graph.inputs[0], file.tensor("rows of four", value=np.int32([1, 192, 4]))], [extra])
    file.graph.outputs.insert(0, extra)
    file.write(folder / "net.tflite")
    served = serve()
    dim = np.full((1, 16, 16, 3), 0.25, "f")
    served(dim * 3, "raw")
    empty = served(dim, "raw")
    assert (empty.pop("all boxes") == 0.25).all()
    assert not any(array.any() for array in empty.values())
    assert served(dim * 3)["count"].tolist() == [3]


def test_half_precision_is_not_left_to_the_processor(serve, folder):
    classifier().note("reduced_precision_support", b"fp16accfp16").write(folder / "net.tflite")
    assert b"reduced_precision_support" not in (serve().out / "build/litert/0.tflite").read_bytes()


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (one_operator("SecretSauce"), "needs operators that LiteRT lacks: SecretSauce"),
        (one_operator("FlexErf"), "TensorFlow's that LiteRT lacks: Erf. Publish the SavedModel"),
        (one_operator("ABS", version=99), "version 99 of the operator ABS"),
        (one_operator("edgetpu-custom-op"), "compiled for an Edge TPU .* beside it, as net.tflite"),
    ],
)
def test_an_operator_that_we_lack_is_named(serve, folder, file, words):
    file.write(folder / "net_edgetpu.tflite")
    with pytest.raises(ContractError, match=words):
        serve()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[: len(data) // 2], "cut short, damaged or not a .tflite"),
        (lambda data: b"", "cut short, damaged or not a .tflite"),
        (lambda data: b"<html>Not found</html>", "does not start as one"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(serve, folder, spoil, words):
    file = classifier().write(folder / "net.tflite")
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(ContractError, match=f"net.tflite is .*{words}"):
        serve()


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ('[graph]\nfile = "nett.tflite"', "Did you mean 'net.tflite'"),
        ('[graph]\nfile = "net.tflite"\naverages = true', "graph.averages does not apply to net.tflite"),
        ('[outputs.a]\nnode = "scres"\n[outputs.scores]', "Did you mean 'scores'"),
        ("[inputs.pixels]\nshape = [1, 8, 8, 3]", r"the model takes float32 \[1, 16, 16, 3\]"),
        ("[graph]\nconstants = { pixel = 1 }", "Did you mean 'pixels'"),
    ],
)
def test_a_mistake_in_model_toml_is_named(serve, folder, toml, words):
    classifier().write(folder / "net.tflite")
    with pytest.raises(ContractError, match=words):
        serve(toml)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({"a.tflite": "", "convert.py": "def main(): ..."}, "a.tflite"),
        ({"a.tflite": "", "a_edgetpu.tflite": "", "a_vela.tflite": "", "._a.tflite": ""}, "a.tflite"),
        ({"deep/A.ONNX": "", "env/pyvenv.cfg": "", "env/b.onnx": ""}, "deep/A.ONNX"),
        ({"a.tflite": "", "export/saved_model.pb": ""}, None),
        ({"a.tflite": "", "model.ckpt.index": "", "model.toml": ""}, None),
        ({"a.onnx": "", "net.py": "def inference(x): ...", "model.toml": '[inputs.x]\ndtype = "float32"'}, None),
        ({"a.onnx": "", "a.h5": "", "model.toml": '[graph]\nfile = "a.onnx"'}, "a.onnx"),
    ],
)
def test_a_ready_file_is_the_model_unless_the_folder_holds_another(folder, files, chosen):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    assert read_config(folder).graph.file == chosen


def test_two_ready_files_need_a_choice(folder):
    for name in ("a.tflite", "a.onnx"):
        (folder / name).touch()
    with pytest.raises(ContractError, match=r"several models: a\.onnx, a\.tflite\. Name one"):
        read_config(folder)
