"""Captures inputs that the live version is unsure of, or that a version in shadow answers differently.

It also captures those that `recent` picks, however sure the model was. `capture_truth` sends their truth after them.

Capturing must cost callers next to nothing. Sampling pauses after each request that is looked at, the queue is
bounded and drops what does not fit, and the packing runs in a child at idle priority.

A capture then waits in the `spool` until the reporter has sent it.
"""

import asyncio
import io
import logging
import sys
import time
import zipfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from agent.errors import FieldmodelError
from agent.feedback.truth import Truth
from agent.frontends.offload import Offload
from agent.host.sandbox import Sandbox
from agent.host.threads import in_thread
from agent.ipc.frames import Tensors, size_of
from agent.serving.observers import ObservedRequest
from agent.serving.version import ServedVersion
from agent.settings.run import Settings
from agent.shadow.plans import OutputRule, is_batched, rule_for
from agent.telemetry.capture_truth import Captured, TruthSender, request_name
from agent.telemetry.recent import RecentRequests
from agent.telemetry.spool import FOLDER, Spool
from model_contracts.build import Build
from model_contracts.predictions import spread
from model_contracts.shadow import ShadowConfig
from model_contracts.tensors import Signature, Tensor, TensorSpec

log = logging.getLogger(__name__)

FORMAT = 1
_MAX_QUEUED = 8
_MAX_QUEUED_BYTES = 32 << 20
_MAX_ROWS = 16
# Requests are looked at no more often than this, so that a busy device spends next to nothing on it.
_LOOK_SECONDS = 0.1
_BUDGET_CHECK_SECONDS = 60
# Hashes of so many captured inputs are remembered, so that none is sent twice.
_KEYS_KEPT = 20_000


class CaptureJob(msgspec.Struct):
    about: dict[str, Any]
    # "inputs", "outputs" and, after a disagreement, "shadow".
    tensors: dict[str, dict[str, Tensor]]
    batched: bool
    # The rows to keep; or else the rules and the confidence by which to find the unsure rows. With neither, any rows.
    rows: list[int] = []
    rules: list[OutputRule] = []
    below: float = 0


class CaptureFile(msgspec.Struct):
    # A hash of its inputs.
    key: bytes
    data: bytes
    # Of the request. One with no batch axis is its own row 0.
    rows: tuple[int, ...] = (0,)


class _CaptureObserver:
    def __init__(self, capture: "Capture", served: ServedVersion) -> None:
        self.share = 0.0
        self.served = served
        self._capture = capture

    def observe(self, seen: ObservedRequest) -> None:
        self._capture.examine(self.served, seen)


class Capture:
    def __init__(self, settings: Settings) -> None:
        self.spool = Spool(settings.state, settings.capture_limit)
        self.problem: str | None = None
        self._settings = settings
        self._offload = Offload(Sandbox((), str(settings.state / "scratch"), settings.confined, "idle", oom_score=1000))
        self._observers: dict[str, _CaptureObserver] = {}
        self._recent: dict[str, RecentRequests] = {}
        self._jobs: list[CaptureJob] = []
        self._keys: set[bytes] = set()
        self._arrived = asyncio.Event()
        self._spooled = asyncio.Event()
        self._paused = False
        self._truth = TruthSender(settings.state / FOLDER, self.spool.add_truth, self._spooled.set)
        self._tasks: list[asyncio.Task[None]] = []

    def watch(self, served: ServedVersion) -> None:
        self._observers[served.name] = _CaptureObserver(self, served)
        self._recent[served.name] = RecentRequests(served, self._settings.capture_share, self._arrived.set)
        if served.ledger:
            served.ledger.listeners.add(self._on_truth)
        self._tasks = self._tasks or [asyncio.create_task(self._run()), asyncio.create_task(self._truth.run())]
        self._update_sampling()

    def _on_truth(self, serial: int, truths: dict[int, Truth]) -> None:
        self._truth.on_truth(serial, truths)
        for recent in self._recent.values():
            recent.on_truth(serial, truths)

    def examine(self, served: ServedVersion, seen: ObservedRequest) -> None:
        if not self._paused:
            signature = next(each for each in served.build.signatures if each.name == seen.signature)
            rules = [rule_for(ShadowConfig(), served.build, signature, spec.name) for spec in signature.outputs]
            job = self._job(served, seen, "low confidence")
            job.rules = rules
            job.below = self._settings.capture_below
            self._paused = True
            self._add(job)

    def disagreed(
        self, served: ServedVersion, version: int, seen: ObservedRequest, outputs: Tensors, rows: list[int]
    ) -> None:
        job = self._job(served, seen, "disagreement")
        job.about["shadow_version"] = version
        job.tensors["shadow"] = dict(outputs)
        job.rows = rows
        job.batched = bool(rows)
        self._add(job)

    async def next_file(self) -> tuple[Path, int]:
        """The oldest that waits to be sent, and its size."""
        while True:
            self._spooled.clear()
            if waiting := await in_thread(self.spool.waiting):
                return waiting[0]
            await self._spooled.wait()

    def _job(self, served: ServedVersion, seen: ObservedRequest, reason: str) -> CaptureJob:
        signature = next(each for each in served.build.signatures if each.name == seen.signature)
        about: dict[str, Any] = {
            "format": FORMAT,
            "device": self._settings.device_id.encode(errors="replace").decode(),
            "model": served.name,
            "version": served.version,
            "signature": seen.signature,
            "reason": reason,
            "at": datetime.now(UTC).isoformat(timespec="seconds"),
            "request": request_name(seen.serial),
            "inputs": _as_the_graph_takes(served.build, signature),
            "scored": served.scored_outputs.scored.get(seen.signature),
        }
        batched = is_batched(served.build, signature)
        return CaptureJob(about, {"inputs": dict(seen.inputs), "outputs": dict(seen.outputs)}, batched)

    def _add(self, job: CaptureJob) -> None:
        held = sum(size_of(group) for each in self._jobs for group in each.tensors.values())
        if len(self._jobs) < _MAX_QUEUED and held < _MAX_QUEUED_BYTES and self.spool.has_allowance:
            self._jobs.append(job)
        self._arrived.set()
        self._update_sampling()

    def _update_sampling(self) -> None:
        """With a share of 0, no request is copied to us."""
        share = self._settings.capture_share if self.spool.has_allowance and not self._paused else 0
        for observer in self._observers.values():
            observer.share = share
            observer.served.subscribe(observer)

    async def _run(self) -> None:
        await in_thread(self.spool.load)
        while True:
            self._arrived.clear()
            started = time.monotonic()
            while self._jobs:
                await self._save(self._jobs.pop(0))
            if await self._save_due():
                self._arrived.set()
                continue
            if self._paused:
                await asyncio.sleep(max(_LOOK_SECONDS, min(4 * (time.monotonic() - started), 1)))
            self._paused = False
            self._update_sampling()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._arrived.wait(), _BUDGET_CHECK_SECONDS)

    async def _save_due(self) -> bool:
        """One of each model's, so that none keeps the others from the allowance. False if there was none."""
        saved = False
        for recent in list(self._recent.values()):
            if self.spool.has_allowance and (due := recent.take_due()):
                job = self._job(recent.served, due.request, due.reason)
                job.rows = [due.rows[at] for at in spread(len(due.rows), _MAX_ROWS)]
                await self._save(job)
                saved = True
        return saved

    async def _save(self, job: CaptureJob) -> None:
        try:
            packed = await self._offload.run(sys.maxsize, pack, job)
            if packed and packed.key not in self._keys:
                if await in_thread(self.spool.add, str(job.about["model"]), int(job.about["version"]), packed.data):
                    if len(self._keys) >= _KEYS_KEPT:
                        self._keys.clear()
                    self._keys.add(packed.key)
                    self._spooled.set()
                    self._expect_truth(job.about, packed.rows)
                self.problem = None
        except (FieldmodelError, OSError) as error:
            if self.problem is None:
                log.warning("An input could not be captured. %s", error)
            self.problem = f"An input could not be captured. {error}"

    def _expect_truth(self, about: dict[str, Any], rows: tuple[int, ...]) -> None:
        serial = int(about["request"], 16)
        ledger = self._observers[about["model"]].served.ledger
        known = ledger.recent_truth(serial) if ledger else None
        self._truth.add(Captured(serial, about["model"], about["version"], rows), known and dict(known))


def _as_the_graph_takes(build: Build, signature: Signature) -> dict[str, TensorSpec]:
    """By the names that callers use, so that an export can make samples without the model."""
    view = next((view for view in build.views if view.name == signature.name), None)
    if view and view.inputs:
        return {each.name: msgspec.structs.replace(each.decoded, name=each.to) for each in view.inputs}
    return {spec.name: spec for spec in signature.inputs}


def pack(job: CaptureJob) -> CaptureFile | None:
    """An .npz of the rows that are worth keeping, if any are. This runs in a child."""
    import numpy as np

    from agent.shadow import measures

    groups = {group: {name: t.to_array() for name, t in tensors.items()} for group, tensors in job.tensors.items()}
    count = measures.count_rows(groups["inputs"], groups["outputs"]) if job.batched else None
    about: dict[str, object] = dict(job.about)
    rows = job.rows[:_MAX_ROWS]
    if job.rules:
        unsure = measures.unsure_rows(job.rules, groups["outputs"], count, job.below)[:_MAX_ROWS]
        if not unsure:
            return None
        rows = [row for row, _ in unsure]
        about["confidence"] = [round(sureness, 4) for _, sureness in unsure]
    elif not rows and count is not None:
        rows = spread(count, _MAX_ROWS)
    about["rows"] = None if count is None else rows
    kept = {
        f"{group}/{name}": array[rows] if array.shape[:1] == (count,) else array
        for group, arrays in groups.items()
        for name, array in arrays.items()
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("about.json", msgspec.json.encode(about))
        for name, array in kept.items():
            members = {name: array}
            if array.dtype == object:
                # numpy keeps bytes of different lengths only by pickling, or by dropping their last zeros.
                members = {f"{name}/{at}": np.frombuffer(item, np.uint8) for at, item in enumerate(array.flat)}
            for member, values in members.items():
                with archive.open(member.replace("..", "__").replace("\\", "_") + ".npy", "w") as entry:
                    np.save(entry, values, allow_pickle=False)
    inputs = {name: array for name, array in kept.items() if name.startswith("inputs/")}
    return CaptureFile(
        str(job.about["reason"]).encode() + measures.key_of(inputs, None, 0),
        file.getvalue(),
        (0,) if count is None else tuple(rows),
    )
