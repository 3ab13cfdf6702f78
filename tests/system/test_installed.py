"""The demo runs from an installation outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import REPO, environment


# The bundles of test_shipped.py are made from a wheel too.
@pytest.mark.thorough
@pytest.mark.timeout(1200)
def test_the_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*command):
        env = {name: value for name, value in environment().items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, REPO)
    run(sys.executable, "-m", "venv", "venv")
    pip = (tmp_path / "venv/bin/pip", "install", "--quiet", "--no-compile", "--constraint", REPO / "constraints.txt")
    for source in (next(tmp_path.glob("*.whl")), f"git+file://{REPO}"):
        run(tmp_path / "venv/bin/pip", "uninstall", "--yes", "fieldmodel")
        run(*pip, source)
        package = Path(run(tmp_path / "venv/bin/python", "-Bc", "import agent; print(*agent.__path__)").strip())
        assert package.is_relative_to(tmp_path)
        # Both hold every file, so one demo does for both.
        tracked = run("git", "-C", REPO / "agent", "ls-files").split()
        assert [name for name in tracked if not (package / name).is_file()] == []
        assert any(package.glob("engines/winograd/delegate-*.so"))
    # Compiled as it is used, and once: our children write no bytecode.
    run(tmp_path / "venv/bin/python", "-c", "import tensorflow, tf_keras, tf_slim")
    story = run(tmp_path / "venv/bin/fieldmodel", "demo")
    assert "shapes: version 2 on litert" in story
    assert "third_wide" in story
    assert "failed requests: 0" in story
