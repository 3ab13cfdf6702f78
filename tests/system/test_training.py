"""Publishing from inside a real training process, in each Keras."""

import subprocess
import sys

import pytest

from tests.support.processes import PATIENCE, REPO, environment

SCRIPT = """
import sys, tempfile
from pathlib import Path
import numpy as np
import {library} as keras
from agent.training import PublishCallback, publish
from agent.training._keras import Description, write_folder

store, keys, data = sys.argv[1:]
digits = np.load(data)
x, y = digits["images"][..., None].astype("f") / 16, digits["truth"]
keras.utils.set_random_seed(0)
described = dict(name="digits", samples=x[-100:], truth=y[-100:], labels=range(10), image={{"range": (0, 1)}})


class Doubled(keras.layers.Layer):
    def call(self, inputs):
        return inputs * 2


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = keras.layers.Dense(2)

    def call(self, inputs):
        return self.inner(inputs)


def network(*extra):
    layers = [keras.Input((8, 8, 1)), *extra, keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def written(model, **description):
    folder = Path(tempfile.mkdtemp(dir="."))
    write_folder(model, folder, Description(**description))
    graph = folder / "saved_model/saved_model.pb"
    return (folder / "model.toml").read_text(), graph.exists() and graph.read_bytes()


# The last epoch spoils the weights.
model = network()
spoil = keras.callbacks.LearningRateScheduler(lambda epoch: 0.02 if epoch < 2 else 1e4)
good = PublishCallback(store=store, keys=keys, **described)
lost = PublishCallback(store="nowhere", keys=keys, **described)
history = model.fit(x[:1000], y[:1000], epochs=3, validation_split=0.2, callbacks=[spoil, lost, good], verbose=0)
assert lost.error and good.error is None and good.best_epoch == 2
assert good.result.version == 1 and good.result.score.value > 0.8
assert good.result.details.manifest.notes.metrics["val_loss"] == history.history["val_loss"][1]
assert model.evaluate(x[800:1000], y[800:1000], verbose=0)[0] > 10
if {twice}:
    assert good.publish().outcome == "already_there"

# A layer that only this process knows, in a model whose layers have other numbers.
custom = network(Doubled())
custom.fit(x[:1500], y[:1500], epochs=3, verbose=0)
result = publish(custom, store=store, keys=keys, **described)
assert result.version == 2 and result.score.value == np.mean(custom(x[-100:]).numpy().argmax(1) == y[-100:])
assert written(custom, **described) == written(custom, **described)

assert '"outputs" = {{"output" = ' in written(Subclassed(), name="s", samples=np.ones((2, 3)))[0]
ends = [keras.Input((2,), name=name) for name in ("left", "right")]
pair = keras.Model(ends, keras.layers.Add(name="sum")(ends), name="pair")
assert '"inputs" = {{"left" = {{}}, "right" = {{}}}}\\n"outputs" = {{"sum" = ' in written(pair)[0]
"""


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_the_best_epoch_and_a_custom_model_are_published(team, tmp_path, library):
    script = SCRIPT.format(library=library, twice=library == "keras")
    command = [sys.executable, "-c", script, team.store, team.keys, REPO / "tests/data/digits.npz"]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=3 * PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The model was not published" in done.stderr
