"""Sound files. They are written here byte by byte, so that the library that reads them is not its own judge."""

import struct

import numpy as np
import pytest
import soundfile

from tests.bulk.echo import Echo, spec

RATE = 8000
SAMPLES = np.array([0, 0.5, -0.5, -1, 0.25, 0.75])
_SUBFORMAT = bytes.fromhex("000000001000800000aa00389b71")


def wav(samples, bits=16, *, is_float=False, extensible=False, rate=RATE):
    samples = np.asarray(samples, float).reshape(len(samples), -1)
    if is_float:
        data = samples.astype(f"<f{bits // 8}").tobytes()
    else:
        whole = (samples * 2 ** (bits - 1)).round().astype("<i8") + (128 if bits == 8 else 0)
        data = whole.reshape(-1, 1).view(np.uint8)[:, : bits // 8].tobytes()
    code = 3 if is_float else 1
    block = samples.shape[1] * bits // 8
    header = struct.pack("<HHIIHH", 0xFFFE if extensible else code, samples.shape[1], rate, rate * block, block, bits)
    if extensible:
        header += struct.pack("<HHIH", 22, bits, 0, code) + _SUBFORMAT
    chunks = {b"fmt ": header, b"LIST": b"INFO", b"data": data}
    body = b"WAVE" + b"".join(name + struct.pack("<I", len(part)) + part for name, part in chunks.items())
    return b"RIFF" + struct.pack("<I", len(body)) + body


def run(data, shape, dtype="float32", *others, rate=RATE, independent=True, stateful=False, **options):
    specs = spec("x", shape, dtype, sample_rate=rate), *others
    return Echo(*specs, independent=independent, stateful=stateful).run(data, **options)


@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize(("bits", "is_float"), [(8, 0), (16, 0), (24, 0), (32, 0), (32, 1), (64, 1)])
def test_every_kind_of_wav_gives_the_same_samples(bits, is_float, extensible):
    echo = run(wav(SAMPLES, bits, is_float=is_float, extensible=extensible), [-1, 6])
    assert (echo.values(), echo.remarks) == ([SAMPLES.tolist()], [])


@pytest.mark.parametrize(
    ("dtype", "values"),
    [("int16", [0, 16384, -32768, 32767]), ("int8", [0, 64, -128, 127]), ("uint8", [128, 192, 0, 255])],
)
def test_integers_span_their_range(dtype, values):
    assert run(wav([0, 0.5, -1, 1], 32, is_float=True), [-1, 4], dtype).values() == [values]


@pytest.mark.parametrize("suffix", ["flac", "ogg", "mp3", "aiff", "rf64"])
def test_other_formats_are_read_too(tmp_path, suffix):
    tone = 0.5 * np.sin(np.arange(4000) / 5)
    soundfile.write(tmp_path / f"a.{suffix}", tone, RATE)
    np.testing.assert_allclose(np.ravel(run(tmp_path / f"a.{suffix}", [-1, 1000]).values()), tone, atol=0.1)


def test_a_recorder_that_never_wrote_the_length_loses_nothing():
    data = wav(SAMPLES)
    unknown = b"\xff" * 4
    assert run(data[:4] + unknown + data[8:-16] + unknown + data[-12:], [-1, 6]).values() == [SAMPLES.tolist()]


def test_32_bits_come_through_whole():
    assert run(wav([(2**31 - 1) / 2**31, 3 / 2**31, 0], 32), [-1, 3], "int32").values() == [[2**31 - 1, 3, 0]]


def test_channels_are_mixed_copied_or_kept():
    stereo = np.stack([SAMPLES, np.zeros(6)], 1)
    assert run(wav(stereo), [-1, 6]).values() == [(SAMPLES / 2).tolist()]
    assert run(wav(stereo), [-1, 6, 2]).values() == [stereo.tolist()]
    assert run(wav(stereo), [-1, 2, 6]).values() == [stereo.T.tolist()]
    assert run(wav(SAMPLES), [-1, 2, 6]).values() == [[SAMPLES.tolist()] * 2]
    assert "has 2 channels, but input 'x' takes 3" in run(wav(stereo), [-1, 6, 3]).error


@pytest.mark.parametrize("shape", [[-1, 4], [1, 4], [4], [4, 1], [1, 1, 4], [-1, 4, 1]])
def test_a_long_recording_gives_a_row_for_each_window_and_the_last_is_padded(shape):
    rows = np.reshape(run(wav(SAMPLES), shape, independent=shape[0] == -1).values(), (2, 4))
    assert rows.tolist() == [[0, 0.5, -0.5, -1], [0.25, 0.75, 0, 0]]


def test_a_free_length_takes_the_whole_recording_or_a_chosen_window():
    assert run(wav(SAMPLES), [-1]).values() == run(wav(SAMPLES), [-1, -1]).values() == [SAMPLES.tolist()]
    assert run(wav(SAMPLES), [-1], window=3).values() == SAMPLES.reshape(2, 3).tolist()
    assert "Leave out --window" in run(wav(SAMPLES), [-1, 4], window=3).error


def test_windows_go_alone_to_a_model_whose_rows_may_depend_on_each_other():
    assert run(wav(SAMPLES), [-1, 3], independent=False).calls == [(1, 3), (1, 3)]


def test_another_rate_is_converted_to_the_models():
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate)

    # What lies above the new rate's reach must go, and not fold back.
    whistle = 0.3 * np.sin(2 * np.pi * 7000 * np.arange(88200) / 44100)
    rows = np.array(run(wav(tone(44100) + whistle, rate=44100), [-1, 1000]).values())
    assert rows.shape == (16, 1000)
    np.testing.assert_allclose(rows.ravel()[200:-200], tone(RATE)[200:-200], atol=1e-3)


def test_a_model_that_states_no_rate_is_told_the_rate_or_the_user_is():
    assert "sound at 8000 Hz goes to it as it is" in run(wav(SAMPLES), [-1, 6], rate=None).remarks[0]
    echo = run(wav(SAMPLES), [-1, 3], "float32", spec("sr", [], "int64"), rate=None, stateful=True)
    assert (echo.values("sr"), echo.remarks, echo.calls) == ([RATE, RATE], [], ["reset", (1, 3), (1, 3)])


def test_a_model_that_decodes_for_itself_gets_the_file():
    assert run(wav(SAMPLES), [-1], "string").rows["x"] == [wav(SAMPLES)]


def test_what_cannot_be_used_says_why(tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(SAMPLES)[:30])
    assert "not sound that can be read" in run(tmp_path, [-1, 6]).error
    for shape in ([-1, 49, 40], [-1, -1, 40]):
        assert "A preprocess hook can turn samples" in run(wav(SAMPLES), shape).error
    assert "fills one input" in run(wav(SAMPLES), [-1, 6], "float32", spec("gain", [-1])).error
