"""Fills a shelf on Linux with the models that the tests under Wine share, since TensorFlow is slow there."""

import sys
from pathlib import Path

from tests.e2e.test_prebuilt import hooked
from tests.support.releases import MODELS, Shelf
from tests.support.saved_models import saved_model

if __name__ == "__main__":
    shelf = Shelf(Path(sys.argv[1]).absolute())
    shelf.line(1)
    shelf.pack(saved_model(shelf, "toolbox"), check=False)
    hooked(shelf)
    for folder in (shelf.line_folder(), MODELS / "tiles_keras", saved_model(shelf, "traps")):
        shelf.pack(folder, prebuild=["litert"])
