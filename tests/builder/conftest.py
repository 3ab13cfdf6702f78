import shutil

import pytest

from tests.builder.rig import MODELS, Rig


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("builder"))
    yield rig
    rig.close()


@pytest.fixture
def copy_of(tmp_path):
    """A copy of one of tests/models that a test may spoil."""
    return lambda name: shutil.copytree(MODELS / name, tmp_path / f"{name} [v1]", copy_function=shutil.copyfile)
