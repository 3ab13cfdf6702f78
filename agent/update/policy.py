"""Every rule about which version of a model a device runs, as a state machine with no I/O and no clock.

`decide` looks at a `ModelState` and names one action. `apply` takes an event and returns the next state, or raises if
`TRANSITIONS` does not allow it. `to_store` is what the disk should hold in a state. The updater does the rest.

These hold, and tests/update/simulation.py tries to break them:

- Something proved answers if anything can. With nothing fit to answer, a build that is here comes before any download.
- A rejected version stops answering at once if there is an earlier one. A withdrawn one answers until its
  replacement is ready.
- Only a fault of the release rejects it. Any other failure makes it wait, for longer each time, so nothing loops.
- A model that has answered here is *stranded* once it has no build left to start. Its callers then wait, and its
  back-offs start afresh and are short.
- A switch is on disk before the new version answers. A full disk may keep a device from moving on, but never from
  starting or going back: see `_must_save`.

A version is *fit* if it is neither rejected nor withdrawn. A build is *kept* if it is live or was so before, and may
then answer at any time. The build of a shadow trial is not kept until it has gone live. An `Offer` names a release, and
an `Installed` is this device's build of one; both are in `agent.state.record`.

The file has four parts: the state and its table, what to do next, which release is wanted, and what events change.
"""

import math
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from agent.install.source import Listing
from agent.state.record import Installed, ModelRecord, Offer, Rejection, StepRecord, TrialRecord
from agent.update import events as ev
from agent.update.backoff import Backoff, Fault, seconds_to_wait
from model_contracts.release import Manifest
from model_contracts.shadow import Evidence, ShadowConfig

# A version on probation is rejected once the daemon has gone down this many times in a row.
CRASH_LOOP = 10
# An install may be cut short this many times before it has to wait.
_FREE_INTERRUPTIONS = 2
# After this many failed tries, a converter that does not fit in memory gives way to a heavier engine.
_PATIENT_BUILDS = 3
_REJECTIONS_KEPT = 100
_COUNT_PROBATION_SECONDS = 30
_WINDOW_CHECK_SECONDS = 5


class Step(Enum):
    """What the updater is doing. The live version goes on answering, unless it must make room for another."""

    IDLE = "idle"
    DOWNLOADING = "downloading"
    BUILDING = "building"
    PROVING = "proving"
    STARTING = "starting"
    RESUMING = "resuming"
    SAVING = "saving"
    READY = "ready"
    SHADOW = "shadow"
    REPAIRING = "repairing"
    STOPPING = "stopping"
    CLEANING = "cleaning"


# For each step, the events that may come in it, and the step that each leads to.
TRANSITIONS: dict[Step, dict[type[ev.Event], Step]] = {
    Step.IDLE: {
        ev.Install: Step.DOWNLOADING,
        ev.Start: Step.STARTING,
        ev.Resume: Step.RESUMING,
        ev.RunTrial: Step.SHADOW,
        ev.Repair: Step.REPAIRING,
        ev.Clean: Step.CLEANING,
        ev.Booted: Step.IDLE,
        ev.SkipTrial: Step.IDLE,
        ev.AbandonTrial: Step.IDLE,
        ev.Rest: Step.IDLE,
    },
    Step.DOWNLOADING: {
        ev.ManifestRead: Step.DOWNLOADING,
        ev.Downloaded: Step.BUILDING,
        ev.Cancel: Step.STOPPING,
        ev.Failed: Step.IDLE,
    },
    Step.BUILDING: {ev.Built: Step.PROVING, ev.Cancel: Step.STOPPING, ev.Failed: Step.IDLE},
    # From here on it is quicker to finish than to cancel.
    Step.PROVING: {ev.Proved: Step.SAVING, ev.Failed: Step.IDLE},
    Step.STARTING: {ev.Proved: Step.SAVING, ev.NotSaved: Step.IDLE, ev.Failed: Step.IDLE},
    Step.RESUMING: {ev.Proved: Step.READY, ev.Failed: Step.IDLE},
    Step.SAVING: {ev.Saved: Step.READY, ev.NotSaved: Step.READY},
    Step.READY: {ev.Serve: Step.IDLE, ev.KeepForTrial: Step.STOPPING, ev.Discard: Step.STOPPING},
    Step.SHADOW: {
        ev.TrialProgressed: Step.SHADOW,
        ev.TrialEnded: Step.IDLE,
        ev.Cancel: Step.STOPPING,
        ev.Failed: Step.IDLE,
    },
    Step.REPAIRING: {ev.Repaired: Step.REPAIRING, ev.Ended: Step.IDLE, ev.Cancel: Step.STOPPING, ev.Failed: Step.IDLE},
    Step.STOPPING: {ev.TrialProgressed: Step.STOPPING, ev.Ended: Step.IDLE},
    Step.CLEANING: {ev.Ended: Step.IDLE},
}
# These may come in any step, and leave it as it is.
ANY_STEP = (
    ev.Listed, ev.Conditions, ev.Reloaded, ev.Hurried, ev.Pinned, ev.Forgiven, ev.RolledBack, ev.FailedProbation,
    ev.WorkerGone, ev.Evict, ev.CountProbation, ev.Inspect, ev.Inspected, ev.FoundDamaged, ev.Released, ev.ShutDown,
)  # fmt: skip
TRANSITIONS = {step: row | dict.fromkeys(ANY_STEP, step) for step, row in TRANSITIONS.items()}


class IllegalTransition(Exception):
    """A bug in the updater or the policy."""


class Attempt(Struct, frozen=True):
    """The release that is being brought up, from the action that begins that until `READY` is over."""

    offer: Offer
    # When an install began. None if the build was here already.
    installing_since: float | None = None
    # The store was replaced while it downloaded.
    stale: bool = False
    proved: Installed | None = None
    # Set if it goes to a shadow trial, and not live.
    trial_terms: ShadowConfig | None = None
    not_saved: ev.NotSaved | None = None


class Probation(Struct, frozen=True):
    ends: float
    next_count: float


class ModelState(Struct, frozen=True):
    """All that is known of one model. Only `record` outlives the daemon."""

    name: str
    record: ModelRecord
    listing: Listing = Listing()
    conditions: ev.Conditions = ev.Conditions()
    step: Step = Step.IDLE
    attempt: Attempt | None = None
    # The build that answers. `record.live` is the one that last did.
    serving: Installed | None = None
    probation: Probation | None = None
    # What callers are told while nothing answers. With None they wait.
    absence: str | None = None
    backoffs: Mapping[Offer, Backoff] = {}
    # The releases whose manifests have been read, and ask for a shadow trial.
    asks_for_trial: frozenset[Offer] = frozenset()
    # The releases of which one build has been wrong. They are built once more before that is held against them.
    doubted: frozenset[Offer] = frozenset()
    # An operator has asked for an update, so the window does not apply.
    hurried: bool = False
    needs_cleaning: bool = False
    # No work has been done yet, so the disk surely names the live build that `record` does.
    just_booted: bool = True
    # The next three go by a build's folder. A damaged build cannot be started, though a worker that holds it already
    # goes on. An outdated one answers until it is replaced.
    damaged: frozenset[str] = frozenset()
    inspected: Mapping[str, ev.Inspected] = {}
    # Why a build that was made under weaker rules cannot be made under today's.
    unbuildable: Mapping[str, str] = {}

    @property
    def serving_offer(self) -> Offer | None:
        return self.serving.offer if self.serving else None

    def is_fit(self, offer: Offer | None) -> bool:
        return offer is not None and not self.record.rejection(offer) and offer.version not in self.listing.withdrawn

    def is_outdated(self, build: Installed) -> bool:
        return build.folder in self.inspected and self.inspected[build.folder].outdated

    def needs_building(self, build: Installed) -> bool:
        return self.is_outdated(build) or build.folder in self.damaged

    def failures(self, offer: Offer) -> int:
        return self.backoffs[offer].failures if offer in self.backoffs else 0

    def probation_left(self, now: float) -> float:
        """Above zero until the end of probation has been counted."""
        return max(self.probation.ends - now, 0.001) if self.probation else 0


# What to do next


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
            return None if _trial_can_run(state, next_release(state, now)) else ev.Cancel()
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
        if _trial_can_run(state, offer):
            # What was found against another version says nothing about this one.
            comparable = record.trial.against == state.serving_offer
            return ev.RunTrial(offer, record.trial.evidence if comparable else Evidence())
    elif trial_is_obsolete(state):
        return ev.AbandonTrial()
    if offer is None or waits_for_window(state, offer):
        if damaged := _to_repair(state, now):
            return ev.Repair(damaged)
        return None if _rested(state) == state else ev.Rest()
    build = _startable(state, offer)
    if build is None:
        return ev.Install(offer, now)
    if build == record.live:
        # A start on probation is counted first, since running the model may be what takes the device down.
        return ev.Resume(build, save_first=record.short_runs > 0 or not state.just_booted)
    return ev.Start(build, check_disk=_must_save(state, build))


def _to_repair(state: ModelState, now: float) -> Installed | None:
    if state.serving is None or _repair_must_wait(state):
        return None
    waiting = _waiting(state, now)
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
    attempt = _attempt(state)
    assert attempt.installing_since is not None
    if state.step is Step.DOWNLOADING and (attempt.stale or waits_for_window(state, attempt.offer)):
        return False
    # As of when it began, or a newer release that keeps failing would cut it short at the end of each back-off.
    return next_release(state, attempt.installing_since) == attempt.offer


def _when_ready(state: ModelState, now: float) -> ev.Action:
    attempt = _attempt(state)
    assert attempt.proved is not None
    if _is_called_off(state) or (attempt.not_saved and _must_save(state, attempt.proved)):
        return ev.Discard()
    return ev.KeepForTrial() if attempt.trial_terms else ev.Serve(attempt.proved, now)


def _is_called_off(state: ModelState) -> bool:
    """Whether the release was rolled back or withdrawn while its worker started, and another can answer."""
    record = state.record
    offer = _attempt(state).offer
    if record.rejection(offer):
        return record.previous() is not None
    is_new = not record.installed(offer) and offer not in _chosen(state)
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
    startable = [kept.offer for kept in state.record.kept() if _startable(state, kept.offer)]
    failing = [offer for offer, backoff in state.backoffs.items() if backoff.of_start]
    untroubled = [offer for offer in startable if offer not in failing]
    return any(state.is_fit(offer) for offer in (state.serving_offer, *untroubled))


def _next_deadline(state: ModelState, now: float) -> float | None:
    deadlines = [backoff.until for backoff in _waiting(state, now).values()]
    if state.probation:
        deadlines.append(state.probation.next_count)
    # The window goes by the wall clock, which may be set at any time. So it is looked at, and not waited for.
    waits_to_open = state.step in (Step.IDLE, Step.REPAIRING) and next_release(state, now) is not None
    has_damage = any(build.folder in state.damaged for build in state.record.earlier)
    if waits_to_open or state.step is Step.DOWNLOADING or (has_damage and _repair_must_wait(state)):
        deadlines.append(now + _WINDOW_CHECK_SECONDS)
    return min(deadlines, default=None)


def to_store(state: ModelState) -> ModelRecord:
    """While a switch is being saved the disk is ahead of `state.record`, which follows once the switch is made."""
    attempt = state.attempt
    if attempt is None or attempt.proved is None:
        return state.record
    record = _work_over(state).record
    if attempt.trial_terms:
        return _with_trial(record, attempt.proved, attempt.trial_terms)
    return _with_live(record, attempt.proved)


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
    return state.serving is not None and state.failures(_attempt(state).offer) < _PATIENT_BUILDS


# Which release is wanted


def next_release(state: ModelState, now: float) -> Offer | None:
    """The release to work on now. It is the live one if that is to be built again."""
    waiting = _waiting(state, now)
    offer = _best_release(state, waiting)
    live = state.serving
    if live is None or not state.needs_building(live) or live.offer in waiting or state.record.rejection(live.offer):
        return offer
    # A window or a trial may take days, and a trial needs right answers to compare with.
    rebuild_first = offer is None or waits_for_window(state, offer) or _needs_trial(state, offer)
    return live.offer if rebuild_first else offer


def wanted_releases(state: ModelState) -> list[Offer]:
    """Those that are still to be taken, now or after a wait. Their downloads must be kept."""
    best = _best_release(state, {})
    return [best, *state.backoffs] if best else list(state.backoffs)


def upcoming_release(state: ModelState, now: float) -> Offer | None:
    """For the status: the one that is being taken, or else will be next."""
    if state.attempt:
        return state.attempt.offer
    return next_release(state, now) or next_release(state, math.inf)


def waits_for_window(state: ModelState, offer: Offer) -> str | None:
    """When the window opens, if this release has to wait for it. Neither going back nor a trial waits."""
    is_here = state.record.installed(offer) or state.record.awaits_trial(offer)
    if is_here or state.hurried or not state.is_fit(state.serving_offer):
        return None
    return state.conditions.window_opens


def _best_release(state: ModelState, waiting: Mapping[Offer, Backoff]) -> Offer | None:
    chosen = _chosen(state)
    blocked = {offer: not backoff.spares_others for offer, backoff in waiting.items()}
    offer = _first_usable(state, chosen, blocked)
    if offer is None:
        return None
    if not _startable(state, offer) and _is_restarting(state, waiting):
        # One failure to start a worker is no reason to skip a trial, or to keep callers waiting for a build.
        return None
    if trial_comes_last(state, offer):
        others = [other for other in chosen if other != offer]
        # Wait for a release to compare with, unless each that would do has failed too often.
        given_up = {other: False for other, backoff in waiting.items() if not backoff.is_hopeful}
        if _first_usable(state, others, given_up):
            return _first_usable(state, others, blocked)
    return offer


def _chosen(state: ModelState) -> Sequence[Offer]:
    """A pin outranks the channel."""
    return [state.record.pin] if state.record.pin else state.listing.offers


def _first_usable(state: ModelState, chosen: Sequence[Offer], waiting: Mapping[Offer, bool]) -> Offer | None:
    """The first release that is not rejected or waiting, or None if that one answers already.

    `waiting` says of each release that backs off whether it also stops the download of those after it.
    """
    record = state.record
    serving = state.serving_offer
    answers = serving is not None and not record.rejection(serving)

    def drawbacks(build: Installed) -> tuple[bool, bool]:
        withdrawn = build.offer.version in state.listing.withdrawn and build.offer != record.pin
        return build.folder in state.damaged, withdrawn

    # With nothing to answer, what is here comes first: it needs no network and no build.
    still_chosen = [build for build in record.earlier if build.offer in chosen]
    at_hand = [] if answers or record.live is None else [record.live, *record.older(), *still_chosen]
    first = [build.offer for build in sorted(at_hand, key=drawbacks)]
    last = [build.offer for build in sorted(record.kept(), key=drawbacks)]
    may_download = True
    for offer in (*first, *chosen, *last):
        if record.rejection(offer):
            continue
        if offer == serving:
            return None
        if offer not in waiting and (may_download or offer in last):
            return offer
        if answers and waiting.get(offer):
            # A poor link or a lack of memory is no reason to fetch and build a release that has been superseded.
            may_download = False
    return None


def _waiting(state: ModelState, now: float) -> dict[Offer, Backoff]:
    """The releases that may not be tried yet. A failure to build one again does not stop its old build starting."""
    return {
        offer: backoff
        for offer, backoff in state.backoffs.items()
        if backoff.until > now and (backoff.of_start or not _startable(state, offer))
    }


def _startable(state: ModelState, offer: Offer) -> Installed | None:
    """Its build, if only a worker has to be started."""
    build = state.record.installed(offer) or state.record.cleared(offer)
    if build is None or build.folder in state.damaged or offer == state.serving_offer:
        return None
    return build


def _is_restarting(state: ModelState, backoffs: Mapping[Offer, Backoff]) -> bool:
    """Nothing answers, but a build that is here will soon be started again."""
    hopeful = [offer for offer, backoff in backoffs.items() if backoff.is_hopeful and not state.record.rejection(offer)]
    return state.serving is None and any(_startable(state, offer) for offer in hopeful)


def is_stranded(state: ModelState) -> bool:
    record = state.record
    if state.serving is not None or record.live is None:
        return False
    return not any(_startable(state, kept.offer) for kept in record.kept() if not record.rejection(kept.offer))


def _is_rebuilding(state: ModelState, backoffs: Mapping[Offer, Backoff]) -> bool:
    """It is stranded, but a release will soon be built again."""
    wanted = {*_chosen(state), *(kept.offer for kept in state.record.kept())}
    return is_stranded(state) and any(
        backoff.is_hopeful and backoff.fault is not Fault.INTERRUPTED
        for offer, backoff in backoffs.items()
        if offer in wanted and not state.record.rejection(offer)
    )


def trial_comes_last(state: ModelState, offer: Offer) -> bool:
    """Whether the device should first be on the best of the other releases, to have that to compare `offer` with."""
    record = state.record
    has_trial = offer in state.asks_for_trial or record.awaits_trial(offer)
    if not has_trial or record.pin or record.installed(offer) or record.cleared(offer):
        return False
    if offer == state.listing.candidate:
        return True
    if record.live is None:
        return False
    if offer.version < record.live.offer.version:
        # Going back is urgent, so only a version that is at hand will do.
        return any(kept.offer.version < offer.version and state.is_fit(kept.offer) for kept in record.earlier)
    return not state.is_fit(record.live.offer)


def reason_to_skip_trial(state: ModelState) -> str | None:
    new = state.record.trial_build()
    live = state.serving
    assert new is not None
    if state.record.pin == new.offer:
        return "An operator pinned it."
    if live is None or not state.is_fit(live.offer):
        return "There was no fit version to compare it with."
    if new.lineage == live.lineage and new.offer.version < live.offer.version:
        return "The device was going back to it."
    return None


def _needs_trial(state: ModelState, offer: Offer | None) -> bool:
    return offer is not None and state.record.awaits_trial(offer) and not reason_to_skip_trial(state)


def _trial_can_run(state: ModelState, offer: Offer | None) -> bool:
    """An outdated build is made again first, and its trial then goes on from where it stood."""
    build = state.record.trial_build()
    return build is not None and _needs_trial(state, offer) and not state.is_outdated(build)


def trial_is_obsolete(state: ModelState) -> bool:
    """Whether a build is held for a trial that is of no more use."""
    record = state.record
    offers = state.listing.offers
    new = record.trial_build()
    if new is None or record.pin == new.offer or not offers:
        return False
    if new.offer not in offers:
        return True
    if record.pin or record.live is None:
        return False
    live = record.live.offer
    return live in offers and live.version > new.offer.version and not record.rejection(live)


# What events change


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
            return replace(state, asks_for_trial=state.asks_for_trial | {_attempt(state).offer})
        case ev.Downloaded():
            return _recording(state, Step.BUILDING)
        case ev.Built():
            if state.conditions.stop_first and state.serving and state.serving.offer == _attempt(state).offer:
                # The live version is built again only once, since each try keeps callers waiting.
                state = _up_to_date(state, state.serving)
            return _recording(state, Step.PROVING)
        case ev.Proved():
            return _proved(state, event)
        case ev.NotSaved() if state.step is Step.SAVING:
            return replace(state, attempt=replace(_attempt(state), not_saved=event))
        case ev.Failed():
            return _failed(state, event)
        case ev.Discard():
            failure = _attempt(state).not_saved
            return _backing_off(state, _attempt(state).offer, failure) if failure else state
        case ev.KeepForTrial():
            return _succeeded(replace(state, record=to_store(state)))
        case ev.TrialProgressed(against, evidence):
            return _trial_changed(state, against=against, evidence=evidence)
        case ev.TrialEnded(outcome, note, at):
            offer = _trial(state).offer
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
            return _rested(state)
        case ev.Pinned(offer):
            return _hurried(replace(state, record=replace(record, pin=offer)))
        case ev.Forgiven(offers):
            rejected = tuple(rejection for rejection in record.rejected if rejection.offer not in offers)
            return _hurried(replace(state, record=replace(record, rejected=rejected)))
        case ev.Hurried():
            return _hurried(state)
        case ev.Reloaded(store_changed):
            if store_changed and state.step is Step.DOWNLOADING:
                state = replace(state, attempt=replace(_attempt(state), stale=True))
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
    offer = offer or _attempt(state).offer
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
    return replace(state, attempt=replace(_attempt(state), proved=build, trial_terms=terms))


def _repaired(old: Installed, new: Installed) -> Installed:
    return replace(new, probation_left=old.probation_left)


def _failed(state: ModelState, failure: ev.Failed) -> ModelState:
    if state.step is Step.REPAIRING:
        assert state.record.step is not None
        return _backing_off(state, state.record.step.offer, failure)
    if state.step is Step.SHADOW:
        offer = _trial(state).offer
        if failure.fault is Fault.RELEASE:
            # It was proved here, so its build has been damaged since.
            state = _abandoned(state, failure.problem)
            failure = replace(failure, problem=f"It will be built again. {failure.problem}")
        return _backing_off(state, offer, failure)

    offer = _attempt(state).offer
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
    attempt = _attempt(state)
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


def _rested(state: ModelState) -> ModelState:
    """With nothing left to do, drop the back-offs that no longer matter, and settle what callers are told."""
    record = state.record
    relevant = {*state.listing.offers, record.pin, *(kept.offer for kept in record.kept())}
    backoffs = {offer: backoff for offer, backoff in state.backoffs.items() if offer in relevant}
    # A repair that was cut short is taken up again only when the damage has been found anew.
    is_repair = record.step is not None and record.step.name == Step.REPAIRING.value
    if record.step and state.listing.offers and record.step.offer not in backoffs and not is_repair:
        record = replace(record, step=None)
    absence = state.absence
    if state.serving is None and not _is_restarting(state, backoffs) and not _is_rebuilding(state, backoffs):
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
    return replace(state, record=replace(state.record, trial=replace(_trial(state), **changes)))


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


def _attempt(state: ModelState) -> Attempt:
    assert state.attempt is not None
    return state.attempt


def _trial(state: ModelState) -> TrialRecord:
    assert state.record.trial is not None
    return state.record.trial
