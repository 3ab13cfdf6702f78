"""The state folder and its documents, on a real disk."""

import os

import pytest

from agent.errors import DeviceFault, FieldmodelError
from agent.state.document import Document
from agent.state.folder import StateFolder
from agent.state.record import Installed, ModelRecord, Offer, TrialRecord
from model_contracts.shadow import ShadowConfig


@pytest.mark.parametrize("damaged", ["state.json", "state.copy.json"])
def test_either_copy_is_enough_and_mends_the_other(tmp_path, damaged):
    Document(tmp_path / "state.json", list[int]).write([1234])
    (tmp_path / damaged).write_text((tmp_path / damaged).read_text().replace("[1234]", "[1235]"))
    assert Document(tmp_path / "state.json", list[int]).read() == [1234]
    assert (tmp_path / "state.json").read_bytes() == (tmp_path / "state.copy.json").read_bytes()


@pytest.mark.parametrize("damaged", ["state.json", "state.copy.json"])
def test_no_flipped_bit_in_one_copy_loses_the_state(tmp_path, damaged, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    path = tmp_path / "state.json"
    Document(path, list[int]).write([1234])
    whole = path.read_bytes().rstrip()
    for bit in range(len(whole) * 8):
        path.write_bytes(whole)
        path.with_suffix(".copy.json").write_bytes(whole)
        (tmp_path / damaged).write_bytes((int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole)))
        assert Document(path, list[int]).read() == [1234], bit


def test_after_a_cut_between_the_two_writes_the_newer_copy_counts(tmp_path):
    document = Document(tmp_path / "state.json", int)
    document.write(1)
    older = (tmp_path / "state.copy.json").read_bytes()
    document.write(2)
    (tmp_path / "state.copy.json").write_bytes(older)
    assert Document(tmp_path / "state.json", int).read() == 2


def test_the_loss_of_both_copies_is_a_warning_and_a_new_folder_has_none(tmp_path):
    assert StateFolder(tmp_path / "new").state_store.warnings() == []
    (tmp_path / "state.json").write_text("rot")
    assert "Both copies" in StateFolder(tmp_path).state_store.warnings()[0]


def test_a_folder_is_refused_if_it_is_in_use_or_holds_someone_elses_files(tmp_path):
    first = StateFolder(tmp_path / "ours")
    (first.root / "fieldmodel.lock").unlink()
    with pytest.raises(FieldmodelError, match="Another daemon"):
        StateFolder(first.root)
    (tmp_path / "builds/theirs").mkdir(parents=True)
    with pytest.raises(FieldmodelError, match="someone else's builds/"):
        StateFolder(tmp_path)


@pytest.mark.linux
def test_other_users_can_read_nothing_in_it_even_if_they_could_before(tmp_path):
    (tmp_path / "blobs").mkdir(0o755)
    for name in ("state.json", "trust.json"):
        Document(tmp_path / name, dict).write({})
        (tmp_path / name).chmod(0o644)
    StateFolder(tmp_path)
    assert [path.name for path in tmp_path.iterdir() if path.stat().st_mode & 0o077] == []


def test_only_the_builds_that_a_record_or_a_lease_needs_are_kept(tmp_path):
    folder = StateFolder(tmp_path)
    live, earlier, trial = (Installed(Offer(name, 1), "", name, "", "litert") for name in ("live", "earlier", "trial"))
    folder.state_store.put("m", ModelRecord(live, (earlier,), trial=TrialRecord(trial.offer, ShadowConfig(), trial)))
    folder.held.append("leased")
    for name in ("live", "earlier", "trial", "leased", "stray"):
        (folder.builds / name).mkdir()
    folder.collect([])
    assert {path.name for path in folder.builds.iterdir()} == {"live", "earlier", "trial", "leased"}


def test_a_release_that_cannot_fit_is_refused_before_it_is_downloaded(tmp_path):
    with pytest.raises(DeviceFault, match="No space left"):
        StateFolder(tmp_path).require_room([], 1 << 62)
