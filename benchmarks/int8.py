"""`make bench-int8`: an int8 MobileNetV2 through `Client`, beside bare LiteRT in this process.

Both have one thread and the same core, and take turns. The argument is the fieldmodel to run, such as a slim bundle's.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.stats import turns
from tests.support import mobilenet
from tests.support.processes import COMMAND, Device

_ROUNDS = 60
_CALLS = 20


def _median_seconds(call, inputs):
    seconds = []
    for number in range(_CALLS):
        began = time.perf_counter()
        call(inputs[number % len(inputs)])
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def compare(client, file):
    """For each form of input: the seconds of a call to bare LiteRT, and the median ratio of ours to that."""
    bare = Interpreter(model_content=file.read_bytes(), num_threads=1)
    bare.allocate_tensors()
    (given,), (got,) = bare.get_input_details(), bare.get_output_details()
    scale, zero = given["quantization"]

    def invoke(integers):
        bare.set_tensor(given["index"], integers)
        bare.invoke()
        return bare.get_tensor(got["index"])

    pixels = mobilenet.pictures(4)[:, None]
    real = (pixels / 127.5 - 1).astype(np.float32)
    raw = (np.rint(real / scale) + zero).clip(-128, 127).astype(np.int8)
    forms = {"int8": raw, "float32": real, "uint8 pixels": pixels}
    contenders = {"bare": (invoke, raw)}
    contenders |= {name: (lambda array: client.predict("mobilenet", array), inputs) for name, inputs in forms.items()}
    rounds = {name: [] for name in contenders}
    for name in turns(list(contenders), _ROUNDS):
        rounds[name].append(_median_seconds(*contenders[name]))
    ratios = {name: statistics.median(np.divide(rounds[name], rounds["bare"])) for name in forms}
    return statistics.median(rounds["bare"]), ratios


def main(program):
    with tempfile.TemporaryDirectory() as work:
        subprocess.run([sys.executable, "-m", mobilenet.__name__, work], check=True, capture_output=True)
        folder = Path(work, "1/mobilenet")
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        device = Device(Path(work, "device"), program=program, model=folder, threads=1, probation=0, poll=60).start()
        try:
            device.wait_live("mobilenet", 1)
            seconds, ratios = compare(device.client, folder / mobilenet.FILE)
        finally:
            device.kill()
    print(f"Bare LiteRT, on int8: {seconds * 1000:.2f} ms")
    for name, ratio in ratios.items():
        print(f"Client, on {name}: {ratio:.3f} times that")


if __name__ == "__main__":
    main(sys.argv[1:] or COMMAND)
