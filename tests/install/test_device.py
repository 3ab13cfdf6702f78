"""How a daemon's builds are kept, opened again, and found to be out of date."""

import asyncio
import dataclasses
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from agent.errors import ReleaseFault
from agent.install.device import DeviceInstaller
from agent.settings.run import Settings
from agent.state.folder import StateFolder
from agent.state.record import Offer
from model_contracts.engines import WINOGRAD

MANIFEST = SimpleNamespace(name="model", lineage="store", prebuilt=None, contents=SimpleNamespace(profile=None))
OFFER = Offer("release", 1)


@pytest.fixture
def state_folder(tmp_path):
    return StateFolder(tmp_path / "state")


@pytest.fixture
def installer_with(state_folder):
    return lambda **settings: DeviceInstaller(dataclasses.replace(Settings(), **settings), state_folder, None)


@pytest.fixture
def installed(machine, installer_with):
    """It is on Winograd's engine."""

    async def install():
        installer = installer_with()
        folder = await installer.build(MANIFEST, OFFER, machine.folder, lambda _: None, patient=False)
        return await installer.prove(folder, MANIFEST, OFFER)

    machine.has({"litert": 50, WINOGRAD: 20, "tensorflow": 100})
    installed, _ = asyncio.run(install())
    machine.workers.clear()
    return installed


def test_an_unchanged_build_gets_a_quick_proof_on_the_engine_that_was_chosen(machine, installer_with, installed):
    asyncio.run(installer_with().reopen(installed))
    assert machine.started() == [(WINOGRAD, False)]


def test_new_software_proves_a_build_thoroughly_once(machine, installer_with, installed):
    reopened, _ = asyncio.run(installer_with().reopen(replace(installed, proved_with="older")))
    assert machine.started() == [(WINOGRAD, True)]
    assert reopened == installed


@pytest.mark.parametrize("settings", [{"threads": 2}, {"winograd": "off"}])
def test_an_engine_other_than_the_chosen_one_is_proved_thoroughly(machine, installer_with, installed, settings):
    reopened, _ = asyncio.run(installer_with(**settings).reopen(replace(installed, proved_with="older")))
    assert machine.started() == [("litert", True)]
    assert reopened.proved_with == "older"


def test_a_damaged_build_does_not_serve(machine, installer_with, installed, state_folder):
    (state_folder.builds / installed.folder / "litert/0.winograd").write_text("[1]")
    with pytest.raises(ReleaseFault, match="damaged"):
        asyncio.run(installer_with().reopen(installed))
    assert not machine.running()


def test_a_build_for_an_engine_of_a_later_agent_is_made_again(installer_with, installed):
    with pytest.raises(ReleaseFault, match="built for npu, which this agent lacks"):
        asyncio.run(installer_with().reopen(replace(installed, engine="npu")))


@pytest.mark.parametrize(
    ("settings", "outdated"),
    [({}, False), ({"threads": 2}, False), ({"engine": "tensorflow"}, True), ({"winograd": "off"}, True)],
)
def test_settings_that_rule_out_the_choice_call_for_another_build(installer_with, installed, settings, outdated):
    assert installer_with(**settings).is_outdated(installed) == outdated


def test_a_new_engine_calls_for_another_build(machine, installer_with, installed):
    machine.engines["onnx"] = 1
    assert installer_with().is_outdated(installed)


def test_nothing_is_deleted_while_an_install_is_under_way(installer_with, installed, state_folder):
    installer = installer_with()

    async def sweep_during_and_after():
        async with installer.installing():
            await installer.sweep()
            assert any(state_folder.builds.iterdir())
        await installer.sweep()
        assert not any(state_folder.builds.iterdir())

    asyncio.run(sweep_during_and_after())
