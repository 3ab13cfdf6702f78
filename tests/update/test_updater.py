"""The real updater, state file, data plane and probation monitor, over workers and an installer that are fakes."""

import asyncio
import errno
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace

import pytest

from agent.daemon import control
from agent.errors import FieldmodelError, ReleaseFault, StoreError, Unavailable
from agent.install.installer import ProvedBuild
from agent.install.source import Listing
from agent.serving.plane import DataPlane, ModelSlot
from agent.settings.window import UpdateWindows
from agent.state.document import Document
from agent.state.record import Installed
from agent.state.store import StateStore
from agent.update import events as ev
from agent.update import updater as updater_module
from agent.update.updater import ModelUpdater
from model_contracts.shadow import ShadowConfig
from tests.support.fake_workers import BUILD, FakeWorker, crash, echo, hold, in_event_loop, inputs, until
from tests.update.simulation import offer


class FakeInstaller:
    """It is its own source. Each version's workers behave as `behaviour` says."""

    def __init__(self):
        self.source = self
        self.terms = None
        self.error = None
        self.behaviour = {}
        self.workers = []
        self.may_build = asyncio.Event()
        self.may_build.set()
        self.on_start = lambda: None
        self.folder_suffix = ""
        self.held_builds = []
        # What was held at each sweep.
        self.sweeps = []

    async def manifest(self, name, release, stop):
        if self.error:
            raise self.error
        contents = SimpleNamespace(config=SimpleNamespace(shadow=self.terms))
        return SimpleNamespace(
            lineage="ours", version=release.version, last_breaking=release.version, contents=contents
        )

    async def fetch(self, *_):
        pass

    async def build(self, *_, patient, urgent=False):
        await self.may_build.wait()

    async def prove(self, folder, manifest, release):
        folder = f"{release.version}{self.folder_suffix}"
        return await self.reopen(Installed(release, "ours", folder, "", "litert", probation_left=600))

    async def reopen(self, installed, **_):
        self.on_start()
        self.workers.append(FakeWorker(self.behaviour.get(installed.offer.version, echo)))
        return installed, ProvedBuild(BUILD, self.workers[-1], "litert", None)

    def installing(self):
        return nullcontext()

    async def sweep(self):
        self.sweeps.append(list(self.held_builds))

    async def damage_to(self, installed):
        return None

    async def mend_blobs(self, installed):
        pass

    def drift_file(self, installed):
        return None

    def is_outdated(self, installed):
        return False

    @property
    def running(self):
        return sum(not worker.lost for worker in self.workers)


class Rig:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.disk_full = False
        self.listing = Listing()
        # For each switch: the version, and the one that was live on disk at that moment.
        self.switches = []
        write = Document.write

        def write_unless_full(document, value):
            if self.disk_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            write(document, value)

        monkeypatch.setattr(Document, "write", write_unless_full)
        # Fake workers measure no drift.
        monkeypatch.setattr("agent.update.live.DriftRecord", lambda *_, resume: None)
        monkeypatch.setattr("os.fsync", lambda _: None)
        monkeypatch.setattr(updater_module, "open_build", lambda _: BUILD)

    @asynccontextmanager
    async def running(self, swap="overlap"):
        settings = SimpleNamespace(state=self.folder, probation=600, poll_seconds=60, swap=swap, max_slowdown=3)
        self.installer = FakeInstaller()
        self.plane = DataPlane()
        self.plane.slots["m"] = slot = ModelSlot()
        self.store = StateStore(self.folder / "state.json")
        self.updater = ModelUpdater("m", slot, self.store, self.installer, settings, UpdateWindows(()), self)
        self.updater.start(self.listing)
        await self.updater.idle()
        yield
        await self.updater.stop(1)
        await self.store.flush()
        assert self.installer.running == 0

    def went_live(self, served):
        stored = StateStore(self.folder / "state.json").record("m").live
        self.switches.append((served.version, stored.offer.version))

    def announce(self, version):
        self.listing = Listing((offer(version), *self.listing.offers))
        self.updater.offer(self.listing)

    async def publish(self, *versions):
        for version in versions:
            self.announce(version)
            await self.updater.idle()

    async def command(self, command, version=None):
        self.updater.report(control.event_for(command, self.updater.state, version, lambda *_: None))
        await self.updater.idle()

    async def ask(self):
        return (await self.plane.predict("m", inputs())).version

    def pass_trials(self):
        async def run(*_):
            return "passed", "It agreed."

        self.installer.terms = ShadowConfig()
        self.updater.trials.run = run


@pytest.fixture
def rig(tmp_path, monkeypatch):
    return Rig(tmp_path, monkeypatch)


@in_event_loop
async def test_every_kind_of_switch_is_on_disk_before_it_answers(rig):
    async with rig.running():
        await rig.publish(1, 2)
        rig.pass_trials()
        await rig.publish(3)
        await rig.command("pin", 2)
        await rig.command("unpin")
        await rig.command("rollback")
    assert rig.switches == [(version, version) for version in (1, 2, 3, 2, 3, 2)]


@pytest.mark.parametrize("swap", ["overlap", "stop-first"])
@in_event_loop
async def test_after_a_passed_trial_a_version_waits_until_the_switch_can_be_saved(rig, swap):
    async with rig.running(swap):
        await rig.publish(1)
        rig.pass_trials()
        rig.installer.on_start = lambda: setattr(rig, "disk_full", bool(rig.updater.state.record.cleared(offer(2))))
        await rig.publish(2)
        assert (await rig.ask(), rig.installer.running) == (1, 1)
        assert "No space left" in rig.updater.state.backoffs[offer(2)].problem

        rig.installer.on_start = lambda: None
        rig.disk_full = False
        rig.updater.report(ev.Hurried())
        await rig.updater.idle()
        assert (await rig.ask(), rig.switches[-1]) == (2, (2, 2))


@in_event_loop
async def test_a_full_disk_stops_neither_a_start_nor_a_rollback(rig):
    async with rig.running():
        await rig.publish(1, 2)
    rig.disk_full = True
    async with rig.running():
        assert await rig.ask() == 2
        await rig.command("rollback")
        assert await rig.ask() == 1
        assert "cannot be saved" in rig.store.warnings()[0]


@pytest.mark.parametrize("swap", ["overlap", "stop-first"])
@in_event_loop
async def test_a_request_that_fails_on_probation_rolls_back_and_is_answered_by_the_previous_version(rig, swap):
    async with rig.running(swap):
        rig.installer.behaviour[2] = crash
        await rig.publish(1, 2)
        assert await rig.ask() == 1
        assert (rig.updater.rejections, rig.updater.rollbacks) == (1, 1)
    async with rig.running(swap):
        assert await rig.ask() == 1
        assert "On probation it failed" in rig.updater.state.record.rejected[0].reason


@in_event_loop
async def test_after_probation_a_version_that_fails_stays(rig):
    async with rig.running():
        rig.installer.behaviour[2] = crash
        await rig.publish(1, 2)
        rig.updater.report(ev.CountProbation(rig.updater.state.probation.ends))
        with pytest.raises(FieldmodelError, match="crashed"):
            await rig.ask()
        assert rig.updater.state.record.rejected == ()


@in_event_loop
async def test_a_newer_release_cuts_a_build_short(rig):
    async with rig.running():
        rig.installer.may_build.clear()
        rig.announce(1)
        await until(lambda: rig.updater.state.step.value == "building")
        rig.announce(2)
        rig.installer.may_build.set()
        await rig.updater.idle()
    assert rig.switches == [(2, 2)]


@pytest.mark.parametrize(
    ("error", "words", "rejections"),
    [(ReleaseFault("Wrong."), "Wrong.", 1), (StoreError("Away."), "Away.", 0), (KeyError(7), "daemon failed", 0)],
)
@in_event_loop
async def test_callers_are_told_why_nothing_answers(rig, error, words, rejections):
    async with rig.running():
        rig.installer.error = error
        await rig.publish(1)
        with pytest.raises(Unavailable, match=words):
            await rig.ask()
        assert rig.updater.rejections == rejections


@pytest.mark.parametrize("wait", [ModelUpdater.idle, ModelUpdater.recovered])
@in_event_loop
async def test_a_command_stops_waiting_when_its_model_is_taken_away(rig, wait):
    async with rig.running():
        rig.installer.may_build.clear()
        rig.announce(1)
        await until(lambda: rig.updater.state.step.value == "building")
        command = asyncio.create_task(wait(rig.updater))
    await command


@in_event_loop
async def test_with_room_for_one_worker_a_repair_is_proved_while_the_live_worker_is_stopped(rig):
    async with rig.running("stop-first"):
        await rig.publish(1, 2)
        others = []
        rig.installer.on_start = lambda: others.append(rig.installer.running)
        rig.installer.folder_suffix = " again"
        rig.updater.report(ev.FoundDamaged("1"))
        await rig.updater.idle()
        assert await rig.ask() == 2
        assert (others, rig.updater.state.record.previous().folder) == ([0, 0], "1 again")


@in_event_loop
async def test_a_replaced_build_stays_until_its_worker_has_stopped_and_is_then_swept(rig):
    async with rig.running():
        rig.installer.behaviour[1] = hold
        await rig.publish(1)
        (worker,) = rig.installer.workers
        asking = asyncio.create_task(rig.ask())
        await until(lambda: worker.pending)
        # So many that the record keeps the first no longer.
        await rig.publish(2, 3, 4, 5)
        assert "1" not in [build.folder for build in rig.updater.state.record.on_disk()]
        assert "1" in rig.installer.sweeps[-1]

        worker.answer(worker.oldest)
        assert await asking == 1
        await until(lambda: "1" not in rig.installer.sweeps[-1])
        assert worker.stopped
