"""The daemon's side of systemd, with the test as the service manager. tests/system has the real one."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.client import Client
from tests.support.processes import COMMAND, Traffic, environment, fieldmodel, wait_for
from tests.support.releases import ask_line

pytestmark = pytest.mark.linux

# As systemd passes a socket: at descriptor 3, with the id of the process that it is meant for.
_ACTIVATE = """
import os, sys
os.dup2(int(sys.argv[1]), 3)
stream = os.fstat(2)
os.environ.update(LISTEN_FDS="1", LISTEN_PID=str(os.getpid()), JOURNAL_STREAM=f"{stream.st_dev}:{stream.st_ino}")
os.execv(sys.argv[2], sys.argv[2:])
"""


class Manager:
    def __init__(self, folder):
        self.folder, self.config, self.socket = folder, folder / "run.toml", folder / "passed"
        self.heard, self.process = [], None
        self._listener = socket.create_server(str(self.socket), family=socket.AF_UNIX)
        self._notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notices.bind(str(folder / "notify"))
        self._notices.setblocking(False)
        self.client = Client(self.socket)

    def start(self, state, **variables):
        self.heard.clear()
        variables |= {"NOTIFY_SOCKET": str(self.folder / "notify"), "STATE_DIRECTORY": str(state)}
        command = [*COMMAND, "run", "--config", self.config, "--state", state, "--socket", self.folder / "unused"]
        with (self.folder / "journal").open("a") as journal:
            self.process = subprocess.Popen(
                [sys.executable, "-Sc", _ACTIVATE, str(self._listener.fileno()), *command],
                pass_fds=[self._listener.fileno()],
                env=environment(variables),
                stderr=journal,
            )
        return self.wait("READY=1")

    @property
    def journal(self):
        return (self.folder / "journal").read_text()

    def listen(self):
        try:
            while True:
                self.heard.append(self._notices.recv(4096).decode())
        except BlockingIOError:
            return self.heard

    def wait(self, words):
        assert self.process.poll() in (None, 0), self.journal
        return wait_for(lambda: [m for m in self.listen() if words in m], lambda: f"{self.heard}\n{self.journal}", 60)[
            0
        ]

    def reload(self, expect=0):
        done = fieldmodel("reload", "--socket", self.socket, expect=expect)
        return done.stdout + done.stderr

    def stop(self):
        self.process.terminate()
        self.wait("STOPPING=1")
        assert self.process.wait(60) == 0, self.journal


@pytest.fixture
def manager(tmp_path):
    made = Manager(tmp_path)
    yield made
    made.process.kill()
    made.process.wait()
    assert "Traceback" not in made.journal


def test_callers_wait_through_a_restart_and_a_bad_file_does_not_stop_the_service(manager, field):
    team, device = field(1)
    manager.config.write_text(f"store = '{team.store}'\nroot = '{team.root}'\n")
    assert "STATUS=line version 1 on litert, good" in manager.start(device.state, WATCHDOG_USEC="300000")
    assert ask_line(manager.client) == 1
    wait_for(lambda: manager.listen().count("WATCHDOG=1") > 2)
    manager.stop()
    assert manager.journal.startswith("<6>Listening at")

    manager.config.write_text("stroe = 'elsewhere'\n")
    with ThreadPoolExecutor() as pool, Client(manager.socket) as newcomer:
        waiting = [pool.submit(ask_line, client) for client in (manager.client, newcomer)]
        ready = manager.start(device.state)
        assert [call.result() for call in waiting] == [1, 1]
    assert "'stroe' is not a setting" in ready
    assert "The last good configuration is in use" in ready
    assert manager.client.status()["store"]["location"] == str(team.store)
    manager.stop()

    # Mistakes that show only when they are acted on.
    with socket.create_server(("127.0.0.1", 0)) as rival:
        manager.config.write_text(f"model = 'folder'\nhttp = '{rival.getsockname()[1]}'\npoll = 0.1\n")
        manager.start(device.state)
        assert ask_line(manager.client) == 1
        unsuited, taken = manager.client.status()["warnings"]
        assert "holds a store's releases" in unsuited
        assert "Address already in use" in taken
    wait_for(lambda: "http" in manager.client.status()["listeners"], lambda: manager.journal, 30)
    assert manager.client.status()["warnings"] == [unsuited]


def test_a_service_whose_root_file_comes_late_takes_it_up_unasked(manager, team, tmp_path):
    manager.config.write_text(f"store = '{team.store}'\nroot = 'late.json'\npoll = 0.1\n")
    assert "No models yet. Cannot read the root file" in manager.start(tmp_path / "state")
    team.root.rename(tmp_path / "late.json")
    wait_for(lambda: manager.client.status()["store"]["last_good_poll"], lambda: manager.journal, 30)
    assert not manager.client.status()["warnings"]


def test_a_reload_applies_what_it_can_and_keeps_the_old_settings_if_the_new_are_wrong(manager, field, tmp_path):
    team, device = field(1)
    manager.config.write_text("# Nothing is set yet.\n")
    (credentials := tmp_path / "credentials").write_text("# None are needed.\n")
    assert "No store is set" in manager.start(device.state, CREDENTIALS_DIRECTORY=str(credentials.parent))
    good = f"store = '{team.store}'\nroot = '{team.root}'\npoll = 0.1\n"

    with Traffic(lambda: ask_line(manager.client)):
        manager.config.write_text(good + "threads = 3\n")
        assert "Changed: store, root, poll.\nWarning: Restart the daemon to apply: threads." in manager.reload()
        polls = set()
        wait_for(lambda: polls.add(manager.client.status()["store"]["last_good_poll"]) or len(polls) > 3, seconds=20)

        manager.config.write_text(good.replace("root.json", "lost.json") + "channel = 'beta'\n")
        assert "Cannot read the root file" in manager.reload(expect=1)
        manager.wait("The configuration was not reloaded")
        assert manager.client.status()["store"]["channel"] == "default"

        manager.config.write_text(good + "channel = 'beta'\n")
        os.kill(manager.process.pid, signal.SIGHUP)
        wait_for(lambda: manager.client.status()["store"]["channel"] == "beta")
    assert "<3>Cannot read the root file" in manager.journal

    for follow, served in (("other", []), ("line", ["line"])):
        manager.config.write_text(good + f"follow = ['{follow}']\n")
        manager.reload()
        assert list(manager.client.status()["models"]) == served
    assert ask_line(manager.client) == 1
