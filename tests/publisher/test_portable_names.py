"""A store and its releases suit Windows, wherever they are made."""

import shutil

import pytest

from agent.builder.contents import refuse_other_case
from agent.errors import FieldmodelError, StoreError
from agent.publisher import checking, rollouts
from agent.publisher.catalog import Catalog
from agent.settings.access import Access
from agent.store import urls
from agent.store.locations import open_writer
from model_contracts.errors import ContractError


@pytest.mark.parametrize(("name", "words"), [("aux", "device"), ("line.", "dot"), ("Line", "only in case")])
def test_a_new_model_needs_a_name_that_windows_can_hold(team, shelf, name, words):
    team.publish(shelf.line(1))
    with pytest.raises(FieldmodelError, match=f"{words}.*another name"):
        team.publish(shelf.line(1).named(name))


def test_a_channel_may_have_any_name_but_that_of_another_in_other_case(team, shelf):
    team.publish(shelf.line(1), channel="aux")
    with pytest.raises(FieldmodelError, match="has a channel 'aux'"):
        team.publish(shelf.line(2), channel="AUX")
    with pytest.raises(FieldmodelError, match="has a channel 'aux'"):
        rollouts.promote(team.repository, "line", "aux", "Aux", None, None)


@pytest.mark.linux
def test_a_model_that_has_such_a_name_already_can_still_be_published(team, shelf, monkeypatch):
    with monkeypatch.context() as before:
        before.setattr(Catalog, "refuse_unportable", lambda *_: None)
        team.publish(shelf.line(1).named("aux"))
    assert team.publish(shelf.line(2).named("aux")).manifest.version == 2


@pytest.mark.linux
def test_only_the_names_of_published_files_matter(tmp_path, shelf):
    folder = shutil.copytree(shelf.line_folder(), tmp_path / "line")
    (folder / "12:30.log").touch()
    (folder / "con.py").touch()
    with pytest.raises(ContractError, match=r"'con\.py' is the name of a device on Windows\. Rename"):
        checking.pack(folder, tmp_path, check=False, on_stage=lambda _: None)


@pytest.mark.windows
def test_a_file_that_only_windows_would_find_is_named(tmp_path):
    (tmp_path / "vocab.txt").touch()
    refuse_other_case({"vocab.txt", "absent.txt"}, ["vocab.txt"], tmp_path)
    with pytest.raises(ContractError, match=r"reads Vocab\.txt, which on Linux is not the file vocab\.txt"):
        refuse_other_case({"Vocab.txt"}, ["vocab.txt"], tmp_path)


@pytest.mark.parametrize("path", [r"C:\Users\ann@example.com\store", "d://store", r"\\nas\models", r"\\?\C:\a@b"])
def test_a_windows_path_is_not_taken_for_a_url(path):
    assert urls.parse(path) is None
    assert urls.shown(path) == path


@pytest.mark.windows
@pytest.mark.parametrize(
    ("location", "folder"),
    [
        ("file:///C:/my%20store", r"C:\my store"),
        ("file://C:/my store", r"C:\my store"),
        ("file://localhost/C:/模型", r"C:\模型"),
        ("file://nas/models/store", r"\\nas\models\store"),
        ("file:////nas/models/store", r"\\nas\models\store"),
        ("//nas/models/store", r"\\nas\models\store"),
    ],
)
def test_a_file_url_names_a_drive_or_a_share(location, folder):
    assert open_writer(location, Access()).location == folder


@pytest.mark.windows
@pytest.mark.parametrize(("device", "words"), [("aux", "device"), ("pump.", "dot"), ("PUMP", "cannot tell")])
def test_a_device_never_writes_over_the_report_of_another(tmp_path, device, words):
    store = open_writer(str(tmp_path), Access())
    store.put("reports/pump/status.json", b"first")
    with pytest.raises(StoreError, match=words):
        store.put(f"reports/{device}/status.json", b"second")
    assert b"".join(store.read("reports/pump/status.json")) == b"first"
