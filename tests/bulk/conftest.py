import subprocess
import sys

import pytest

from agent.bulk import LocalModel
from tests.bulk import kit
from tests.support.processes import fieldmodel


@pytest.fixture(scope="session")
def kit_folder(shelf):
    with shelf.once("kit") as (folder, fresh):
        if fresh:
            subprocess.run([sys.executable, kit.__file__, folder / "model"], check=True, capture_output=True)
    return folder / "model"


@pytest.fixture(scope="session")
def model(kit_folder):
    """It is built once for all test processes, by way of the cache."""
    with LocalModel(kit_folder, workers=2) as opened:
        yield opened


@pytest.fixture
def predict(model, kit_folder, tmp_path):
    return lambda *arguments, **options: fieldmodel("predict", kit_folder, *arguments, cwd=tmp_path, **options)
