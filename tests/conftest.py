import itertools
import os
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from tests.support.processes import WINDOWS, Device  # noqa: E402
from tests.support.releases import Shelf, Team  # noqa: E402
from tests.support.web import WebServer  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

for _name in [name for name in os.environ if name.startswith(("FIELDMODEL_", "AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[_name]
os.environ["no_proxy"] = "127.0.0.1,localhost"
# Where tests run TensorFlow themselves, it must compute as it does in a builder.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

_OTHER_SYSTEM = "linux" if WINDOWS else "windows"


def pytest_ignore_collect(collection_path):
    """A file that is all for the other system may not even import, so its mark is read from its text."""
    if collection_path.match("test_*.py"):
        mark = rf"^pytestmark = .*\bpytest\.mark\.{_OTHER_SYSTEM}\b"
        return bool(re.search(mark, collection_path.read_text("utf-8"), re.MULTILINE)) or None
    return None


def pytest_collection_modifyitems(config, items):
    if foreign := [item for item in items if item.get_closest_marker(_OTHER_SYSTEM)]:
        config.hook.pytest_deselected(items=foreign)
        items[:] = [item for item in items if item not in foreign]


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """Built models, shared by the run. Name a folder in TEST_SHELF to keep them for the next run."""
    if kept := os.environ.get("TEST_SHELF"):
        return Shelf(Path(kept))
    base = tmp_path_factory.getbasetemp()
    return Shelf((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shelf")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(shelf):
    """Builds for bulk jobs are kept with the shelf, and not in the user's own cache."""
    with shelf.once("cache") as (folder, _):
        os.environ["XDG_CACHE_HOME"] = str(folder)


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path / "team").init()


@pytest.fixture
def web(tmp_path):
    """Serves the store of `team`, or of `field`."""
    server = WebServer(tmp_path / "team/store")
    yield server
    server.close()


@pytest.fixture
def devices(tmp_path):
    """Makes daemons that are not started yet, and ends them after the test."""
    made, numbers = [], itertools.count()

    def make(team=None, **settings):
        source = {"store": team.store, "root": team.root} if team else {}
        made.append(Device(tmp_path / f"device-{next(numbers)}", **source | settings))
        return made[-1]

    yield make
    for device in made:
        device.kill()
    for device in made:
        assert device.process is None or "Traceback" not in device.log, device.log


@pytest.fixture
def field(shelf, tmp_path, devices):
    """`field(n)` gives a team, and a stopped device that has taken versions 1 to n of "line", all good."""

    def prepared(versions):
        with shelf.once(f"field-{versions}") as (folder, fresh):
            if fresh:
                if versions > 1:
                    shutil.copytree(prepared(versions - 1), folder, dirs_exist_ok=True)
                team = Team(folder / "team") if versions > 1 else Team(folder / "team").init()
                team.publish(shelf.line(versions))
                device = devices(team, state=folder / "state", probation=0).start()
                device.wait_live("line", versions)
                device.stop()
        return folder

    def make(versions=1, **settings):
        team = Team(prepared(versions) / "team").copy_to(tmp_path / "team")
        device = devices(team, **settings)
        shutil.copytree(prepared(versions) / "state", device.state, dirs_exist_ok=True)
        return team, device

    return make
