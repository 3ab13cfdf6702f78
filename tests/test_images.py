"""Images in and results out: the worker's own code, around a numpy engine that gives back what it was given."""

import base64
import io
import itertools
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from agent.builder.views import add_views, hook_files, with_views
from agent.errors import InvalidInput, TooLarge
from agent.media import images
from agent.serving.inputs import check_inputs, find_signature
from agent.worker.model import Model, Suspect
from agent.worker.rehearsal import rehearse
from model_contracts.build import FORMAT, Build, Findings
from model_contracts.errors import ContractError
from model_contracts.interface import breaking_changes
from model_contracts.model_toml import parse_config
from model_contracts.release import FEATURES, Blob, Contents, File
from model_contracts.tensors import DEFAULT_SIGNATURE, Signature, Tensor, TensorSpec
from tests.protocols.callers import BLUE, GREEN, RED, decoded, encoded, example, plain

PHOTO = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
FREE_SIZE = (-1, -1, -1, 3)
ORANGE = (200, 100, 40)


class Mirror:
    """`x` goes in; `y` is the same, `means` its mean in each channel, and `first` its first channel."""

    def __init__(self, more="", image="", shape=FREE_SIZE, dtype="float32", independent=True, folder=None):
        text = f'[inputs.x]\ndtype = "{dtype}"\nshape = {list(shape)}\nimage = {{ {image} }}\n'
        text += '[outputs.y]\n[outputs.means]\nlabels = "labels.txt"\n[outputs.first]\n'
        config = parse_config((text + more).encode(), "mirror")
        outputs = TensorSpec("y", dtype, shape), TensorSpec("means", "float64", (-1, 3)), TensorSpec("first", dtype)
        graph = (Signature(DEFAULT_SIGNATURE, (TensorSpec("x", dtype, shape, config.inputs[0].image),), outputs),)
        sources = {str(path.relative_to(folder)): path for path in folder.rglob("*.py")} if folder else {}
        files = tuple(File(name, Blob("", 0)) for name in sorted(hook_files(config, sources)))
        self.contents = with_views(Contents(config, files, signatures=graph))
        findings = {DEFAULT_SIGNATURE: Findings(rows_independent=independent)}
        build = Build(FORMAT, graph, findings, (), (), config.acceptance, {"means": ["red", "green", "blue"]})
        self.build = add_views(build, self.contents, folder, folder and folder / "build")
        self.model = Model(self.build, (folder or Path()) / "build", self, lambda: None)
        self.calls = 0

    def run(self, signature, inputs):
        x = inputs["x"]
        self.calls += 1
        means = x.mean((1, 2), np.float64) if x.shape[3:] == (3,) else np.zeros((len(x), 3))
        return {"y": x, "means": means, "first": x[..., :1]}

    def ask(self, x=None, signature=None, **inputs):
        given = inputs | ({} if x is None else {"x": x})
        arrays = {name: np.array(v, object) if isinstance(v, list) else v for name, v in given.items()}
        chosen = find_signature(self.build.signatures, signature)
        tensors = check_inputs(chosen, {name: Tensor.from_array(array) for name, array in arrays.items()})
        outputs = self.model.answer(chosen.name, tensors).outputs
        for spec in chosen.outputs:
            assert (Tensor.from_array(outputs[spec.name]).dtype, spec.fits(outputs[spec.name].shape)) == (
                spec.dtype,
                True,
            )
        return outputs


def pixels_of(file, channels=3, **options):
    return Mirror(shape=(-1, -1, -1, channels), dtype="uint8", **options).ask([file])["y"][0]


def png_claiming(height, width):
    data = bytearray(plain(RED))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("mode", "format", "colour"),
    [
        *(("RGB", format, ORANGE) for format in ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")),
        *(
            (mode, format, ORANGE)
            for mode, format in (("RGBA", "PNG"), ("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"))
        ),
        *((mode, format, (123,) * 3) for mode, format in (("L", "PNG"), ("LA", "PNG"), ("L", "JPEG"))),
        ("1", "PNG", (255,) * 3),
    ],
)
def test_ordinary_files_fill_the_models_channels(mode, format, colour):
    image = Image.new("RGB", (10, 6), colour)
    file = encoded(image.quantize() if mode == "P" else image.convert(mode), format)
    for channels, wanted in ((3, colour), (1, [np.dot(colour, (0.299, 0.587, 0.114))]), (4, (*colour, 255))):
        np.testing.assert_allclose(pixels_of(file, channels), np.full((6, 10, channels), wanted), atol=3)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_pixels_are_scaled(format):
    file = encoded(np.array([[0, 257 * 100, 65535]], np.uint16), format)
    assert pixels_of(file).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    frames = [Image.new("RGB", (4, 3), colour) for colour in (RED, BLUE)]
    file = encoded(frames[0], format, save_all=True, append_images=frames[1:], lossless=True)
    assert np.array_equal(pixels_of(file), np.asarray(frames[0]))


@pytest.mark.parametrize(
    ("mode", "format"), [("RGB", "JPEG"), ("L", "JPEG"), ("P", "PNG"), ("RGB", "WEBP"), ("RGB", "TIFF")]
)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, mode, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encoded(Image.fromarray(PHOTO).convert(mode), format, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))
    assert upright.shape[:2] == ((10, 6) if orientation > 4 else (6, 10))
    assert np.array_equal(pixels_of(file), upright)


@pytest.mark.parametrize(
    "wrap",
    [
        base64.b64encode,
        base64.encodebytes,
        lambda file: base64.urlsafe_b64encode(file).rstrip(b"="),
        lambda file: b"data:image/png;base64," + base64.b64encode(file),
        lambda file: example(image__encoded=file, thumbnail=plain(RED)),
        lambda file: example(photo=file, name=b"cat", weight=2.0),
        lambda file: base64.b64encode(example(photo=file)),
    ],
)
def test_a_file_may_be_wrapped(wrap):
    assert np.array_equal(pixels_of(wrap(encoded(PHOTO))), PHOTO)


def test_an_examples_feature_can_be_named():
    both = example(left=plain(RED), right=encoded(PHOTO))
    assert np.array_equal(pixels_of(both, image='feature = "right"'), PHOTO)
    with pytest.raises(InvalidInput, match=r"Example with the features \['left', 'right'\]"):
        pixels_of(both)


@pytest.mark.parametrize(
    ("files", "kind", "words"),
    [
        ([plain(RED), b"text"], InvalidInput, "Image 1 of input 'x' is damaged"),
        ([plain(RED), plain(RED), encoded(PHOTO, "JPEG")[:-40]], InvalidInput, "Image 2 of input 'x' is damaged"),
        ([encoded(PHOTO, "EPS")], InvalidInput, "is not an image"),
        ([], InvalidInput, "at least one image"),
        ([png_claiming(10_001, 10_000)], TooLarge, "more than 100000000 pixels"),
        ([png_claiming(10**6, 10**6)], TooLarge, "more than 100000000 pixels"),
        ([png_claiming(9000, 9000)] * 30, TooLarge, "Send fewer"),
        ([b""] * (images.MAX_IMAGES + 1), TooLarge, "Send fewer"),
    ],
)
def test_bad_images_are_the_callers_fault(files, kind, words):
    with pytest.raises(kind, match=words):
        Mirror(shape=(-1, 4, 4, 3)).ask(files)


SOUND = [encoded(PHOTO, format) for format in ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF")] + [example(a=plain(RED))]


@given(st.sampled_from(SOUND), st.integers(0, 400), st.integers(0, 20), st.binary(max_size=6))
def test_a_spoiled_file_gives_pixels_or_a_refusal(file, at, cut, junk):
    try:
        outputs = Mirror(shape=(-1, 4, 4, 3)).ask([file[:at] + junk + file[at + cut :]])
    except InvalidInput as error:
        assert "Image 0 of input 'x'" in str(error)
    else:
        assert outputs["y"].shape == (1, 4, 4, 3)


def test_order_range_mean_and_deviation_apply_to_files_and_pixels_but_not_to_floats():
    mirror = Mirror(image='order = "bgr", range = [0, 255], mean = [1, 2, 3], std = 2')
    wanted = (PHOTO[None, ..., ::-1] - np.float32([1, 2, 3])) / 2
    for sent in ([encoded(PHOTO)], PHOTO[None], wanted):
        np.testing.assert_allclose(mirror.ask(sent)["y"], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "image", "wanted"),
    [
        ((-1, 3, 6, 10), "", lambda rgb, gray: rgb.transpose(2, 0, 1)[None]),
        ((6, 10, 3), "", lambda rgb, gray: rgb),
        ((-1, 6, 10), "", lambda rgb, gray: gray[None]),
        ((-1, 60), "size = [6, 10]", lambda rgb, gray: gray.reshape(1, 60)),
    ],
)
def test_other_layouts(shape, image, wanted):
    gray = np.asarray(Image.fromarray(PHOTO).convert("L"))
    got = Mirror(image=image, shape=shape, independent=False).ask([encoded(PHOTO)])["y"]
    np.testing.assert_allclose(got, wanted(PHOTO, gray) / 255, atol=1e-6)


def test_files_and_pixels_of_any_size_are_resized_alike():
    mirror = Mirror(image='resize = "pillow-bicubic", range = [0, 255]', shape=(-1, 4, 5, 3))
    wanted = np.asarray(Image.fromarray(PHOTO).resize((5, 4), Image.Resampling.BICUBIC))
    assert np.array_equal(mirror.ask([plain(RED, 50, 3, "BMP"), encoded(PHOTO)])["y"][1], wanted)
    assert np.array_equal(mirror.ask(PHOTO[None])["y"][0], wanted)


def test_crop_and_letterbox():
    def fitted(image, side):
        return Mirror(image=image, shape=(-1, side, side, 3), dtype="uint8").ask([encoded(PHOTO)])["y"][0]

    assert np.array_equal(fitted('fit = "crop"', 6), PHOTO[:, 2:8])
    assert np.array_equal(fitted('fit = "crop", crop = 0.6667', 4), PHOTO[1:5, 3:7])
    boxed = np.pad(PHOTO, ((2, 2), (0, 0), (0, 0)), constant_values=114)
    assert np.array_equal(fitted('fit = "letterbox", fill = 114', 10), boxed)


@given(
    st.sampled_from(["stretch", "crop", "letterbox"]),
    st.sampled_from(["pillow-lanczos", "tf1-bilinear-aligned", "tf2-bilinear", "tf2-nearest"]),
    st.tuples(*[st.integers(1, 300)] * 2),
    st.tuples(*[st.integers(1, 40)] * 2),
)
def test_any_picture_fits_any_input_and_its_mask_fits_the_picture(fit, resize, size, wanted):
    results = '[results]\ny = "y"\nmask = { kind = "argmax", of = "y", size = "picture" }'
    mirror = Mirror(results, f'fit = "{fit}", resize = "{resize}", size = {list(wanted)}')
    outputs = mirror.ask(np.full((1, *size, 3), BLUE, np.uint8))
    assert (outputs["y"].shape, outputs["mask"].shape) == ((1, *wanted, 3), (1, *size))
    assert set(outputs["mask"].flat) <= ({0, 2} if fit == "crop" else {2})


def test_a_model_of_free_size_takes_mixed_sizes_where_its_results_allow():
    files, results = [plain(RED, 4, 5), plain(GREEN, 9, 2), plain(BLUE, 9, 2)], '[results]\nmeans = "means"'
    assert Mirror(results).ask(files)["means"].tolist() == np.eye(3).tolist()
    with pytest.raises(InvalidInput, match="so output 'y' would too"):
        Mirror().ask(files)
    with pytest.raises(InvalidInput, match="Image 1 differs in size"):
        Mirror(results, independent=False).ask(files)


def test_many_pictures_go_in_pieces_and_keep_their_order_and_sizes():
    results = '[results]\nmeans = "means"\nmask = { kind = "png", of = "y", size = "sizes" }'
    sizes, files = np.int32([[n + 1, 2] for n in range(9)]), [plain((n, 0, 0)) for n in range(9)]
    outputs = Mirror(results, "range = [0, 255]", (-1, 600, 600, 3)).ask(files, sizes=sizes)
    assert outputs["means"][:, 0].tolist() == list(range(9))
    assert [decoded(file).shape[:2] for file in outputs["mask"]] == list(map(tuple, sizes))
    together = Mirror(results, shape=(-1, 600, 600, 3), independent=False)
    together.ask(files, sizes=sizes)
    assert together.calls == 1


def test_classes_and_scores_are_batch_by_k():
    mirror = Mirror("""[results]
        classes = { kind = "classes", of = "means", top = 2 }
        indices = { kind = "indices", of = "means", top = 9 }
        means = { kind = "scores" }
        shares = { kind = "scores", of = "means", softmax = true, top = 3 }""")
    outputs = mirror.ask(np.float32([[[[1, 3, 2]]], [[[5, 5, 0]]]]))
    assert outputs["classes"].tolist() == [["green", "blue"], ["red", "green"]]
    assert outputs["indices"].tolist() == [[1, 2, 0], [0, 1, 2]]
    assert outputs["means"].tolist() == [[3, 2], [5, 5]]
    np.testing.assert_allclose(outputs["shares"][0], np.exp([3, 2, 1]) / np.exp([3, 2, 1]).sum(), rtol=1e-6)
    assert mirror.build.labels == {}


def test_a_threshold_gives_0_and_255():
    mask = Mirror('[results.mask]\nkind = "threshold"\nof = "first"\nthreshold = 0.4').ask(PHOTO[None])["mask"]
    assert np.array_equal(mask, np.where(PHOTO[None, ..., 0] > 102, 255, 0))


def test_a_png_mask_has_the_pictures_size_without_its_letterbox_and_no_blended_colours():
    halves = np.zeros((20, 40, 3), np.uint8)
    halves[:, :20], halves[:, 20:] = GREEN, BLUE
    results = '[results.mask]\nkind = "png"\nof = "y"\npalette = [[0, 0, 0], [128, 200, 255], "#ff81fe"]'
    mask = decoded(Mirror(results, 'fit = "letterbox"', (-1, 8, 8, 3)).ask([encoded(halves)])["mask"][0])
    assert mask.shape == (20, 40, 3)
    assert (mask[:, :20] == (128, 200, 255)).all() and (mask[:, 20:] == (255, 129, 254)).all()


def test_an_output_can_come_back_as_a_picture():
    file = Mirror('[results.y]\nkind = "picture"').ask(PHOTO[None])["y"][0]
    assert np.array_equal(decoded(file), PHOTO)


@pytest.mark.parametrize("size", [[0, 5], [5], [[5, 5], [5, 5]], [20_000, 20_000], [2**31 - 1, 1]])
def test_a_bad_mask_size_is_the_callers_fault(size):
    mirror = Mirror('[results.mask]\nkind = "png"\nof = "y"\nsize = "size"')
    with pytest.raises(InvalidInput):
        mirror.ask([plain(RED)], size=np.int32(size))
    assert mirror.calls == 0


def test_nan_from_the_graph_is_suspect_even_behind_a_result():
    mirror = Mirror('[results.best]\nkind = "indices"\nof = "means"')
    mirror.run = lambda *_: {"means": np.full((1, 3), np.nan)}
    for value, suspect in ((1, True), (np.nan, False)):
        tensors = {"x": Tensor.from_array(np.full((1, 1, 1, 3), value, np.float32))}
        assert mirror.model.answer(DEFAULT_SIGNATURE, tensors).suspect == suspect


@pytest.fixture
def hooked(tmp_path):
    """Makes a Mirror with this source as hooks.py. A worker loads one folder in its life, so each is undone here."""
    hooks, numbers = list(sys.path_hooks), itertools.count()

    def make(more, source, **options):
        (folder := tmp_path / str(next(numbers)) / "json").mkdir(parents=True)
        (folder / "__init__.py").write_text("from .units import SCALE")
        (folder / "units.py").write_text("SCALE = 10")
        (folder.parent / "train.py").write_text("raise SystemExit")
        (folder.parent / "hooks.py").write_text(source)
        mirror = Mirror(more, folder=folder.parent, **options)
        rehearse(mirror.model, folder.parent / "build")
        return mirror

    yield make
    sys.path_hooks[:] = hooks
    for name in [name for name in sys.modules if name.startswith("_model_hooks")]:
        del sys.modules[name]


BOXES = """
[signatures.boxes]
preprocess = "hooks:before"
postprocess = "hooks:after"
inputs.photo = "x"
inputs.gain = { dtype = "float32", shape = [] }
results.corner = { dtype = "float32", shape = [-1, 2] }
results.means = "means"
"""
BOXES_SOURCE = """
import numpy as np
from json import SCALE

def before(inputs):
    if inputs["gain"] < 0:
        raise ValueError("gain must not be negative")
    inputs["x"] *= inputs["gain"] * SCALE
    return inputs

def after(outputs, inputs, pictures):
    assert inputs["gain"] != 13
    return {"corner": [picture.from_input(6, 8) for picture in pictures]}
"""


def test_hooks_get_arrays_and_geometry_and_their_own_modules(hooked):
    mirror = hooked(BOXES, BOXES_SOURCE, image='fit = "letterbox"', shape=(-1, 8, 8, 3))
    assert [file.path for file in mirror.contents.files] == ["hooks.py", "json/__init__.py", "json/units.py"]
    outputs = mirror.ask(signature="boxes", photo=[plain(RED, 20, 40)], gain=np.array(2, np.float32))
    assert (outputs["corner"].tolist(), outputs["means"].tolist()) == ([[20, 40]], [[10, 0, 0]])
    assert mirror.ask([plain(RED)])["means"].tolist() == [[1, 0, 0]]
    with pytest.raises(InvalidInput, match="gain must not be negative"):
        mirror.ask(signature="boxes", photo=[plain(RED)], gain=np.array(-1, np.float32))
    with pytest.raises(Suspect, match=r"AssertionError.*hooks.py, line 12"):
        mirror.ask(signature="boxes", photo=[plain(RED)], gain=np.array(13, np.float32))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import absent_library", "cannot be loaded: ModuleNotFoundError"),
        ("def other(): pass", "cannot be loaded: AttributeError"),
        ("def after(:", "not valid Python"),
        ("def after(outputs): pass", "trial request.*TypeError"),
        ("def after(*_): return 1 / 0", r"ZeroDivisionError.*hooks.py, line 1"),
        ("def after(*_): return [1]", "must return a dict"),
        ("def after(*_): return {}", "must return 'z'"),
        ("def after(*_): return {'z': [0.5]}", r"must give 'z' as int32 \[-1\], but it gave float64"),
    ],
)
def test_a_broken_hook_fails_the_proof(hooked, source, words):
    with pytest.raises(ContractError, match=words):
        hooked('[hooks]\npostprocess = "hooks:after"\n[results.z]\ndtype = "int32"\nshape = [-1]', source)


@pytest.mark.parametrize(
    ("more", "image", "words"),
    [
        ("", 'resize = "tf2-bilnear"', "Did you mean 'tf2-bilinear'"),
        ("", "crop = 0.9", 'goes with fit = "crop"'),
        ("", "std = [1, 0, 1]", "above 0"),
        ("", "mean = [1, 2]", "has 3 channels"),
        ("", "size = [5]", r"\[height, width\]"),
        ('[results.a]\nkind = "png"', "", "needs `of`"),
        ('[results.y]\nkind = "png"\ntop = 3', "", 'goes with kind = "classes"'),
        ('[results.y]\nkind = "png"\npalette = [[0, 0, 256]]', "", "a colour for each class"),
        ('[results.y]\nkind = "png"\npalette = [[0, 0, 0]]', "", "a colour for each class, and not 1"),
        ('[results.y]\nkind = "png"\nsize = "x"', "", "Choose a new name"),
        ('[results.y]\nkind = "threshold"', "", "one channel"),
        ('[results.y]\nkind = "classes"', "", r"\[batch, classes\]"),
        ('[results.y]\ndtype = "int32"', "", "unless a postprocess hook"),
        ('[hooks]\npreprocess = "gone:f"', "", "no gone.py"),
        ('[signatures.a]\nof = "b"', "", "no signature 'b'"),
        ('[signatures.a]\ninputs.b = "z"', "", "no input 'z'"),
        ('[signatures.a]\ninputs = { b = "x", c = "x" }', "", "once"),
        ("[results.y]\n[signatures.serving_default]", "", "only one form"),
    ],
)
def test_mistakes_in_model_toml_are_explained(more, image, words, tmp_path):
    with pytest.raises(ContractError, match=words):
        rehearse(Mirror(more, image).model, tmp_path)


def test_callers_are_protected_and_old_agents_warned():
    bare, named = Mirror().contents, Mirror('[signatures.old]\ninputs.photo = "x"').contents
    shaped = Mirror('[results.y]\nkind = "png"', 'order = "bgr"').contents
    assert breaking_changes(bare.signatures, named.signatures) == []
    assert breaking_changes(named.signatures, bare.signatures) == ["signature 'old' is gone"]
    assert "output 'y' changed" in breaking_changes(bare.signatures, shaped.signatures)[0]
    assert (bare.requires, set(shaped.requires)) == (("build",), {"build", "images", "signatures"})
    assert set(shaped.requires) <= FEATURES
