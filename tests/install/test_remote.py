"""Which link a device downloads over, once an operator has brought a stick."""

import asyncio
import dataclasses
import shutil

import pytest

from agent.errors import StoreError
from agent.install.remote import RemoteSource
from agent.publisher import maintenance
from agent.settings.run import Settings
from agent.state.folder import StateFolder


@pytest.fixture
def stick(team, shelf, tmp_path):
    team.publish(shelf.line(1))
    maintenance.export(team.repository.read(), tmp_path / "stick", None)
    return tmp_path / "stick"


@pytest.fixture
def download_after(team, web, tmp_path):
    """Polls each of the places, where None is the store. Returns what the download then asked of the store."""

    async def run(places, meanwhile):
        settings = dataclasses.replace(Settings(), store=web.url, root=team.root)
        source = RemoteSource(settings, StateFolder(tmp_path / "state"))
        for place in places:
            await source.poll(place and str(place))
        meanwhile()
        web.requests.clear()
        (offer,) = source.listings()["line"].offers
        await source.fetch(await source.manifest("line", offer, lambda: False), offer, lambda: False)
        return web.requests

    return lambda *places, meanwhile=lambda: None: asyncio.run(run(places, meanwhile))


def test_a_poll_of_the_store_does_not_take_a_download_from_the_stick(download_after, stick):
    assert download_after(stick, None) == []


def test_the_store_takes_over_from_a_stick_that_is_gone(download_after, stick):
    assert download_after(stick, None, meanwhile=lambda: shutil.rmtree(stick))


def test_while_the_store_is_silent_the_fault_is_the_sticks(download_after, stick):
    with pytest.raises(StoreError, match="stick"):
        download_after(stick, meanwhile=lambda: shutil.rmtree(stick))
