"""Points channels at releases that are already signed. All of it needs only the rollout key."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from agent.errors import FieldmodelError
from agent.publisher.catalog import Catalog
from agent.publisher.signing import Repository
from model_contracts.channel import Candidate, Entry, Ref
from model_contracts.errors import suggest
from model_contracts.interface import breaking_changes


@dataclass(frozen=True)
class Moved:
    before: Entry
    after: Entry


class _Unchanged(Exception):
    """Signing the same again would make every device fetch it."""


def move(repository: Repository, channel: str, name: str, edit: Callable[[Catalog, Entry], Entry]) -> Moved:
    def apply(catalog: Catalog) -> Moved:
        catalog.require_model(name)
        before = catalog.entry(channel, name)
        if (after := edit(catalog, before)) == before:
            raise _Unchanged(Moved(before, after))
        catalog.set_entry(channel, name, after)
        return Moved(before, after)

    try:
        return repository.change(apply)
    except _Unchanged as unchanged:
        moved: Moved = unchanged.args[0]
        return moved


def entry_of(catalog: Catalog, channel: str, name: str) -> Entry:
    """Refuses a model or a channel that is not there."""
    catalog.require_model(name)
    if channel not in catalog.channels:
        raise FieldmodelError(f"The store has no channel {channel!r}. {suggest(channel, catalog.channels)}")
    if name not in catalog.channels[channel].models:
        raise FieldmodelError(f"Channel {channel!r} does not have {name!r}. See `fieldmodel store list`.")
    return catalog.entry(channel, name)


def _candidate(catalog: Catalog, channel: str, name: str) -> Candidate:
    if (candidate := entry_of(catalog, channel, name).candidate) is None:
        raise FieldmodelError(
            f"Channel {channel!r} has no candidate for {name!r}. Make one with `publish --percent` or "
            "`promote --percent`."
        )
    return candidate


def with_share(entry: Entry, release: Ref, percent: float) -> Entry:
    same = entry.candidate and (entry.candidate.release, entry.candidate.percent) == (release, percent)
    return entry if same else entry.with_candidate(release, percent, int(time.time()))


def set_share(repository: Repository, channel: str, name: str, percent: float) -> Moved:
    return move(
        repository, channel, name, lambda c, entry: with_share(entry, _candidate(c, channel, name).release, percent)
    )


def finish(repository: Repository, channel: str, name: str) -> Moved:
    return move(repository, channel, name, lambda c, entry: entry.with_stable(_candidate(c, channel, name).release))


def promote(
    repository: Repository, name: str, source: str, target: str, version: int | None, percent: float | None
) -> Moved:
    """By default, the stable release of `source`."""

    def point(catalog: Catalog, entry: Entry) -> Entry:
        origin = entry_of(catalog, source, name)
        release = (
            origin.stable if version is None else next((r for r in origin.releases() if r.version == version), None)
        )
        if release is None:
            lacking = "stable release" if version is None else f"version {version}"
            offered = ", ".join(str(ref.version) for ref in origin.releases()) or "none"
            raise FieldmodelError(
                f"Channel {source!r} has no {lacking} of {name!r}. Give --version one that it offers: {offered}."
            )
        if release == entry.stable:
            return entry
        if entry.stable:
            _check_step(catalog, name, entry.stable.version, release.version, target)
        return entry.with_stable(release) if percent is None else with_share(entry, release, percent)

    return move(repository, target, name, point)


def _check_step(catalog: Catalog, name: str, old: int, new: int, channel: str) -> None:
    if new < old:
        raise FieldmodelError(
            f"Channel {channel!r} is on version {old} of {name!r}, which is newer than {new}. "
            f"To go back, run `fieldmodel store rollback` with --to {new}."
        )
    before, after = catalog.manifest(name, old), catalog.manifest(name, new)
    # Devices would reject it, since only the publishing key can allow this.
    if after.last_breaking <= old and (
        changes := breaking_changes(before.contents.signatures, after.contents.signatures)
    ):
        raise FieldmodelError(
            f"Version {new} would break programs that call version {old} on channel {channel!r}: "
            f"{'; '.join(changes)}. Nothing was changed. If they are ready for that, publish it again with --breaking."
        )
