"""Variables that a graph updates become state, and give the answers of the model's own stateful run.

tests/system/test_streams.py serves one on LiteRT.
"""


def run(rig, tmp_path, code):
    rig.python(tmp_path, "from tests.builder.stateful import *\n" + code)


def test_stateful_keras_layers(rig, tmp_path):
    run(rig, tmp_path, "for folder in keras_folders(): assert checked(folder)[0].default.signature.state")


def test_modules_saved_models_and_tf1_graphs(rig, tmp_path):
    run(
        rig,
        tmp_path,
        """
for name, count in {"chain": 2, "saved start": 2, "loop and branch": 1, "ring": 2}.items():
    model, warnings = checked(module(name))
    # Neither the step counter nor the weights are among them.
    assert len(model.default.signature.state) == count, name
    assert len(warnings) == (name == "saved start")

model, warnings = checked(saved_model())
assert list(model.signatures) == ["step"]
assert "reset the state before saving" in warnings[0] and "'look' is left out: it reads" in warnings[2]

for folder in (tf1_graph("references", False, smoothing), tf1_graph("resources", True, smoothing), tf1_source()):
    checked(folder)
assert "two writes to it have no fixed order" in Read(tf1_graph("race", False, racing)).refusal
""",
    )


def test_a_wrong_lifting_would_be_refused(rig, tmp_path):
    run(
        rig,
        tmp_path,
        """
import pytest
from agent.builder.graph import lifting
lifting._PURE["AssignSub"] = "AddV2"
with pytest.raises(Exception, match="its answer to call 3 is not the same"):
    checked(module("chain"))
""",
    )
