"""aarch64, as far as an emulator can show it. It has neither Landlock nor seccomp, and says nothing about speed."""

import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.support import mobilenet
from tests.support.processes import REPO, fieldmodel
from tests.support.releases import MODELS

pytestmark = pytest.mark.timeout(1800)

PYTHON = REPO / ".tools/arm-python/bin/emulated"
# Debian 12 and older.
PLATFORMS = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 37))]
recipe = runpy.run_path(str(REPO / "packaging/wheels.py"))


def wheels(slim):
    flags = ["--python-version=3.11", *(f"--platform={platform}" for platform in PLATFORMS)]
    return recipe["download"](recipe["requirements"](slim, (), "aarch64"), flags)


@pytest.fixture(scope="module")
def slim_install(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    for wheel in wheels(slim=True):
        recipe["unpack"](wheel, folder)
    recipe["compile_in_place"](folder)
    return {"PYTHONPATH": f"{REPO}:{folder}"}


def test_the_pins_of_the_full_bundle_resolve():
    names = [wheel.name for wheel in wheels(slim=False)]
    assert any(name.startswith("tensorflow-") for name in names)
    assert all("aarch64" in name or name.endswith("-any.whl") for name in names)


def test_winograd_convolutions_agree_with_plain_arithmetic(slim_install, tmp_path):
    compile_into = runpy.run_path(str(REPO / "packaging/delegate.py"))["compile_into"]
    (library,) = compile_into(tmp_path, "aarch64-linux-gnu-gcc")
    command = [PYTHON, "-P", "-m", "tests.support.convolutions", library]
    assert subprocess.check_output(command, env=slim_install, text=True) == f"{library} is right\n"


@pytest.mark.parametrize("name", ["digits", "segment_slim", "sensor_tf2"])
def test_the_slim_daemon_gives_the_samples_answers(slim_install, team, web, devices, name):
    machine = subprocess.check_output([PYTHON, "-c", "import platform; print(platform.machine())"], text=True)
    assert machine == "aarch64\n"
    fieldmodel("publish", MODELS / name, "--store", team.store, "--keys", team.keys, "--prebuild")
    # An emulated worker takes longer over the samples than a real one may.
    terms = {"store": web.url, "root": team.root, "hang_timeout": 600, "threads": 1}
    device = devices(env=slim_install, program=[PYTHON, "-P", "-m", "agent"], **terms).start()
    (served,) = device.wait(lambda: device.status()["models"])
    model = device.wait_live(served, 1)
    assert model["engine"] == "litert"
    assert Path(f"/proc/{model['worker_pid']}/exe").resolve().name == "qemu-aarch64"

    config, samples = tomllib.loads((MODELS / name / "model.toml").read_text()), np.load(MODELS / name / "samples.npz")
    # The worker has replayed them all.
    outputs = device.client.predict(served, {key: samples[key][:8] for key in config["inputs"]}, timeout=600).outputs
    assert list(outputs) == list(config["outputs"])
    for key, answer in outputs.items():
        np.testing.assert_allclose(answer, samples[key][:8], atol=1e-4 * max(1, np.abs(samples[key]).max()))
    device.stop()


def test_an_int8_file_from_x86_passes_its_proof(slim_install, team, devices, tmp_path):
    subprocess.run([sys.executable, "-m", mobilenet.__name__, tmp_path], check=True, capture_output=True, cwd=REPO)
    fieldmodel("publish", tmp_path / "1/mobilenet", "--store", team.store, "--keys", team.keys)
    program = [PYTHON, "-P", "-m", "agent"]
    # The emulator hides other processes in /proc, so the daemon takes a busy builder for a blocked one.
    device = devices(team, env=slim_install, program=program, hang_timeout=600, build_stall=1200, threads=1).start()
    assert device.wait_live("mobilenet", 1)["engine"] == "litert"
    device.stop()
