"""`make bench-c`: the C client beside `Client`, on a model that only returns its input's first byte.

They take turns, with one daemon. A call's time includes the worker's, which is the same for both.
"""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx.helper import make_node

from benchmarks.stats import turns
from tests.support.processes import REPO, Device
from tests.support.ready_files import value, write_onnx

_FRAME = 1080 * 1920 * 3
# The bytes of the input, and whether it lies in a buffer.
_CASES = {
    "32x32 pixels": (32 * 32 * 3, False),
    "224x224 pixels": (224 * 224 * 3, False),
    "1080p": (_FRAME, False),
    "1080p in a buffer": (_FRAME, True),
}
_ROUNDS = 20
_CALLS = 50


def _write_model(path):
    nodes = [make_node("Slice", ["x", "zero", "one", "one"], ["y"])]
    ends = [value("x", ["n", "m"], "uint8")], [value("y", ["n", 1], "uint8")]
    return write_onnx(path, nodes, *ends, {"zero": np.int64([0]), "one": np.int64([1])})


def compare(client, program, size, in_buffer):
    """The seconds of a call from Python and from C, and the median ratio of the second to the first."""
    array = client.buffer((1, size), "uint8") if in_buffer else np.empty((1, size), np.uint8)
    array[:] = 1

    def from_python():
        for call in range(_CALLS):
            array[0, 0] = call
            began = time.perf_counter()
            answer = client.predict("first", array)
            yield time.perf_counter() - began
            assert answer.outputs["y"] == call

    def from_c():
        print(size, int(in_buffer), _CALLS, file=program.stdin, flush=True)
        return map(float, program.stdout.readline().split())

    rounds = {from_python: [], from_c: []}
    for contender in turns(list(rounds), _ROUNDS):
        rounds[contender].append(statistics.median(contender()))
    ratio = statistics.median(np.divide(rounds[from_c], rounds[from_python]))
    return statistics.median(rounds[from_python]), statistics.median(rounds[from_c]), ratio


def main(work):
    sources = [Path(__file__).with_suffix(".c"), REPO / "clients/c/fieldmodel.c"]
    subprocess.run(["cc", "-O2", f"-I{REPO}/clients/c", *sources, "-o", work / "timer"], check=True)
    device = Device(work / "device", model=_write_model(work / "first/first.onnx").parent, threads=1, poll=600)
    command = [work / "timer", device.socket, str(_FRAME)]
    try:
        device.start(probation=0).wait_live("first", 1)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
            print("| Input | Python | C | Ratio |\n|---|---|---|---|")
            for name, case in _CASES.items():
                python, c, ratio = compare(device.client, program, *case)
                print(f"| {name} | {python * 1e6:.0f} µs | {c * 1e6:.0f} µs | {ratio:.2f} |", flush=True)
    finally:
        device.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
