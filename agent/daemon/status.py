"""What `status` reports. docs/commands.md lists the fields; none may be dropped or change its meaning."""

import time
from datetime import UTC, datetime
from typing import Any

import msgspec

from agent.daemon.polling import SourcePoller
from agent.feedback.paired import describe_paired
from agent.feedback.tallies import summed
from agent.host import sandbox
from agent.state.record import Offer, TrialRecord
from agent.update import policy
from agent.update.policy import Step
from agent.update.updater import ModelUpdater
from model_contracts.drift import DriftReading
from model_contracts.engines import describe_benchmarks, speed_ups

# The fields that only a signed store fills in.
NO_STORE: dict[str, Any] = dict.fromkeys(("channel", "channel_error", "signed", "expires"))
_NOT_LIVE = DriftReading("unknown", "No version is answering.")


def of_model(updater: ModelUpdater) -> dict[str, Any]:
    state = updater.state
    record = state.record
    installed = state.serving
    served = updater.slot.live
    previous = record.previous()
    worker = served.pool.worker if served else None
    return {
        "version": installed.offer.version if installed else None,
        "state": _state(updater),
        "engine": installed.engine if installed else None,
        "engine_reason": installed.engine_note if installed else None,
        "threads": served.build.choice.threads if served and served.build.choice else None,
        **speed_ups(worker.proof.engine if worker else None),
        "engines": describe_benchmarks(served.build.choice if served else None),
        "doubt": updater.old_builds.doubt,
        "build_note": updater.old_builds.note,
        "release": installed.offer.id if installed else None,
        "probation_left": round(state.probation_left(time.monotonic()), 1),
        "previous": previous.offer.version if previous else None,
        "offered": state.listing.offers[0].version if state.listing.offers else None,
        "pinned": record.pin.version if record.pin else None,
        "worker_pid": served.pid if served else None,
        "worker_restarts": served.pool.restarts if served else 0,
        "queued": served.queued if served else 0,
        "merged": served.pool.merged if served else 0,
        "leases": len(updater.slot.leases),
        "streams": len(updater.slot.streams),
        "streams_lost": updater.slot.streams.losses,
        "stream_versions": [kept.version for kept in updater.slot.streams.old_versions],
        "rejections": updater.rejections,
        "rollbacks": updater.rollbacks,
        "update": _update(updater),
        "rejected": [
            {"version": r.offer.version, "release": r.offer.id, "reason": r.reason, "at": r.at} for r in record.rejected
        ],
        "shadow": _shadow(updater),
        "drift": _drift(served.pool.drift.reading if served and served.pool.drift else _NOT_LIVE),
        "feedback": _feedback(updater),
    }


def _feedback(updater: ModelUpdater) -> list[dict[str, Any]]:
    scores = updater.slot.ledger.scores() if updater.slot.ledger else []
    return [{"version": each.version, **summed([each.total]), "recent": summed([each.recent])} for each in scores]


def _state(updater: ModelUpdater) -> str:
    state = updater.state
    if state.serving is None:
        return "empty" if state.absence else "starting"
    if state.record.rejection(state.serving.offer):
        return "rejected"
    return "probation" if state.probation else "good"


def _update(updater: ModelUpdater) -> dict[str, Any] | None:
    state = updater.state
    now = time.monotonic()
    offer = policy.upcoming_release(state, now)
    if offer is None:
        return None
    backoff = None if state.step is Step.SHADOW else state.backoffs.get(offer)
    problem = backoff.problem if backoff else None
    if problem and offer == state.serving_offer and updater.old_builds.note:
        problem = f"{updater.old_builds.note} {problem} Mend that, or publish it again."
    if any(build.offer == offer and build.folder in state.damaged for build in state.record.kept()):
        problem = f"Its build is damaged on the disk. {problem or 'It is being made again.'}"
    return {
        "version": offer.version,
        "step": _step(updater, offer),
        "problem": problem,
        "retry_in": round(max(backoff.until - now, 0), 1) if backoff and not state.attempt else None,
    }


def _step(updater: ModelUpdater, offer: Offer) -> str:
    state = updater.state
    trial = _latest_trial(updater)
    if state.step is Step.SHADOW and trial and trial.evidence.waiting:
        return "in shadow, waiting for truth"
    if state.step is Step.SHADOW and trial:
        return f"in shadow, with {trial.evidence.requests} of {trial.terms.min_count} requests compared"
    if state.step is Step.BUILDING and updater.build_stage:
        return f"building: {updater.build_stage}"
    if state.attempt:
        # An install's last step stays on record until its switch has been made.
        is_install = state.attempt.installing_since is not None
        return state.record.step.name if is_install and state.record.step else "starting"
    if opening := policy.waits_for_window(state, offer):
        return f"waiting for the window at {opening}"
    return "waiting to try again" if offer in state.backoffs else "starting"


def _latest_trial(updater: ModelUpdater) -> TrialRecord | None:
    """The record has a running trial's evidence only as of its last report."""
    trial = updater.state.record.trial
    running = updater.trials.running
    return msgspec.structs.replace(trial, evidence=running.evidence) if trial and running else trial


def _shadow(updater: ModelUpdater) -> dict[str, Any] | None:
    trial = _latest_trial(updater)
    if trial is None:
        return None
    found = trial.evidence
    return {
        "version": trial.offer.version,
        "against": trial.against and trial.against.version,
        "outcome": trial.outcome,
        "note": trial.note,
        "min_count": trial.terms.min_count,
        "timeout_in": round(max(trial.terms.timeout - found.seconds, 0), 1) if trial.outcome == "running" else None,
        "agreement": min((round(each.agreed / each.inputs, 4) for each in found.agreement), default=None),
        "outputs": [msgspec.structs.asdict(each) for each in found.agreement],
        "requests": found.requests,
        "errors": found.errors,
        "live_ms": found.live_ms,
        "shadow_ms": found.shadow_ms,
        "waiting": found.waiting if trial.outcome == "running" else None,
        "truth": describe_paired(found.truth) if found.truth else None,
    }


def _drift(reading: DriftReading) -> dict[str, Any]:
    return msgspec.structs.asdict(reading) | {
        "findings": msgspec.to_builtins(list(reading.findings)),
        "charts": msgspec.to_builtins(list(reading.charts)),
        "since": _timestamp(reading.since),
    }


def of_polling(poller: SourcePoller) -> dict[str, Any]:
    return {
        "last_poll": _timestamp(poller.last_poll),
        "last_good_poll": _timestamp(poller.last_good_poll),
        "error": poller.error,
    }


def _timestamp(at: float | None) -> str | None:
    return None if at is None else datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")


def of_confinement(setting: str) -> tuple[str, list[str]]:
    """Its extent, and a warning unless that is full."""
    if setting == "off":
        return "off", ["Confinement is switched off, so a model's code can do all that this daemon's user can."]
    if lacking := sandbox.missing_confinement():
        warning = f"This system lacks {' and '.join(lacking)}, so a model's code is not fully confined."
        return "partial" if len(lacking) == 1 else "none", [warning]
    return "full", []
