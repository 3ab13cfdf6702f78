"""A store that was restored from a backup is noticed, and mended, before anything is signed on it."""

import os
import re
import shutil

import pytest

from agent.errors import FieldmodelError
from agent.publisher import accepting, maintenance, pruning, rollouts, roots
from agent.publisher.catalog import CHANGES_KEPT
from agent.store import layout
from model_contracts.channel import Entry
from tests.cli.test_options import invoke
from tests.support.processes import fieldmodel
from tests.support.releases import Team


@pytest.fixture
def restore(team, shelf, tmp_path):
    """Takes a backup with versions 1 and 2, and returns what puts it back."""
    for slope in (1, 2):
        team.publish(shelf.line(slope))
    shutil.copytree(team.store, tmp_path / "backup")

    def put_back():
        shutil.rmtree(team.store)
        shutil.copytree(tmp_path / "backup", team.store)

    return put_back


def test_every_change_is_refused_until_the_store_is_recovered(team, shelf, restore):
    rollouts.roll_back(team.repository, "default", "line", None)
    team.publish(shelf.line(3))
    restore()
    before = (team.store / layout.TIMESTAMP).read_bytes()
    for command in (
        lambda: team.publish(shelf.line(4)),
        lambda: maintenance.refresh(team.repository, None),
        lambda: rollouts.retire(team.repository, "default", "line", None),
        lambda: roots.rotate(team.repository, ["rollout"]),
        lambda: pruning.prune(team.repository, 1, 0, set(), dry_run=False),
    ):
        with pytest.raises(FieldmodelError, match="fieldmodel store recover"):
            command()
    assert (team.store / layout.TIMESTAMP).read_bytes() == before

    recover = ("store", "recover", "--store", team.store, "--keys", team.keys)
    assert "not in the backup: line 3" in fieldmodel(*recover).stdout
    entry = team.repository.read().entry("default", "line")
    assert ([ref.version for ref in entry.releases()], entry.withdrawn) == ([1], (2,))
    assert "is not behind" in fieldmodel(*recover, expect=1).stderr
    assert team.publish(shelf.line(4)).manifest.version == 4


@pytest.mark.parametrize(("since", "offered"), [("retired", []), ("all replaced", [1]), ("root rotated", [2, 1])])
def test_recovery_offers_what_was_last_meant(team, shelf, restore, since, offered):
    if since == "retired":
        rollouts.retire(team.repository, "default", "line", None)
    elif since == "all replaced":
        rollouts.roll_back(team.repository, "default", "line", None)
        for slope in range(3, 8):
            team.publish(shelf.line(slope))
    else:
        roots.rotate(team.repository, ["root"])
    restore()
    maintenance.recover(team.repository)
    catalog = team.repository.read()
    assert [ref.version for ref in catalog.entry("default", "line").releases()] == offered
    assert (team.store / layout.metadata_path("root", catalog.root.version)).exists()


@pytest.mark.parametrize(("signed_since", "accepted"), [(False, ["kept", "new"]), (True, ["kept"])])
def test_a_revoked_device_stays_revoked(team, shelf, tmp_path, signed_since, accepted):
    def accept(*names):
        accepting.accept(team.repository, [f"{name}={'0' * 32}" for name in names], None)

    accept("kept", "stolen")
    backup = team.copy_to(tmp_path / "backup")
    accepting.revoke(team.repository, ["stolen"])
    accept("new")
    shutil.rmtree(team.store)
    shutil.copytree(backup.store, team.store)
    if signed_since:
        Team(backup.folder, team.store).publish(shelf.line(1))
    maintenance.recover(team.repository)
    devices = team.repository.read().accepted()
    assert [name for name in ("kept", "new", "stolen") if devices.key_of(name)] == accepted


def test_it_is_noticed_even_after_a_publisher_who_could_not_know_has_signed(team, shelf, restore, tmp_path):
    colleague = Team(team.copy_to(tmp_path / "colleague").folder, team.store)
    team.publish(shelf.line(3))
    last = team.repository.read().timestamp.version
    restore()
    colleague.repository.change(lambda catalog: setattr(catalog.timestamp, "version", last + 100))
    with pytest.raises(FieldmodelError, match="store recover"):
        team.publish(shelf.line(4))


def test_a_withdrawal_outlives_a_recovery_by_a_publisher_who_never_heard_of_it(team, shelf, restore, tmp_path):
    colleague = Team(team.copy_to(tmp_path / "colleague").folder, team.store)
    maintenance.refresh(team.repository, None)
    rollouts.roll_back(colleague.repository, "default", "line", None)
    restore()
    maintenance.recover(team.repository)
    for slope in (3, 4):
        team.publish(shelf.line(slope))
    with pytest.raises(FieldmodelError, match="store recover"):
        maintenance.refresh(colleague.repository, None)
    maintenance.recover(colleague.repository)
    entry = team.repository.read_to_change().entry("default", "line")
    assert ([ref.version for ref in entry.releases()], entry.withdrawn) == ([4, 3, 1], (2,))


def test_a_colleagues_changes_raise_no_alarm_however_many(team, shelf, restore, tmp_path):
    colleague = Team(team.copy_to(tmp_path / "colleague").folder, team.store)
    for percent in range(1, 2 * CHANGES_KEPT):
        colleague.repository.change(lambda catalog, n=percent: catalog.set_entry("beta", "line", Entry(withdrawn=(n,))))
        assert team.repository.read_to_change().entry("beta", "line").withdrawn == (percent,)


def test_a_copy_may_go_its_own_way_only_if_it_starts_up_to_date(team, shelf, restore, tmp_path):
    team.publish(shelf.line(3))
    with pytest.raises(FieldmodelError, match="store recover"):
        maintenance.refresh(Team(team.folder, tmp_path / "backup").repository, None)
    shutil.copytree(team.store, tmp_path / "staging")
    Team(team.folder, tmp_path / "staging").publish(shelf.line(9))
    assert team.publish(shelf.line(4)).manifest.version == 4


def test_with_a_read_only_key_folder_the_user_remembers(team, shelf, restore, tmp_path, monkeypatch):
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != team.keys and access(path, mode))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    before = {path: path.read_bytes() for path in team.keys.glob("signed/*")}
    team.publish(shelf.line(3))
    assert before == {path: path.read_bytes() for path in team.keys.glob("signed/*")}
    restore()
    with pytest.raises(FieldmodelError, match="store recover"):
        team.publish(shelf.line(4))


def test_a_damaged_memory_is_named(team, restore):
    file = next(team.keys.glob("signed/*.json"))
    file.write_text("rot")
    with pytest.raises(FieldmodelError, match=re.escape(f"Cannot read {file}")):
        maintenance.refresh(team.repository, None)


def test_verify_and_export_notice_it_too(team, restore, tmp_path):
    rollouts.roll_back(team.repository, "default", "line", None)
    assert invoke("store", "verify", team.store, "--keys", team.keys).exit_code == 0
    restore()
    for result in (
        invoke("store", "verify", team.store, "--keys", team.keys),
        invoke("store", "export", tmp_path / "stick", store=team.store, keys=team.keys),
    ):
        assert "fieldmodel store recover" in str(result.exception)
    assert not (tmp_path / "stick").exists()
