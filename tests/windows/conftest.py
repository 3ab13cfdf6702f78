"""The programs in the zips. test_service.py installs a real service, so it is for Wine, or a machine to throw away."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import COMMAND, REPO, WINDOWS

WINE = REPO / "packaging/windows/wine"


def unpacked(name, folder):
    """The program in the zip that `make exe` made. With TEST_FROM_SOURCE set, this Python instead."""
    if os.environ.get("TEST_FROM_SOURCE"):
        return COMMAND if WINDOWS else [REPO / "tests/windows/python", "-m", "agent"]
    found = sorted((REPO / "dist/windows").glob(f"{name}-[0-9]*.zip"), key=lambda path: path.stat().st_mtime)
    assert found, "Run `make exe` first."
    with zipfile.ZipFile(found[-1]) as archive:
        archive.extractall(folder)
    program = Path(folder, name, "fieldmodel.exe")
    return [program] if WINDOWS else [WINE, program]


@pytest.fixture(scope="session")
def slim(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slim") / "my downloads é"
    yield unpacked("fieldmodel-slim", folder)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def full(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full") / "my downloads é"
    yield unpacked("fieldmodel", folder)
    shutil.rmtree(folder, ignore_errors=True)
