"""Releases between Linux and Windows. This runs on Linux, and calls the Windows programs through Wine."""

import json
import re
import subprocess

import numpy as np
import pytest

from agent.publisher.duplicates import _without_answers
from tests.support.processes import fieldmodel, wait_for
from tests.support.releases import MODELS, Package
from tests.windows.conftest import WINE

pytestmark = pytest.mark.linux

DIGITS = MODELS / "digits"


def samples():
    with np.load(DIGITS / "samples.npz") as loaded:
        return loaded["images"], loaded["scores"]


def test_the_full_program_builds_digits_and_publishes_what_linux_would(full, team, shelf, devices):
    fieldmodel("publish", DIGITS, "--store", f"Z:{team.store}", "--keys", team.keys, program=full)
    from_windows = team.repository.read().manifest("digits", 1).contents
    from_linux = shelf.pack(DIGITS, prebuild=("litert",))
    assert _without_answers(from_windows) == _without_answers(from_linux.contents)
    # The recorded answers differ in their last digits, as between two processors.
    assert not team.publish(Package(from_linux.contents, from_linux.blobs), reuse=True).is_new

    device = devices(team, threads=1).start()
    device.wait_live("digits", 1)
    images, scores = samples()
    np.testing.assert_allclose(device.client.predict("digits", images).outputs["scores"], scores, atol=1e-4)


def test_the_slim_program_serves_what_linux_prebuilt(slim, team, shelf, devices, tmp_path):
    team.publish(shelf.pack(DIGITS, prebuild=("litert",)))
    images, scores = samples()
    np.save(tmp_path / "images.npy", images)
    device = devices(team, program=slim, threads=1)
    device.launch()
    try:
        wait_for(lambda: re.search("is live|rejected", device.log), lambda: device.log)
        assert json.loads(device.run("status", "--json").stdout)["models"]["digits"]["version"] == 1, device.log
        device.run("predict", "digits", tmp_path / "images.npy", "--output", tmp_path / "scores.npy")
    finally:
        subprocess.run([WINE, "--kill"], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), scores, atol=1e-4)


@pytest.mark.parametrize("program", ["slim", "full"])
def test_it_brings_the_libraries_that_only_wine_has_of_its_own(program, request):
    folder = request.getfixturevalue(program)[-1].parent
    libraries = [path for path in folder.rglob("*") if path.suffix.lower() in (".dll", ".pyd")]
    headers = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", *libraries], text=True, errors="replace")
    needed = set(re.findall(r"dll name: ((?:msvcp|vcruntime|vcomp|concrt|lib)\S+)", headers.lower()))
    assert "msvcp140.dll" in needed
    assert needed <= {path.name.lower() for path in libraries}
    assert {"python", "openssl", "nghttp2", "numpy"} <= {path.name for path in (folder / "licences").iterdir()}
