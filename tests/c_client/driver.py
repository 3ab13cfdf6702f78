"""The C client, in a process of its own that makes the calls it is told to. On Linux it has the sanitizers."""

import json
import math
import struct
import subprocess
from functools import cache
from typing import NamedTuple

import numpy as np

from tests.support.processes import REPO, WINDOWS, environment

DTYPES = ["unknown", "float16", "float32", "float64", "int8", "int16", "int32", "int64"]
DTYPES += ["uint8", "uint16", "uint32", "uint64", "bool", "string"]
_LENGTH = struct.Struct("<I")
_END_OF_REPLY = 2**32 - 1


@cache
def _program():
    if WINDOWS:
        # `make test-windows` has compiled it, outside Wine.
        return REPO / "build/c-client/driver.exe"
    subprocess.run([REPO / "tests/c_client/build"], check=True)
    return REPO / "build/c-client/driver"


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


class Input(NamedTuple):
    """An array, and what C is to be told of it if that is not the truth."""

    array: np.ndarray
    shape: tuple | None = None
    stride: int = 0
    # The number of a buffer to write it into first.
    buffer: int = -1
    offset: int = 0


class Answer(NamedTuple):
    version: int
    id: str
    outputs: dict


class Spec(NamedTuple):
    name: str
    dtype: str
    shape: list
    is_image: bool
    labels: list


class _Words:
    def __init__(self, words):
        self.left = words[::-1]

    def bytes(self):
        return self.left.pop()

    def text(self):
        return self.bytes().decode(errors="replace")

    def number(self):
        return struct.unpack("d", self.bytes())[0]

    def shape(self):
        return np.frombuffer(self.bytes(), np.int64).tolist()

    def answer(self):
        answer = Answer(self.number(), self.text(), {})
        while self.left:
            name, dtype, shape = self.text(), self.text(), self.shape()
            if dtype == "string":
                array = np.array([self.bytes() for _ in range(math.prod(shape))], object)
            else:
                array = np.frombuffer(self.bytes(), dtype)
            answer.outputs[name] = array.reshape(shape) if array.size else array
        return answer

    def specs(self):
        return [Spec(self.text(), self.text(), self.shape(), self.number(), self.labels()) for _ in self._counted()]

    def labels(self):
        return [self.text() for _ in self._counted()]

    def description(self):
        description = {"version": self.number(), "json": self.text(), "signatures": {}}
        while self.left:
            name = self.text()
            description["signatures"][name] = {"state": self.number(), "inputs": self.specs(), "outputs": self.specs()}
        return description

    def _counted(self):
        return range(int(self.number()))


def _input_words(inputs):
    for name, given in (inputs if isinstance(inputs, dict) else {"": inputs}).items():
        array, shape, stride, buffer, offset = given if isinstance(given, Input) else Input(given)
        is_text = array.dtype == object
        dtype = DTYPES.index("string" if is_text else array.dtype.name)
        yield from (name, dtype, np.int64(shape or array.shape).tobytes(), stride, buffer, offset)
        yield from array.flat if is_text else [array.tobytes()]


class Driver:
    def __init__(self, socket=None, env=None, program=None):
        command = [*(program or [_program()]), *([socket] if socket else [])]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment(env))

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            self.process.kill()
        self.process.communicate()
        assert kind or self.process.returncode == 0, "See the sanitizer's report."

    def send(self, command, subject="", *words, timeout=0, version=0, signature=""):
        words = [command, subject, timeout, version, signature, *words]
        self.process.stdin.write(_LENGTH.pack(len(words)))
        for word in words:
            if isinstance(word, int | float):
                word = struct.pack("d", word)
            data = word.encode() if isinstance(word, str) else word
            self.process.stdin.write(_LENGTH.pack(len(data)) + data)
        self.process.stdin.flush()

    def receive(self):
        words = []
        while (size := self._read_length()) != _END_OF_REPLY:
            words.append(self.process.stdout.read(size))
        reply = _Words(words)
        status, message = reply.text(), reply.text()
        if status != "ok":
            assert message
            raise Failure(status, message)
        return reply

    def _read_length(self):
        data = self.process.stdout.read(_LENGTH.size)
        assert data, f"The driver ended with {self.process.wait()}."
        return _LENGTH.unpack(data)[0]

    def call(self, *words, **options):
        self.send(*words, **options)
        return self.receive()

    def begin_predict(self, model, inputs, **options):
        self.send("predict", model, *_input_words(inputs), **options)

    def predict(self, model, inputs, **options):
        self.begin_predict(model, inputs, **options)
        return self.receive().answer()

    def step(self, inputs, **options):
        return self.call("step", "", *_input_words(inputs), **options).answer()

    def describe(self, model, **options):
        return self.call("describe", model, **options).description()

    def open_stream(self, model, **options):
        return self.call("stream", model, **options).description()

    def new_buffer(self, number, size):
        """In the place of the one that had this number. A size of 0 only frees that."""
        self.call("buffer", "", number, size)

    def feedback(self, prediction_id, truth):
        if isinstance(truth, str):
            reply = self.call("label", prediction_id, truth)
        elif isinstance(truth, np.ndarray):
            reply = self.call("numbers", prediction_id, truth.astype(float).tobytes())
        else:
            reply = self.call("json", prediction_id, json.dumps(truth))
        return {name: reply.number() for name in ("is_repeat", "version", "rows", "correct", "error")}
