"""A worker's queue and drift watcher in this process, on numpy models of real data, and streams of traffic for them."""

import functools
import random
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
from onnx.helper import make_node

from agent.ipc.worker_status import WorkerStatus
from agent.worker.drift import watcher
from agent.worker.drift.detector import BLOCK, DriftDetector
from agent.worker.drift.reference import ReferenceRecorder, meters_for
from agent.worker.model import Model, ModelAnswer
from agent.worker.queue import QueueJob, RequestQueue
from model_contracts.build import FORMAT, Build, Case, Findings
from model_contracts.config import Acceptance
from model_contracts.drift import Profile
from model_contracts.release import Samples
from model_contracts.state import as_called
from model_contracts.tensors import DEFAULT_SIGNATURE, ImageSpec, Signature, Tensor, TensorSpec
from tests.support.ready_files import value, write_onnx

DATA = Path(__file__).parents[1] / "data"


class Rig:
    """`function` takes the inputs by name, and gives the outputs by name."""

    def __init__(self, inputs, outputs, function, labels=None, state=()):
        self._function = function
        signature = Signature(DEFAULT_SIGNATURE, tuple(inputs), tuple(outputs), state=state)
        findings = {DEFAULT_SIGNATURE: Findings(rows_independent=not state)}
        cases = (Case("the samples", Samples(DEFAULT_SIGNATURE, ())),)
        self.build = Build(FORMAT, (signature,), findings, (), cases, Acceptance(), labels or {})
        called = msgspec.structs.replace(self.build, signatures=(as_called(signature),), graph=self.build)
        self.model = Model(called, Path(), self, lambda: None)
        self.queue = RequestQueue(self.model, WorkerStatus())
        self.reading = None
        self.saved = b""

    def run(self, signature, inputs):
        return self._function(**inputs)

    def profile(self, *arrays):
        """As a device reads it from a release."""
        recorder = ReferenceRecorder(self.model)
        recorder.add(self.tensors(arrays))
        return msgspec.json.decode(msgspec.json.encode(recorder.profile()), type=Profile | None)

    def watch(self, profile, saved=b""):
        self.queue.watcher = watcher.DriftWatcher(self.model, profile, saved, self._take)
        return self

    def call(self, *arrays):
        outcomes = []

        def done(_, outcome):
            self.answered_at = time.thread_time()
            outcomes.append(outcome)

        task = self.model.prepare(DEFAULT_SIGNATURE, self.tensors(arrays))
        self.queue.add(QueueJob(1, task, done))
        while self.queue.turn():
            pass
        assert isinstance(outcomes[0], ModelAnswer), outcomes
        return outcomes[0].outputs

    def send(self, rows, count=500, seed=0):
        """So many requests of one row each, drawn at random. Returns the reading after them."""
        for row in np.random.default_rng(seed).integers(len(rows), size=count):
            self.call(rows[row : row + 1])
        return self.reading

    def _take(self, reading, saved):
        self.reading = msgspec.json.decode(msgspec.json.encode(reading), type=type(reading))
        self.saved = saved

    def tensors(self, arrays):
        specs = self.build.signatures[0].inputs
        return {spec.name: Tensor.from_array(array) for spec, array in zip(specs, arrays, strict=False)}


@dataclass(frozen=True)
class Subject:
    """A trained classifier, and real rows that it was not trained on."""

    spec: TensorSpec
    rows: np.ndarray
    truth: np.ndarray
    classify: object
    # By name: functions of the rows, a strength from 0 to 1, and a random generator.
    shifts: dict

    def rig(self, spec=None, prepare=lambda rows: rows):
        spec = spec or self.spec
        count = self.truth.max() + 1
        outputs = [TensorSpec("scores", "float32", (-1, int(count)))]
        return Rig([spec], outputs, lambda **inputs: {"scores": self.classify(prepare(inputs[spec.name]))})

    def accuracy(self, rows):
        return np.mean(self.classify(rows).argmax(1) == self.truth)

    def shifted(self, name, points=15):
        """The rows under the weakest such shift that costs so many points of accuracy, or None if none does."""
        for strength in np.linspace(0.025, 1, 40):
            rows = self.shifts[name](self.rows, strength, np.random.default_rng(0)).astype(np.float32)
            if self.accuracy(rows) <= self.accuracy(self.rows) - points / 100:
                return rows
        return None


def _train(rows, truth, hidden=32):
    """A network with one hidden layer, by gradient descent."""
    draw = np.random.default_rng(0)
    wanted = np.eye(truth.max() + 1)[truth]
    first = draw.normal(0, rows.shape[1] ** -0.5, (rows.shape[1], hidden))
    second = draw.normal(0, hidden**-0.5, (hidden, wanted.shape[1]))
    bias = np.zeros(hidden)

    def forward(x):
        inner = np.maximum(x @ first + bias, 0)
        logits = inner @ second
        scores = np.exp(logits - logits.max(1, keepdims=True))
        return inner, scores / scores.sum(1, keepdims=True)

    for _ in range(200):
        inner, scores = forward(rows)
        error = 0.5 * (scores - wanted) / len(rows)
        back = error @ second.T * (inner > 0)
        second -= inner.T @ error
        first -= rows.T @ back
        bias -= back.sum(0)
    return lambda x: forward(np.nan_to_num(x))[1].astype(np.float32)


def _blurred(pictures, strength, _):
    for _ in range(round(40 * strength)):
        pictures = sum(np.roll(pictures, step, axis) for step in (-1, 1) for axis in (1, 2)) / 4
    return pictures


def _turned(pictures, strength, _):
    angle = strength * np.pi / 2
    y, x = np.mgrid[:16, :16] - 7.5
    along = (y * np.cos(angle) - x * np.sin(angle), y * np.sin(angle) + x * np.cos(angle))
    return pictures[:, *((each + 7.5).round().clip(0, 15).astype(int) for each in along)]


PICTURE_SHIFTS = {
    "darker": lambda x, strength, _: x * (1 - strength),
    "glare": lambda x, strength, _: (x + strength).clip(0, 1),
    "fog": lambda x, strength, _: x * (1 - strength) + 0.5 * strength,
    "inverted": lambda x, *_: 1 - x,
    "blurred": _blurred,
    "noisy": lambda x, strength, draw: (x + draw.normal(0, strength, x.shape)).clip(0, 1),
    "moved": lambda x, strength, _: np.roll(x, round(8 * strength), 2),
    "turned": _turned,
    "mirrored": lambda x, *_: x[:, :, ::-1],
    "covered": lambda x, strength, _: x * (np.arange(16) >= 16 * strength)[:, None, None],
    "colour lost": lambda x, strength, _: x * [1, 1 - strength, 1 - strength],
}


@functools.cache
def digits():
    """As pictures of 16 by 16. A third are trained on."""
    with np.load(DATA / "digits.npz") as data:
        order = np.random.default_rng(0).permutation(len(data["truth"]))
        truth = data["truth"][order].astype(int)
        pictures = np.kron(data["images"][order, :, :, None] / 16, np.ones((1, 2, 2, 3))).astype(np.float32)

    def pooled(x):
        return x.reshape(len(x), 8, 2, 8, 6).mean((2, 4)).reshape(len(x), 64) - 0.3

    network = _train(pooled(pictures[:600]), truth[:600])
    spec = TensorSpec("images", "float32", (-1, 16, 16, 3), ImageSpec())
    return Subject(spec, pictures[600:], truth[600:], lambda x: network(pooled(x)), PICTURE_SHIFTS)


def _changed(rows, columns, values):
    rows = rows.copy()
    rows[:, columns] = values
    return rows


def _first(strength):
    """So great a share of the columns, in a fixed order that mixes their kinds."""
    return (np.arange(30) * 7 % 30)[: max(round(30 * strength), 1)]


ROW_SHIFTS = {
    "one offset": lambda x, strength, _: _changed(x, 21, x[:, 21] + 20 * strength * x[:, 21].std()),
    "all offset": lambda x, strength, _: x + 2 * strength * x.std(0),
    "gain up": lambda x, strength, _: x * (1 + strength),
    "gain down": lambda x, strength, _: x * (1 - strength),
    "other units": lambda x, *_: _changed(x, 20, x[:, 20] * 10),
    "noisy": lambda x, strength, draw: x + draw.normal(0, 5 * strength, x.shape) * x.std(0),
    "zeroed": lambda x, strength, _: _changed(x, _first(strength), 0),
    "stuck": lambda x, strength, _: _changed(x, _first(strength), x[0, _first(strength)]),
    "missing": lambda x, strength, _: _changed(x, _first(strength), np.nan),
    "swapped": lambda x, *_: _changed(x, [20, 22], x[:, [22, 20]]),
}


@functools.cache
def cells():
    """Rows of 30 real measurements, many with long tails, in place of sensors' readings. 119 are trained on."""
    with np.load(DATA / "cells.npz") as data:
        order = np.random.default_rng(0).permutation(len(data["truth"]))
        rows, truth = data["rows"][order], data["truth"][order].astype(int)
    mean, deviation = rows[:119].mean(0), rows[:119].std(0)
    network = _train((rows[:119] - mean) / deviation, truth[:119])
    spec = TensorSpec("rows", "float32", (-1, 30))
    return Subject(spec, rows[119:], truth[119:], lambda x: network((x - mean) / deviation), ROW_SHIFTS)


class Simulation:
    """One release, whose reference is some of a subject's rows. Its devices get only the others.

    Each row is measured once by the product's meters, and a stream is then an order in which to give those measures to
    the product's detector.
    """

    def __init__(self, subject, reference_rows, seed):
        self.draw = np.random.default_rng(seed)
        self._subject = subject
        order = self.draw.permutation(len(subject.rows))
        self._field = order[reference_rows:]
        rig = subject.rig()
        self._profile = rig.profile(subject.rows[order[:reference_rows]])
        self._meters = meters_for(rig.model, self._profile.tensors)
        self.healthy = self.measured(subject.rows)

    def measured(self, rows):
        rows = rows[self._field]
        tensors = {self._subject.spec.name: rows, "scores": self._subject.classify(rows)}
        sketches = [np.array([m.sketch(tensors, row) for row in range(len(rows))], m.dtype) for m in self._meters]
        with np.errstate(all="ignore"):
            return np.concatenate([m.measure(each) for m, each in zip(self._meters, sketches, strict=True)], 1)

    def detector(self):
        return DriftDetector([each for m in self._meters for each in m.measures()], self._profile.distributions)

    def stream(self, traffic, requests):
        """The row of each request."""
        draw, count = self.draw, len(self._field)
        rows = draw.integers(count, size=requests)
        if traffic == "independent":
            return rows
        kind, mean_run = traffic
        run = np.cumsum(draw.random(requests) < 1 / mean_run)
        if kind == "scenes":
            return rows[run]
        if kind == "batches":
            truth = self._subject.truth[self._field]
            classes = truth[draw.integers(count, size=requests)][run]
            sizes = np.bincount(truth)
            places = (np.cumsum(sizes) - sizes)[classes] + draw.integers(sizes[classes])
            return np.argsort(truth, kind="stable")[places]
        # A cycle: traffic sweeps to and fro through the rows in the order of their mean, as light does through a day.
        level = self._subject.rows[self._field].reshape(count, -1).mean(1)
        phase = np.abs((np.arange(requests) / mean_run + draw.random()) % 1 * 2 - 1)
        places = count * (0.8 * phase + 0.2 * draw.random(requests))
        return np.argsort(level)[places.astype(int)]

    def sampled(self, requests, detector):
        """The requests that the watcher would measure, a block at a time."""
        block = [-1]
        while True:
            block = (
                block[-1] + self.draw.geometric(1 if detector.wants_every_request else watcher.SHARE, BLOCK).cumsum()
            )
            if block[-1] >= requests:
                return
            yield block

    def false_alarms(self, traffic, requests):
        """The first cause of each."""
        rows, detector, found = self.stream(traffic, requests), self.detector(), []
        with np.errstate(all="ignore"):
            for block in self.sampled(requests, detector):
                had_alarm = detector.has_alarm
                if detector.add(self.healthy[rows[block]]) and not had_alarm:
                    found.append(watcher.describe(detector, self._profile).findings[0].measure)
        return found

    def delay(self, shifted, traffic="independent", healthy_requests=1000, most=5000):
        """The requests from the start of a shift to its alarm, and the alarm's cause. `shifted` has been measured."""
        rows, detector = self.stream(traffic, healthy_requests + most), self.detector()
        with np.errstate(all="ignore"):
            for block in self.sampled(len(rows), detector):
                is_shifted = (block >= healthy_requests)[:, None]
                detector.add(np.where(is_shifted, shifted[rows[block]], self.healthy[rows[block]]))
                if detector.has_alarm and is_shifted.any():
                    cause = watcher.describe(detector, self._profile).findings[0].cause
                    return block[-1] + 1 - healthy_requests, cause
        return np.inf, "nothing"


@functools.cache
def readings():
    """What devices with one release of the digits say, by what they are sent."""
    subject = digits()
    profile = subject.rig().profile(subject.rows[:200])
    field = subject.rows[200:]
    traffic = {"ok": field, "darker": field * np.float32(0.3), "inverted": 1 - field, "frozen": field[:1]}
    with mock.patch("agent.worker.queue.random", random.Random(0).random):
        return {name: subject.rig().watch(profile).send(rows, 600) for name, rows in traffic.items()}


def write_digits_model(folder, samples=200, gain=1):
    """A linear classifier of the digits as an .onnx file, for pictures that are `gain` times as bright."""
    subject = digits()
    rows = subject.rows * np.float32(gain)
    flat = rows.reshape(len(rows), -1)
    weights = np.linalg.solve(flat.T @ flat + np.eye(768), flat.T @ np.eye(10)[subject.truth]).astype(np.float32)
    nodes = [
        make_node("Flatten", ["images"], ["flat"]),
        make_node("MatMul", ["flat", "weights"], ["logits"]),
        make_node("Softmax", ["logits"], ["scores"]),
    ]
    ends = [value("images", ["n", 16, 16, 3])], [value("scores", ["n", 10])]
    write_onnx(folder / "net.onnx", nodes, *ends, {"weights": 8 * weights})
    np.savez(folder / "samples.npz", images=rows[:samples])
    (folder / "model.toml").write_text(
        'name = "digits"\ninputs.images.image = true\nacceptance.samples = "samples.npz"'
    )
    return folder
