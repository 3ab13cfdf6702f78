"""Fills a shelf on Linux with the models that the tests under Wine share, since TensorFlow is slow there."""

import sys
from pathlib import Path

from tests.support.releases import Shelf

if __name__ == "__main__":
    Shelf(Path(sys.argv[1]).absolute()).line(1)
