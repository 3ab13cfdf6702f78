"""Videos, Motion JPEG, animations and TIFFs with many pages give a row for each frame."""

import io
import json
import sys

import av
import numpy as np
import pytest
import tifffile
from PIL import Image

from agent.media.files import ImageFile
from model_contracts.tensors import ImageSpec, TensorSpec
from tests.bulk.echo import Echo, spec
from tests.support.predictors import FunctionPredictor

GRAYS = [20, 120, 220]
PICTURES = [Image.new("RGB", (32, 16), (gray,) * 3) for gray in GRAYS]
IMAGES = spec("x", [-1, -1, -1, 3], image=ImageSpec())


def saved(pictures, kind, **options):
    file = io.BytesIO()
    # Pillow leaves one format's settings on a picture that it has saved.
    first, *others = (picture.copy() for picture in pictures)
    first.save(file, kind, save_all=bool(others), append_images=others, **options)
    return file.getvalue()


def video(container="mp4", codec="mpeg4", pictures=PICTURES, degrees=0):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, 10, width=32, height=16)
        if degrees:
            stream.set_display_rotation(degrees)
        for picture in [*pictures, None]:
            output.mux(stream.encode(picture and av.VideoFrame.from_image(picture)))
    return file.getvalue()


@pytest.fixture
def run(tmp_path):
    def run(name, data):
        (tmp_path / name).write_bytes(data)
        echo = Echo(IMAGES).run(tmp_path / name)
        echo.pixels = [ImageFile(file, None, "It").read(3) for file in echo.rows.get("x", [])]
        echo.grays = [float(pixels.mean()) for pixels in echo.pixels]
        return echo

    return run


JPEGS = [saved([picture], "JPEG") for picture in PICTURES]
THUMBNAIL = b"\xff\xe5" + (len(JPEGS[2]) + 2).to_bytes(2) + JPEGS[2]
FILES = {
    "clip.mjpeg": b"".join(JPEGS),
    "thumbnails.mjpeg": b"".join(jpeg[:2] + THUMBNAIL + jpeg[2:] for jpeg in JPEGS),
    "camera.mjpg": b"".join(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n" + jpeg + b"\r\n" for jpeg in JPEGS),
    "capture": b"\0\0".join(JPEGS),
    "a.gif": saved(PICTURES, "GIF"),
    "gif.jpg": saved(PICTURES, "GIF"),
    "a.webp": saved(PICTURES, "WEBP", lossless=True),
    "a.png": saved(PICTURES, "PNG"),
    "a.avif": saved(PICTURES, "AVIF", speed=10),
    "a.tif": saved(PICTURES, "TIFF", compression="tiff_lzw"),
    "palette.tif": saved([picture.quantize() for picture in PICTURES], "TIFF"),
    "a.mp4": video(),
    "a.mkv": video("matroska"),
    "a.avi": video("avi"),
    "nameless": video(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_frame_is_a_row(run, name):
    echo = run(name, FILES[name])
    assert (echo.errors, echo.grays) == ({}, pytest.approx(GRAYS, abs=3))


def test_deep_pages_keep_their_bits_and_overviews_are_no_pages(run):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as tiff:
        for value in (1000, 40000):
            tiff.write(np.full((8, 8, 3), value, np.uint16), photometric="rgb")
            tiff.write(np.zeros((4, 4, 3), np.uint16), photometric="rgb", subfiletype=1)
    assert run("deep.tif", file.getvalue()).grays == pytest.approx([1000 / 257, 40000 / 257])


def test_a_photo_with_a_preview_or_a_second_view_is_one_row_and_a_stream_in_a_jpg_is_refused(run):
    for data in (saved(PICTURES, "MPO"), JPEGS[0] + saved([Image.new("RGB", (4, 4))], "JPEG")):
        assert run("photo.jpg", data).grays == [GRAYS[0]]
    assert "end its name in .mjpeg" in run("stream.jpg", b"".join(JPEGS)).error


def test_a_broken_frame_costs_only_its_row(tmp_path):
    def means(files):
        return np.array([ImageFile(file, None, "It").read(3).mean() for file in files])

    (tmp_path / "clip.mjpeg").write_bytes(JPEGS[0] + JPEGS[1][:-9] + JPEGS[2])
    FunctionPredictor(means, IMAGES, TensorSpec("mean")).run(tmp_path, tmp_path / "out.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(line["row"], line.get("outputs")) for line in lines] == [(0, {"mean": 20}), (1, None), (2, {"mean": 220})]


def test_a_phones_video_is_turned_upright(run):
    picture = Image.new("RGB", (32, 16))
    picture.paste((255, 255, 255), (0, 0, 16, 16))
    # A quarter turn clockwise brings the left side to the top.
    (pixels,) = run("phone.mov", video("mov", pictures=[picture], degrees=-90)).pixels
    assert (pixels.shape, pixels[:12].min() > 200, pixels[20:].max() < 50) == ((32, 16, 3), True, True)


def test_a_bad_video_says_why(run, tmp_path, monkeypatch):
    assert "damaged, or holds no video" in run("cut.mp4", video()[:200]).error
    (tmp_path / "other.avi").write_bytes(video("avi"))
    assert "holds no video" in run("list.mp4", b"ffconcat version 1.0\nfile other.avi\n").error
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install 'fieldmodel[video]'" in run("a.mp4", video()).error
    assert len(run("clip.mjpeg", FILES["clip.mjpeg"]).grays) == 3


def test_each_page_is_tiled(tmp_path):
    (tmp_path / "pages.tif").write_bytes(FILES["a.tif"])
    takes = spec("x", [-1, 8, 8, 3], image=ImageSpec())
    masks = (
        FunctionPredictor(lambda tiles: tiles[..., :1], takes, TensorSpec("y")).run(tmp_path, tile=True).outputs["y"]
    )
    assert (masks.shape, masks.mean((1, 2, 3)).tolist()) == ((3, 16, 32, 1), GRAYS)
