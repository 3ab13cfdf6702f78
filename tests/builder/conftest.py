import functools
import shutil

import pytest

from tests.builder.rig import MODELS, Rig
from tests.builder.tiny import SAVE, make


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("builder"))
    yield rig
    rig.close()


@pytest.fixture
def copy_of(tmp_path):
    """A copy of one of tests/models that a test may spoil."""
    return lambda name: shutil.copytree(MODELS / name, tmp_path / f"{name} [v1]", copy_function=shutil.copyfile)


@pytest.fixture(scope="session")
def tiny_checkpoint(rig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    rig.python(folder, SAVE)
    return folder


@pytest.fixture
def tiny(tiny_checkpoint, tmp_path):
    return functools.partial(make, tiny_checkpoint, tmp_path / "tiny [v1]")
