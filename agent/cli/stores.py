"""The `store` commands, and how any command opens a store."""

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from typer.core import TyperArgument, TyperOption

from agent.cli.options import (
    AnyChannel,
    Channel,
    Command,
    Json,
    Keys,
    ModelName,
    Root,
    RootInKeys,
    Store,
    with_access,
)
from agent.cli.terminal import complain, print_json, say, size
from agent.errors import FieldmodelError, UsageError
from agent.settings.run import gather_access
from model_contracts.channel import DEFAULT_CHANNEL
from model_contracts.notes import ReleaseNotes

if TYPE_CHECKING:
    from agent.publisher.catalog import Catalog
    from agent.publisher.repository import Repository

app = typer.Typer(
    help="Make a store, and look after it.\n\nIn place of `--store STORE`, the store may be the first argument.",
    no_args_is_help=True,
)

Expires = Annotated[
    float | None,
    typer.Option(
        metavar="DAYS", min=0.00001, help="Have devices refuse the store this long after its last change or refresh."
    ),
]


class _StoreCommand(Command):
    """Given one argument too many, takes the first for `--store`, as in `store rollback STORE NAME`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, TyperOption)]
        flags_with_value = {flag for option in options if not option.is_flag for flag in option.opts}
        positional = [
            index
            for index, (before, word) in enumerate(zip(["", *args], args, strict=False))
            if not word.startswith("-") and before not in flags_with_value
        ]
        declared = sum(isinstance(param, TyperArgument) for param in self.params)
        has_flag = any(word.partition("=")[0] == "--store" for word in args)
        if len(positional) > declared and not has_flag:
            store = args.pop(positional[0])
            args = ["--store", store, *args]
        return super().parse_args(ctx, args)


class KeyName(StrEnum):
    publish = "publish"
    rollout = "rollout"
    root = "root"
    spare = "spare"


def open_repository(store: str, keys: Path, flags: dict[str, Any], root_key: Path | None = None) -> "Repository":
    from agent.publisher.keys import Keyring
    from agent.publisher.repository import Repository
    from agent.store.locations import open_writer

    extra_keys = (root_key,) if root_key else ()
    return Repository(open_writer(store, gather_access(flags)), Keyring(keys, extra_keys))


def open_catalog(store: str, root: Path | None, keys: Path | None, flags: dict[str, Any]) -> "Catalog":
    """With no root file, the store's own first root is trusted."""
    from agent.publisher.catalog import read_catalog
    from agent.store.locations import open_reader
    from agent.store.transfer import Downloader
    from agent.store.trust import read_root

    access = gather_access(flags)
    link = Downloader(open_reader(store, access), access.rate_limit)
    root_file = _root_file(store, root, keys)
    return read_catalog(link, read_root(root_file) if root_file else None)


def _open_latest_catalog(store: str, root: Path | None, keys: Path | None, flags: dict[str, Any]) -> "Catalog":
    """Refuses a store that has gone backwards, if there is a key folder to tell by."""
    from agent.publisher.memory import PublisherMemory, refuse_if_behind

    if keys is None and store == os.environ.get("FIELDMODEL_STORE") and os.environ.get("FIELDMODEL_KEYS"):
        folder: Path | None = Path(os.environ["FIELDMODEL_KEYS"])
    else:
        folder = keys
    remembered = PublisherMemory(folder).read() if folder else []
    catalog = open_catalog(store, root, keys, flags)
    if folder:
        refuse_if_behind(remembered, catalog, folder)
    return catalog


def _root_file(store: str, root: Path | None, keys: Path | None) -> Path | None:
    if root:
        return root
    if keys:
        return keys / "root.json"
    # The variables describe one store. Any other would fail to verify against their root.
    if store != os.environ.get("FIELDMODEL_STORE"):
        return None
    if named_root := os.environ.get("FIELDMODEL_ROOT"):
        return Path(named_root).expanduser()
    if named_keys := os.environ.get("FIELDMODEL_KEYS"):
        return Path(named_keys, "root.json")
    return None


@app.command(cls=_StoreCommand)
@with_access
def init(store: Store, keys: Keys, expires: Expires = None, **flags: Any) -> None:
    """Make a store, its keys, and KEY_DIR/root.json for the devices.

    If KEY_DIR has keys already, this replaces a lost store with one that the same devices trust.
    """
    from agent.publisher import roots

    repository = open_repository(store, keys, flags)
    location = repository.store.location
    if keys.resolve().is_relative_to(Path(location).resolve()):
        raise FieldmodelError(f"{keys} is inside the store, where every device could read it. Put --keys elsewhere.")
    if any(Path(location).glob("*.key")):
        raise FieldmodelError(f"{location} holds private keys, and every device can read a store. Name another place.")
    if not roots.init(repository.store, repository.keys, expires):
        say(f"Made the store {location} for the keys already in {keys}. Devices that trust them will follow it.")
        return
    say(f"Made the store {location}, and its keys in {keys}.")
    say(f"  Give {keys / 'root.json'} to each device. It is public.")
    say(f"  Move the two keys in {keys / 'offline'} to two safe places. Only `store rotate` needs one.")


@app.command("list", cls=_StoreCommand)
@with_access
def list_releases(
    store: Store, root: Root = None, keys: RootInKeys = None, as_json: Json = False, **flags: Any
) -> None:
    """Show each release, its download size, its channels and its notes."""
    from agent.fleet import formatting
    from agent.publisher import maintenance

    catalog = open_catalog(store, root, keys, flags)
    releases = maintenance.describe(catalog)
    for channel, problem in catalog.unread.items():
        complain(f"Warning: Channel {channel!r} cannot be read. {problem}")
    if as_json:
        print_json({"releases": releases})
        return
    width = max((len(release["name"]) for release in releases), default=0)
    for release in releases:
        about = "(manifest unreadable)"
        if release["published"]:
            about = f"{release['published']}  {size(release['download_bytes']):>9}"
        roles = ", ".join(_role(channel, place) for channel, place in release["channels"].items())
        say(f"{release['name']:<{width}}  {release['version']:>3}  {about}  {roles}".rstrip())
        if notes := msgspec.convert(release, ReleaseNotes).line():
            say(f"{'':<{width}}       {formatting.one_line(notes)}")
    if not releases:
        say("The store has no releases yet.")


def _role(channel: str, place: dict[str, Any]) -> str:
    share = f" for {place['percent']:g}%" if "percent" in place else ""
    return f"{place['role']}{share} on {channel}"


@app.command(cls=_StoreCommand)
@with_access
def diff(
    store: Store,
    name: ModelName,
    old: Annotated[int, typer.Argument(metavar="A", help="A version.")],
    new: Annotated[int, typer.Argument(metavar="B", help="Another, usually a later one.")],
    root: Root = None,
    keys: RootInKeys = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Show what changed between two versions: notes, settings, inputs and outputs, weights, files and samples."""
    from agent.cli import release_diff
    from agent.publisher import differences

    found = differences.between(open_catalog(store, root, keys, flags), name, old, new)
    if as_json:
        print_json(found)
    else:
        release_diff.show(found)


@app.command(cls=_StoreCommand)
@with_access
def verify(store: Store, root: Root = None, keys: RootInKeys = None, **flags: Any) -> None:
    """Check every signature, and read every file."""
    from agent.fleet import formatting
    from agent.publisher import maintenance

    catalog = _open_latest_catalog(store, root, keys, flags)
    count, problems = maintenance.verify(catalog)
    for problem in problems:
        say(problem)
    if problems:
        raise FieldmodelError("The store is not sound. Restore those files, or publish the model again.")
    caveat = "" if _root_file(store, root, keys) else " Its root was taken on trust; give --root to check that too."
    say(f"The store is sound: {formatting.count(len(catalog.releases), 'release')}, {count} files.{caveat}")


@app.command(cls=_StoreCommand)
@with_access
def prune(
    store: Store,
    keys: Keys,
    keep: Annotated[int, typer.Option(metavar="N", min=1, help="Also keep each model's newest N releases.")] = 10,
    grace: Annotated[
        float,
        typer.Option(metavar="HOURS", min=0, help="Delete a file only this long after a prune found it unused."),
    ] = 24,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="NAME:VERSION", help="Delete this release, however new. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    **flags: Any,
) -> None:
    """Delete old releases that no channel offers, and unused files. Needs the publishing key."""
    from agent.publisher import pruning

    named = [text.rpartition(":") for text in drop or ()]
    if not all(name and version.isdecimal() for name, _, version in named):
        raise UsageError("Write --drop as NAME:VERSION, such as digits:7.")
    unwanted = {(name, int(version)) for name, _, version in named}
    pruned = pruning.prune(open_repository(store, keys, flags), keep, grace, unwanted, dry_run=dry_run)
    releases = ", ".join(f"{name} {version}" for name, version in pruned.releases) or "none"
    would_be = "that would be " if dry_run else ""
    say(f"Releases {would_be}dropped: {releases}.")
    say(f"Files {would_be}deleted: {pruned.files} ({size(pruned.bytes)}).")
    if pruned.waiting:
        say(f"Files left for a later prune, once they have been unused for {grace:g} hours: {pruned.waiting}.")


@app.command(cls=_StoreCommand)
@with_access
def export(
    store: Store,
    destination: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to copy it, such as a USB stick.")],
    channel: AnyChannel = None,
    root: Root = None,
    keys: RootInKeys = None,
    **flags: Any,
) -> None:
    """Copy what devices need to a folder, with the same signatures. A second run copies only what is new."""
    from agent.fleet import formatting
    from agent.publisher import maintenance

    releases = maintenance.export(_open_latest_catalog(store, root, keys, flags), destination.absolute(), channel)
    exported = formatting.count(len(releases), "release")
    say(f"Exported {exported} to {destination}. On a device, run `fieldmodel update --from FOLDER`.")


@app.command(cls=_StoreCommand)
@with_access
def rotate(
    store: Store,
    keys: Keys,
    replace: Annotated[
        list[KeyName] | None,
        typer.Option(metavar="KEY", help="publish, rollout, root or spare. Repeatable. Default: the first two."),
    ] = None,
    root_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The root key or its spare, if not in KEY_DIR.")
    ] = None,
    drop_unknown: Annotated[
        bool, typer.Option("--drop-unknown", help="After a theft, drop the channels and files that cannot be read.")
    ] = False,
    **flags: Any,
) -> None:
    """Replace lost or stolen keys. Needs the root key or its spare."""
    from agent.publisher import roots

    names = [name.value for name in dict.fromkeys(replace or [KeyName.publish, KeyName.rollout])]
    repository = open_repository(store, keys, flags, root_key)
    root_version = roots.rotate(repository, names, drop_unknown=drop_unknown)
    say(f"The store's root is now version {root_version}. New keys:")
    for name in names:
        say(f"  {repository.keys.path(name)}")
    say("If a key was stolen, look in `fieldmodel store list` for releases that you did not publish.")


@app.command(cls=_StoreCommand)
@with_access
def refresh(store: Store, keys: Keys, expires: Expires = None, **flags: Any) -> None:
    """Sign the store again, to postpone its expiry. Needs only the rollout key."""
    from agent.publisher import maintenance

    until = maintenance.refresh(open_repository(store, keys, flags), expires)
    say(f"The store is now good until {until:%Y-%m-%d %H:%M} UTC.")


@app.command(cls=_StoreCommand)
@with_access
def recover(store: Store, keys: Keys, **flags: Any) -> None:
    """Mend a store that was restored from a backup. Needs the publishing key.

    It puts the channels back as they were last signed with KEY_DIR, and keeps lost version numbers from being reused.
    """
    from agent.publisher import maintenance

    lost = maintenance.recover(open_repository(store, keys, flags))
    say("The channels are as they were last signed. Devices follow at their next poll.")
    if lost:
        say(f"These releases were not in the backup: {', '.join(f'{name} {version}' for name, version in lost)}.")
        say("Devices that run one go back to an earlier release until you publish it again.")


@app.command(cls=_StoreCommand)
@with_access
def rollback(
    store: Store,
    name: ModelName,
    keys: Keys,
    to: Annotated[int | None, typer.Option(metavar="VERSION", help="Make this version stable. Safe to repeat.")] = None,
    channel: Channel = DEFAULT_CHANNEL,
    **flags: Any,
) -> None:
    """Withdraw a release from every device. Needs only the rollout key.

    It withdraws the candidate if there is one, and otherwise the stable release. Run twice, it withdraws two releases.
    """
    from agent.publisher import rollouts

    moved = rollouts.roll_back(open_repository(store, keys, flags), channel, name, to)
    withdrawn = [str(ref.version) for ref in moved.before.releases() if ref.version in moved.after.withdrawn]
    if withdrawn:
        say(f"Withdrew version {', '.join(withdrawn)}.")
    if stable := moved.after.stable:
        say(f"Version {stable.version} of {name} is stable on channel {channel}. Devices follow at their next poll.")
    else:
        say(f"Channel {channel} has no other release of {name}, so devices that took that one go on answering from it.")
    if to in moved.before.withdrawn:
        complain(f"Warning: Version {to} had been withdrawn. Devices that rejected it will still not take it.")


@app.command(cls=_StoreCommand)
@with_access
def retire(
    store: Store,
    name: ModelName,
    keys: Keys,
    delete_after: Annotated[
        int | None,
        typer.Option(
            metavar="SECONDS",
            min=0,
            max=10**9,
            help="Have each device delete it after this long without a call. Needs the publishing key.",
        ),
    ] = None,
    channel: Channel = DEFAULT_CHANNEL,
    **flags: Any,
) -> None:
    """Take a model off a channel. Needs only the rollout key."""
    from agent.publisher import rollouts

    before = rollouts.retire(open_repository(store, keys, flags), channel, name, delete_after).before
    say(f"Retired {name} from channel {channel}. No more devices take it.")
    if delete_after is None:
        say("Those that have it go on answering. To free their memory and disk, run this again with --delete-after.")
    else:
        say(f"Each that has it deletes it once nothing has called it for {delete_after} s, unless it is pinned there.")
    if before.stable:
        say(f"To undo this, run `fieldmodel store rollback` with --channel {channel} --to {before.stable.version}.")
