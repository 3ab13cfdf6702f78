"""The arm64 packages, as far as an emulator can show them, and both processors' on Ubuntu 22.04.

The emulator has neither Landlock nor seccomp, and says nothing about speed. No systemd runs here: the daemon is started
as the service's user.
"""

import json
import re
import runpy
import shutil
import subprocess
import sys
import time
import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.c_client.driver import Driver, Input
from tests.frontends.callers import Grpc
from tests.support import mobilenet
from tests.support.processes import REPO, fieldmodel
from tests.support.ready_files import WEIGHTS, classifier, dense_onnx, interpret
from tests.support.releases import MODELS, Team
from tests.system.needs import binaries_in, documented_needs, newest_symbols

pytestmark = pytest.mark.timeout(3600)

ROOTS = REPO / ".tools/arm64"
EMULATE = REPO / "packaging/arm64/emulate"
FULL, SLIM = "fieldmodel", "fieldmodel-slim"
DEBIAN, UBUNTU = "debian-root", "ubuntu-root"
PREBUILT = ["digits", "segment_slim", "sensor_tf2"]
INT8_PICTURE = (mobilenet.pictures(1, seed=1).astype(int) - 128).astype(np.int8)
# All that a bundle may leave to the system, by the package that has it.
SYSTEM_LIBRARIES = {
    "libc6": r"(ld-linux.*|lib(c|dl|m|mvec|pthread|rt|util))\.so\.\d",
    "libstdc++6": r"libstdc\+\+\.so\.6",
    "libgcc-s1": r"libgcc_s\.so\.1",
    "libcrypt1": r"libcrypt\.so\.1",
    "zlib1g": r"libz\.so\.1",
    "libexpat1": r"libexpat\.so\.1",
}


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives the .deb, which lies beside its bundle. These are the two commands of `make deb`."""
    folder = tmp_path_factory.mktemp("dist")

    @cache
    def make(name, arch):
        dist = f"--dist={folder / arch}"
        assert "no licence" not in output_of(sys.executable, REPO / "packaging/bundle.py", dist, f"--arch={arch}", name)
        output_of(sys.executable, REPO / "packaging/package.py", dist, "--only=deb", "--compression=0", name)
        (deb,) = folder.glob(f"{arch}/{name}_*_{arch}.deb")
        return deb

    yield make
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def published(shelf):
    """Releases that this machine has built, or for the ready files taken its answers from."""
    with shelf.once("for-arm") as (folder, fresh):
        team = Team(folder / "team")
        if fresh:
            to_store = ("--store", team.init().store, "--keys", team.keys)
            for name in PREBUILT:
                fieldmodel("publish", MODELS / name, *to_store, "--prebuild")
            output_of(sys.executable, "-m", mobilenet.__name__, folder, cwd=REPO)
            fieldmodel("publish", folder / "1/mobilenet", *to_store)
            fieldmodel("publish", dense_onnx(folder / "dense.onnx"), *to_store)
    return team


class Machine:
    """A copy of a root that holds no Python."""

    def __init__(self, name, folder, devices):
        self.root = folder / "root"
        self._name = name
        self._devices = devices
        # The only folder that both sides see. The service's user must be able to write there.
        self.shared = folder / "shared"
        self.shared.mkdir()
        self.shared.chmod(0o777)
        output_of("cp", "-a", ROOTS / name, self.root)
        assert [path for path in self.root.glob("**/bin/python*") if path.is_file()] == []

    def launcher(self, *folders):
        return [EMULATE, self.root, self.shared, *folders, "--"]

    def emulate(self, cpu):
        (self.root / "qemu-cpu").write_text(cpu)

    def install(self, deb):
        flags = ["--force-unsafe-io"]
        if self._name == UBUNTU and deb.stem.endswith("arm64"):
            # Its libraries for arm64 are in packages for amd64, which dpkg would not count.
            flags += ["--force-architecture", "--force-depends"]
        output_of(*self.launcher(deb.parent), "dpkg", *flags, "--install", deb)

    def follow(self, team, web, **settings):
        shutil.copyfile(team.root, self.root / "etc/root.json")
        user = ["setpriv", "--reuid=fieldmodel", "--regid=fieldmodel-clients", "--init-groups"]
        # An emulated worker takes longer over the samples than a real one may.
        terms = {"store": web.url, "root": "/etc/root.json", "hang_timeout": 600, "threads": 1, "poll": 60}
        terms |= {"state": self.shared / "state", "socket": self.shared / "sock"}
        terms |= {port: f"unix:{self.shared / port}" for port in ("http", "grpc")}
        return self._devices(program=[*self.launcher(), *user, "/usr/bin/fieldmodel"], **terms | settings).start()

    def compile_c_driver(self):
        """With the C client that the package installed. Returns the command that runs it here."""
        sources = self.root / "usr/share/fieldmodel/c"
        compiler = ["aarch64-linux-gnu-gcc", "-std=c99", "-Wall", "-Wextra", "-Wconversion", "-Werror", f"-I{sources}"]
        output_of(*compiler, sources / "fieldmodel.c", REPO / "tests/c_client/driver.c", "-o", self.root / "driver")
        return [*self.launcher(), "/driver"]

    def answers_on_its_ports(self):
        """Their libraries are loaded only when a port is opened."""
        curl = ["curl", "--silent", "--noproxy", "*", "--unix-socket", self.shared / "http"]
        assert json.loads(output_of(*curl, "http://localhost/v2/models/digits"))["name"] == "digits"
        rpc = Grpc(f"unix:{self.shared / 'grpc'}")
        assert rpc.call("/inference.GRPCInferenceService/ServerLive", b"") == b"\x08\x01"
        rpc.channel.close()


@pytest.fixture
def machines(tmp_path, devices):
    yield lambda name: Machine(name, tmp_path, devices)
    shutil.rmtree(tmp_path / "root", ignore_errors=True)


@pytest.fixture
def team(published, tmp_path):
    return published.copy_to(tmp_path / "team")


def wait_decided(device, name):
    """It asks seldom, since answering would take an emulated daemon the processor that its builder needs."""

    def is_decided():
        model = device.model(name)
        return model["version"] or model["rejected"] or time.sleep(3)

    device.wait(is_decided)
    return device.model(name)


def wait_live(device, name):
    wait_decided(device, name)
    return device.wait_live(name, 1)


def gives_the_trainers_answers(device, name, *, emulated=True):
    config = tomllib.loads((MODELS / name / "model.toml").read_text())
    model = wait_live(device, config["name"])
    assert model["engine"] == "litert"
    assert (b"cortex-a72" in Path(f"/proc/{model['worker_pid']}/cmdline").read_bytes()) == emulated
    samples = np.load(MODELS / name / "samples.npz")
    # The worker has replayed them all.
    inputs = {key: samples[key][:8] for key in config["inputs"]}
    outputs = device.client.predict(config["name"], inputs, timeout=600).outputs
    assert list(outputs) == list(config["outputs"])
    for key, answer in outputs.items():
        np.testing.assert_allclose(answer, samples[key][:8], atol=1e-4 * max(1, np.abs(samples[key]).max()))


def gives_int8_answers(device, published):
    assert wait_live(device, "mobilenet")["engine"] == "litert"
    (on_x86,) = interpret(published.folder.parent / "1/mobilenet" / mobilenet.FILE, INT8_PICTURE)
    (scores,) = device.client.predict("mobilenet", INT8_PICTURE, timeout=600).outputs.values()
    # The two processors' kernels round differently.
    np.testing.assert_allclose(scores * 256 - 128, on_x86, atol=3)
    return scores


def gives_onnx_answers(device):
    assert wait_live(device, "dense")["engine"] == "onnx"
    x = np.random.default_rng(0).random((2, 768), np.float32)
    np.testing.assert_allclose(device.client.predict("dense", x, timeout=600).outputs["y"], x @ WEIGHTS.T, atol=1e-5)


@pytest.mark.parametrize(("name", "arch"), [(SLIM, "arm64"), (SLIM, "amd64"), (FULL, "arm64"), (FULL, "amd64")])
def test_a_package_depends_on_what_its_files_need_and_ubuntu_has_that(made, name, arch):
    deb = made(name, arch)
    bundle = deb.with_name(name)
    needed = newest_symbols(bundle)
    assert all(needed[kind] <= promised for kind, promised in documented_needs().items())
    assert needed == documented_needs() or arch == "amd64"

    depends = dict(re.findall(r"([\w+-]+)(?: \(>= (.+?)\))?", output_of("dpkg-deb", "--field", deb, "Depends")))
    assert depends["libc6"] == ".".join(map(str, needed["GLIBC"]))
    assert depends["libstdc++6"] == {28: "10", 29: "11", 30: "12"}[max(needed["GLIBCXX"][2], 28)]
    for package in ("libc6", "libstdc++6"):
        query = ["dpkg-query", f"--admindir={ROOTS / UBUNTU}/var/lib/dpkg", "--show", "--showformat=${Version}"]
        ubuntus = output_of(*query, package if arch == "amd64" else f"{package}-arm64-cross")
        output_of("dpkg", "--compare-versions", ubuntus, "ge", depends[package])

    headers = output_of("readelf", "--file-header", "--dynamic", *binaries_in(bundle))
    assert set(re.findall(r"Machine:.* (\S+)", headers)) == {"AArch64" if arch == "arm64" else "X86-64"}
    held = {path.name for path in bundle.rglob("*")}
    assert "libnghttp2.so.14" in held
    provided = "|".join(pattern for package, pattern in SYSTEM_LIBRARIES.items() if package in depends)
    assert {each for each in re.findall(r"NEEDED.*\[(.+)\]", headers) if not re.fullmatch(provided, each)} <= held


def test_the_slim_package_proves_and_serves_releases_from_x86(made, machines, published, team, web):
    machine = machines(DEBIAN)
    machine.install(made(SLIM, "arm64"))
    device = machine.follow(team, web)
    for name in PREBUILT:
        gives_the_trainers_answers(device, name)
    gives_onnx_answers(device)
    machine.answers_on_its_ports()
    scores = gives_int8_answers(device, published)
    with Driver(device.socket, program=machine.compile_c_driver()) as c:
        c.new_buffer(0, INT8_PICTURE.nbytes)
        (from_c,) = c.predict("mobilenet", Input(INT8_PICTURE, buffer=0), timeout=600).outputs.values()
    np.testing.assert_array_equal(from_c, scores)
    device.stop()


def test_int8_is_right_with_the_instructions_of_newer_processors(made, machines, published, team, web):
    machine = machines(DEBIAN)
    machine.install(made(SLIM, "arm64"))
    machine.emulate("max,sme=off")
    device = machine.follow(team, web, env={"FIELDMODEL_FOLLOW": "mobilenet"})
    gives_int8_answers(device, published)
    assert b"max,sme=off" in Path(f"/proc/{device.model('mobilenet')['worker_pid']}/cmdline").read_bytes()
    device.stop()


def test_a_processor_that_computes_wrongly_rejects_the_release(made, machines, web, tmp_path):
    if "version 7.2." not in output_of(ROOTS / "qemu", "--version"):
        pytest.skip("It is qemu 7.2 that gets SME's integer products wrong.")
    team = Team(tmp_path / "team").init()
    file = classifier("int8", rows=8).write(tmp_path / "small.tflite")
    fieldmodel("publish", file, "--store", team.store, "--keys", team.keys)
    machine = machines(DEBIAN)
    machine.install(made(SLIM, "arm64"))
    machine.emulate("max")
    device = machine.follow(team, web)
    model = wait_decided(device, "small")
    assert model["version"] is None
    assert "differs from the samples" in model["rejected"][0]["reason"]
    device.stop()


@pytest.mark.parametrize("arch", ["amd64", "arm64"])
def test_the_slim_package_serves_on_ubuntu_22_04(made, machines, team, web, arch):
    machine = machines(UBUNTU)
    assert 'VERSION_ID="22.04"' in (machine.root / "usr/lib/os-release").read_text()
    machine.install(made(SLIM, arch))
    device = machine.follow(team, web, env={"FIELDMODEL_FOLLOW": "digits,dense"})
    gives_the_trainers_answers(device, "digits", emulated=arch == "arm64")
    gives_onnx_answers(device)
    machine.answers_on_its_ports()
    device.stop()


@pytest.mark.parametrize(("system", "arch"), [(DEBIAN, "arm64"), (UBUNTU, "arm64"), (UBUNTU, "amd64")])
def test_the_full_package_builds_a_model_from_its_checkpoint(made, machines, web, tmp_path, system, arch):
    team = Team(tmp_path / "team").init()
    fieldmodel("publish", MODELS / "digits", "--store", team.store, "--keys", team.keys)
    machine = machines(system)
    machine.install(made(FULL, arch))
    device = machine.follow(team, web)
    gives_the_trainers_answers(device, "digits", emulated=arch == "arm64")
    device.stop()


@pytest.fixture(scope="module")
def python_with_litert(tmp_path_factory):
    """Gives a function that runs an arm64 Python on a processor, where it can import LiteRT and these tests."""
    site = tmp_path_factory.mktemp("site")
    # These are scripts, and cannot be imported: `packaging` is also the name of a Python package.
    wheels = runpy.run_path(str(REPO / "packaging/wheels.py"))
    target = runpy.run_path(str(REPO / "packaging/targets.py"))["EMULATED_ARM64"]
    for wheel in wheels["download"](wheels["requirements"](True, (), target.machine), target.pip_flags):
        if wheel.name.startswith(("ai_edge_litert", "backports", "flatbuffers", "numpy", "typing_extensions")):
            wheels["unpack"](wheel, site)
    wheels["compile_in_place"](site)

    def run(cpu, module, file):
        python = [*target.launcher(site, file.parent), "/qemu", "-cpu", cpu, target.python]
        return output_of(*python, "-B", "-m", module, file, env={"PYTHONPATH": f"{REPO}:{site}"})

    return run


@pytest.mark.parametrize(
    ("library", "checks", "cpu"),
    [
        ("winograd/delegate-asimd.so", "tests.support.convolutions", "cortex-a72"),
        ("fused/delegate-asimd.so", "tests.support.blocks", "cortex-a72"),
        ("fused/delegate-asimddp.so", "tests.support.blocks", "cortex-a76"),
    ],
)
def test_our_convolutions_agree_with_plain_arithmetic(made, python_with_litert, library, checks, cpu):
    file = made(SLIM, "arm64").with_name(SLIM) / "_internal/agent/engines" / library
    assert python_with_litert(cpu, checks, file) == f"{file} is right\n"
