"""The report that a device writes, and where. docs/formats.md describes it. Whoever reads one must distrust it."""

import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from agent.errors import FieldmodelError
from agent.feedback.tallies import VersionScore
from agent.settings.access import Access
from agent.store.backend import StoreWriter
from agent.store.locations import open_writer
from model_contracts.config import NAME
from model_contracts.drift import DriftReading

FORMAT = 1
FOLDER = "reports"
FILE = "status.json"
MAX_BYTES = 1 << 17
MAX_TEXT = 400
_ROOM_FOR_SIGNATURE = 200

Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class BadReport(FieldmodelError):
    """The report is listed as broken, and nothing in it is believed."""


class UsageReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """One version's traffic since it last went live."""

    version: Count
    requests: Count = 0
    # Requests that ended in any error, and those where the model was at fault.
    errors: Count = 0
    failures: Count = 0
    p50_ms: Amount | None = None
    p99_ms: Amount | None = None


class RejectionReport(msgspec.Struct, frozen=True):
    version: Count
    release: str
    reason: str


class UpdateReport(msgspec.Struct, frozen=True, omit_defaults=True):
    version: Count
    step: str
    problem: str | None = None


class PairedReport(msgspec.Struct, frozen=True):
    """How both versions did on the inputs of a trial whose truth is known."""

    rows: Count
    measure: Literal["accuracy", "error"]
    new: float
    old: float
    # Beyond chance.
    is_better: bool
    is_worse: bool


class ShadowReport(msgspec.Struct, frozen=True, omit_defaults=True):
    version: Count
    outcome: str
    requests: Count = 0
    errors: Count = 0
    # Of the output that agrees least.
    agreement: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    live_ms: Amount | None = None
    shadow_ms: Amount | None = None
    against: Count | None = None
    truth: PairedReport | None = None
    # Why it has no verdict after enough requests, and what would bring one.
    waiting: str | None = None


class ModelReport(msgspec.Struct, frozen=True, omit_defaults=True):
    state: str
    version: Count | None = None
    release: str | None = None
    engine: str | None = None
    offered: Count | None = None
    pinned: Count | None = None
    update: UpdateReport | None = None
    rejected: Annotated[tuple[RejectionReport, ...], msgspec.Meta(max_length=100)] = ()
    shadow: ShadowReport | None = None
    # The live version's, and that of the one before it.
    usage: Annotated[tuple[UsageReport, ...], msgspec.Meta(max_length=10)] = ()
    # Why the live version should be published again.
    doubt: str | None = None
    # The live release's, on one line.
    notes: str | None = None
    feedback: Annotated[tuple[VersionScore, ...], msgspec.Meta(max_length=10)] = ()
    drift: DriftReading | None = None


class Report(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    device: str
    channel: str
    # By the device's clock, which decides nothing.
    sent: Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]
    # Seconds until the next one is due.
    heartbeat: Amount
    agent: str = ""
    problem: str | None = None
    # The only models that it takes, if it does not take all.
    follow: tuple[str, ...] = ()
    models: dict[str, ModelReport] = {}
    # When the newest metadata that it has seen was signed, and how many seconds ago it last polled with success.
    store_signed: Annotated[float, msgspec.Meta(ge=0, le=1e11)] | None = None
    polled: Amount | None = None


class _FormatOnly(msgspec.Struct):
    format: int


def open_location(location: str, access: Access, credentials: Path | None) -> StoreWriter:
    """Open the reports location with the store's proxy and certificate authority, but never its credentials file."""
    return open_writer(location, dataclasses.replace(access, credentials=credentials, anonymous=False, rate_limit=None))


def folder_of(device_id: str) -> str:
    """An ordinary id is its own folder. Any other gets one that no ordinary id can have."""
    if NAME.fullmatch(device_id):
        return device_id
    digest = hashlib.sha256(device_id.encode(errors="replace")).hexdigest()
    return f"_{re.sub('[^A-Za-z0-9]+', '-', device_id)[:40]}-{digest[:32]}"


def path_of(device_id: str) -> str:
    return f"{FOLDER}/{folder_of(device_id)}/{FILE}"


def clip(text: str, length: int = MAX_TEXT) -> str:
    """Cut to `length`, and without the lone surrogates that cannot be encoded as UTF-8."""
    text = text if len(text) <= length else text[: length - 3] + "..."
    return text.encode(errors="replace").decode()


def encode_report(report: Report) -> bytes:
    """A report that would be too large to be read, with very many models, is cut down to what a rollout needs."""
    data = msgspec.json.encode(report)
    if len(data) <= MAX_BYTES - _ROOM_FOR_SIGNATURE:
        return data
    models = {
        name: replace(
            model,
            update=None,
            notes=None,
            rejected=tuple(replace(r, reason=clip(r.reason, 40)) for r in model.rejected if r.version == model.offered),
            usage=model.usage[:1],
            feedback=model.feedback[:2],
            doubt=model.doubt and clip(model.doubt, 40),
            drift=model.drift
            and DriftReading(model.drift.state, "", model.drift.findings[:1], since=model.drift.since),
        )
        for name, model in report.models.items()
    }
    return msgspec.json.encode(replace(report, models=models))


def decode_report(data: bytes, folder: str) -> Report:
    try:
        found = msgspec.json.decode(data, type=_FormatOnly).format
        if found != FORMAT:
            raise BadReport(f"It has format {clip(str(found), 20)}, which this fieldmodel lacks. Upgrade it.")
        report = msgspec.json.decode(data, type=Report)
    except RecursionError:
        raise BadReport("It is nested too deeply.") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise BadReport(f"It is malformed: {clip(str(error), 200)}.") from None
    # Credentials can be tied to a folder, but not to what is written there.
    if folder_of(report.device) != folder:
        raise BadReport(f"It claims to come from another device, {clip(report.device, 100)!r}.")
    if not all(map(NAME.fullmatch, (report.channel, *report.models))):
        raise BadReport("It has a name that no model or channel can have.")
    return report
