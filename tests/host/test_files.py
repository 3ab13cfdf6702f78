"""What `agent.host.files` promises on both systems, and what it does about files that are in use on Windows."""

import mmap
import os
import stat
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from agent.builder.faults import is_device_fault
from agent.host import files


@contextmanager
def scanned(path):
    """Another program has the file open, until a little after the block has begun."""
    file = path.open("rb")
    closing = threading.Timer(0.1, file.close)
    closing.start()
    yield
    closing.join()


def test_a_file_that_a_scanner_holds_is_replaced_moved_and_deleted(tmp_path):
    (tmp_path / "work").mkdir()
    path = tmp_path / "work/state"
    files.write(path, b"old")
    with scanned(path):
        files.write(path, b"one\r\ntwo\n\x1a", 0o600)
    with scanned(path):
        files.replace(tmp_path / "work", tmp_path / "build")
    assert (tmp_path / "build/state").read_bytes() == b"one\r\ntwo\n\x1a"
    with scanned(tmp_path / "build/state"):
        files.delete(tmp_path / "build/state")
    files.write(tmp_path / "build/other", b"")
    with scanned(tmp_path / "build/other"):
        files.remove_tree(tmp_path / "build")
    assert not list(tmp_path.iterdir())


@pytest.mark.windows
def test_a_file_that_stays_in_use_keeps_what_it_held(tmp_path, monkeypatch):
    monkeypatch.setattr("agent.host.windows.files.PATIENCE_SECONDS", 0.05)
    path = tmp_path / "state"
    files.write(path, b"old")
    with path.open("rb"):
        with pytest.raises(PermissionError, match="state"):
            files.write(path, b"new")
        with pytest.raises(PermissionError) as refused:
            files.delete(path)
        assert is_device_fault(refused.value)
        files.remove_tree(tmp_path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_files_that_are_marked_read_only_can_still_go(tmp_path):
    paths = [tmp_path / name for name in ("replaced", "deleted", "tree/inner/file")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.chmod(stat.S_IREAD)
    files.write(paths[0], b"new")
    files.delete(paths[1])
    files.delete(paths[1])
    files.remove_tree(tmp_path / "tree")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"new"]


def test_a_lock_keeps_out_other_locks_but_no_reader(tmp_path):
    path = tmp_path / "lock"
    with path.open("ab", buffering=0) as first, path.open("ab") as second:
        files.lock(first)
        first.write(b"note")
        assert path.read_bytes() == b"note"
        with pytest.raises(BlockingIOError):
            files.lock(second, shared=True, wait=False)
        threading.Timer(0.05, first.close).start()
        files.lock(second, shared=True)
        with path.open("ab") as third, path.open("ab") as fourth:
            files.lock(third, shared=True, wait=False)
            with pytest.raises(BlockingIOError):
                files.lock(fourth, wait=False)


def test_a_folder_is_locked_under_any_of_its_names(tmp_path):
    (tmp_path / "inner").mkdir()
    with files.lock_folder(tmp_path), files.lock_folder(tmp_path / "inner"), pytest.raises(BlockingIOError):
        files.lock_folder(tmp_path / "inner/..")
    with files.lock_folder(tmp_path):
        assert os.listdir(tmp_path) == ["inner"]  # noqa: PTH208


def test_a_seal_is_the_same_on_both_systems(tmp_path):
    for name in ("a/z", "B", "a.b", "cache/left out", "модель/模型"):
        files.make_folder((tmp_path / name).parent)
        files.write(tmp_path / name, name.encode())
    files.sync_tree(tmp_path)
    assert files.tree_digest(tmp_path, "cache") == "ec6ea4e16dacfdd84970462cb8d0b95aa73297f5f77122c84cfc4e7efe2182cd"


def test_a_long_path_in_another_script_works(tmp_path):
    folder = tmp_path.joinpath(*["состояние 模型 " + "x" * 50] * 5)
    files.make_folder(folder)
    files.make_private(folder)
    files.write(folder / "key", b"secret", 0o600)
    files.sync_tree(folder)
    assert (folder / "key").read_bytes() == b"secret"
    assert not files.is_mounted_read_only(folder)
    files.remove_tree(tmp_path)
    assert not tmp_path.exists()


def test_a_temporary_file_can_be_opened_by_name_reserved_and_mapped():
    with files.temporary_file() as (file, name):
        file.write(b"kept")
        files.reserve(file.fileno(), 1 << 20)
        with Path(name).open("rb") as again, mmap.mmap(again.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            files.release_pages(mapped)
            assert (mapped[:4], len(mapped)) == (b"kept", 1 << 20)
    assert not Path(name).exists()
