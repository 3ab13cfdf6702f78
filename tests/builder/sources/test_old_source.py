"""Models from 2016 to 2019 are served unedited, with the answers of the libraries that they were written for."""

import ast

import pytest

from agent.builder.sources.compat.hparams import HParams
from agent.builder.sources.compat.python2_syntax import parse
from tests.builder.rig import MODELS
from tests.builder.tiny import W, X

CASES = MODELS / "legacy"


def test_each_trait_with_no_answers_among_the_samples(rig, tmp_path):
    code = f"""
for folder in sorted(Path({str(CASES)!r}).glob("*/")):
    print(folder.name)
    x, y = (np.load(folder / "samples.npz")[key] for key in "xy")
    Read(folder).assert_answers(x.astype(bytes).astype(object) if x.dtype.kind in "US" else x, [y])
"""
    rig.reading(tmp_path, code)


def test_python_2_and_old_bytecode_against_the_real_pythons(rig, tmp_path):
    code = """
import json, math, types
from agent.builder.sources.code.imports import Importer
from agent.builder.sources.keras import bytecode, lambdas
folder = MODELS / "old_python"
plain = lambda value: json.loads(json.dumps(value))
with Importer(folder, {}, "model", is_python2=True) as importer:
    results = plain(importer.load("meanings").RESULTS)
for key, right in json.loads((folder / "meanings.json").read_text()).items():
    assert results[key] == right, (key, results[key], right)

recorded = json.loads((folder / "lambdas.json").read_text())
assert len(recorded) == 9
for version, functions in recorded.items():
    for each in functions:
        code = lambdas.old_code(each["code"])
        assert code, (version, each)
        names = importer.builtins | {"math": math, "OFFSET": 10}
        names |= importer.python2.builtins() if version == "2.7" else {}
        function = bytecode.make_function(code, names, each["defaults"], [*map(types.CellType, each["closure"])])
        assert plain(function([1, 2, 3, 4])) == each["answer"], (version, each)
        assert not any(lambdas.old_code(each["code"][:length]) for length in range(0, len(each["code"]) - 8, 4))
"""
    rig.reading(tmp_path, code)


def test_source_that_parses_in_both_pythons(rig, tiny):
    folder = tiny()
    code = f"""
from tests.builder.tiny import ENDS, W, X, definition

def read(body, toml="", answers=(), **files):
    copy = shutil.copytree({str(folder)!r}, scratch() / "model")
    files = {{f"{{name}}.py": text for name, text in files.items()}}
    write(copy, {{"model.py": definition("y = tf.matmul(x, w)\\n" + body), "model.toml": toml + ENDS, **files}})
    return Read(copy, X if answers else None, answers)

def assert_read_as(version, gain, *arguments, **files):
    found = read(*arguments, **files).assert_answers(X, [X @ W * gain])
    assert found.context.config.graph.python_version == version
    assert ("old-source" in found.context.features) == (version == "2")

either = "return y * (7 / 2)"
assert 'python_version = "2" or "3"' in read(either).refusal
assert "python_version" in read(either, unrelated="print 'old'").refusal
assert_read_as("2", 3, either, 'graph.python_version = "2"\\n')
assert_read_as("2", 3, either, "", [X @ W * 3])
assert_read_as("3", 3.5, either, "", [X @ W * 3.5], train="import model; print 'old'")
assert_read_as("2", 3, either, train="import model; print 'old'")
assert_read_as("2", 3, "for _ in xrange(1): " + either)
assert_read_as("3", 3.5, either, train="print(f'new')")
assert_read_as("3", 3.5, "print(f'new'); " + either, unrelated="print 'old'")
assert_read_as("2", 1, "return tf.reshape(y, [-1, 4 / 2])")
assert_read_as("3", 3, "return y * int(7 / 2)")
assert_read_as("3", 0.25, "return y * (1 / 4)")
assert read("print 'old'\\nreturn y +").refusal.startswith("model.py, line 7: SyntaxError")
assert read("print 'old', \\\\\\n  1\\nreturn {{}}[1]").refusal.startswith("model.py, line 8: KeyError")
"""
    rig.reading(folder.parent, code)


def test_a_device_reads_it_as_the_publisher_did(rig, tiny):
    """The file that shows it to be Python 2 is not published, and nor are the checkpoint's or other hidden files."""
    files = {"train.py": "import model\nprint 'training'\n", ".env": "secret"}
    folder = tiny("return tf.matmul(x, w) * (7 / 2)", files=files)
    for file in folder.glob("tiny.ckpt.*"):
        file.rename(folder / file.name.removeprefix("tiny.ckpt"))
    packed = rig.pack(folder, exports=())
    assert ".env" in packed.done.ignored_files
    assert (packed.files, packed.contents.requires) == (["model.py"], ("build", "old-source"))
    assert abs(rig.answers(packed, "tensorflow", {"x": X})["y"] - X @ W * 3).max() < 1e-5


def test_a_folder_that_imports_itself(rig, tiny):
    files = {"__init__.py": "GAIN = 2", "parts/__init__.py": "", "parts/sizes.py": "GAIN = 2", "layers.py": "own = 1"}
    folder = tiny(files=files)
    code = f"""
from tests.builder.tiny import ENDS, W, X, definition
def read(top, gain):
    source = definition("return x @ w * " + gain, top)
    return Read(write(Path({str(folder)!r}), {{"model.py": source, "model.toml": 'name = "My-Net-master"\\n' + ENDS}}))
for top, gain in [
    ("import my_net", "my_net.GAIN"),
    ("from . import GAIN", "GAIN"),
    ("import renamed.parts.sizes", "renamed.parts.sizes.GAIN"),
    ("import research.renamed.parts.sizes", "research.renamed.parts.sizes.GAIN"),
    ("from research.renamed.parts import sizes", "sizes.GAIN"),
    ("from renamed.parts.sizes import *", "GAIN"),
]:
    read(top, gain).assert_answers(X, [X @ W * 2])
assert "'library.layers' is missing" in read("from library.layers import gain", "gain()").refusal
"""
    rig.reading(folder.parent, code)


TRAINING_SCRIPT = """
import csv
import keras
from keras.layers import Dense, Layer

class Double(Layer):
    def call(self, x):
        return x * GAINS[0]

def add_head(network):
    network.add(Dense(2, activation=keras.layers.ReLU(6)))

GAINS = []
GAINS.append(2)
rows = list(csv.reader(open("/home/trainer/driving_log.csv")))
model = keras.Sequential([Double(input_shape=(3,))])
add_head(model)
model.compile("adam", "mse")
history = model.fit(rows, rows)
model.save("model.h5")

class Trainer:
    def __init__(self):
        self.network = keras.Sequential([Double(input_shape=(3,)), Dense(2, activation=keras.layers.ReLU(6))])
        self.network.load_weights("/home/trainer/pretrained.h5")
"""


def test_a_training_script_is_not_run(rig, tmp_path):
    code = f"""
import tf_keras
class Double(tf_keras.layers.Layer):
    def call(self, x):
        return x * 2
model = tf_keras.Sequential([Double(input_shape=(3,)), tf_keras.layers.Dense(2, activation=tf.nn.relu6)])
model.set_weights([np.ones((3, 2)), np.float32([0, -9])])
model.save("model.h5")
x = np.float32([[1, 2, 3]])
for toml in ("", 'graph.entry = "train:model"', 'graph.entry = "train:Trainer"'):
    folder = write(scratch(), {{"train.py": {TRAINING_SCRIPT!r}, "model.toml": toml}})
    shutil.copy("model.h5", folder)
    Read(folder).assert_answers(x, [[[6, 3]]])
"""
    rig.reading(tmp_path, code)


def test_hparams():
    settings = HParams(rate=1.0, sizes=[1], on=True, kind="a", free=None).parse("rate=2, sizes=[3, 4],on=0,kind=b c")
    settings.parse_json('{"free": 3}').set_hparam("rate", 3)
    assert repr(settings) == "HParams([('free', 3), ('kind', 'b c'), ('on', False), ('rate', 3.0), ('sizes', [3, 4])])"
    for wrong in ("size=1", "sizes=1", "sizes=[1.5]", "on=yes", "rate", "rate=1,rate=2"):
        with pytest.raises(ValueError, match=r"hyperparameter|name=value"):
            settings.parse(wrong)


@pytest.mark.parametrize(
    ("start", "encoding", "line_end"), [("#", "utf-8-sig", "\r\n"), ("# coding: latin-1", "latin-1", "\n")]
)
def test_python_2_however_it_was_saved(start, encoding, line_end):
    source = parse(line_end.join([start, "if 1:", "\tprint 'é', \\", " 2", "x = 1L"]).encode(encoding), "net.py")
    assert ast.unparse(source.tree) == "if 1:\n    print('é', 2)\nx = 1"
    assert source.tree.body[1].lineno == 5
