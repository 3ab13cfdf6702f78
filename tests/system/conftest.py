import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.system import servers

# Started first, so that none of them is left running alone at the end.
LONGEST = ["test_shipped", "test_spark", "test_probation", "test_engines", "test_links"]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST))


@pytest.fixture
def nginx(tmp_path):
    """Serves the store of `team`, or of `field`."""
    server = servers.Nginx(tmp_path / "nginx", tmp_path / "team/store")
    with server.running:
        yield server


@pytest.fixture
def mounted():
    assert os.geteuid() == 0, "This test mounts a file system, which needs root."

    @contextmanager
    def mount(folder, *arguments):
        folder.mkdir(exist_ok=True)
        subprocess.run(["mount", *arguments, folder], check=True)
        try:
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)

    return mount


class Clock:
    """The wall clock of a daemon that is started with `environment`."""

    def __init__(self, file):
        self._file = file
        library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
        self.environment = {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            # Otherwise a timed wait ends at once, and a thread that wants the interpreter lock spins.
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        }

    def set(self, moment):
        self._file.with_suffix(".new").write_text(f"{moment.timestamp() - time.time():+.0f}\n")
        self._file.with_suffix(".new").replace(self._file)


@pytest.fixture
def clock(tmp_path):
    return Clock(tmp_path / "clock")
