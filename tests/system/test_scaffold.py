import pytest

from tests.builder.conftest import rig  # noqa: F401
from tests.builder.scaffold.repositories import REPOSITORIES


@pytest.mark.parametrize("name", REPOSITORIES)
def test_the_first_guess_is_right(rig, tmp_path, name):  # noqa: F811
    REPOSITORIES[name].assert_scaffolds(rig, tmp_path)
