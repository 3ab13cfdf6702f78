"""What to do next, and the other questions that the updater and the daemon ask."""

from agent.state.record import Installed, Offer
from agent.update import events as ev
from agent.update.policy.changes import rested
from agent.update.policy.releases import (
    chosen_releases,
    next_release,
    reason_to_skip_trial,
    startable_build,
    trial_can_run,
    trial_is_obsolete,
    waiting_releases,
    waits_for_window,
)
from agent.update.policy.state import ModelState, Step, attempt_of
from model_contracts.release import Manifest
from model_contracts.shadow import Evidence

# After this many failed tries, a converter that does not fit in memory gives way to a heavier engine.
_PATIENT_BUILDS = 3
_WINDOW_CHECK_SECONDS = 5


def decide(state: ModelState, now: float) -> ev.Action | ev.Wait:
    action = _for_live_version(state, now) or _for_step(state, now)
    return action or ev.Wait(_next_deadline(state, now))


def _for_live_version(state: ModelState, now: float) -> ev.Action | None:
    """The actions that come first, in any step."""
    record = state.record
    if state.serving is None:
        return None
    if record.rejection(state.serving.offer) and record.previous():
        return ev.Evict(now)
    if state.probation and now >= state.probation.next_count:
        return ev.CountProbation(now)
    for build in (state.serving, record.trial_build()):
        if build and build.folder not in state.inspected:
            return ev.Inspect(build)
    return None


def _for_step(state: ModelState, now: float) -> ev.Action | None:
    match state.step:
        case Step.IDLE:
            return _when_idle(state, now)
        case Step.DOWNLOADING | Step.BUILDING:
            return None if _install_goes_on(state) else ev.Cancel()
        case Step.READY:
            return _when_ready(state, now)
        case Step.SHADOW:
            return None if trial_can_run(state, next_release(state, now)) else ev.Cancel()
        case Step.REPAIRING:
            return ev.Cancel() if _has_other_work(state, now) else None
        case _:
            return None


def _when_idle(state: ModelState, now: float) -> ev.Action | None:
    record = state.record
    offer = next_release(state, now)
    # Callers do not wait for cleaning.
    if state.needs_cleaning and (state.serving or offer is None):
        return ev.Clean()
    if offer and record.trial and record.awaits_trial(offer):
        if reason := reason_to_skip_trial(state):
            return ev.SkipTrial(reason)
        if trial_can_run(state, offer):
            # What was found against another version says nothing about this one.
            comparable = record.trial.against == state.serving_offer
            return ev.RunTrial(offer, record.trial.evidence if comparable else Evidence())
    elif trial_is_obsolete(state):
        return ev.AbandonTrial()
    if offer is None or waits_for_window(state, offer):
        if damaged := _to_repair(state, now):
            return ev.Repair(damaged)
        return None if rested(state) == state else ev.Rest()
    build = startable_build(state, offer)
    if build is None:
        return ev.Install(offer, now)
    if build == record.live:
        # A start on probation is counted first, since running the model may be what takes the device down.
        return ev.Resume(build, save_first=record.short_runs > 0 or not state.just_booted)
    return ev.Start(build, check_disk=_must_save(state, build))


def _to_repair(state: ModelState, now: float) -> Installed | None:
    if state.serving is None or _repair_must_wait(state):
        return None
    waiting = waiting_releases(state, now)
    damaged = (build for build in state.record.earlier if build.folder in state.damaged)
    return next((build for build in damaged if state.is_fit(build.offer) and build.offer not in waiting), None)


def _repair_must_wait(state: ModelState) -> bool:
    """With `stop_first` the live worker makes room for the proof. It must be able to start again, and callers wait."""
    if not state.conditions.stop_first or state.serving is None:
        return False
    # On probation a rollback may be needed at any moment, and callers wait for comparisons anyway.
    may_pause = state.probation is not None or state.hurried or state.conditions.window_opens is None
    return state.serving.folder in state.damaged or not may_pause


def _has_other_work(state: ModelState, now: float) -> bool:
    offer = next_release(state, now)
    return state.serving is None or (offer is not None and not waits_for_window(state, offer))


def _install_goes_on(state: ModelState) -> bool:
    """A release that is stuck must not hold up a later one."""
    attempt = attempt_of(state)
    assert attempt.installing_since is not None
    if state.step is Step.DOWNLOADING and (attempt.stale or waits_for_window(state, attempt.offer)):
        return False
    # As of when it began, or a newer release that keeps failing would cut it short at the end of each back-off.
    return next_release(state, attempt.installing_since) == attempt.offer


def _when_ready(state: ModelState, now: float) -> ev.Action:
    attempt = attempt_of(state)
    assert attempt.proved is not None
    if _is_called_off(state) or (attempt.not_saved and _must_save(state, attempt.proved)):
        return ev.Discard()
    return ev.KeepForTrial() if attempt.trial_terms else ev.Serve(attempt.proved, now)


def _is_called_off(state: ModelState) -> bool:
    """Whether the release was rolled back or withdrawn while its worker started, and another can answer."""
    record = state.record
    offer = attempt_of(state).offer
    if record.rejection(offer):
        return record.previous() is not None
    is_new = not record.installed(offer) and offer not in chosen_releases(state)
    return is_new and not state.is_fit(offer) and _has_stand_in(state)


def _must_save(state: ModelState, build: Installed) -> bool:
    """Whether `build` may answer only once the switch is on disk. If not, saving is tried first all the same."""
    if build.folder in (kept.folder for kept in state.record.kept()):
        return False
    if build.folder in (known.folder for known in state.record.on_disk()):
        # Its trial is behind it, and the record names it. That is better than no answers.
        return _has_stand_in(state)
    return True


def _has_stand_in(state: ModelState) -> bool:
    """Whether a fit version answers, or can be expected to start."""
    startable = [kept.offer for kept in state.record.kept() if startable_build(state, kept.offer)]
    failing = [offer for offer, backoff in state.backoffs.items() if backoff.of_start]
    untroubled = [offer for offer in startable if offer not in failing]
    return any(state.is_fit(offer) for offer in (state.serving_offer, *untroubled))


def _next_deadline(state: ModelState, now: float) -> float | None:
    deadlines = [backoff.until for backoff in waiting_releases(state, now).values()]
    if state.probation:
        deadlines.append(state.probation.next_count)
    # The window goes by the wall clock, which may be set at any time. So it is looked at, and not waited for.
    waits_to_open = state.step in (Step.IDLE, Step.REPAIRING) and next_release(state, now) is not None
    has_damage = any(build.folder in state.damaged for build in state.record.earlier)
    if waits_to_open or state.step is Step.DOWNLOADING or (has_damage and _repair_must_wait(state)):
        deadlines.append(now + _WINDOW_CHECK_SECONDS)
    return min(deadlines, default=None)


def can_roll_back(state: ModelState, live: Offer) -> bool:
    older = [offer for offer in state.listing.offers if offer.version < live.version]
    return state.record.previous() is not None or any(not state.record.rejection(offer) for offer in older)


def quiet_seconds_to_delete(state: ModelState) -> float | None:
    """How long nobody must have called the model before it is deleted. None if it stays."""
    if not (state.listing.offers or state.record.live or state.record.rejected):
        # Taken back before it arrived: there is nothing to lose, and it would stay in the status for ever.
        return 0
    return state.listing.delete_after


def protects_callers(state: ModelState, new: Manifest) -> bool:
    """Whether `new` must suit the live version's callers. Not if the publisher meant it to break them, or went back."""
    live = state.serving
    if live is None or new.last_breaking == new.version:
        return False
    if new.lineage != live.lineage:
        return True
    version = live.offer.version
    return new.version >= version and new.last_breaking <= version and version not in state.listing.withdrawn


def builds_patiently(state: ModelState) -> bool:
    """Whether to fail and try again later, where the lightest engine's converter lacks memory."""
    return state.serving is not None and state.failures(attempt_of(state).offer) < _PATIENT_BUILDS
