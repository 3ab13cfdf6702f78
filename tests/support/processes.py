"""Real `fieldmodel` processes, and waiting on them."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from agent.client import Client, FieldmodelError

REPO = Path(__file__).parents[2]
WINDOWS = sys.platform == "win32"
COMMAND = [sys.executable, "-m", "agent"] if WINDOWS else [str(Path(sys.executable).with_name("fieldmodel"))]
# As Linux, Windows and Wine put it.
NO_SUCH_FILE = "(No such file|cannot find the file|File not found)"
# On Windows, ctypes would turn the crash into an OSError.
CRASH = "import faulthandler; faulthandler._read_null()"
CRASH_NAME = "Access violation" if WINDOWS else "Segmentation fault"
PATIENCE = float(os.environ.get("TEST_PATIENCE", 240))


def environment(extra=None):
    """Without this machine's own settings, proxies and cloud credentials."""
    unwanted = ("FIELDMODEL_", "AWS_", "AZURE_", "GOOGLE_")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(unwanted) and not k.lower().endswith("_proxy")}
    return kept | (extra or {})


def with_hook(folder):
    """The variables with which each Python process runs `folder`/sitecustomize.py first."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def without(folder, *modules):
    """The variables with which no Python process finds these modules. Without "tensorflow", an install is slim."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({modules!r}))")
    return with_hook(folder)


def fieldmodel(*arguments, expect=0, env=None, program=COMMAND, timeout=PATIENCE, **options):
    command = [*map(str, program), *map(str, arguments)]
    options = {"encoding": "utf-8", "timeout": timeout} | options
    done = subprocess.run(command, capture_output=True, env=environment(env), **options)
    assert done.returncode == expect, f"{arguments} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    assert "Traceback" not in done.stderr
    return done


def wait_for(condition, explain=lambda: "", seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting. {explain()}"
        # A call under Wine costs much more, and would take the time of what we wait for.
        time.sleep(0.3 if WINDOWS else 0.03)
    return result


def flags(**settings):
    for name, value in settings.items():
        if value is not None:
            yield "--" + name.replace("_", "-")
            yield from () if value is True else [str(value)]


class Device:
    """One daemon, which can be stopped and started again on the same state."""

    def __init__(self, folder, env=None, wrapper=(), program=COMMAND, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        self.settings = {"state": folder / "state", "socket": folder / "sock", "poll": 0.2} | settings
        self.state, self.socket = Path(self.settings["state"]), self.settings["socket"]
        self.env, self.wrapper, self.program = env, wrapper, program
        self._log = folder / "log"
        self.process = None
        self.client = Client(self.socket)

    def launch(self, **changes):
        self.settings |= changes
        command = [*map(str, (*self.wrapper, *self.program)), "run", *flags(**self.settings)]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment(self.env))

    def start(self, **changes):
        self.launch(**changes)
        wait_for(self.answers, lambda: self.log)
        return self

    def answers(self):
        assert self.process.poll() is None, self.log
        with suppress(FieldmodelError), Client(self.socket) as client:
            return client.status()
        return None

    def stop(self):
        if WINDOWS:
            from agent.host.windows.signals import request_stop

            request_stop(self.process.pid)
        else:
            self.process.terminate()
        assert self.process.wait(60) == 0, self.log

    def kill(self):
        if self.process and self.process.poll() is None:
            family = self.children() if self.wrapper else []
            self.process.kill()
            self.process.wait()
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    @property
    def log(self):
        return self._log.read_text("utf-8")

    def children(self, kind=None):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error, OSError):
                found += [child] if kind is None or kind in child.cmdline() else []
        return found

    def run(self, *arguments, **options):
        return fieldmodel(*arguments, "--socket", self.socket, program=self.program, **options)

    def status(self):
        return self.client.status()

    def model(self, name):
        return self.status()["models"].get(name, {"version": None, "rejected": [], "update": None, "state": None})

    def wait(self, condition):
        return wait_for(condition, lambda: f"{self.status()}\n{self.log}")

    def wait_live(self, name, version):
        def is_live():
            model = self.model(name)
            assert version not in [r["version"] for r in model["rejected"]], model["rejected"]
            return model if model["version"] == version and not model["update"] else None

        return self.wait(is_live)

    def wait_rejected(self, name, version):
        """Returns the reason."""
        return self.wait(lambda: [r["reason"] for r in self.model(name)["rejected"] if r["version"] == version])[-1]

    def wait_problem(self, name, words):
        self.wait(lambda: words in ((self.model(name)["update"] or {}).get("problem") or ""))

    def wait_poll_error(self, words):
        self.wait(lambda: words in (self.status()["store"]["error"] or ""))

    def wait_polls(self, count):
        seen = set()
        self.wait(lambda: seen.add(self.status()["store"]["last_poll"]) or len(seen) > count)


class Traffic:
    """Threads that keep calling `ask`, which returns the version that answered, and raises if anything is wrong."""

    def __init__(self, ask, threads=2, pause=0.005):
        self.versions, self.failures = [], []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._call, args=(ask, pause)) for _ in range(threads)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        if kind is None:
            assert not self.failures, self.failures[:3]
            assert self.versions

    def wait_answer_from(self, version):
        seen = len(self.versions)
        wait_for(lambda: version in self.versions[seen:] or self.failures)

    def _call(self, ask, pause):
        while not self._stop.wait(pause):
            try:
                self.versions.append(ask())
            except Exception as error:
                self.failures.append(error)
