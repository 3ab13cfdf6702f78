"""Source that needs more than its own function: a scope around the call, or a data set that was left behind."""

import ast

from agent.builder.sources.code import scripts

START = """
from tests.builder.tiny import ENDS, W, X, definition

def read(body="return x @ w", top="", toml="", **files):
    copy = shutil.copytree(Path.cwd().parent / FOLDER, scratch() / "model")
    files = {f"{name}.py": text for name, text in files.items()}
    return Read(write(copy, {"model.py": definition(body, top), "model.toml": toml + ENDS, **files}))
"""


def reading(rig, folder, code):
    rig.reading(folder.parent / "work", f"FOLDER = {folder.name!r}" + START + code)


def test_a_missing_data_set_matters_only_if_the_network_uses_it(rig, tiny):
    code = """
DATA = '''import numpy as np, pandas as pd
gain = 1
rows = np.load("rows.npy")
with open("gain.txt") as file:
    gain = float(file.read())
count, width = rows.shape
print(count)
'''
assert read(top=DATA).assert_answers(X, [X @ W]).context.features == {"old-source"}
read(top="import data", data=DATA).assert_answers(X, [X @ W])
assert "gain.txt" in read("return x @ w * gain", DATA).refusal
assert "data.py, line 3: FileNotFoundError" in read("return x @ w * data.width", "import data", data=DATA).refusal
assert "rows.npy" in read(top="from data import count", data=DATA).refusal
assert "gain.txt" in read("return x @ w * gain", "gain = 2; from data import *", data=DATA).refusal
# These might have changed the network.
for setting in ("settings.update(open('a.json'))", "settings['gain'] = rows.max()", "gain = undefined"):
    assert read(top=DATA + "settings = {}\\n" + setting).refusal
"""
    reading(rig, tiny(), code)


def test_an_arg_scope_around_the_entry(rig, tiny):
    code = """
TOP = '''slim = tf.contrib.slim
@slim.add_arg_scope
def scaled(x, gain=1):
    return x * gain
def net_arg_scope(gain):
    with slim.arg_scope([scaled], gain=gain) as scope:
        return scope
'''
body, key = "return scaled(x @ w)", 'graph.arg_scope = "model:net_arg_scope"\\n'
found = read(body, TOP, key + "graph.arg_scope_arguments.gain = 3\\n").assert_answers(X, [X @ W * 3])
assert found.context.features == {"old-source"}
assert "Correct graph.arg_scope_arguments" in read(body, TOP, key).refusal
assert "graph.arg_scope names the module 'net'" in read(body, TOP, key.replace("model", "net")).refusal
"""
    reading(rig, tiny(), code)


def test_a_script_runs_without_its_training():
    script = """
with tf.Session() as sess:
    y = layer(x)
    for batch in batches:
        sess.run(step, feed_dict=batch)
    saver.save(sess, "model")
    last = tf.constant(batch)
best = tf.argmax(y, 1)
"""
    kept = ast.unparse(scripts.without_training(ast.parse(script))).splitlines()
    assert kept == ["with tf.Session() as sess:", "    y = layer(x)", "    pass", "best = tf.argmax(y, 1)"]
