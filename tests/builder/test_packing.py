"""What is published of a folder, and how the model's own Python is imported."""

import re
import shutil

import numpy as np
import pytest

from tests.builder.rig import REPO, write
from tests.builder.tiny import ENDS, W, X, definition

KEY = "-----BEGIN " + "PRIVATE KEY-----\nnot really\n"


@pytest.fixture
def cluttered(tiny, tmp_path):
    folder = tiny(
        """
        open("secret.txt").read()
        scale = json.load(open(os.path.join(os.path.dirname(__file__), "conf", "scale.json")))
        open("log.txt", "a").write("built")
        return x @ w * scale * float(tf.gfile.GFile("gain.txt").read())
        """,
        "import json, os",
        'graph.include = ["extra/*", "signing.pem"]\n' + ENDS + 'labels = "conf\\names.txt"',
        {
            "conf/scale.json": "2", "gain.txt": "3", "conf/names.txt": "né\r\nb\r\n\r\n".encode("utf-16"),
            "extra/notes.txt": "", "extra/.env": "", "secret.txt": KEY, "signing.pem": KEY, "log.txt": "",
            "train.py": "raise SystemExit", "data/train.csv": "1,2", ".git/config": "",
        },
    )  # fmt: skip
    (folder / "extra" / "outside.txt").symlink_to(write(tmp_path, {"outside.txt": ""}) / "outside.txt")
    return folder


def test_only_what_is_needed_is_published(rig, cluttered):
    (cluttered / "secret.txt").write_text("harmless")
    packed = rig.pack(cluttered)
    assert packed.files == [
        "conf/names.txt",
        "conf/scale.json",
        "extra/notes.txt",
        "gain.txt",
        "model.py",
        "secret.txt",
    ]
    ignored = {".git", "data/train.csv", "extra/.env", "log.txt", "signing.pem", "train.py"}
    # Wine makes no links.
    links = {"extra/outside.txt"} if (cluttered / "extra/outside.txt").is_symlink() else set()
    assert set(packed.done.ignored_files) == ignored | links
    assert packed.done.ignored_variables == ("count", "dense/w/Adam")
    assert packed.build.labels == {"y": ["né", "b"]}
    assert (cluttered / "log.txt").read_text() == ""
    np.testing.assert_allclose(rig.answers(packed, "litert", {"x": X})["y"], X @ W * 6, rtol=1e-5)


def test_a_key_stays_at_home_even_if_the_model_opens_it(rig, cluttered):
    packed = rig.pack(cluttered)
    assert "private keys" in packed.refusal
    assert not [blob for blob in (packed.out / "blobs").iterdir() if KEY.encode() in blob.read_bytes()]


def test_unchecked_runs_no_code_and_ships_every_tensor(rig, cluttered):
    write(cluttered, {"model.py": "import os; os.abort()"})
    packed = rig.pack(cluttered, check=False)
    assert packed.files == ["conf/names.txt", "extra/notes.txt", "model.py", "train.py"]
    assert [tensor.name for tensor in packed.contents.weights] == ["count", "dense/w", "dense/w/Adam"]
    assert packed.contents.signatures[0].inputs[0].shape == (-1, 3)


def test_a_zip_packs_to_the_same_contents_with_recorded_answers(rig, tiny, tmp_path):
    folder = tiny()
    packed = rig.pack(folder, exports=())
    archive = shutil.make_archive(tmp_path / "other", "zip", folder.parent, folder.name)
    assert rig.pack(archive, exports=()).contents == packed.contents
    assert packed.contents.config.name == "tiny_v1"
    (samples,) = packed.contents.samples
    x, y = (np.fromfile(packed.out / "blobs" / t.blob.sha256, t.dtype).reshape(t.shape) for t in samples.tensors())
    np.testing.assert_allclose(y, x @ W, rtol=1e-5)


@pytest.mark.parametrize("named", ["runs\\3", "runs/3/tiny.ckpt", "runs/3/tiny.ckpt.index"])
def test_weights_are_named_by_folder_prefix_or_file(rig, tiny, tiny_checkpoint, named):
    folder = tiny(toml=f'graph.weights = "{named}"\n{ENDS}')
    shutil.copytree(tiny_checkpoint, folder / "runs" / "3")
    assert rig.pack(folder, check=False).contents.config.graph.weights == "runs/3/tiny.ckpt"


def test_files_may_be_called_anything_and_be_packages(rig, tiny):
    top = """
import argparse, importlib, sys
import agent, random, utils
from . import near
import sibling
from nets.deep.er import five
sys.path.append("vendor lib")
import vendored
try:
    import cv2
except ImportError:
    cv2 = None
parser = argparse.ArgumentParser()
parser.add_argument("--one", default=1.0)
tf.app.flags.DEFINE_string("log_dir", "x", "")
tf.reset_default_graph()
assert cv2 is None and tf.app.flags.FLAGS.log_dir == "x" and importlib.import_module("utils") is utils
factor = agent.N * random.N * utils.N * near.N * sibling.N * five * vendored.N * parser.parse_args().one
"""
    files = dict.fromkeys(("agent.py", "random.py", "utils.py", "nets/near.py", "nets/sibling.py"), "N = 2")
    files |= {"nets/__init__.py": "", "nets/deep/er.py": "five = 5", "vendor lib/vendored.py": "N = 2"}
    files |= {"nets/model.py": definition("return x @ w * factor", top), "model.py": "raise SystemExit"}
    packed = rig.pack(tiny(files=files, x=X, y=X @ W * 320), exports=())
    assert packed.files == sorted(set(files) - {"model.py"})
    assert packed.contents.config.graph.entry == "nets.model:inference"


CLASSIFIER = """
import tensorflow as tf
class Classifier:
    def __init__(self, config=None):
        self.keep_prob = tf.placeholder(tf.float32, name="keep_prob")
        x = tf.placeholder(tf.float32, [None, 3], name="input_x") * self.keep_prob
        self.probabilities = x @ tf.get_variable("dense/w", (3, 2))
"""
ADAPTER = """
from unittest import mock
import tensorflow as tf
from classifier import Classifier

def inference(images):
    real = tf.placeholder
    swap = lambda dtype, shape=None, name=None: images if name == "input_x" else real(dtype, shape, name)
    with mock.patch.object(tf, "placeholder", swap):
        return Classifier().probabilities
"""


def test_the_class_in_the_training_guide_works(rig, tiny):
    blocks = re.findall(r"```toml\n(.*?)```", (REPO / "docs" / "training-guide.md").read_text(), re.DOTALL)
    toml = "[graph]\n" + next(block for block in blocks if "Classifier" in block)
    folder = tiny(toml=toml, files={"classifier.py": CLASSIFIER}, images=X, scores=X @ W)
    rig.assert_serves(rig.on_device(folder), "litert", folder)


def test_an_adapter_may_replace_the_placeholders_instead(rig, tiny):
    files = {"model.py": ADAPTER, "classifier.py": CLASSIFIER}
    folder = tiny(toml="graph.constants = { keep_prob = 1.0 }\n" + ENDS, files=files, x=X, y=X @ W)
    assert rig.on_device(folder, exports=()).done
