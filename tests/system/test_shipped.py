"""The bundles and packages, as `make deb` makes them. In one file, so that one process makes them while others work."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from agent.client import Client
from model_contracts.model_code import STANDARD
from tests.support import mobilenet
from tests.support.processes import REPO, Traffic, fieldmodel, wait_for
from tests.support.ready_files import dense_onnx, interpret
from tests.support.releases import MODELS, X, ask_line
from tests.system.debian import Debian
from tests.system.needs import documented_needs, newest_symbols

pytestmark = pytest.mark.timeout(1800)

CONFIG = "/etc/fieldmodel/fieldmodel.toml"


def make(script, dist, *arguments):
    command = [sys.executable, REPO / "packaging" / script, "--dist", dist, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    make("bundle.py", folder := tmp_path_factory.mktemp("dist"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def full(dist):
    return ["env", "-i", dist / "fieldmodel/fieldmodel"]


# digits_tuned differs from digits only in its weights.
@pytest.mark.parametrize(
    "folder",
    sorted(toml.parent for toml in MODELS.glob("*/model.toml") if toml.parent.name != "digits_tuned"),
    ids=lambda folder: folder.name,
)
def test_the_bundle_builds_a_model_and_proves_it_on_the_trainers_answers(full, folder):
    report = json.loads(fieldmodel("check", folder, "--threads", 1, "--json", program=full).stdout)
    # TensorFlow would also stand in, quietly, for a converter that the bundle had lost a part of.
    assert report["engine"] == "litert", report["engine_reason"]
    if report["name"] == "tiles":
        assert [trial["problem"] for trial in report["engines"] if trial["winograd"]] == [None]
    assert report["max_error"] < 1e-3


def test_the_bundle_trains_the_demos_model_and_predicts_with_no_daemon(full, tmp_path):
    """The demo's other steps are commands that the device's life runs."""
    full = [*full[:2], f"HOME={tmp_path}", full[2]]
    fieldmodel("_train", tmp_path, program=full)
    assert (
        "circle.png: circle" in fieldmodel("predict", "models/better", "circle.png", program=full, cwd=tmp_path).stdout
    )


def test_the_bundles_keep_to_their_sizes_and_carry_their_licences(dist):
    for name, limit in (("fieldmodel", 1050e6), ("fieldmodel-slim", 250e6)):
        assert int(subprocess.check_output(["du", "-sB1", dist / name]).split()[0]) <= limit
        licensed = {path.name for path in (dist / name / "licences").iterdir()}
        assert licensed >= {"python", "pyinstaller", "numpy", "ai-edge-litert"}
    assert not (dist / "fieldmodel-slim/_internal/tensorflow").exists()


@pytest.mark.parametrize("name", ["fieldmodel", "fieldmodel-slim"])
def test_the_bundles_need_no_newer_libraries_than_the_manual_says(dist, name):
    promised = documented_needs()
    assert {kind: needed for kind, needed in newest_symbols(dist / name).items() if needed > promised[kind]} == {}


def test_the_slim_bundle_publishes_updates_and_serves_ready_files(dist, team, devices, tmp_path):
    slim = ["env", "-i", dist / "fieldmodel-slim/fieldmodel"]
    subprocess.run([sys.executable, "-m", mobilenet.__name__, tmp_path], check=True, capture_output=True, cwd=REPO)
    device = devices(team, program=slim, probation=0, threads=1).start()
    raw = (mobilenet.pictures(1, seed=1).astype(int) - 128).astype(np.int8)

    def publish(path):
        done = fieldmodel("publish", path, "--store", team.store, "--keys", team.keys, "--json", program=slim)
        return json.loads(done.stdout)

    for version in (1, 2):
        folder = tmp_path / f"{version}/mobilenet"
        told = publish(folder)
        device.wait_live("mobilenet", version)
        (got,) = device.client.predict("mobilenet", raw).outputs.values()
        (own,) = interpret(folder / mobilenet.FILE, raw)
        np.testing.assert_array_equal(got, (own.astype(int) + 128) / 256)
    assert told["update_bytes"] < told["download_bytes"] / 5
    publish(dense_onnx(tmp_path / "dense.onnx"))
    assert device.wait_live("dense", 1)["engine"] == "onnx"


def import_everything():
    """Source that imports all that a definition may. Within `try`, nothing stands in for what is missing."""
    public = [name for name in sorted(STANDARD) if not name.startswith("_")]
    names = [name for name in public if importlib.util.find_spec(name)]
    names += ["xml.etree.ElementTree", "unittest.mock", "numpy.ma", "numpy.polynomial", "h5py", "six.moves.urllib"]
    names += ["absl.flags", "google.protobuf.text_format", "tf_slim.nets.resnet_v2", "keras.applications.mobilenet"]
    names += ["distutils.version"] if "distutils" in names else []
    as_installed = "assert exit and sys.flags.utf8_mode and not sys.flags.hash_randomization"
    as_installed += "\nimport importlib.metadata\nassert importlib.metadata.version('tensorflow') == tf.__version__"
    return f"try:\n    import {', '.join(names)}\nexcept ZeroDivisionError:\n    raise\n{as_installed}"


@pytest.fixture
def debian(tmp_path):
    machine = Debian(tmp_path / "root")
    try:
        machine.boot()
        yield machine
    finally:
        machine.cut_power()
        shutil.rmtree(machine.root)


@contextmanager
def store_inside(debian, team):
    """As much of S3 as a device reads, on the other machine's network."""
    server = [sys.executable, "-um", "http.server", "--bind=127.0.0.1", f"--directory={team.folder}", "8000"]
    command = ["nsenter", f"--target={debian.pid}", "--net", *server]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline().startswith(b"Serving")
            yield
        finally:
            process.kill()


class Installed:
    """The steps of one device's life. Each goes on from the one before."""

    def __init__(self, debian, dist, team):
        self.debian, self.run, self.dist, self.team = debian, debian.run, dist, team

    @property
    def client(self):
        return Client(self.debian.path("/run/fieldmodel/fieldmodel.sock"), timeout=200)

    def status(self):
        return json.loads(self.run("fieldmodel status --json"))

    def wait_status_line(self, words):
        def says_so():
            assert int(self.debian.show("NRestarts")) < 4, self.debian.journal("-n60")
            return words in self.debian.show("StatusText") or time.sleep(0.3)

        wait_for(says_so, lambda: self.debian.show("StatusText") + self.debian.journal("-n60"))

    def processes(self):
        family = psutil.Process(self.debian.pid).children(recursive=True)
        return [process for process in family if process.name() == "fieldmodel"]

    def package(self, name, kind, revision):
        make("package.py", self.dist, name, f"--only={kind}", "--compression=0", f"--revision={revision}")
        shutil.move(next(self.dist.glob(f"*.{kind}")), self.debian.root / f"root/package.{kind}")

    def install(self, name, revision=1, step="install", expect=0):
        self.package(name, "deb", revision)
        return self.run(f"dpkg --{step} /root/package.deb </dev/null; rm /root/package.deb", expect)

    def starts_unconfigured(self):
        assert self.run("find / -xdev -name 'python*' -type f -perm /111") == ""
        self.run("mkdir -m 700 /etc/fieldmodel; install -m 644 /dev/null /etc/fieldmodel/credentials")
        self.debian.path("/etc/fieldmodel/root.json").touch(0o600)
        assert "Name the store and its root file" in self.install("fieldmodel")
        assert self.run("stat -c %a /etc/fieldmodel/credentials") == "640"
        self.wait_status_line("No models yet. No store is set.")
        assert "names no store" in self.run("fieldmodel doctor configuration", expect=1)
        self.run("systemd-analyze verify --recursive-errors=no --man=no fieldmodel.service fieldmodel.socket")
        self.run("systemd-analyze security --threshold=20 fieldmodel.service")
        self.run("install -D /usr/share/fieldmodel/gpu.conf -t /run/systemd/system/fieldmodel.service.d -m 644")
        self.run("systemctl daemon-reload; systemd-analyze verify --recursive-errors=no --man=no fieldmodel.service")
        self.run("systemctl restart fieldmodel; systemd-analyze security --threshold=20 fieldmodel.service")
        self.run("rm -r /run/systemd/system/fieldmodel.service.d")
        complete = "COMP_WORDS=(fieldmodel doc) COMP_CWORD=1; _fieldmodel_completion fieldmodel; echo $COMPREPLY"
        assert self.run(f"bash -c '. /usr/share/bash-completion/completions/fieldmodel; {complete}'") == "doctor"

    def is_configured(self):
        shutil.copyfile(self.team.root, self.debian.root / "etc/fieldmodel/root.json")
        settings = "store = 's3://store'\nroot = 'root.json'\npoll = 0.5\nprobation = 0\nhttp = '8501'\ngrpc = '8500'\n"
        settings += "reports = '/srv/reports'\ncredentials = 'credentials'\n"
        # Only the credentials say where the store is, and only root can read them.
        secrets = "AWS_ACCESS_KEY_ID=made\nAWS_SECRET_ACCESS_KEY=up\nAWS_ENDPOINT_URL=http://127.0.0.1:8000\n"
        for file, text in ((CONFIG, settings), ("/etc/fieldmodel/credentials", secrets)):
            with self.debian.path(file).open("a") as end:
                end.write(text)
        self.run("mkdir /etc/systemd/system/fieldmodel.service.d /etc/systemd/system/fieldmodel.socket.d")
        self.run("install -d -o fieldmodel /srv/reports")
        service = "[Service]\nWatchdogSec=8\nReadWritePaths=/srv/reports\n"
        self.debian.path("/etc/systemd/system/fieldmodel.service.d/a.conf").write_text(service)
        listen = "[Socket]\nListenStream=127.0.0.1:8501\n"
        self.debian.path("/etc/systemd/system/fieldmodel.socket.d/a.conf").write_text(listen)
        self.run("systemctl daemon-reload; systemctl restart fieldmodel.socket fieldmodel.service")

    def answers_over_http(self, slope, *flags):
        url, body = "http://127.0.0.1:8501/v1/models/line:predict", json.dumps({"instances": X.tolist()})
        curl = ["nsenter", f"--target={self.debian.pid}", "--net", "curl", "-sS", "--noproxy", "*", "-d", body, url]
        assert json.loads(subprocess.check_output([*curl, *flags]))["predictions"] == (X * slope).tolist()

    def is_confined_and_healthy(self):
        assert self.status()["confinement"] == "full"
        assert {process.uids().effective for process in self.processes()} == {int(self.run("id -u fieldmodel"))}
        report = json.loads(self.run("fieldmodel doctor --json"))
        assert {finding["level"] for finding in report["findings"]} == {"ok"}, report
        nobody = "setpriv --reuid=nobody --regid=nogroup"
        assert "may not open" in self.run(f"{nobody} --clear-groups fieldmodel status", expect=1)
        member = f"{nobody} --groups=fieldmodel-clients"
        assert "line: version" in self.run(f"{member} fieldmodel status")
        assert "Only root" in self.run(f"{member} fieldmodel rollback line", expect=1)
        assert "Permission denied" in self.run(f"{member} cat {CONFIG}", expect=1)

    def has_the_other_commands(self):
        np.save(self.debian.path("/root/x.npy"), rows := np.arange(4000, dtype=np.float32).reshape(-1, 2))
        self.run("fieldmodel predict line /root/x.npy --output /root/y.npy")
        np.testing.assert_array_equal(np.load(self.debian.path("/root/y.npy")), rows)
        wait_for(lambda: self.status()["reports"]["last_sent"], self.status)
        self.run("fieldmodel fleet --reports /srv/reports --html /root/fleet.html")
        assert "</html>" in self.debian.path("/root/fleet.html").read_text()

    def recovers(self, traffic, version):
        worker = self.status()["models"]["line"]["worker_pid"]
        self.run(f"kill -KILL {worker}")
        wait_for(lambda: self.status()["models"]["line"]["worker_pid"] not in (worker, None))
        traffic.wait_answer_from(version)
        for blow in ("kill -STOP {}", "kill -KILL {}", "systemctl restart fieldmodel"):
            before, family = self.debian.show("MainPID"), self.processes()
            self.run(blow.format(before))
            # This waits in the socket. But systemd thaws a frozen daemon to end it, and it may just take the call.
            self.answers_over_http(version, *["--retry", "1", "--retry-all-errors"] * ("STOP" in blow))
            assert self.debian.show("MainPID") != before
            assert len(family) > 1
            assert not any(process.is_running() for process in family)
            traffic.wait_answer_from(version)
            wait_for(lambda: self.debian.show("ActiveState") == "active")
        assert self.debian.journal("--unit=fieldmodel").count("Watchdog timeout") == 1

    def reloads(self):
        before = self.debian.show("MainPID")
        self.run(f"echo 'max_slowdown = \"quick\"' >> {CONFIG}")
        self.run("systemctl reload fieldmodel", expect=1)
        self.wait_status_line("The configuration was not reloaded")
        assert re.search("^/etc.*max_slowdown must be", self.debian.journal("--priority=err"), re.MULTILINE)
        self.run(f"sed -i s/quick/50/ {CONFIG}; systemctl reload fieldmodel")
        assert (self.status()["warnings"], self.debian.show("MainPID")) == ([], before)

    def survives_an_installers_mistakes(self, version):
        self.run(f"cp {CONFIG} /root/good; chmod 600 {CONFIG}; systemctl restart fieldmodel")
        self.wait_status_line("The last good configuration is in use")
        self.answers_over_http(version)
        self.run(f"chmod 640 {CONFIG}; chmod 700 /etc/fieldmodel")
        assert "chmod a+x /etc/fieldmodel`" in self.run("fieldmodel doctor configuration", expect=1)
        self.run(f"chmod 755 /etc/fieldmodel; sed -i /^http/d {CONFIG}")
        self.run(f'printf \'state = "/srv/a"\\nsocket = "/srv/b"\' >> {CONFIG}; systemctl restart fieldmodel')
        shown = self.run("fieldmodel doctor configuration daemon")
        assert all(words in shown for words in ("decide `state`", "decide `socket`", "8501 wait in vain")), shown
        assert "cannot see /tmp" in self.run("fieldmodel update --from /tmp/stick", expect=1)
        self.run(f"cat /root/good > {CONFIG}; systemctl stop fieldmodel")
        assert "The service is stopped" in self.run("fieldmodel doctor daemon", expect=1)
        assert self.debian.show("ActiveState") == "inactive"
        self.run("systemctl stop fieldmodel.socket")
        assert "systemctl start fieldmodel" in self.run("fieldmodel status", expect=1)
        assert "is the service's" in self.run(f"fieldmodel run --config {CONFIG}", expect=1)
        self.run("mount --bind /var/lib/fieldmodel /var/lib/fieldmodel; systemctl start fieldmodel")
        self.answers_over_http(version)


def test_the_life_of_a_device_under_systemd(debian, dist, full, team, shelf):
    device = Installed(debian, dist, team)
    device.starts_unconfigured()
    team.publish(shelf.line(1))
    with store_inside(debian, team):
        device.is_configured()
        device.wait_status_line("line version 1 on litert, good")
        device.is_confined_and_healthy()
        device.has_the_other_commands()
        with device.client as client, Traffic(lambda: ask_line(client), pause=0.02) as traffic:
            team.publish(shelf.line(2, on_import=import_everything()))
            debian.run("fieldmodel update --wait")
            traffic.wait_answer_from(2)
            device.recovers(traffic, 2)
            device.reloads()
    device.survives_an_installers_mistakes(2)

    # Offline, and with a mistake in the file.
    debian.run(f"cp {CONFIG} /root/good; echo mistake >> {CONFIG}")
    debian.cut_power()
    debian.boot()
    device.wait_status_line("line version 2 on litert, good")
    device.answers_over_http(2)
    debian.run(f"cat /root/good > {CONFIG}")

    # The slim package takes over. It is then upgraded under load, and a release comes in the middle of that.
    device.install("fieldmodel-slim")
    debian.run("dpkg --purge fieldmodel")
    with (
        store_inside(debian, team),
        device.client as client,
        Traffic(lambda: client.predict("line", X).version, pause=0.02) as traffic,
    ):
        team.publish(shelf.line(3))
        assert "--prebuild" in debian.run("fieldmodel update --wait", expect=1)
        device.install("fieldmodel-slim", revision=2, step="unpack")
        to_store = ("--store", team.store, "--keys", team.keys)
        fieldmodel("publish", shelf.line_folder(), *to_store, "--prebuild", program=full)
        assert "were upgraded" in debian.run("fieldmodel update --wait", expect=1)
        traffic.wait_answer_from(2)
        debian.run("dpkg --configure fieldmodel-slim")
        assert "line: version 4 on litert" in debian.run("fieldmodel update --wait")
        traffic.wait_answer_from(4)
    debian.run(f"cmp /root/good {CONFIG}")
    device.answers_over_http(1)

    # A service that was disabled stays so through a removal, which is how one package replaces the other.
    debian.run("systemctl disable --now fieldmodel; dpkg --remove fieldmodel-slim")
    device.install("fieldmodel-slim")
    assert (debian.show("UnitFileState"), debian.show("ActiveState")) == ("disabled", "inactive")
    debian.run("systemctl enable --now fieldmodel")

    # The tarball takes over too.
    debian.run("dpkg --remove fieldmodel-slim")
    assert not device.processes()
    device.package("fieldmodel-slim", "tar", 1)
    debian.run("cd /root; tar -xf package.tar; fieldmodel-slim-*/install; fieldmodel-slim-*/install")
    assert "installed from a tarball" in device.install("fieldmodel-slim", expect=1)
    device.answers_over_http(1)
    debian.run("systemctl reload fieldmodel; /root/fieldmodel-slim-*/install --remove; dpkg --purge fieldmodel-slim")
    assert "Traceback" not in debian.journal()
    left = debian.run("find /usr /var/lib /etc/fieldmodel -path '*fieldmodel*'").split()
    assert left == ["/etc/fieldmodel", "/etc/fieldmodel/root.json"]
