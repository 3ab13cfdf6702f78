"""The cache of builds that bulk jobs and Spark keep."""

import asyncio
import os
from contextlib import ExitStack

import pytest

from agent.errors import NotFound
from agent.install import cache
from model_contracts.engines import WINOGRAD
from tests.support.releases import Team
from tests.upgrades.write import WRITTEN


def test_the_cache_follows_content(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights").write_text("1")
    assert cache.fingerprint(tmp_path / "a") == cache.fingerprint(tmp_path / "b")
    (tmp_path / "b/weights").write_text("2")
    assert cache.fingerprint(tmp_path / "a") != cache.fingerprint(tmp_path / "b")


@pytest.mark.linux
def test_the_cache_follows_a_link_to_a_folder(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
    (tmp_path / "latest").symlink_to("a")
    before = cache.fingerprint(tmp_path)
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to("b")
    assert cache.fingerprint(tmp_path) != before


def test_the_cache_drops_only_what_is_not_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BUILDS", 1)
    with ExitStack() as held:
        for age, key in enumerate(["new", "old", "held"]):
            with ExitStack() as brief:
                entry = cache.claim(tmp_path / "builds", key, held if key == "held" else brief)
                os.utime(entry / "used", (0, 1000 - age))
        cache.trim(tmp_path / "builds")
    assert sorted(path.name for path in (tmp_path / "builds").iterdir()) == ["held", "new"]


@pytest.fixture
def obtain(slim, tmp_path, monkeypatch):
    """From a store whose exports an earlier fieldmodel made."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    team = Team(WRITTEN / "team")

    def run(name, **more):
        """The build, and whether it was downloaded."""
        stages = []
        origin = cache.Origin(name, str(team.store), team.root, **more)
        with ExitStack() as stack:
            built = cache.obtain(origin, ("litert",), asyncio.run, stack, stages.append)
        return built, "downloading" in stages

    return run


def test_a_build_is_made_once_and_again_only_if_it_is_damaged(obtain):
    built, downloaded = obtain("sound")
    assert downloaded
    assert obtain("sound") == (built, False)
    (built.folder / "litert/0.tflite").write_bytes(b"damaged")
    assert obtain("sound") == (built, True)


def test_a_doubt_about_an_old_export_is_said_for_each_job(obtain, caplog):
    obtain("softplus")
    obtain("softplus")
    assert caplog.text.count("overflows above 89") == 2


@pytest.mark.parametrize(
    ("name", "more", "words"),
    [("suond", {}, "no model 'suond'.*sound"), ("sound", {"version": 9}, "no version 9 of 'sound'")],
)
def test_what_the_store_lacks_is_named(obtain, name, more, words):
    with pytest.raises(NotFound, match=words):
        obtain(name, **more)


def test_a_machine_chooses_once_for_each_set_of_engines(machine, monkeypatch):
    def start():
        machine.workers.clear()
        cache.start_first_worker(machine.folder, machine.worker_options, asyncio.run)
        return machine.started()

    machine.has({"litert": 50, WINOGRAD: 20, "tensorflow": 100})
    assert start() == [("litert", True), (WINOGRAD, True), (WINOGRAD, False)]
    assert start() == [(WINOGRAD, False)]
    monkeypatch.setenv("FIELDMODEL_WINOGRAD", "off")
    assert start() == [("litert", True), ("litert", False)]
