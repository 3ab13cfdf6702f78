"""Which release a device should work on next, and whether it must first wait for a window or pass a trial."""

import math
from collections.abc import Mapping, Sequence

from agent.state.record import Installed, Offer
from agent.update.backoff import Backoff, Fault
from agent.update.policy.state import (
    ModelState,
)


def next_release(state: ModelState, now: float) -> Offer | None:
    """The release to work on now. It is the live one if that is to be built again."""
    waiting = waiting_releases(state, now)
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
    chosen = chosen_releases(state)
    blocked = {offer: not backoff.spares_others for offer, backoff in waiting.items()}
    offer = _first_usable(state, chosen, blocked)
    if offer is None:
        return None
    if not startable_build(state, offer) and is_restarting(state, waiting):
        # One failure to start a worker is no reason to skip a trial, or to keep callers waiting for a build.
        return None
    if trial_comes_last(state, offer):
        others = [other for other in chosen if other != offer]
        # Wait for a release to compare with, unless each that would do has failed too often.
        given_up = {other: False for other, backoff in waiting.items() if not backoff.is_hopeful}
        if _first_usable(state, others, given_up):
            return _first_usable(state, others, blocked)
    return offer


def chosen_releases(state: ModelState) -> Sequence[Offer]:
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


def waiting_releases(state: ModelState, now: float) -> dict[Offer, Backoff]:
    """The releases that may not be tried yet. A failure to build one again does not stop its old build starting."""
    return {
        offer: backoff
        for offer, backoff in state.backoffs.items()
        if backoff.until > now and (backoff.of_start or not startable_build(state, offer))
    }


def startable_build(state: ModelState, offer: Offer) -> Installed | None:
    """Its build, if only a worker has to be started."""
    build = state.record.installed(offer) or state.record.cleared(offer)
    if build is None or build.folder in state.damaged or offer == state.serving_offer:
        return None
    return build


def is_restarting(state: ModelState, backoffs: Mapping[Offer, Backoff]) -> bool:
    """Nothing answers, but a build that is here will soon be started again."""
    hopeful = [offer for offer, backoff in backoffs.items() if backoff.is_hopeful and not state.record.rejection(offer)]
    return state.serving is None and any(startable_build(state, offer) for offer in hopeful)


def is_stranded(state: ModelState) -> bool:
    record = state.record
    if state.serving is not None or record.live is None:
        return False
    return not any(startable_build(state, kept.offer) for kept in record.kept() if not record.rejection(kept.offer))


def is_rebuilding(state: ModelState, backoffs: Mapping[Offer, Backoff]) -> bool:
    """It is stranded, but a release will soon be built again."""
    wanted = {*chosen_releases(state), *(kept.offer for kept in state.record.kept())}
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


def trial_can_run(state: ModelState, offer: Offer | None) -> bool:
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
