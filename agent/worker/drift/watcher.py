"""Samples a worker's requests for the drift detector, and words what that finds.

Watching must not be felt by callers, and must never cost an answer:

- As a rule, fewer than half of the requests are sampled, and only a sketch is taken of each. The arithmetic is done on
  a block of sketches at once, after the answer has left.
- Over any long stretch it takes at most `_DUTY` of the time. A worker that is never idle samples less.
- If measuring fails, watching stops and says why. Serving goes on.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import sample
from typing import TYPE_CHECKING, cast

import msgspec
import numpy as np

from agent.worker.drift import detector, reference
from agent.worker.drift.detector import BLOCK, Alarm, DriftDetector
from agent.worker.drift.meters import Measure
from agent.worker.model import Model, ModelAnswer, Task
from model_contracts import drift
from model_contracts.drift import DriftChart, DriftFinding, DriftReading, Profile
from model_contracts.tensors import Buffer

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# Of requests, once the first window is full. A shift then fills a window, and a block to spare, within 500 requests.
SHARE = 0.375
# So that a window is of many requests, however large they are.
_ROWS_OF_A_REQUEST = 16
_DUTY = 0.01
# The time that may be spent in a burst, beyond that share.
_BURST_SECONDS = 1
# A reading that says nothing new is sent no more often than this.
_READING_SECONDS = 5
# Causes that explain the others come first. What the model answers follows from what it is given.
_RANKS = {"pattern": 2, "confidence": 3, "class mix": 3, "detections": 3, "output": 3}

_NO_REFERENCE = (
    "The release has no reference, so only a frozen or black input is noticed. "
    f"Publish it with at least {drift.MIN_REFERENCE_ROWS} real samples, or with --reference."
)

SendReading = Callable[[DriftReading, Buffer], None]


def read_profile(folder: Path) -> Profile | None:
    with suppress(OSError, msgspec.DecodeError):
        profile = msgspec.json.decode((folder / drift.PROFILE_FILE).read_bytes(), type=Profile)
        return profile if profile.format == drift.FORMAT else None
    return None


class DriftWatcher:
    def __init__(self, model: Model, profile: Profile | None, saved: Buffer, send: SendReading) -> None:
        """`saved` is what an earlier worker of this build last gave `send`, or is empty."""
        self._profile = profile
        self._send = send
        self._meters = reference.meters_for(model, profile.tensors if profile else reference.watched_inputs(model))
        self._graph_signature = model.build.signatures[0].name
        view = reference.detecting_view(model)
        self._detecting = view.name if view and profile else None
        if not profile:
            # Only a reference can tell whether one input of several, or a few numbers, should keep changing.
            self._meters = [m for m in self._meters if m.watched.kind == "picture" or len(self._meters) == 1]
        self._sketches = [np.zeros((BLOCK, meter.size), meter.dtype) for meter in self._meters]
        self._filled = 0
        # For how many more blocks each reading is sent.
        self._news = 0
        self._sent_at = 0.0
        self._resume_at = 0.0
        # Of requests to show to `sketch`.
        self.share = 0.0
        if not self._meters:
            send(DriftReading("unknown", _NO_REFERENCE), b"")
            return
        measures = [measure for meter in self._meters for measure in meter.measures()]
        self._detector = DriftDetector(measures, profile.distributions if profile else None)
        if len(saved) == self._detector.state.nbytes:
            self._detector.state[:] = np.frombuffer(saved)
        self._choose_share()
        self._report()

    def sketch(self, task: Task, answer: ModelAnswer) -> None:
        if task.graph_signature != self._graph_signature or self._detecting not in (None, task.signature):
            return
        if answer.graph_inputs is None or time.monotonic() < self._resume_at:
            return
        inputs = answer.graph_inputs
        # Detections are never packed.
        outputs = cast("Mapping[str, Array]", answer.outputs) if self._detecting else answer.graph_outputs
        try:
            rows = reference.rows_in(self._meters[0], inputs)
            taken = min(rows, _ROWS_OF_A_REQUEST, BLOCK - self._filled)
            # A row's place may mean something, such as which camera it is from, so none is favoured.
            for row in range(rows) if taken == rows else sample(range(rows), taken):
                self._sketch_row(inputs, outputs or {}, row)
        except (ArithmeticError, LookupError, ValueError, TypeError):
            # An odd request, such as one with an empty tensor, has nothing to measure.
            return

    def _sketch_row(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], row: int) -> None:
        for meter, sketches in zip(self._meters, self._sketches, strict=False):
            sketches[self._filled] = meter.sketch(outputs if meter.watched.is_output else inputs, row)
        self._filled += 1

    def digest(self) -> None:
        """Judge the sketches, if they make a block."""
        if self._filled < BLOCK:
            return
        self._filled = 0
        started = time.thread_time()
        try:
            was_starting = self._detector.is_starting
            with np.errstate(all="ignore"):
                values = [meter.measure(each) for meter, each in zip(self._meters, self._sketches, strict=True)]
                has_changed = self._detector.add(np.concatenate(values, 1))
            # An alarm can come before its cause has filled the window, so the next readings say more.
            self._news = detector.WINDOW if has_changed or was_starting else max(self._news - 1, 0)
            if self._news or time.monotonic() > self._sent_at + _READING_SECONDS:
                self._report()
            self._choose_share()
        except Exception as error:
            self.share = 0
            self._send(failed(error), b"")
        # Sketching took less than as long again.
        spent = 2 * (time.thread_time() - started)
        self._resume_at = max(self._resume_at, time.monotonic() - _BURST_SECONDS / _DUTY) + spent / _DUTY

    def _choose_share(self) -> None:
        self.share = 1 if self._detector.wants_every_request else SHARE

    def _report(self) -> None:
        self._sent_at = time.monotonic()
        self._send(describe(self._detector, self._profile), self._detector.state.tobytes())


def failed(error: Exception) -> DriftReading:
    # Not its message, which may repeat an input.
    return DriftReading("unknown", f"Its traffic cannot be measured ({type(error).__name__}).")


def describe(found: DriftDetector, profile: Profile | None) -> DriftReading:
    reading = partial(DriftReading, samples=found.rows, reference_samples=profile.rows if profile else 0)
    alarms = _explaining(found.alarms())
    if not alarms and not profile:
        return reading("unknown", _NO_REFERENCE)
    if found.is_starting:
        return reading("unknown", drift.TOO_FEW_REQUESTS)
    findings = tuple(map(_finding, alarms[: drift.MAX_FINDINGS]))
    summary = f"{findings[0].text}." if findings else "Its traffic is like the reference."
    charts = _charts(found, alarms, profile) if profile else ()
    return reading("drifted" if findings else "ok", summary, findings, charts)


def _explaining(alarms: list[Alarm]) -> list[Alarm]:
    """The likeliest cause first. A dead camera explains all the rest, which are then left out."""
    if faults := [alarm for alarm in alarms if alarm.kind == detector.FAULT]:
        return faults

    def rank(alarm: Alarm) -> tuple[int, bool, float]:
        is_broken = alarm.kind in (detector.MISSING, detector.STUCK)
        # A picture's measures stay in their order: a change of brightness upsets the others, and not the other way.
        size = alarm.size if alarm.measure.cause in ("feature", "level", "spread", "class mix", "output") else np.inf
        return 0 if is_broken else _RANKS.get(alarm.measure.cause, 1), not alarm.is_large, -size

    return sorted(alarms, key=rank)


def _finding(alarm: Alarm) -> DriftFinding:
    measure = alarm.measure
    name = measure.name[: drift.MAX_NAME]
    match alarm.kind:
        case detector.FAULT:
            return DriftFinding(measure.cause, name, "", str(measure.higher))
        case detector.MISSING:
            return DriftFinding("missing", name, "", f"{measure.subject} is missing more often than in the reference")
        case detector.STUCK:
            return DriftFinding("stuck", name, "", f"{measure.subject} is stuck at one value")
    direction, words = ("higher", measure.higher) if alarm.kind == detector.HIGHER else ("lower", measure.lower)
    return DriftFinding(measure.cause, name, direction, str(words).format(much="much " if alarm.is_large else ""))


def _charts(found: DriftDetector, alarms: list[Alarm], profile: Profile) -> tuple[DriftChart, ...]:
    """Of the worst that have drifted, of the model's answers, and then of the first measures that vary."""
    measures = found.measures
    places = {measure.name: place for place, measure in enumerate(measures)}
    answers = [each for each in measures if each.cause in ("confidence", "class mix", "output")]
    confidence = [each for each in answers if each.label is None][:1]
    classes = [each for each in answers if each.label is not None]
    wanted = [alarm.measure for alarm in alarms[:3]] + confidence + classes[:1]
    wanted += (measure for measure, known in zip(measures, profile.distributions, strict=True) if known.spread > 1e-6)
    charts: dict[str, DriftChart] = {}
    shares = found.field_shares
    for measure in wanted:
        tensor, _, _ = measure.name.partition(".class.")
        name = (f"{tensor}.classes" if measure.label is not None else measure.name)[: drift.MAX_NAME]
        if measure.cause in drift.DEVICE_FAULTS or name in charts:
            continue
        if measure.label is None:
            place = places[measure.name]
            bins = _bin_names(measure, profile.distributions[place].edges)
            chart = _merged(name, bins, found.reference_shares[place], shares[place])
        else:
            mix = [places[each.name] for each in classes if each.name.startswith(f"{tensor}.class.")]
            means = np.array([profile.distributions[place].mean for place in mix])
            labels = tuple(str(measures[place].label) for place in mix)
            chart = DriftChart(name, labels, _percentages(means), _percentages(found.field_means[mix]))
        charts[name] = chart
        if len(charts) == drift.MAX_CHARTS:
            break
    return tuple(charts.values())


def _bin_names(measure: Measure, edges: Sequence[float]) -> list[str]:
    """Each is named by its upper edge, but for the highest."""
    values = [measure.shown(edge) for edge in edges]
    # Enough to tell the ends apart, as for a pressure near 101,325.
    relative_range = (values[-2] - values[1]) / max(abs(values[1]), abs(values[-2]), 1e-300)
    digits = int(np.clip(2.5 - np.log10(max(relative_range, 1e-9)), 3, 8))
    shown = [f"{float(f'{value:.{digits}g}'):.8g}" for value in values]
    return [*(f"≤ {each}" for each in shown), f"> {shown[-1]}", "missing"]


def _merged(name: str, bins: Sequence[str], reference_shares: Array, field_shares: Array) -> DriftChart:
    """Bins that read the same are one."""
    names = list(dict.fromkeys(bins))
    places = [names.index(each) for each in bins]
    return DriftChart(
        name,
        tuple(names),
        _percentages(np.bincount(places, reference_shares)),
        _percentages(np.bincount(places, field_shares)),
    )


def _percentages(shares: Array) -> tuple[int, ...]:
    return tuple((100 * shares.clip(0, 1)).round().astype(int).tolist())
