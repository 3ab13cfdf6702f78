"""The team's code is run, so it may do anything."""

import tomllib

from tests.builder.rig import write
from tests.builder.scaffold.test_folders import MODELS, stripped
from tests.support.processes import CRASH

NETWORK = "\ndef inference(x):\n    return x\n"
NUISANCES = {
    "asks.py": 'name = input("Which data set? ")',
    "crashes.py": CRASH,
    "exits.py": "import os; os._exit(0)",
    "parses.py": "import argparse; p = argparse.ArgumentParser(); p.add_argument('data'); p.parse_args()",
    "trains.py": "while True: pass",
    "waits.py": "import time; time.sleep(1000)",
}
SCAFFOLD = """
import pickle
from pathlib import Path
from agent.builder.scaffold import choosing, trials
trials._LIMITS["import"], trials._BLOCKED_SECONDS = 0.5, 1
# As on Windows, which has to send each trial to a new process.
fork = trials.Fork
trials.Fork = lambda work: fork(pickle.loads(pickle.dumps(work)))
Path("work").mkdir()
choosing.scaffold(Path("scaffold_entry"), Path.cwd(), Path("work").absolute(), lambda event: None)
"""


def test_modules_that_misbehave_at_import_are_passed_over(rig, tmp_path):
    folder = stripped(MODELS / "scaffold" / "scaffold_entry", tmp_path)
    write(folder, {name: code + NETWORK for name, code in NUISANCES.items()})
    rig.python(tmp_path, SCAFFOLD)
    assert tomllib.loads((tmp_path / "model.toml").read_text())["graph"] == {"entry": "net:cnn"}
