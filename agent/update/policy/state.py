"""What is known of one model, and the table of the steps that it may go through."""

from collections.abc import Mapping
from enum import Enum

from msgspec import Struct

from agent.install.source import Listing
from agent.state.record import Installed, ModelRecord, Offer, TrialRecord
from agent.update import events as ev
from agent.update.backoff import Backoff
from model_contracts.shadow import ShadowConfig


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


def attempt_of(state: ModelState) -> Attempt:
    assert state.attempt is not None
    return state.attempt


def trial_of(state: ModelState) -> TrialRecord:
    assert state.record.trial is not None
    return state.record.trial
