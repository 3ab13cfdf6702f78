import pytest

from agent.bulk import LocalModel
from tests.support.processes import fieldmodel
from tests.support.saved_models import saved_model


@pytest.fixture(scope="session")
def kit_folder(shelf):
    return saved_model(shelf, "kit")


@pytest.fixture(scope="session")
def model(kit_folder):
    """It is built once for all test processes, by way of the cache."""
    with LocalModel(kit_folder, workers=2) as opened:
        yield opened


@pytest.fixture
def predict(model, kit_folder, tmp_path):
    command = "predict", kit_folder, "--workers", 1
    return lambda *arguments, **options: fieldmodel(*command, *arguments, cwd=tmp_path, **options)
