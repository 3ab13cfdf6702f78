"""Getting a release's blobs by the fewest bytes."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from agent.store import blobs, layout
from agent.store.transfer import Damaged, Downloader
from model_contracts.release import StoredTensor, UnsupportedRelease
from tests.support.processes import wait_for
from tests.support.releases import heavy


def test_a_large_blob_arrives_in_bounded_memory(team, shelf, tmp_path):
    package = shelf.line(1)
    blob = package.add(np.random.default_rng(0).bytes(40_000_000))
    manifest = team.publish(package.changed(weights=(StoredTensor("w", "float32", (10_000_000,), blob),))).manifest
    tracemalloc.start()
    blobs.obtain(Downloader(team.repository.store), manifest, [blob], tmp_path, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert blobs.is_whole(tmp_path, blob.sha256)
    assert peak < 8_000_000


@pytest.mark.parametrize(("held", "spoil", "most"), [(5, False, 0.5), (3, False, 0.5), (1, False, 1), (5, True, 1)])
def test_a_device_takes_a_delta_if_it_can_and_updates_anyway(team, shelf, tmp_path, held, spoil, most):
    manifests = {step: team.publish(heavy(shelf, step)).manifest for step in range(1, 7)}
    link, wanted = Downloader(team.repository.store), manifests[6].contents.weights[0].blob
    blobs.obtain(link, manifests[held], manifests[held].contents.blobs(), tmp_path, tmp_path)
    if spoil:
        (tmp_path / manifests[held].contents.weights[0].blob.sha256).write_bytes(b"rot")
    link.received = 0
    blobs.obtain(link, manifests[6], manifests[6].contents.blobs(), tmp_path, tmp_path)
    assert blobs.is_whole(tmp_path, wanted.sha256)
    assert link.received < wanted.size * most


def test_installs_that_share_blobs_download_each_once(team, shelf, tmp_path, monkeypatch):
    manifest = team.publish(heavy(shelf, 1)).manifest
    needed = list(manifest.contents.blobs())
    link = Downloader(team.repository.store)
    download = link.download
    downloads = []
    looks = [0] * 8

    def look_whether_to_stop(install):
        looks[install] += 1
        return False

    def download_once_all_have_met(path, blob, file, stop):
        """An install looks once as it begins, and again here or while it waits for another."""
        downloads.append(path)
        stop()
        wait_for(lambda: min(looks) > 1)
        download(path, blob, file, stop)

    monkeypatch.setattr(link, "download", download_once_all_have_met)
    obtain = partial(blobs.obtain, link, manifest, needed, tmp_path, tmp_path)
    with ThreadPoolExecutor(8) as pool:
        installs = [pool.submit(obtain, partial(look_whether_to_stop, install)) for install in range(8)]
    assert [install.exception() for install in installs] == [None] * 8
    assert len(downloads) == len(set(downloads))
    assert all(blobs.is_whole(tmp_path, blob.sha256) for blob in needed)
    assert link.received == sum(encoding.stored.size for encoding in manifest.encodings)


@pytest.fixture
def update(team, shelf, tmp_path):
    """The manifest of a second release, and its delta, for a folder that holds the first."""
    first, second = (team.publish(heavy(shelf, step)).manifest for step in (1, 2))
    blobs.obtain(Downloader(team.repository.store), first, first.contents.blobs(), tmp_path, tmp_path)
    return second, next(encoding for encoding in second.encodings if encoding.base)


@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_delta_that_the_store_cannot_supply_gives_way_to_the_whole_blob(team, update, tmp_path, fault):
    manifest, delta = update
    path = team.store / layout.blob_path(delta.stored)
    path.unlink()
    if fault == "damaged":
        path.write_bytes(bytes(delta.stored.size))
    blobs.obtain(Downloader(team.repository.store), manifest, manifest.contents.blobs(), tmp_path, tmp_path)
    assert blobs.is_whole(tmp_path, delta.of)


def test_a_delta_that_is_cut_short_does_not_start_the_larger_download(team, update, tmp_path):
    manifest, delta = update
    path = team.store / layout.blob_path(delta.stored)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(Damaged, match="ended early"):
        blobs.obtain(Downloader(team.repository.store), manifest, manifest.contents.blobs(), tmp_path, tmp_path)
    assert not (tmp_path / delta.of).exists()


def test_bytes_that_decode_to_other_weights_never_take_the_blobs_name(team, update, tmp_path):
    manifest, delta = update
    manifest = replace(manifest, encodings=(replace(delta, base=None),))
    with pytest.raises(Damaged, match="its hash is wrong"):
        blobs.obtain(Downloader(team.repository.store), manifest, manifest.contents.blobs(), tmp_path, tmp_path)
    assert not (tmp_path / delta.of).exists()


def test_an_unknown_codec_asks_for_an_upgrade(team, update, tmp_path):
    manifest, delta = update
    manifest = replace(manifest, encodings=(replace(delta, codec="later"),))
    with pytest.raises(UnsupportedRelease, match="Upgrade"):
        blobs.obtain(Downloader(team.repository.store), manifest, manifest.contents.blobs(), tmp_path, tmp_path)
