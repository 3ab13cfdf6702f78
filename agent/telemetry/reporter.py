"""Sends a device's reports and captures to the reports location. Serving and updating never wait for it.

A report is made from the daemon's status. It is sent at each heartbeat, and early when something changes that a
rollout must hear of. A failure to send is retried with back-off, and shows as a warning in `status`.
"""

import asyncio
import functools
import logging
import math
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from agent.errors import FieldmodelError
from agent.host import files
from agent.host.threads import in_thread
from agent.ipc.frames import Tensors
from agent.serving.observers import ObservedRequest
from agent.serving.version import ServedVersion
from agent.settings.run import Settings
from agent.store.backend import StoreWriter
from agent.store.urls import redact, shown
from agent.telemetry import reports
from agent.telemetry.identity import DeviceKey, own_key
from agent.telemetry.reports import ModelReport, RejectionReport, Report, ShadowReport, UpdateReport, UsageReport, clip
from model_contracts.drift import DriftReading
from model_contracts.notes import ReleaseNotes

log = logging.getLogger(__name__)

# How often the status is looked at for a change, and the least time between two reports. A shorter poll shortens both.
_LOOK_SECONDS = 5
_GAP_SECONDS = 15
_MAX_DOUBLINGS = 6
_JITTER = 0.2
# The newest so many are reported for each model.
_REJECTIONS = 3
_EXACT_ROWS = 1000


class Reporter:
    def __init__(self, settings: Settings, status: Callable[[], dict[str, Any]]) -> None:
        self._settings = settings
        self._status = status
        self._store: StoreWriter | None = None
        self._served: dict[str, ServedVersion] = {}
        self._earlier: dict[str, UsageReport] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._problems: dict[str, str] = {}
        self._last_sent: str | None = None
        self._key: DeviceKey | None = None
        self._capture = None
        if settings.capture:
            from agent.telemetry.capture import Capture

            self._capture = Capture(settings)

    def start(self) -> None:
        self._tasks.append(asyncio.create_task(self._send_reports()))
        if self._capture:
            self._tasks.append(asyncio.create_task(self._send_captures()))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def went_live(self, served: ServedVersion) -> None:
        old = self._served.get(served.name)
        if old and old.version != served.version:
            self._earlier[served.name] = usage_of(old)
        self._served[served.name] = served
        if self._capture:
            self._capture.watch(served)

    def disagreed(
        self, served: ServedVersion, version: int, seen: ObservedRequest, outputs: Tensors, rows: list[int]
    ) -> None:
        if self._capture:
            self._capture.disagreed(served, version, seen, outputs, rows)

    def describe(self) -> dict[str, Any]:
        return {
            "location": shown(self._settings.reports or ""),
            "key": self._key.fingerprint if self._key else None,
            "last_sent": self._last_sent,
            "error": self._problems.get("Reports"),
            "captured": self._capture.spool.captured if self._capture else None,
            "capture_paused": bool(self._capture and not self._capture.spool.has_allowance),
        }

    def warnings(self) -> list[str]:
        found = [f"{what} cannot be sent. {problem}" for what, problem in self._problems.items()]
        if self._capture and self._capture.problem:
            found.append(self._capture.problem)
        store = self._settings.store
        if store and _as_prefix(self._settings.reports or "").startswith(_as_prefix(store)):
            found.append("Reports go inside the store, so this device may be able to change releases. Move them.")
        return found

    async def _send_reports(self) -> None:
        sent_key = None
        due = 0.0
        failures = 0
        await self._load_key()
        # Spread out, since a fleet that lost power together starts together.
        await asyncio.sleep(random.uniform(0, self._gap))
        while True:
            report = self._with_feedback(make_report(self._settings, self._status(), self._usage))
            key = change_key(report)
            if key == sent_key and time.monotonic() < due:
                await asyncio.sleep(min(self._gap, _LOOK_SECONDS))
                continue
            await self._load_key()
            data = reports.encode_report(report)
            if await self._put("Reports", reports.path_of(report.device), self._key.sign(data) if self._key else data):
                sent_key = key
                due = time.monotonic() + report.heartbeat * random.uniform(1 - _JITTER, 1)
                failures = 0
                self._last_sent = datetime.now(UTC).isoformat(timespec="milliseconds")
            else:
                failures += 1
            await self._pause(failures)

    async def _load_key(self) -> None:
        """On a full disk there may be none. Reports then go unsigned: they move no rollout, but say what is wrong."""
        if self._key is None:
            with suppress(OSError, FieldmodelError):
                self._key = await in_thread(own_key, self._settings.state)

    async def _send_captures(self) -> None:
        assert self._capture is not None
        spool = self._capture.spool
        failures = 0
        while True:
            file, size = await self._capture.next_file()
            # The wait comes first, so that neither restarts nor failures can take the average over the cap.
            rate = self._settings.rate_limit
            await asyncio.sleep(size / rate if rate else 0)
            if await self._put("Captures", spool.remote_path(file, self._settings.device_id), file):
                with suppress(OSError):
                    await in_thread(files.delete, file)
                    failures = 0
                    continue
            failures += 1
            await self._pause(failures)

    @property
    def _gap(self) -> float:
        return min(self._settings.poll_seconds, self._settings.heartbeat / 2, _GAP_SECONDS)

    async def _pause(self, failures: int) -> None:
        await asyncio.sleep(self._gap * 2 ** min(failures, _MAX_DOUBLINGS) * random.uniform(1 - _JITTER, 1))

    def _usage(self, name: str) -> tuple[UsageReport, ...]:
        usage = []
        if name in self._served:
            usage.append(usage_of(self._served[name]))
        if name in self._earlier:
            usage.append(self._earlier[name])
        return tuple(usage)

    def _with_feedback(self, report: Report) -> Report:
        models = dict(report.models)
        for name, served in self._served.items():
            if name in models and served.ledger:
                models[name] = replace(models[name], feedback=tuple(served.ledger.scores()))
        return replace(report, models=models)

    async def _put(self, what: str, path: str, source: bytes | Path) -> bool:
        def put() -> None:
            settings = self._settings
            store = self._store or reports.open_location(
                settings.reports or "", settings.access, settings.reports_credentials
            )
            self._store = store
            store.put(path, source)

        try:
            await in_thread(put)
        except Exception as error:
            problem = str(error) if isinstance(error, FieldmodelError) else f"The daemon failed: {redact(repr(error))}."
            if what not in self._problems:
                log.warning("%s cannot be sent, and will be tried again. %s", what, problem)
            # Opened again next time, since the credentials may be renewed in their file.
            self._store = None
            self._problems[what] = problem
            return False
        if self._problems.pop(what, None):
            log.info("%s are being sent again", what)
        return True


def _as_prefix(location: str) -> str:
    # On Windows, case and the kind of slash make no difference.
    return os.path.normcase(shown(location).rstrip("/" + os.sep) + "/")


def make_report(settings: Settings, status: dict[str, Any], usage: Callable[[str], tuple[UsageReport, ...]]) -> Report:
    store = status["store"]
    problem = store["error"] or store["channel_error"]
    polled = _unix_time(store["last_good_poll"])
    return Report(
        reports.FORMAT,
        settings.device_id.encode(errors="replace").decode(),
        settings.channel,
        round(time.time()),
        settings.heartbeat,
        _agent_version(),
        problem and clip(problem),
        settings.follow,
        {name: _model_report(model, usage(name)) for name, model in status["models"].items()},
        _unix_time(store["signed"]),
        polled and round(max(time.time() - polled, 0)),
    )


def _unix_time(text: str | None) -> int | None:
    return int(datetime.fromisoformat(text).timestamp()) if text else None


def _model_report(model: dict[str, Any], usage: tuple[UsageReport, ...]) -> ModelReport:
    update = model["update"]
    shadow = model["shadow"]
    rejected = model["rejected"]
    # However long ago that was, a rollout has to hear that its release was rejected.
    reported = [r for r in rejected if r["version"] == model["offered"] or r in rejected[-_REJECTIONS:]]
    return ModelReport(
        **{key: model[key] for key in ("state", "version", "release", "engine", "offered", "pinned")},
        update=update
        and UpdateReport(update["version"], clip(update["step"]), update["problem"] and clip(update["problem"])),
        rejected=tuple(RejectionReport(r["version"], r["release"], clip(r["reason"])) for r in reported),
        shadow=shadow and msgspec.convert(shadow, ShadowReport),
        usage=usage,
        notes=clip(msgspec.convert(model, ReleaseNotes).line()) or None,
        doubt=model["doubt"] and clip(model["doubt"]),
        drift=msgspec.convert(model["drift"] | {"since": _unix_time(model["drift"]["since"])}, DriftReading),
    )


def usage_of(served: ServedVersion) -> UsageReport:
    counts = served.counts()
    requests = counts.codes.total()
    return UsageReport(
        served.version,
        requests,
        errors=requests - counts.codes["ok"],
        failures=counts.failures,
        p50_ms=_milliseconds(counts.quantile(0.5)),
        p99_ms=_milliseconds(counts.quantile(0.99)),
    )


def _milliseconds(seconds: float | None) -> float | None:
    return seconds and float(f"{1000 * seconds:.3g}")


def change_key(report: Report) -> object:
    """A report is sent early when this changes. Counts matter only as they grow tenfold, or failures double."""

    def of_model(model: ModelReport) -> object:
        update = model.update
        shadow = model.shadow
        drift = model.drift
        return (
            replace(model, update=None, shadow=None, usage=(), feedback=(), drift=None),
            drift and (drift.state, [(each.cause, each.direction, "much" in each.text) for each in drift.findings[:1]]),
            update and (update.version, update.problem is None),
            shadow and (shadow.version, shadow.outcome, shadow.waiting is None),
            [(each.version, _coarsely(each.total.rows)) for each in model.feedback],
            [(_digits(usage.requests), usage.failures.bit_length()) for usage in model.usage[:1]],
        )

    models = {name: of_model(model) for name, model in report.models.items()}
    return report.device, report.channel, report.follow, report.problem is None, models


def _coarsely(rows: int) -> int:
    """Each of the first rows of feedback is news, and after those only a tenth more is."""
    return rows if rows < _EXACT_ROWS else _EXACT_ROWS + int(math.log(rows, 1.1))


def _digits(count: int) -> int:
    return len(str(count)) if count else 0


@functools.cache
def _agent_version() -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("fieldmodel")
    return ""
