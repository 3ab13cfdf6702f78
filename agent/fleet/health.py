"""Decides from reports whether a rollout should widen, wait or be withdrawn. It does no I/O and reads no clock.

Only accepted devices in the candidate's share count. Each is healthy (the candidate is live, past probation and has
answered requests, by a fresh report), failed (it rejected the candidate, or the candidate fails too many requests),
silent or waiting. Nothing is believed of a report that lacks its device's accepted key. If anyone has overwritten such
a device's report, it is silent; and reports under other names count for nothing at all.

Good and bad news are not treated alike. Widening needs fresh reports of health, both from the whole share and from
the devices that the last step added, so silence holds a rollout and never widens it. A failure counts however old
its report is, and even if the device has been pinned since. Failures are looked at first, without waiting for the
dwell time, and so is whether feedback shows the candidate to be worse than stable.
"""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from agent.fleet.accepted import AcceptedDevices
from agent.fleet.accuracy import why_worse
from agent.fleet.snapshot import FleetDevice, FleetSnapshot
from agent.telemetry.reports import ModelReport, clip, folder_of
from model_contracts.channel import Candidate, Ref

Health = Literal["healthy", "failed", "waiting", "silent"]
RolloutAction = Literal["hold", "widen", "finish", "roll back"]

# A device that had been silent this long when a release was published is taken to be out of service.
_RETIRED_SECONDS = 7 * 86400
# One or two failed requests say little, however few there were in all.
_FEW_FAILURES = 2
_ENOUGH_DEVICES = 3
_NEW_KEY = "Its report lacks its accepted key. If it was wiped, run `fieldmodel accept` with its id."


@dataclass(frozen=True)
class RolloutPolicy:
    steps: tuple[float, ...] = (1, 5, 25, 50, 100)
    # By default `_ENOUGH_DEVICES`, or all of a share that has fewer.
    min_devices: int | None = None
    # That a device must have answered with the candidate to count as healthy.
    min_requests: int = 100
    # Percent of the devices in the share.
    min_healthy: float = 80
    # Percent of the devices in the share that are not silent.
    max_failed: float = 10
    # Percent of one device's requests.
    max_errors: float = 1
    # The least seconds at each step.
    dwell: float = 3600


@dataclass(frozen=True)
class Rollout:
    name: str
    channel: str
    candidate: Candidate
    published: float
    accepted: AcceptedDevices
    # The stable version, if there is one.
    stable: int | None = None


@dataclass(frozen=True)
class RolloutDecision:
    action: RolloutAction
    # The share afterwards.
    percent: float
    reason: str
    counts: Counter[Health]


def decide(rollout: Rollout, snapshot: FleetSnapshot, policy: RolloutPolicy) -> RolloutDecision:
    candidate = rollout.candidate
    percent = rollout.candidate.percent
    members = _members(rollout, snapshot, policy)
    counts: Counter[Health] = Counter(health for _, health, _ in members)
    heard = counts.total() - counts["silent"]
    if counts["failed"] * 100 > policy.max_failed * heard:
        commonest = Counter(why for _, health, why in members if health == "failed").most_common(1)[0][0]
        reason = (
            f"It failed on {counts['failed']} of {heard} devices, which is over {policy.max_failed:g}%. {commonest}"
        )
        return RolloutDecision("roll back", 0, reason, counts)
    if worse := _why_less_accurate(rollout, snapshot):
        return RolloutDecision("roll back", 0, worse, counts)
    if not counts:
        return RolloutDecision("hold", percent, _why_no_members(rollout, snapshot, policy), counts)
    # Devices that were healthy at the step before must not vouch for the ones that this step added.
    before = replace(candidate, percent=max((step for step in policy.steps if step < percent), default=0))
    added: Counter[Health] = Counter(health for device, health, _ in members if not before.includes(device))
    if shortfall := _why_too_few_healthy(counts, added, policy):
        others = Counter(why for _, health, why in members if health != "healthy").most_common(1)
        commonest = "".join(f" On {number} of the rest: {why}" for why, number in others)
        return RolloutDecision("hold", percent, shortfall + commonest, counts)
    left = (candidate.since or rollout.published) + policy.dwell - snapshot.taken
    if policy.dwell and left > 0:
        return RolloutDecision("hold", percent, f"This step has {left:.0f} s more to run.", counts)
    reason = f"{counts['healthy']} of {counts.total()} devices in the share are healthy."
    if percent >= 100:
        return RolloutDecision("finish", 100, reason, counts)
    return RolloutDecision("widen", min((step for step in policy.steps if step > percent), default=100), reason, counts)


def _why_less_accurate(rollout: Rollout, snapshot: FleetSnapshot) -> str | None:
    if rollout.stable is None:
        return None
    version = rollout.candidate.release.version
    models = []
    for device in snapshot.devices:
        model = device.report.models.get(rollout.name)
        if model is None or device.report.channel != rollout.channel or not device.is_accepted(rollout.accepted):
            continue
        # Bad news does not go stale, but how stable did long ago is no yardstick.
        if not device.stale or any(each.version == version for each in model.feedback):
            models.append(model)
    return why_worse(models, version, rollout.stable)


def _why_no_members(rollout: Rollout, snapshot: FleetSnapshot, policy: RolloutPolicy) -> str:
    def share(percent: float) -> Candidate:
        return replace(rollout.candidate, percent=percent)

    everyone = _members(dataclasses.replace(rollout, candidate=share(100)), snapshot, policy)
    heard = [device for device, health, _ in everyone if health != "silent"]
    if not heard and any(not device.is_accepted(rollout.accepted) for device in snapshot.devices):
        return "The devices that report are pending. Run `fieldmodel accept`, since only accepted ones move a rollout."
    if not heard:
        return "No device in the share has reported, nor has any other lately. Check --reports and --channel."
    least = next(percent for percent in range(1, 101) if any(map(share(percent).includes, heard)))
    return f"No device in the share has reported. In a fleet this small, `rollout --percent {least}` reaches the first."


def _why_too_few_healthy(counts: Counter[Health], added: Counter[Health], policy: RolloutPolicy) -> str | None:
    for group, which in ((counts, "in the share"), (added, "that the last step added")):
        if group["healthy"] * 100 < policy.min_healthy * group.total():
            return (
                f"{group['healthy']} of {group.total()} devices {which} are healthy, "
                f"and {policy.min_healthy:g}% must be."
            )
    needed = policy.min_devices or min(_ENOUGH_DEVICES, counts.total())
    if counts["healthy"] < needed:
        return f"{counts['healthy']} devices are healthy, and {needed} must be."
    return None


def _members(rollout: Rollout, snapshot: FleetSnapshot, policy: RolloutPolicy) -> list[tuple[str, Health, str]]:
    """Each device that is offered the candidate, and why it is not healthy."""
    includes = rollout.candidate.includes
    since = rollout.published - _RETIRED_SECONDS
    accepted = rollout.accepted
    members: list[tuple[str, Health, str]] = [
        (each.folder, "silent", "Its report is broken.")
        for each in snapshot.broken
        if accepted.key_of(each.folder) and each.written >= since and includes(each.folder)
    ]
    for device in snapshot.devices:
        report = device.report
        if not device.is_accepted(accepted):
            if accepted.key_of(folder_of(report.device)) and device.written >= since and includes(report.device):
                members.append((report.device, "silent", _NEW_KEY))
            continue
        if report.channel != rollout.channel or device.written < since or not includes(report.device):
            continue
        if report.follow and rollout.name not in report.follow:
            continue
        model = report.models.get(rollout.name, ModelReport("empty"))
        health, why = _health(device, model, rollout.candidate.release, policy)
        # An operator who pins a device that the release failed on must not hide the failure.
        if health == "failed" or not model.pinned:
            members.append((report.device, health, why))
    return members


def _health(device: FleetDevice, model: ModelReport, release: Ref, policy: RolloutPolicy) -> tuple[Health, str]:
    # Bad news does not go stale.
    for rejected in model.rejected:
        if rejected.release == release.manifest:
            return "failed", clip(rejected.reason)
    live = model.release == release.manifest
    ours = live or model.offered == release.version
    usage = next((usage for usage in model.usage if ours and usage.version == release.version), None)
    requests = usage.requests if usage else 0
    failures = usage.failures if usage else 0
    # What the version before failed on too is more likely the callers' doing.
    usual = max((u.failures / u.requests for u in model.usage if u.requests and u is not usage), default=0)
    erring = failures > (policy.max_errors / 100 + 2 * usual) * requests
    if erring and failures > _FEW_FAILURES:
        return "failed", f"The model failed on over {policy.max_errors:g}% of requests."
    if device.stale:
        return "silent", "Its report is stale."
    if model.shadow and model.shadow.version == release.version and model.shadow.waiting:
        return "waiting", f"Its shadow trial waits. {clip(model.shadow.waiting)}"
    if not live:
        return "waiting", "It does not run the candidate yet."
    if model.state != "good":
        return "waiting", "The candidate has not passed probation."
    if requests < policy.min_requests:
        return "waiting", f"The candidate has answered fewer than {policy.min_requests} requests (--min-requests)."
    if erring:
        return "waiting", "The model has failed on a request or two."
    return "healthy", ""
