"""The messages between the policy and the updater. `policy.TRANSITIONS` says in which steps each may come.

An event is something that has happened. An action is something that the policy wants done. The updater applies each
action as it begins it, so an action is also the event "this has begun".

`now` is in seconds of a monotonic clock. `at` is the time of day, which is stored for people and decides nothing.
"""

from msgspec import Struct

from agent.install.source import Listing
from agent.state.record import Installed, Offer, Outcome
from agent.update.backoff import Fault
from model_contracts.shadow import Evidence, ShadowConfig


class Event(Struct, frozen=True):
    pass


class Action(Event, frozen=True):
    pass


class Wait(Struct, frozen=True):
    """There is nothing to do before the next event, or before `until`."""

    until: float | None = None


# Actions that take time. One is under way at most.


class Install(Action, frozen=True):
    """Download, build and prove a release."""

    offer: Offer
    now: float


class Start(Action, frozen=True):
    """Start a worker on a build that is here, in order to switch to it."""

    build: Installed
    # Find out that the disk is full before the live worker is stopped for this one, and not after.
    check_disk: bool


class Resume(Action, frozen=True):
    """Start a worker on the build that is on record as live. That is no switch, so it needs no free disk."""

    build: Installed
    # Try to save the record before the worker starts.
    save_first: bool


class RunTrial(Action, frozen=True):
    """Run the shadow trial that is on record, from the evidence so far."""

    offer: Offer
    so_far: Evidence


class Repair(Action, frozen=True):
    """Make an earlier build again, which is damaged, so that there is something to roll back to."""

    build: Installed


class KeepForTrial(Action, frozen=True):
    """Keep the new build, and stop its worker. That has normal priority, so the trial starts one of its own."""


class Discard(Action, frozen=True):
    """Stop the new worker, which will not answer."""


class Cancel(Action, frozen=True):
    """Cut short the download, build, trial or repair."""


class Clean(Action, frozen=True):
    """Save the record, and delete the files that nothing needs."""


# Actions that are done at once.


class Serve(Action, frozen=True):
    """Send requests to the new worker, and let the old one finish its queue."""

    build: Installed
    now: float


class Evict(Action, frozen=True):
    """Take the live version away, with no more answers. Requests wait for the next."""

    now: float


class CountProbation(Action, frozen=True):
    now: float


class Inspect(Action, frozen=True):
    """Find out whether a build is outdated."""

    build: Installed


class SkipTrial(Action, frozen=True):
    reason: str


class AbandonTrial(Action, frozen=True):
    pass


class Rest(Action, frozen=True):
    """All that can be done for now has been. Forget what applied only to that work."""


# What the work under way reports.


class ManifestRead(Event, frozen=True):
    asks_for_trial: bool


class Downloaded(Event, frozen=True):
    pass


class Built(Event, frozen=True):
    pass


class Proved(Event, frozen=True):
    """A worker runs the build, and has given the right answers to its cases."""

    build: Installed
    now: float
    trial_terms: ShadowConfig | None = None


class Saved(Event, frozen=True):
    pass


class Failed(Event, frozen=True):
    fault: Fault
    problem: str
    now: float
    at: str
    # The wait is multiplied by this, so that a fleet does not try again all at once.
    jitter: float = 1


class NotSaved(Failed, frozen=True):
    pass


class TrialProgressed(Event, frozen=True):
    against: Offer
    evidence: Evidence


class TrialEnded(Event, frozen=True):
    outcome: Outcome
    note: str
    at: str


class Repaired(Event, frozen=True):
    """This has been proved, and takes the place of the earlier build of its release."""

    build: Installed


class Ended(Event, frozen=True):
    """Work that has no result is over."""


# News from outside.


class Conditions(Event, frozen=True):
    """The settings that the policy needs, and what the wall clock says of the update window."""

    probation: float = 0
    poll_seconds: float = 60
    stop_first: bool = False
    # None while it is open.
    window_opens: str | None = None


class Listed(Event, frozen=True):
    listing: Listing


class Inspected(Event, frozen=True):
    folder: str
    # The rules, the settings or the installed engines call for another build.
    outdated: bool
    # An earlier fieldmodel made it, under weaker rules.
    old_rules: bool = False


class FoundDamaged(Event, frozen=True):
    folder: str


class Released(Event, frozen=True):
    """A version that is no longer live has stopped, or a lease on it has ended."""

    folder: str


class WorkerGone(Event, frozen=True):
    """The live worker was stopped to make room, or died and cannot start again."""

    now: float


class FailedProbation(Event, frozen=True):
    offer: Offer
    reason: str
    at: str


class RolledBack(Event, frozen=True):
    offer: Offer
    at: str


class Pinned(Event, frozen=True):
    # None takes the pin away.
    offer: Offer | None


class Forgiven(Event, frozen=True):
    """An operator said `retry`, so these are no longer rejected."""

    offers: tuple[Offer, ...]


class Hurried(Event, frozen=True):
    """An operator is asking: forget the back-off and the window, until there is nothing left to do."""


class Reloaded(Event, frozen=True):
    store_changed: bool


class Booted(Event, frozen=True):
    """The first event. The record shows how the last run ended."""

    now: float
    at: str
    jitter: float = 1


class ShutDown(Event, frozen=True):
    """The last event of a run that ends cleanly."""
