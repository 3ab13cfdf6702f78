"""What a user does without fieldmodel: TILES.npy MASKS.npy. Prints the seconds that `predict` alone took."""

import runpy
import sys
import time

import numpy as np

from benchmarks.cache import REPO

if __name__ == "__main__":
    folder = REPO / "tests/models/tiles_keras"
    network = runpy.run_path(str(folder / "unet.py"))["build"]()
    network.load_weights(folder / "model.h5")
    tiles = np.load(sys.argv[1])
    network.predict(tiles[:32], verbose=0)
    began = time.perf_counter()
    masks = network.predict(tiles, verbose=0)
    print(time.perf_counter() - began)
    np.save(sys.argv[2], masks)
