"""The range that is suggested for pictures."""

import pytest

from agent.builder.scaffold.pixels import Scaling, suggest_image
from agent.builder.scaffold.template import TensorTable
from model_contracts.tensors import TensorSpec
from tests.builder.rig import write

FIRST_STEPS = """
from pathlib import Path
from agent.builder.graph.network import Network
from agent.builder.scaffold.scaling import find_scaling
from agent.engines.layout import Plan, Route
from model_contracts.tensors import Signature, TensorSpec

spec = TensorSpec("x", "float32", (-1, 8, 8, 3))
in_function = tf.function(lambda x: tf.nn.conv2d(x / 255, np.ones((1, 1, 3, 2), "f"), 1, "SAME"))
for index, (steps, expects) in enumerate([
    (lambda x: x, None),
    (lambda x: tf.image.resize(x, (4, 4)), None),
    (lambda x: x / 255, (0, 255)),
    (lambda x: x * (1 / 127.5) - 1, (0, 255)),
    (lambda x: x[..., ::-1] - [104, 117, 124], (0, 255)),
    (lambda x: (x / 255 - [0.49, 0.46, 0.41]) / [0.23, 0.22, 0.23], (0, 255)),
    (lambda x: tf.image.rgb_to_yuv(x) / 255, (0, 255)),
    (tf.image.per_image_standardization, (0, 255)),
    (lambda x: in_function(x)[..., :1] * [1.0, 1.0, 1.0], (0, 255)),
    (lambda x: x * 2 - 1, (0, 1)),
    (lambda x: x * 255 - 117, (0, 1)),
    (lambda x: (x + 1) * 127.5 - 117, (-1, 1)),
]):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, (None, 8, 8, 3))
        y = tf.nn.conv2d(steps(x), np.ones((3, 3, 3, 2), "f"), 1, "SAME")
    plan = Plan({"only": Route({"x": x.name}, {"y": y.name})})
    network = Network(graph.as_graph_def(), plan, [Signature("only", (spec,), ())], {}, {}, Path(), [])
    found = find_scaling(network, spec)
    assert (found.known, found.expects) == (True, expects), (index, found)
"""


def test_scaling_is_seen_however_it_is_written(rig, tmp_path):
    rig.python(tmp_path, FIRST_STEPS)


@pytest.mark.parametrize(
    ("scaling", "source", "suggested"),
    [
        (Scaling(known=True), "x = load() / 255.", (0, 1)),
        (Scaling(known=True), "ImageDataGenerator(rescale=1./255)", (0, 1)),
        (Scaling(known=True), "x = load() / 127.5 - 1", (-1, 1)),
        (Scaling(known=True), "x = (load() / 255. - 0.5) * 2", (-1, 1)),
        (Scaling(known=True), "x = load() / 255. - 0.5", None),
        (Scaling(known=True), "x = load() / 255\nx -= mean", None),
        (Scaling(known=True), "# x = load() / 255", None),
        (Scaling(known=True, expects=(0, 255)), "x = load() / 255", (0, 255)),
        (Scaling(), "x = load() / 255", None),
    ],
)
def test_the_source_counts_only_if_the_graph_leaves_pixels_alone(tmp_path, scaling, source, suggested):
    end = TensorTable(name="x", spec=TensorSpec("x", "float32", (-1, 8, 8, 3)))
    suggest_image(end, scaling, None, write(tmp_path, {"train.py": source}))
    assert end.values.get("image") == (suggested and {"range": suggested})
    assert bool(end.notes) == (suggested is None)
