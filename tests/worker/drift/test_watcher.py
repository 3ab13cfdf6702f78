"""What is said of each kind of model, from requests that pass through a worker's queue."""

import io
import random
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image

from agent.ipc.worker_status import WorkerStatus
from agent.worker.drift import meters, watcher
from agent.worker.model import Model
from agent.worker.queue import RequestQueue
from model_contracts.tensors import ImageSpec, Quantization, State, TensorSpec
from tests.detectors.rig import Rig as DetectorRig
from tests.support.drift import Rig, cells, digits

DARK = np.float32(0.3)
BYTES = Quantization("int8", 1 / 255, -128)


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.setattr("agent.worker.queue.random", random.Random(0).random)
    monkeypatch.setattr(watcher, "sample", random.Random(0).sample)


def watching(subject, rows=200):
    rig = subject.rig()
    return rig.watch(rig.profile(subject.rows[:rows])), subject.rows[rows:]


def said(reading):
    return reading.state, reading.summary


def as_files(pictures):
    def encoded(picture):
        Image.fromarray((255 * picture).round().astype(np.uint8)).save(file := io.BytesIO(), "png")
        return file.getvalue()

    return np.array([encoded(picture) for picture in pictures], object)


def test_it_is_unknown_then_ok_then_drifted_and_then_ok_again():
    rig, field = watching(digits())
    assert said(rig.send(field, 100)) == ("unknown", "Too few requests have been measured so far.")
    assert rig.send(field, 500).state == "ok"
    assert said(rig.send(field * DARK, 700)) == ("drifted", "Images are much darker than the reference.")
    brightness = rig.reading.charts[0]
    assert (brightness.measure, brightness.field[0], brightness.reference[0]) == ("images.brightness", 100, 0)
    assert {"scores.confidence", "scores.classes"} < {chart.measure for chart in rig.reading.charts}
    assert rig.send(field).state == "ok"
    # The episode has not been learnt as normal.
    assert rig.send(digits().shifted("turned")).state == "drifted"


@pytest.mark.parametrize("count", [3, 10, 25])
def test_a_few_healthy_pictures_sent_over_and_over_are_no_drift(count):
    rig, field = watching(digits())
    assert rig.send(field[:count], 700).state == "ok"


@pytest.mark.parametrize("batch", [1, 20])
def test_each_sudden_change_is_named_within_300_pictures(batch):
    rig, field = watching(digits())

    def send(pictures):
        for start in range(0, 300, batch):
            rig.call(pictures.take(range(start, start + batch), 0, mode="wrap"))
        return rig.reading.summary

    for pictures, words in ((field * DARK, "much darker"), (field * 0, "are black"), (field[:1], "are frozen")):
        assert send(field) == "Its traffic is like the reference."
        assert words in send(pictures)


@pytest.mark.parametrize("healthy", [50, 100])
def test_a_change_within_the_first_window_is_flagged_as_soon(healthy):
    rig, field = watching(digits())
    rig.send(field, healthy)
    assert rig.send(field * DARK, 300).state == "drifted"


@pytest.mark.parametrize(("cause", "reading"), [("missing", lambda _: np.nan), ("stuck", np.median)])
def test_a_dead_sensor_is_named_within_300_requests(cause, reading):
    rig, field = watching(cells())
    rig.send(field, 400)
    dead = field.copy()
    dead[:, 1] = reading(field[:, 1])
    assert rig.send(dead, 300).findings[0].cause == cause


def test_traffic_that_comes_in_runs_gets_no_close_look():
    rig, field = watching(digits())
    shares = set()
    for scene in range(30):
        rig.send(field[scene : scene + 1], 50)
        shares.add(rig.queue.watcher.share if scene > 2 else watcher.SHARE)
    assert shares == {watcher.SHARE}


def test_every_place_in_a_batch_is_measured():
    rig, field = watching(digits())
    pictures = field[:64].copy()
    pictures[1::2] *= DARK
    for _ in range(40):
        rig.call(pictures)
    assert rig.reading.state == "drifted"


def test_another_worker_carries_on_where_one_left_off(monkeypatch):
    monkeypatch.setattr(watcher, "_READING_SECONDS", 0)
    rig, field = watching(digits())
    rig.send(field * DARK)
    profile = rig.profile(digits().rows[:200])
    assert digits().rig().watch(profile, rig.saved).reading == rig.reading
    assert digits().rig().watch(profile, rig.saved[:-8]).reading.state == "unknown"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: 1 - x, "Images are much brighter than the reference."),
        (lambda x: x * [1.2, 1, 0.6], "Images are much redder than the reference."),
        (lambda x: 0.02 * np.random.default_rng(0).random(x.shape), "Images are black."),
        (lambda x: 0.9 + 0.01 * np.random.default_rng(0).random(x.shape), "Images are blank, all in one shade."),
        (lambda x: x[:1], "Images are frozen: each is the same as the last."),
        (lambda x: x[digits().truth[200:] == 3], "The model answers '3' much more often than in the reference"),
    ],
)
def test_what_is_wrong_with_a_camera_is_named(change, words):
    rig, field = watching(digits())
    rig.send(field, 700)
    reading = rig.send(change(field).astype(np.float32))
    assert words in (reading.summary, *(finding.text for finding in reading.findings)), reading.findings


def same(pictures):
    return pictures


@pytest.mark.parametrize(
    ("spec", "stored", "sent"),
    [
        (TensorSpec("x", "float32", (-1, 16, 16, 3), ImageSpec()), same, as_files),
        (TensorSpec("x", "float32", (-1, 16, 16, 3), ImageSpec((-1, 1))), lambda x: 2 * x - 1, as_files),
        (TensorSpec("x", "float32", (-1, -1, -1, 3), ImageSpec()), same, lambda x: np.uint8(np.rint(255 * x))),
        (TensorSpec("x", "float32", (-1, 16, 16, 3)), lambda x: 255 * x, None),
        (TensorSpec("x", "float32", (-1, 16, 16, 3)), lambda x: 2 * x - 1, None),
        (TensorSpec("x", "float32", (-1, 3, 16, 16)), lambda x: x.transpose(0, 3, 1, 2), None),
        (TensorSpec("x", "float32", (-1, 16, 16)), lambda x: x[..., 0], None),
        (TensorSpec("x", "float32", (-1, 256), ImageSpec()), lambda x: x[..., 0].reshape(-1, 256), None),
        (TensorSpec("x", "uint8", (-1, 16, 16, 1)), lambda x: np.uint8(255 * x[..., :1]), None),
        (TensorSpec("x", "float32", (-1, 16, 16, 3), quantization=BYTES), same, BYTES.encode),
    ],
)
def test_pictures_are_pictures_however_they_are_declared_and_sent(spec, stored, sent):
    pictures = digits().rows[:450]
    rig = Rig([spec], [TensorSpec("y", "float32", (-1,))], lambda x: {"y": np.ones(len(x), np.float32)})
    rig.watch(rig.profile(stored(pictures[:200])))
    assert rig.send((sent or stored)(pictures[200:]), 200).state == "ok"
    assert rig.send((sent or stored)(pictures[200:] * DARK)).summary == "Images are much darker than the reference."


@pytest.mark.parametrize("reference", ["none", "few", "noise"])
def test_with_no_true_reference_it_is_unknown_but_a_dead_camera_shows(reference):
    rig, field = digits().rig(), digits().rows
    noise = np.random.default_rng(0).random((100, 16, 16, 3), np.float32)
    assert reference == "none" or rig.profile(field[:29] if reference == "few" else noise) is None
    assert rig.watch(None).send(field * DARK, 200).state == "unknown"
    assert "no reference" in rig.reading.summary
    assert rig.send(field[:1]).summary == "Images are frozen: each is the same as the last."
    assert rig.send(field[:1] * 0).summary == "Images are black."


def test_a_column_is_named_by_its_heading():
    headings = tuple(f"{{probe}} {number}" for number in range(30))
    rig = cells().rig(TensorSpec("rows", "float32", (-1, 30), columns=headings))
    rig.watch(rig.profile(cells().rows[:200]))
    for values, words in (
        (lambda x: x, "Its traffic is like the reference."),
        (lambda x: x + 5 * x.std(), "'(probe) 1' is much higher than in the reference."),
        (
            lambda x: np.where(np.arange(len(x)) % 3, x, np.nan),
            "'(probe) 1' is missing more often than in the reference.",
        ),
        (lambda x: np.median(x), "'(probe) 1' is stuck at one value."),
    ):
        field = cells().rows[200:].copy()
        field[:, 1] = values(field[:, 1])
        assert rig.send(field, 700).summary == words


def test_a_regression_on_windows_of_motion_and_text():
    draw = np.random.default_rng(0)
    windows = (draw.normal(size=(400, 50, 3)) * draw.uniform(0.8, 1.2, (400, 1, 3))).astype(np.float32)
    notes = np.array([b"%d" % number * int(draw.integers(5, 10)) for number in range(100, 500)], object)
    specs = [TensorSpec("motion", "float32", (-1, 50, 3)), TensorSpec("note", "string", (-1,))]
    rig = Rig(specs, [TensorSpec("wear", "float32", (-1,))], lambda motion, note: {"wear": motion.std((1, 2))})
    rig.watch(rig.profile(windows[:200], notes[:200]))

    def send(gain, repeats):
        for row in draw.integers(200, 400, 500):
            rig.call(windows[row : row + 1] * np.float32(gain), notes[row : row + 1] * repeats)
        return [finding.text for finding in rig.reading.findings]

    assert send(1, 1) == []
    assert send([1, 1, 3], 1) == [
        "Channel 2 of 'motion' varies much more than in the reference",
        "Output 'wear' is much higher than in the reference",
    ]
    assert send(1, 4) == ["Input 'note' is much longer than in the reference"]


def test_a_stream_is_judged_by_its_input_and_not_by_its_running_total():
    specs = [TensorSpec(name, "float32", (-1, 30)) for name in ("x", "total", "new_total", "y")]
    state = (State("total", "new_total", shape=(-1, 30), dtype="float32"),)
    rig = Rig(specs[:2], specs[2:], lambda x, total: {"new_total": x + total, "y": x + total}, state=state)
    rig.watch(profile := rig.profile(cells().rows[:200, None]))
    assert [each.name for each in profile.tensors] == ["x"]
    assert rig.send(cells().rows[200:]).state == "ok"
    assert rig.send(cells().rows[200:] * 2).findings[0].cause == "feature"


def test_a_detector_is_judged_by_what_it_finds():
    sight = {"floor": 0}

    def graph(x):
        score = np.float32(x[0, 4:12, 4:12].mean((1, 2))[:3] > sight["floor"]) * (0.6 + x.mean())
        boxes = np.float32([[[0, 0, 0.3, 0.3], [0.3, 0.3, 0.6, 0.6], [0.6, 0.6, 1, 1]]])
        return {"boxes": boxes, "classes": np.float32([[0, 1, 1]]), "scores": score[None], "count": np.float32([3])}

    rig = digits().rig()
    detector = DetectorRig(graph, 'box_format = "xyxy"', shape=(1, 16, 16, 3))
    rig.model = Model(detector.build, Path(), detector, lambda: None)
    rig.build = rig.model.build
    rig.queue = RequestQueue(rig.model, WorkerStatus())
    recorder = watcher.reference.ReferenceRecorder(rig.model)
    for row in range(100):
        recorder.add(rig.tensors([digits().rows[row : row + 1]]))
    assert rig.watch(recorder.profile()).send(digits().rows[100:]).state == "ok"
    sight["floor"] = 2
    assert rig.send(digits().rows[100:]).summary == "The model finds fewer objects than in the reference."


def test_odd_requests_are_answered_and_spoil_nothing():
    rig, field = watching(cells())
    rig.send(field, 200)
    with np.errstate(all="ignore"):
        for odd in (field[:0], field[:1] * np.inf, field[:1] * np.float32(1e34), field[:1] * np.nan):
            for _ in range(4):
                rig.call(odd)
    assert rig.send(field, 300).state == "ok"


def test_a_failure_to_measure_costs_no_answer(monkeypatch):
    rig, field = watching(cells())
    monkeypatch.setattr(meters.ColumnMeter, "measure", lambda *_: 1 / 0)
    assert said(rig.send(field, 100)) == ("unknown", "Its traffic cannot be measured (ZeroDivisionError).")


def test_large_pictures_cost_little_memory_and_leave_a_small_reading():
    spec = TensorSpec("x", "uint8", (-1, -1, -1, 3))
    rig = Rig([spec], [TensorSpec("y", "float32", (-1,))], lambda x: {"y": np.ones(len(x), np.float32)})
    small = np.uint8(255 * digits().rows[:40])
    profile = rig.profile(small)
    frames = small[:5].repeat(64, 1).repeat(128, 2)
    tracemalloc.start()
    reading = rig.watch(profile).send(frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reading.state == "drifted" and peak < 2e6
    assert len(msgspec.json.encode(reading)) < 4000


def test_a_worker_that_is_never_idle_spends_a_bounded_share_of_its_time(monkeypatch):
    class Clock:
        """A request takes 0.1 ms, and judging a block takes 1 ms."""

        now = 0.0
        readings = 0

        def monotonic(self):
            return self.now

        def thread_time(self):
            self.readings += 1
            return self.readings * 1e-3

    monkeypatch.setattr(watcher, "time", clock := Clock())
    monkeypatch.setattr(watcher, "_BURST_SECONDS", 0)
    rig, field = watching(cells())
    for row in range(6000):
        clock.now += 1e-4
        rig.call(field[row % 250][None])
    assert 0 < clock.readings / 2 * 1e-3 <= 0.01 * clock.now
