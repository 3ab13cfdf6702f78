"""The slim program as a Windows service, from its installation to its removal."""

import json
import os
import random
import shutil
import subprocess
import time
import urllib.request
import winreg
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import msgspec
import numpy as np
import psutil
import pytest

from agent.builder.ready import pipeline
from agent.client import Client, FieldmodelError
from agent.host import files
from agent.host.windows import scm
from agent.host.windows.conventions import SERVICE_CONFIG, SERVICE_FOLDER, SERVICE_LOG, SERVICE_STATE
from model_contracts.release import Contents
from tests.support.processes import COMMAND, Traffic, fieldmodel, wait_for
from tests.support.ready_files import Tflite
from tests.support.releases import Package, Team, X, ask_line

pytestmark = pytest.mark.windows

INSTALLED = Path(os.environ["PROGRAMFILES"], "fieldmodel")


class Site:
    """A publisher and the service, on one machine. The store is where the service's account can read it."""

    def __init__(self, program, folder):
        self.program = program
        self.folder = folder
        self.store = Path(os.environ["SYSTEMDRIVE"], "/fieldmodel tests 模型/store")
        self.client = Client()
        self.published = 0

    def run(self, *arguments, **options):
        return fieldmodel(*arguments, program=self.program, **options)

    def service(self, command, **options):
        done = self.run("service", command, **options)
        return done.stdout + done.stderr

    def follow_store(self):
        self.run("store", "init", self.store, "--keys", self.folder / "keys")
        shutil.copyfile(self.folder / "keys/root.json", SERVICE_FOLDER / "root.json")
        settings = f"store = '{self.store}'\nroot = 'root.json'\npoll = 0.2\nprobation = 0\nthreads = 1\n"
        # As Notepad saves it.
        SERVICE_CONFIG.write_text(settings + "http = '127.0.0.1:0'\ngrpc = '127.0.0.1:0'\n", "utf-8-sig")
        self.service("restart")

    def next_model(self, *, broken=False):
        """The folder of the next version of "line", whose slope is that version."""
        self.published += 1
        model = Tflite()
        x, y = (model.tensor(name, (-1, 2)) for name in "xy")
        slope = model.tensor("slope", value=self.published * np.eye(2, dtype="f"))
        model.add("FULLY_CONNECTED", [x, slope, -1], [y])
        folder = self.folder / "línea 1"
        model.ends([x], [y]).write(folder / "net.tflite")
        np.savez(folder / "samples.npz", x=X, y=X * (-1 if broken else self.published))
        (folder / "model.toml").write_text('name = "line"\n[acceptance]\nsamples = "samples.npz"\n')
        return folder

    def publish(self, *, broken=False):
        places = ["--store", self.store.as_uri(), "--keys", self.folder / "keys"]
        self.run("publish", self.next_model(broken=broken), *places, *["--no-check"] * broken)
        return self.published

    def publish_from_here(self):
        """Without starting the program and its builder, which takes seconds under Wine."""
        folder = self.next_model()
        out = self.folder / f"packed-{self.published}"
        (out / "work").mkdir(parents=True)
        pipeline.pack(folder, out, out / "work", True, lambda _: None)
        contents = msgspec.json.decode((out / "contents.json").read_bytes(), type=Contents)
        Team(self.folder, self.store).publish(Package(contents, out / "blobs"))
        return self.published

    def wait(self, condition):
        def holds():
            with suppress(FieldmodelError, KeyError):
                return condition(self.client.status()["models"]["line"])

        wait_for(holds, log)

    def wait_live(self, version):
        self.wait(lambda model: model["version"] == version and not model["update"])


def log():
    return SERVICE_LOG.read_text("utf-8")


def processes(program, subcommand):
    """Those of the service, which runs its own copy of a bundle."""
    start = COMMAND[0] if program == COMMAND else str(INSTALLED)
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            words = process.cmdline()
            found += [process] if subcommand in words and words[0].startswith(start) else []
    return found


def system_path():
    key = r"SYSTEM\CurrentControlSet\Control\Session Manager\Environment"
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as opened:
        return winreg.QueryValueEx(opened, "Path")[0].split(";")


@contextmanager
def new_site(program, folder):
    assert scm.state() is None, "A fieldmodel service is installed here, and these tests would remove it."
    assert not SERVICE_FOLDER.exists(), f"These tests would delete {SERVICE_FOLDER}."
    made = Site(program, folder)
    yield made
    made.client.close()
    made.service("remove")
    logged = log() if SERVICE_LOG.exists() else ""
    files.remove_tree(SERVICE_FOLDER)
    files.remove_tree(made.store.parent)
    assert "Traceback" not in logged, logged


@pytest.fixture
def site(slim, tmp_path):
    with new_site(slim, tmp_path) as made:
        yield made


@pytest.fixture(scope="class")
def serving(slim, tmp_path_factory):
    with new_site(slim, tmp_path_factory.mktemp("serving")) as made:
        made.service("install")
        made.follow_store()
        made.wait_live(made.publish_from_here())
        yield made


def test_each_command_says_what_it_did_also_when_there_was_nothing_to_do(site):
    assert "not installed. Run `fieldmodel service install`" in site.service("start", expect=1)
    said = site.service("install")
    assert "The service is running" in said
    assert f"Name the store and its root file in {SERVICE_CONFIG}" in said
    assert "No store is set" in site.run("status").stdout
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"SYSTEM\CurrentControlSet\Services\fieldmodel") as key:
        start, account, command = (winreg.QueryValueEx(key, name)[0] for name in ("Start", "ObjectName", "ImagePath"))
    assert (start, account) == (2, r"NT SERVICE\fieldmodel")
    assert "litert+winograd" in site.run("doctor", "engines", expect=1).stdout
    assert "running already" in site.service("start")
    assert "The service is stopped." in site.service("stop")
    assert "Stopping" in log()
    assert "stopped already" in site.service("stop")
    assert "fieldmodel service start" in site.run("status", expect=1).stderr

    SERVICE_CONFIG.write_text("store = [")
    site.service("start")
    assert "not valid TOML" in site.run("status").stdout
    if site.program != COMMAND:
        assert command == f'"{INSTALLED / "fieldmodel.exe"}" _service'
        assert "Upgraded. The service is running." in site.service("install")
        assert system_path().count(str(INSTALLED)) == 1
    # From here on as an operator would, with the copy that is in PATH.
    installed = Site(COMMAND if site.program == COMMAND else [INSTALLED / "fieldmodel.exe"], site.folder)
    assert "installed already" in installed.service("install")
    assert SERVICE_CONFIG.read_text() == "store = ["

    assert "Removed" in installed.service("remove")
    assert (scm.state(), INSTALLED.exists(), str(INSTALLED) in system_path()) == (None, False, False)
    assert any(SERVICE_STATE.iterdir())
    assert "not installed" in site.service("remove")


class TestServing:
    def test_it_is_updated_under_traffic_and_rejects_a_broken_release(self, serving):
        site = serving
        with Traffic(lambda: ask_line(site.client)) as traffic:
            traffic.wait_answer_from(site.publish())
            broken = site.publish(broken=True)
            site.wait(lambda model: [each["version"] for each in model["rejected"]] == [broken])
            traffic.wait_answer_from(2)
        assert set(traffic.versions) == {1, 2}
        assert "version 3" in site.run("status").stdout

        np.save(site.folder / "one.npy", X)
        np.save(site.folder / "línea 1/two.npy", X)
        # cmd.exe expands no patterns.
        command = subprocess.list2cmdline([*map(str, site.program), "predict", "line", r".\**\*.npy", "--output", "-"])
        printed = subprocess.check_output(command, shell=True, cwd=site.folder, encoding="utf-8")
        assert len(printed.splitlines()) == 2
        assert "línea 1" in printed or "l\\u00ednea 1" in printed

        listeners = site.client.status()["listeners"]
        url = f"http://{listeners['http']}/v1/models/line:predict"
        with urllib.request.urlopen(url, b'{"instances": [[1, 2]]}') as answer:
            assert json.load(answer) == {"predictions": [[2, 4]]}
        with grpc.insecure_channel(listeners["grpc"]) as channel:
            # The message says `live: true`.
            assert channel.unary_unary("/inference.GRPCInferenceService/ServerLive")(b"", timeout=30) == b"\x08\x01"

    def test_it_survives_twenty_kills_in_the_midst_of_updates(self, serving):
        site = serving
        began = time.monotonic()
        site.wait_live(site.publish_from_here())
        update_seconds = time.monotonic() - began
        chance = random.Random(0)
        newest = ask_line(site.client)
        rejected = site.client.status()["models"]["line"]["rejected"]
        for kill in range(20):
            if kill % 2 == 0:
                site.publish_from_here()
            # Not a wait for anything: it spreads the kills over the steps of an update.
            time.sleep(chance.uniform(0, update_seconds))
            (daemon,) = processes(site.program, "_service")
            children = processes(site.program, "_worker") + processes(site.program, "_builder")
            daemon.kill()
            assert not psutil.wait_procs([daemon, *children], 30)[1]
            # Windows starts it again by itself, and may be first. Wine does not even notice that it has died.
            with suppress(OSError):
                scm.start()
            wait_for(lambda: scm.settled_state() == scm.RUNNING, log)
            answered = ask_line(site.client)
            assert answered >= newest
            newest = answered
        site.wait_live(site.published)
        assert all(each in rejected for each in site.client.status()["models"]["line"]["rejected"])
