"""Who is blamed as a disk fills. tests/system/test_disks.py fills real ones."""

import asyncio
import os
import tempfile

import pytest

from agent.host import disk
from agent.host.disk import Room
from agent.pool.scratch import FolderWatch

MB = 1 << 20


@pytest.mark.parametrize(
    ("steps", "stopped_at"),
    [
        ([(0, 100), (30, 70), (60, 40), (80, 20), (99, 1)], 3),
        ([(0, 100), (30, 70), (30, 5), (30, 0)], None),
        ([(50, 10), (50, 8), (50, 0)], None),
        ([(0, 1000), (30, 0)], None),
        ([(0, 3), (3, 0)], None),
        ([(0, 100), (27, 46), (40, 20), (46, 8)], 3),
        ([(0, 0), (0, 100), (90, 10)], 2),
    ],
    ids=["it writes on", "others fill it", "an old cache", "others all at once", "little", "two write", "room is made"],
)
def test_a_worker_is_stopped_only_for_what_it_is_taking_itself(monkeypatch, tmp_path, steps, stopped_at):
    """Each step has the megabytes that it has taken, and those that are free."""
    at = 0
    monkeypatch.setattr(disk, "room_taken", lambda *_: Room(steps[at][0] * MB, 1))
    monkeypatch.setattr(disk, "free_room", lambda _: Room(steps[at][1] * MB, 999))

    async def first_stop():
        nonlocal at
        watch = FolderWatch(tmp_path, 1)
        for at in range(1, len(steps)):
            if await watch.is_being_filled():
                return at
        return None

    assert asyncio.run(first_stop()) == stopped_at


def test_files_count_however_deep_and_with_no_name(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/named").write_bytes(os.urandom(MB))
    with tempfile.TemporaryFile(dir=tmp_path, buffering=0) as unnamed:
        unnamed.write(os.urandom(MB))
        taken = disk.room_taken(tmp_path, getattr(os, "getpgrp", os.getpid)())
    assert 2 * MB <= taken.bytes < 2.1 * MB and taken.files == 4


@pytest.mark.linux
def test_a_link_leads_the_count_nowhere(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/link").symlink_to(tmp_path)
    assert disk.room_taken(tmp_path / "own").files == 1
