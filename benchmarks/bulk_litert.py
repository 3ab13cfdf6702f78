"""The engine alone, in a process for each core: MODEL.tflite TILES.npy MASKS.npy."""

import multiprocessing
import os
import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.lib.format import open_memmap

_ROWS = 4


def _predict(model: str, tiles: np.ndarray, masks: np.ndarray) -> None:
    interpreter, shape = Interpreter(model_path=model, num_threads=1), None
    given, got = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
    for start in range(0, len(tiles), _ROWS):
        if (rows := tiles[start : start + _ROWS]).shape != shape:
            interpreter.resize_tensor_input(given, shape := rows.shape)
            interpreter.allocate_tensors()
        interpreter.set_tensor(given, rows)
        interpreter.invoke()
        masks[start : start + _ROWS] = interpreter.get_tensor(got)


if __name__ == "__main__":
    every, cores = np.load(sys.argv[2], "r"), len(os.sched_getaffinity(0))
    out = open_memmap(sys.argv[3], "w+", np.float32, (*every.shape[:-1], 1))
    shares = zip(np.array_split(every, cores), np.array_split(out, cores), strict=True)
    processes = [multiprocessing.get_context("fork").Process(target=_predict, args=(sys.argv[1], *s)) for s in shares]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
