"""Points channels at releases that are already signed. That needs only the rollout key."""

import difflib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from agent.errors import FieldmodelError
from agent.publisher.catalog import Catalog
from agent.publisher.compatibility import changes_between, fetch_label_files
from agent.publisher.repository import Repository
from model_contracts.channel import DEFAULT_CHANNEL, Candidate, Channel, Entry, Ref
from model_contracts.errors import suggest


@dataclass(frozen=True)
class Moved:
    before: Entry
    after: Entry
    # What the user may not have meant.
    warnings: tuple[str, ...] = ()


class _Unchanged(Exception):
    """Ends a change that changes nothing. Signing the same again would make every device fetch it."""


def point(catalog: Catalog, channel: str, name: str, after: Entry) -> Moved:
    """Set a model's entry on a channel, in the catalog only."""
    catalog.refuse_unportable(channel, name)
    before = catalog.entry(channel, name)
    moved = Moved(before, after, tuple(_warnings(catalog, channel, name, before, after)))
    catalog.set_entry(channel, name, after)
    return moved


def _warnings(catalog: Catalog, channel: str, name: str, before: Entry, after: Entry) -> Iterator[str]:
    if channel not in catalog.channels and catalog.channels and channel != DEFAULT_CHANNEL:
        yield f"Channel {channel!r} is new. Only devices that have `--channel {channel}` follow it."
    others = [other for other, _ in catalog.offered(channel) if other != name]
    alike = difflib.get_close_matches(name.lower(), others, n=1, cutoff=0.8)
    if alike and not before.releases():
        yield (
            f"{name!r} is a new model on this channel, beside {alike[0]!r}. If the name is a slip, "
            "take it back with `fieldmodel store retire`."
        )
    if after.candidate and not after.stable and after.candidate.percent < 100:
        yield (
            f"Nothing is stable on channel {channel!r}, so the other {100 - after.candidate.percent:g}% of devices get "
            f"no version of {name!r}. To give it to all, finish the rollout."
        )
    old = before.candidate
    adds_release = any(release not in before.releases() for release in after.releases())
    if old and old.release not in after.releases() and adds_release:
        yield ends_rollout(old)


def ends_rollout(old: Candidate) -> str:
    return f"This ends the rollout of version {old.release.version}, which was the candidate for {old.percent:g}%."


def move(
    repository: Repository,
    channel: str,
    name: str,
    edit: Callable[[Catalog, Entry], Entry],
    *,
    everything: bool = False,
) -> Moved:
    """Apply `edit` to a model's entry on a channel, and sign the result."""

    def apply(catalog: Catalog) -> Moved:
        catalog.require_model(name)
        before = catalog.entry(channel, name)
        after = edit(catalog, before)
        if after == before:
            raise _Unchanged(Moved(before, after))
        return point(catalog, channel, name, after)

    try:
        return repository.change(apply, everything=everything)
    except _Unchanged as unchanged:
        moved: Moved = unchanged.args[0]
        return moved


def entry_of(catalog: Catalog, channel: str, name: str) -> Entry:
    """Refuses a model or a channel that is not there."""
    catalog.require_readable(channel)
    if name in catalog.channels.get(channel, Channel()).models:
        return catalog.entry(channel, name)
    catalog.require_model(name)
    if channel not in catalog.channels:
        raise FieldmodelError(f"The store has no channel {channel!r}. {suggest(channel, catalog.channels)}")
    raise FieldmodelError(f"Channel {channel!r} does not have {name!r}. See `fieldmodel store list`.")


def _candidate(catalog: Catalog, channel: str, name: str) -> Candidate:
    candidate = entry_of(catalog, channel, name).candidate
    if candidate is None:
        raise FieldmodelError(
            f"Channel {channel!r} has no candidate for {name!r}. Make one with `publish --percent` or "
            "`promote --percent`."
        )
    return candidate


def with_share(entry: Entry, release: Ref, percent: float) -> Entry:
    """Setting the same share again does not restart its dwell time."""
    same = entry.candidate and (entry.candidate.release, entry.candidate.percent) == (release, percent)
    return entry if same else entry.with_candidate(release, percent, int(time.time()))


def set_share(repository: Repository, channel: str, name: str, percent: float) -> Moved:
    return move(
        repository, channel, name, lambda c, entry: with_share(entry, _candidate(c, channel, name).release, percent)
    )


def finish(repository: Repository, channel: str, name: str) -> Moved:
    return move(repository, channel, name, lambda c, entry: entry.with_stable(_candidate(c, channel, name).release))


def promote(
    repository: Repository,
    name: str,
    source: str,
    target: str,
    version: int | None,
    percent: float | None,
    *,
    again: bool = False,
) -> Moved:
    """Offer a release of channel `source`, by default its stable one, on channel `target`."""

    def offer(catalog: Catalog, entry: Entry) -> Entry:
        origin = entry_of(catalog, source, name)
        release = origin.stable
        if version is not None:
            release = next((ref for ref in origin.releases() if ref.version == version), None)
        if release is None:
            lacking = "stable release" if version is None else f"version {version}"
            offered = ", ".join(str(ref.version) for ref in origin.releases()) or "none"
            raise FieldmodelError(
                f"Channel {source!r} has no {lacking} of {name!r}. Give --version one that it offers: {offered}."
            )
        if release == entry.stable:
            return entry
        if release.version in entry.withdrawn and not again:
            raise FieldmodelError(
                f"Version {release.version} of {name!r} was withdrawn from channel {target!r}. Nothing was changed. "
                "To offer it there all the same, add --again; devices that rejected it will still not take it."
            )
        if entry.stable:
            _check_upgrade(catalog, name, entry.stable.version, release.version, target)
        return entry.with_stable(release) if percent is None else with_share(entry, release, percent)

    return move(repository, target, name, offer)


def roll_back(repository: Repository, channel: str, name: str, to: int | None) -> Moved:
    """Withdraw the candidate if there is one, and otherwise the stable release."""

    def withdraw(catalog: Catalog, entry: Entry) -> Entry:
        offered = entry_of(catalog, channel, name).releases()
        if to is not None:
            return entry.rolled_back_to(catalog.ref(name, to))
        if entry.candidate:
            return entry.without_candidate()
        if len(offered) < 2:
            raise FieldmodelError(
                f"Channel {channel!r} has no earlier release of {name!r}. Name a version with --to, "
                "or see `fieldmodel store retire`."
            )
        return entry.rolled_back_to(offered[1])

    return move(repository, channel, name, withdraw)


def retire(repository: Repository, channel: str, name: str, delete_after: float | None) -> Moved:
    """Take a model off a channel. Having devices delete it needs the publishing key."""
    deleting = delete_after is not None

    def apply(catalog: Catalog) -> Moved:
        if deleting:
            catalog.allow_deleting(channel, name, allowed=True)
        return point(catalog, channel, name, entry_of(catalog, channel, name).retired(delete_after))

    return repository.change(apply, everything=deleting)


def _check_upgrade(catalog: Catalog, name: str, old: int, new: int, channel: str) -> None:
    if new < old:
        raise FieldmodelError(
            f"Channel {channel!r} is on version {old} of {name!r}, which is newer than {new}. "
            f"To go back, run `fieldmodel store rollback` with --to {new}."
        )
    before = catalog.manifest(name, old)
    after = catalog.manifest(name, new)
    if after.last_breaking > old:
        # The publishing key has allowed a break since `old`. Without that, devices would reject one.
        return
    old_files = fetch_label_files(catalog, before)
    new_files = fetch_label_files(catalog, after)
    if changes := changes_between(before.contents, old_files, after.contents, new_files):
        raise FieldmodelError(
            f"Version {new} would break programs that call version {old} on channel {channel!r}: "
            f"{'; '.join(changes)}. Nothing was changed. If they are ready for that, publish it again with --breaking."
        )
