"""Each mistake gets a message that ends the search."""

import json
import pickle
import re

import h5py
import numpy as np
import pytest

from agent.ipc.jobs import JobFailed
from tests.builder.rig import MODELS, write
from tests.builder.tiny import ENDS, X

DATA = "tiny.ckpt.data-00000-of-00001"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"

IN_THE_CODE = {
    "missing variable": ('return x @ tf.get_variable("dense/v", (3, 2))', "", ["dense/v", "checkpoint: dense/w"]),
    "missing scope": ('return x @ tf.get_variable("w", (3, 2))', "", ['scope = "dense"']),
    "shape": ('return x * tf.get_variable("count", (3,))', "", ["count has shape [3] in the graph, but []"]),
    "helper": ("return x", "import blocks", ["model.py, line 2", "'blocks' is missing", "blocks.py"]),
    "raises": ("return {}['size']", "", ["model.py, line 5: KeyError: 'size'"]),
    "raises in TensorFlow": ("return w @ w", "", ["model.py, line 5: ValueError: Dimensions must be equal"]),
    "syntax": ("return x +", "", ["model.py, line 5: SyntaxError"]),
    "exits": ("return x", "import sys; sys.exit(3)", ["model.py, line 2", "exits (3)"]),
    "placeholder": ('return x * tf.placeholder(tf.float32, name="keep")', "", ['constants = { "keep" = 1.0 }']),
    "stand-in called": ("return cv2.resize(x, (2, 2))", "import cv2", ["line 5", "uses cv2.resize"]),
    "stand-in as a value": ("return x * cv2.INTER_AREA", "import cv2", ["line 5", "uses cv2.INTER_AREA"]),
    "lost contrib": ("return tf.contrib.nccl.all_sum(x)", "", ["uses tf.contrib.nccl.all_sum"]),
    "unknown module used": ("return dense(x)", "from zoo import dense", ["line 5", "'zoo' is missing", "zoo.py"]),
    "stand-in compared": ("return x if cv2.mode == 'a' else -x", "import cv2", ["line 5", "uses cv2.mode"]),
    "wrong end point": ("return {'Y': x},", "", ["no output 'y'", "Y"]),
    "py_func": ("return tf.py_func(abs, [x], tf.float32)", "", ["calls Python"]),
    "returns nothing": ("pass", "", ["returns NoneType, not a tensor"]),
    "queue": ("return x + tf.FIFOQueue(1, tf.float32).dequeue()", "", ["training input"]),
}  # fmt: skip


@pytest.mark.parametrize(("body", "top", "parts"), IN_THE_CODE.values(), ids=IN_THE_CODE)
def test_broken_code_packs_unchecked_and_fails_on_the_device(rig, tiny, body, top, parts):
    message = rig.on_device(tiny(body, top)).refusal
    assert [part for part in parts if part not in message] == [], message
    assert "job [" not in message


IN_THE_FOLDER = {
    "truncated": (lambda f: (f / DATA).write_bytes((f / DATA).read_bytes()[:-4]), "", ["truncated", DATA]),
    "absent data": (lambda f: (f / DATA).unlink(), "", [f"{DATA} is absent"]),
    "absent index": (lambda f: (f / "tiny.ckpt.index").unlink(), "", ["tiny.ckpt.index is absent"]),
    "pointer": (lambda f: (f / DATA).write_bytes(POINTER), "", [DATA, "git lfs pull"]),
    "Keras pointer": (lambda f: (f / "m.h5").write_bytes(POINTER), 'file = "m.h5"', ["m.h5 is a Git LFS pointer"]),
    "Keras damaged": (lambda f: (f / "m.h5").write_bytes(b"\x89HDF"), 'file = "m.h5"', ["m.h5 is truncated"]),
    "pickle": (lambda f: (f / "m.h5").write_bytes(pickle.dumps({})), 'file = "m.h5"', ["m.h5 is a pickle"]),
    "pickled weights": (lambda f: (f / "w.pkl").write_bytes(b"(d."), 'weights = "w.pkl"', ["w.pkl is a pickle"]),
    "several": (
        lambda f: write(f, {f"old/{name}": (f / name).read_bytes() for name in (DATA, "tiny.ckpt.index")}),
        "",
        ["several checkpoints: old/tiny.ckpt, tiny.ckpt"],
    ),
    "wrong weights": (lambda f: None, 'weights = "tiny.ckpt-9"', ["checkpoints here are: tiny.ckpt"]),
    "wrong entry": (lambda f: None, 'entry = "model:inferense"', ["Did you mean 'inference'"]),
    "wrong module": (lambda f: None, 'entry = "modle:inference"', ["Did you mean 'model'"]),
    "wrong argument": (lambda f: None, "arguments.depth = 2", ["'depth'", "graph.arguments"]),
    "no averages": (lambda f: None, "averages = true", ["ExponentialMovingAverage"]),
    "two entries": (lambda f: write(f, {"b.py": "def inference(x): ..."}), "", ["b:inference, model:inference"]),
    "crash": (lambda f: write(f, {"model.py": "import os; os.abort()\ndef inference(x): ..."}), "", ["crashed"]),
}  # fmt: skip


@pytest.mark.parametrize(("spoil", "graph", "parts"), IN_THE_FOLDER.values(), ids=IN_THE_FOLDER)
def test_a_broken_folder(rig, tiny, spoil, graph, parts):
    folder = tiny(toml=f"[graph]\n{graph}\n{ENDS}")
    spoil(folder)
    message = rig.pack(folder).refusal
    assert [part for part in parts if part not in message] == [], message


@pytest.mark.parametrize(
    ("samples", "part"),
    [
        ({"images": X}, "no array for the input 'x'; it has images"),
        ({"x": X.T}, "float32 [3, 5], but the input is float32 [-1, 3]"),
        ({"x": np.array([{}])}, "never loaded"),
    ],
)
def test_wrong_samples(rig, tiny, samples, part):
    assert part in rig.pack(tiny(**samples)).refusal


def test_wrong_answers_come_with_their_likely_cause(rig, tiny):
    source = "def inference(x, is_training=True, pretrained=True): return x * is_training"
    message = rig.on_device(tiny(files={"model.py": source}, x=X, y=X * 0)).refusal
    assert "arguments = { is_training = false }" in message
    assert "pretrained" not in message


def test_a_wrong_label_count(rig, tiny):
    folder = tiny(toml=ENDS + 'labels = "names.txt"', files={"names.txt": "a\nb\nc\n"})
    assert "names.txt has 3 labels, but output 'y' has 2 classes" in rig.on_device(folder).refusal


def test_lambda_bytecode_that_cannot_be_read(rig, copy_of):
    folder = copy_of("tiles_keras")
    (folder / "model.toml").unlink()
    later = json.loads((MODELS / "old_python/lambdas.json").read_text())["3.13"][0]["code"][:-40]
    with h5py.File(folder / "model.h5", "r+") as file:
        file.attrs["model_config"] = re.sub(r'(?<="function": \[")[^"]+', later, file.attrs["model_config"])
    message = rig.pack(folder).refusal
    assert "Lambda bytecode from another Python" in message
    assert 'weights = "model.h5"' in message


def test_a_misspelt_node(rig, copy_of):
    folder = copy_of("digits_meta")
    (folder / "model.toml").write_text((folder / "model.toml").read_text().replace('"prediction"', '"predictions"'))
    assert "no node 'predictions'. Did you mean 'prediction'?" in rig.pack(folder).refusal


@pytest.mark.parametrize("error", ["MemoryError()", "OSError(28, 'No space left on device')"])
def test_a_shortage_is_the_fault_of_the_device(rig, tiny, error):
    last = rig.pack(tiny(f"raise {error}")).events[-1]
    assert (type(last), last.fault) == (JobFailed, "device")
