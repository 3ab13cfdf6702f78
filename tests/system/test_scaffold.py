import pytest

from tests.builder.conftest import rig  # noqa: F401
from tests.builder.rig import MODELS, write
from tests.builder.scaffold.repositories import REPOSITORIES
from tests.builder.scaffold.test_folders import stripped
from tests.support.processes import fieldmodel


@pytest.mark.parametrize("name", REPOSITORIES)
def test_the_first_guess_is_right(rig, tmp_path, name):  # noqa: F811
    REPOSITORIES[name].assert_scaffolds(rig, tmp_path)


def test_trials_are_confined(tmp_path):
    folder = stripped(MODELS / "scaffold" / "scaffold_entry", tmp_path)
    outside = tmp_path / "outside"
    attempt = f"import contextlib\nwith contextlib.suppress(OSError):\n    open({str(outside)!r}, 'w')\n"
    write(folder, {"net.py": attempt + (folder / "net.py").read_text()})
    assert 'entry = "net:cnn"' in fieldmodel("scaffold", folder).stdout
    assert not outside.exists()
