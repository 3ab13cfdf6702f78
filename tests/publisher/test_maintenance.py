"""Making a store, publishing to it at once, and looking after it."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.errors import FieldmodelError
from agent.publisher import maintenance, rollouts, roots
from agent.publisher.catalog import read_catalog
from agent.publisher.keys import Keyring
from agent.store import layout
from agent.store.backend import Conflict, Missing
from agent.store.folder import FolderStore
from agent.store.transfer import Downloader
from model_contracts.channel import Entry, Ref
from tests.support.processes import WINDOWS, fieldmodel
from tests.support.releases import Team, heavy


def test_publishers_that_race_lose_nothing(team, shelf):
    packages = [shelf.line(slope).named(name) for slope in (1, 2, 3) for name in ("left", "right")]
    with ThreadPoolExecutor(len(packages)) as pool:
        published = list(pool.map(team.publish, packages))
    catalog = team.repository.read()
    assert {blob.sha256 for blob in catalog.releases.values()} == {each.id for each in published}
    assert catalog.versions("left") == catalog.versions("right") == [1, 2, 3]


def test_list_verify_prune_and_export(team, shelf, tmp_path):
    for step in range(1, 7):
        team.publish(heavy(shelf, step))
    team.publish(heavy(shelf, 7), percent=25)
    keys = ("--keys", team.keys)

    def roles(store):
        listing = json.loads(fieldmodel("store", "list", store, *keys, "--json").stdout)["releases"]
        return {release["version"]: release["channels"].get("default") for release in listing}

    offered = {n: {"role": "fallback"} for n in (3, 4, 5)} | {
        6: {"role": "stable"},
        7: {"role": "candidate", "percent": 25},
    }
    assert "line 1, line 2" in fieldmodel("store", "prune", team.store, *keys, "--keep=1", "--dry-run").stdout
    assert roles(team.store) == {1: None, 2: None} | offered
    count = len(list((team.store / "blobs").iterdir()))
    fieldmodel("store", "prune", team.store, *keys, "--keep=1", "--grace=0")
    assert len(list((team.store / "blobs").iterdir())) < count
    fieldmodel("store", "export", team.store, tmp_path / "stick")
    assert roles(tmp_path / "stick") == offered
    assert "sound: 5 releases" in fieldmodel("store", "verify", tmp_path / "stick", "--root", team.root).stdout

    stored = team.repository.read().manifest("line", 7).encodings[-1].stored
    (team.store / layout.blob_path(stored)).write_bytes(b"rot")
    assert f"version 7: blobs/{stored.sha256} is damaged" in fieldmodel("store", "verify", team.store, expect=1).stdout


def test_a_dropped_releases_number_is_not_given_again(team, shelf):
    for slope in (1, 2):
        team.publish(shelf.line(slope))
    prune = ("store", "prune", team.store, "--keys", team.keys, "--drop", "line:2")
    assert "store rollback" in fieldmodel(*prune, expect=1).stderr
    fieldmodel("store", "rollback", team.store, "line", "--keys", team.keys)
    fieldmodel(*prune)
    team.publish(shelf.line(3))
    assert team.repository.read().versions("line") == [1, 3]


def test_init_destroys_nothing(team, tmp_path):
    before = {path: path.read_bytes() for path in team.folder.rglob("*") if path.is_file()}
    assert "already a store" in fieldmodel("store", "init", team.store, "--keys", team.keys, expect=1).stderr
    assert before == {path: path.read_bytes() for path in team.folder.rglob("*") if path.is_file()}
    assert WINDOWS or (team.keys / "publish.key").stat().st_mode & 0o077 == 0
    assert "inside the store" in fieldmodel("store", "init", tmp_path, "--keys", tmp_path / "k", expect=1).stderr


def test_verify_names_each_kind_of_fault(team, shelf):
    manifest = team.publish(shelf.line(1)).manifest
    (team.store / layout.blob_path(manifest.encodings[0].stored)).unlink()
    team.repository.change(lambda catalog: catalog.set_entry("beta", "line", Entry(stable=Ref(9, "0" * 64))))
    catalog = team.repository.read()
    catalog.timestamp.expires = catalog.timestamp.expires.replace(year=2000, day=1)
    expired, unsigned, missing = maintenance.verify(catalog)[1]
    assert "store refresh" in expired
    assert unsigned == "Channel 'beta' names line version 9, which is not signed."
    assert missing.endswith("is missing.")


def test_export_copies_only_what_is_new_and_never_over_another_store(team, shelf, tmp_path):
    team.publish(shelf.line(1))
    stick = tmp_path / "stick"
    maintenance.export(team.repository.read(), stick, "default")
    files = {path: path.stat().st_ino for path in stick.glob("blobs/*")}
    maintenance.export(team.repository.read(), stick, None)
    assert files == {path: path.stat().st_ino for path in stick.glob("blobs/*")}
    with pytest.raises(FieldmodelError, match="no channel 'beta'"):
        maintenance.export(team.repository.read(), stick, "beta")
    with pytest.raises(FieldmodelError, match="holds another store"):
        maintenance.export(Team(tmp_path / "other").init().repository.read(), stick, None)


def test_init_refuses_half_a_key_folder_and_half_of_another_store(team, tmp_path):
    (team.store / layout.TIMESTAMP).unlink()
    with pytest.raises(FieldmodelError, match="part of another store"):
        roots.init(FolderStore(team.store), Keyring(tmp_path / "other"), None)
    team.root.unlink()
    with pytest.raises(FieldmodelError, match=r"no root\.json beside it"):
        team.init()


def test_init_refuses_a_history_of_roots_with_a_gap(team):
    for _ in range(2):
        roots.rotate(team.repository, ["rollout"])
    shutil.rmtree(team.store)
    (team.keys / "history/2.root.json").unlink()
    with pytest.raises(FieldmodelError, match=r"lacks history/2\.root\.json"):
        team.init()
    assert not team.store.exists()


def test_nothing_is_signed_by_a_clock_that_reads_1970(team, shelf, tmp_path, monkeypatch):
    package = shelf.line(1)
    before = (team.store / layout.TIMESTAMP).read_bytes()
    monkeypatch.setattr(time, "time", lambda: 60.0)
    for command in (
        lambda: team.publish(package),
        lambda: maintenance.refresh(team.repository, None),
        lambda: roots.rotate(team.repository, ["rollout"]),
        Team(tmp_path / "new").init,
    ):
        with pytest.raises(FieldmodelError, match="clock reads 1970"):
            command()
    assert (team.store / layout.TIMESTAMP).read_bytes() == before


def test_a_change_whose_reply_was_lost_is_made_once_even_if_another_follows_it(team, shelf, monkeypatch):
    for slope in (1, 2, 3):
        team.publish(shelf.line(slope))
    swap = FolderStore.swap

    def arrives_but_seems_to_lose(store, *arguments):
        swap(store, *arguments)
        monkeypatch.undo()
        team.publish(shelf.line(1).named("other"))
        raise Conflict("The retry found the timestamp changed.")

    monkeypatch.setattr(FolderStore, "swap", arrives_but_seems_to_lose)
    moved = rollouts.roll_back(team.repository, "default", "line", None)
    assert moved.after == team.repository.read().entry("default", "line")
    assert (moved.after.stable.version, moved.after.withdrawn) == (2, (3,))


def test_a_missing_store_or_key_is_named_with_its_fix(team, tmp_path):
    with pytest.raises(Missing, match="store init"):
        read_catalog(Downloader(FolderStore(tmp_path / "typo")), None)
    with pytest.raises(FieldmodelError, match="Cannot read the key"):
        Keyring(team.keys, [tmp_path / "lost.key"])
    with pytest.raises(FieldmodelError, match="not a private key"):
        Keyring(team.keys, [team.root])
    shutil.rmtree(team.keys / "offline")
    with pytest.raises(FieldmodelError, match="--root-key"):
        roots.rotate(team.repository, ["rollout"])
    team.root.unlink()
    with pytest.raises(FieldmodelError, match=r"has no root\.json"):
        team.repository.read()
