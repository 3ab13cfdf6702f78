"""What each event changes in the state, and what the disk should then hold."""

from typing import Any

from msgspec.structs import replace

from agent.state.record import Installed, ModelRecord, Offer, Rejection, StepRecord, TrialRecord
from agent.update import events as ev
from agent.update.backoff import Backoff, Fault, seconds_to_wait
from agent.update.policy.releases import is_rebuilding, is_restarting, is_stranded
from agent.update.policy.state import (
    TRANSITIONS,
    Attempt,
    IllegalTransition,
    ModelState,
    Probation,
    Step,
    attempt_of,
    trial_of,
)
from model_contracts.shadow import ShadowConfig

# A version on probation is rejected once the daemon has gone down this many times in a row.
CRASH_LOOP = 10
# An install may be cut short this many times before it has to wait.
_FREE_INTERRUPTIONS = 2
_REJECTIONS_KEPT = 100
_COUNT_PROBATION_SECONDS = 30


def apply(state: ModelState, event: ev.Event) -> ModelState:
    step = TRANSITIONS[state.step].get(type(event))
    if step is None:
        raise IllegalTransition(f"{type(event).__name__} cannot come while {state.name!r} is in {state.step.name}.")
    after = replace(_changed(state, event), step=step)
    if is_stranded(after) and not is_stranded(state):
        # These waits were chosen while it cost callers nothing. One that may keep the device from going down stays.
        needed = {offer: backoff for offer, backoff in after.backoffs.items() if backoff.fault is Fault.INTERRUPTED}
        after = replace(after, backoffs=needed)
    if step is not state.step and step in (Step.IDLE, Step.STOPPING) and state.step is not Step.CLEANING:
        return _work_over(after, was_repair=state.step is Step.REPAIRING)
    return after


def to_store(state: ModelState) -> ModelRecord:
    """While a switch is being saved the disk is ahead of `state.record`, which follows once the switch is made."""
    attempt = state.attempt
    if attempt is None or attempt.proved is None:
        return state.record
    record = _work_over(state).record
    if attempt.trial_terms:
        return _with_trial(record, attempt.proved, attempt.trial_terms)
    return _with_live(record, attempt.proved)


def _changed(state: ModelState, event: ev.Event) -> ModelState:
    """The event's effect on all but the step. They stand in the order in which a release meets them."""
    record = state.record
    match event:
        case ev.Booted():
            return _booted(state, event)
        case ev.Conditions():
            return replace(state, conditions=event)
        case ev.Listed(listing):
            # The operator who hurried a trial was not asking for whatever is published during it.
            return replace(state, listing=listing, hurried=state.hurried and state.step is not Step.SHADOW)
        case ev.Install(offer, now):
            return _recording(_begun(state, Attempt(offer, now)), Step.DOWNLOADING)
        case ev.Start(build) | ev.Resume(build):
            return _begun(state, Attempt(build.offer))
        case ev.ManifestRead(asks_for_trial=True):
            return replace(state, asks_for_trial=state.asks_for_trial | {attempt_of(state).offer})
        case ev.Downloaded():
            return _recording(state, Step.BUILDING)
        case ev.Built():
            if state.conditions.stop_first and state.serving and state.serving.offer == attempt_of(state).offer:
                # The live version is built again only once, since each try keeps callers waiting.
                state = _up_to_date(state, state.serving)
            return _recording(state, Step.PROVING)
        case ev.Proved():
            return _proved(state, event)
        case ev.NotSaved() if state.step is Step.SAVING:
            return replace(state, attempt=replace(attempt_of(state), not_saved=event))
        case ev.Failed():
            return _failed(state, event)
        case ev.Discard():
            failure = attempt_of(state).not_saved
            return _backing_off(state, attempt_of(state).offer, failure) if failure else state
        case ev.KeepForTrial():
            return _succeeded(replace(state, record=to_store(state)))
        case ev.TrialProgressed(against, evidence):
            return _trial_changed(state, against=against, evidence=evidence)
        case ev.TrialEnded(outcome, note, at):
            offer = trial_of(state).offer
            state = _without_backoff(_trial_changed(state, outcome=outcome, note=note), offer)
            return _rejected(state, offer, note, at) if outcome == "failed" else state
        case ev.SkipTrial(reason):
            return _trial_changed(state, outcome="skipped", note=reason)
        case ev.AbandonTrial():
            return _abandoned(state, "It was withdrawn, or a newer release took its place.")
        case ev.Serve(build, now):
            state = replace(state, record=_with_live(record, build), serving=build, absence=None)
            return _on_probation(_succeeded(state), build, now)
        case ev.CountProbation(now):
            return _probation_counted(state, now)
        case ev.FailedProbation(offer, reason, at) if record.previous():
            return _rejected(state, offer, reason, at)
        case ev.RolledBack(offer, at):
            return _rejected(state, offer, "An operator rolled it back.", at)
        case ev.Evict(now) | ev.WorkerGone(now):
            return replace(_probation_counted(state, now), serving=None, probation=None)
        case ev.Inspected(folder):
            return replace(state, inspected={**state.inspected, folder: event})
        case ev.FoundDamaged(folder):
            return replace(state, damaged=state.damaged | {folder})
        case ev.Released(folder):
            is_kept = any(build.folder == folder for build in state.record.on_disk())
            return state if is_kept else replace(state, needs_cleaning=True)
        case ev.Repair(build):
            return _recording(state, Step.REPAIRING, build.offer)
        case ev.Repaired(build):
            earlier = (_repaired(kept, build) if kept.offer == build.offer else kept for kept in record.earlier)
            return _without_backoff(replace(state, record=replace(record, earlier=tuple(earlier))), build.offer)
        case ev.Clean():
            return replace(state, needs_cleaning=False)
        case ev.Rest():
            return rested(state)
        case ev.Pinned(offer):
            return _hurried(replace(state, record=replace(record, pin=offer)))
        case ev.Forgiven(offers):
            rejected = tuple(rejection for rejection in record.rejected if rejection.offer not in offers)
            return _hurried(replace(state, record=replace(record, rejected=rejected)))
        case ev.Hurried():
            return _hurried(state)
        case ev.Reloaded(store_changed):
            if store_changed and state.step is Step.DOWNLOADING:
                state = replace(state, attempt=replace(attempt_of(state), stale=True))
            return _waits_ended(state)
        case ev.ShutDown():
            return replace(state, attempt=None, record=replace(record, step=None, short_runs=0))
        case _:
            return state


def _booted(state: ModelState, event: ev.Booted) -> ModelState:
    record = state.record
    on_probation = record.live is not None and record.live.probation_left > 0
    step = replace(record.step, interruptions=record.step.interruptions + 1) if record.step else None
    record = replace(record, step=step, short_runs=record.short_runs + 1 if on_probation else 0)
    state = replace(state, record=record)
    if record.live and record.short_runs > CRASH_LOOP and record.previous():
        reason = f"On probation the daemon went down {CRASH_LOOP} times in a row."
        state = _rejected(state, record.live.offer, reason, event.at)
    if step and step.interruptions > _FREE_INTERRUPTIONS:
        # Building may be what browns the device out, or it may be chance. So wait, but do not reject.
        failures = step.interruptions - _FREE_INTERRUPTIONS
        problem = f"The daemon went down {step.interruptions} times while taking it."
        seconds = seconds_to_wait(Fault.INTERRUPTED, failures, state.conditions.poll_seconds, for_worker=False)
        backoff = Backoff(Fault.INTERRUPTED, problem, failures, event.now + seconds * event.jitter)
        state = replace(state, backoffs={step.offer: backoff})
    return state


def _begun(state: ModelState, attempt: Attempt) -> ModelState:
    """Requests wait for a model that has answered here before, but not for a first download."""
    absence = None
    if state.record.live is None:
        absence = f"{state.name!r} has no proved version yet. Version {attempt.offer.version} is on its way."
    return replace(state, attempt=attempt, absence=absence)


def _recording(state: ModelState, step: Step, offer: Offer | None = None) -> ModelState:
    """A step is on record before it is taken, so that the next start can tell that it was cut short."""
    offer = offer or attempt_of(state).offer
    last = state.record.step
    interruptions = last.interruptions if last and last.offer == offer else 0
    return replace(state, record=replace(state.record, step=StepRecord(offer, step.value, interruptions)))


def _proved(state: ModelState, event: ev.Proved) -> ModelState:
    build = event.build
    terms = event.trial_terms
    if state.step is Step.PROVING:
        state = replace(_up_to_date(state, build), doubted=state.doubted - {build.offer})
        if earlier := state.record.installed(build.offer):
            # It was only built again. Its trial is behind it, and its probation has gone on meanwhile.
            terms = None
            is_serving = build.offer == state.serving_offer
            left = state.probation_left(event.now) if is_serving else earlier.probation_left
            build = replace(build, probation_left=left)
    return replace(state, attempt=replace(attempt_of(state), proved=build, trial_terms=terms))


def _repaired(old: Installed, new: Installed) -> Installed:
    return replace(new, probation_left=old.probation_left)


def _failed(state: ModelState, failure: ev.Failed) -> ModelState:
    if state.step is Step.REPAIRING:
        assert state.record.step is not None
        return _backing_off(state, state.record.step.offer, failure)
    if state.step is Step.SHADOW:
        offer = trial_of(state).offer
        if failure.fault is Fault.RELEASE:
            # It was proved here, so its build has been damaged since.
            state = _abandoned(state, failure.problem)
            failure = replace(failure, problem=f"It will be built again. {failure.problem}")
        return _backing_off(state, offer, failure)

    offer = attempt_of(state).offer
    if state.step in (Step.STARTING, Step.RESUMING) and failure.fault in (Fault.RELEASE, Fault.ENGINE):
        folders = {build.folder for build in state.record.on_disk() if build.offer == offer}
        return _without_backoff(replace(state, damaged=state.damaged | folders), offer)
    if failure.fault is Fault.BUILD and offer not in state.doubted:
        return replace(state, doubted=state.doubted | {offer})
    if failure.fault not in (Fault.RELEASE, Fault.BUILD):
        return _backing_off(state, offer, failure)

    earlier = state.record.installed(offer)
    if earlier is None:
        state = replace(state, doubted=state.doubted - {offer})
        return _rejected(_without_backoff(state, offer), offer, failure.problem, failure.at)
    inspected = state.inspected.get(earlier.folder)
    if inspected and inspected.old_rules and earlier.folder not in state.damaged:
        # It passed weaker rules, so another try would fail as this one did. The old build goes on answering.
        state = replace(state, unbuildable={**state.unbuildable, earlier.folder: failure.problem})
        return _without_backoff(_up_to_date(state, earlier), offer)
    # It passed here before, and a release does not change.
    return _backing_off(state, offer, replace(failure, problem=f"It could not be built again. {failure.problem}"))


def _backing_off(state: ModelState, offer: Offer, failure: ev.Failed) -> ModelState:
    of_start = state.attempt is not None and state.attempt.installing_since is None
    last = state.backoffs.get(offer)
    failures = last.failures + 1 if last and last.of_start == of_start else 1
    for_worker = of_start and not isinstance(failure, ev.NotSaved)
    poll_seconds = state.conditions.poll_seconds
    seconds = seconds_to_wait(failure.fault, failures, poll_seconds, for_worker=for_worker, stranded=is_stranded(state))
    backoff = Backoff(failure.fault, failure.problem, failures, failure.now + seconds * failure.jitter, of_start)
    return replace(state, backoffs={**state.backoffs, offer: backoff})


def _succeeded(state: ModelState) -> ModelState:
    """That a release's old build starts is no reason to try building it again any sooner."""
    attempt = attempt_of(state)
    backoff = state.backoffs.get(attempt.offer)
    if backoff and not backoff.of_start and attempt.installing_since is None:
        return state
    return _without_backoff(state, attempt.offer)


def _without_backoff(state: ModelState, offer: Offer) -> ModelState:
    return replace(state, backoffs={other: backoff for other, backoff in state.backoffs.items() if other != offer})


def _hurried(state: ModelState) -> ModelState:
    """End the back-offs and ignore the window. `rollback` does not, so that it fetches nothing newer out of hours."""
    return replace(_waits_ended(state), hurried=True)


def _waits_ended(state: ModelState) -> ModelState:
    return replace(state, backoffs={offer: replace(backoff, until=0) for offer, backoff in state.backoffs.items()})


def _up_to_date(state: ModelState, build: Installed) -> ModelState:
    found = state.inspected.get(build.folder) or ev.Inspected(build.folder, outdated=False)
    return replace(state, inspected={**state.inspected, build.folder: replace(found, outdated=False)})


def _work_over(state: ModelState, *, was_repair: bool = False) -> ModelState:
    """Only an install or a repair clears `record.step`, or starting the live version would hide an interrupted one."""
    record = state.record
    if was_repair or (state.attempt and state.attempt.installing_since is not None):
        record = replace(record, step=None)
    return replace(state, record=record, attempt=None, needs_cleaning=True, just_booted=False)


def rested(state: ModelState) -> ModelState:
    """With nothing left to do, drop the back-offs that no longer matter, and settle what callers are told."""
    record = state.record
    relevant = {*state.listing.offers, record.pin, *(kept.offer for kept in record.kept())}
    backoffs = {offer: backoff for offer, backoff in state.backoffs.items() if offer in relevant}
    # A repair that was cut short is taken up again only when the damage has been found anew.
    is_repair = record.step is not None and record.step.name == Step.REPAIRING.value
    if record.step and state.listing.offers and record.step.offer not in backoffs and not is_repair:
        record = replace(record, step=None)
    absence = state.absence
    if state.serving is None and not is_restarting(state, backoffs) and not is_rebuilding(state, backoffs):
        reasons = [backoff.problem for backoff in backoffs.values()] or [each.reason for each in record.rejected[-1:]]
        absence = " ".join([f"{state.name!r} has no proved version on this device.", *reasons[:1]])
    return replace(state, record=record, backoffs=backoffs, hurried=False, absence=absence)


def _on_probation(state: ModelState, build: Installed, now: float) -> ModelState:
    left = min(build.probation_left, state.conditions.probation)
    if left == 0:
        return _probation_counted(replace(state, probation=Probation(now, now)), now)
    return replace(state, probation=Probation(now + left, now + min(left, _COUNT_PROBATION_SECONDS)))


def _probation_counted(state: ModelState, now: float) -> ModelState:
    """Put on record how much of it is left, and that this run has lasted."""
    if state.probation is None or state.record.live is None:
        return state
    ends = state.probation.ends
    live = replace(state.record.live, probation_left=max(ends - now, 0))
    probation = Probation(ends, min(ends, now + _COUNT_PROBATION_SECONDS)) if now < ends else None
    return replace(state, record=replace(state.record, live=live, short_runs=0), probation=probation)


def _rejected(state: ModelState, offer: Offer, reason: str, at: str) -> ModelState:
    record = state.record
    if record.rejection(offer):
        return state
    record = replace(
        _without_trial_build(record, offer),
        rejected=(*record.rejected, Rejection(offer, reason, at))[-_REJECTIONS_KEPT:],
        earlier=tuple(kept for kept in record.earlier if kept.offer.id != offer.id),
        pin=None if record.pin == offer else record.pin,
    )
    return replace(state, record=record)


def _abandoned(state: ModelState, note: str) -> ModelState:
    return replace(_trial_changed(state, installed=None, outcome="abandoned", note=note), needs_cleaning=True)


def _trial_changed(state: ModelState, **changes: Any) -> ModelState:
    return replace(state, record=replace(state.record, trial=replace(trial_of(state), **changes)))


def _with_live(record: ModelRecord, live: Installed) -> ModelRecord:
    """Beside `live`, two builds are kept: the one that was live before, and the last good one if that is another."""
    others = [kept for kept in record.kept() if kept.offer.id != live.offer.id and not record.rejection(kept.offer)]
    good = [kept for kept in others if not kept.probation_left]
    same = record.live is not None and record.live.offer == live.offer
    return replace(
        _without_trial_build(record, live.offer),
        live=live,
        earlier=tuple(dict.fromkeys(others[:1] + good[:1])),
        short_runs=record.short_runs if same else 0,
    )


def _with_trial(record: ModelRecord, build: Installed, terms: ShadowConfig) -> ModelRecord:
    """A trial whose build was only made again keeps what it has found."""
    if record.trial and record.awaits_trial(build.offer):
        return replace(record, trial=replace(record.trial, installed=build))
    return replace(record, trial=TrialRecord(build.offer, terms, build))


def _without_trial_build(record: ModelRecord, offer: Offer) -> ModelRecord:
    if record.trial and record.trial.offer == offer:
        return replace(record, trial=replace(record.trial, installed=None))
    return record
