"""What the probes learn of a graph: its baked batch size, its rows and its randomness."""

import numpy as np
import pytest

from model_contracts.interface import describe
from tests.builder.tiny import ENDS, W, X, definition


@pytest.mark.parametrize(
    ("body", "toml"),
    [
        ("return tf.reshape(x, [8, 3]) @ w", ENDS),
        ("return x @ w", ENDS.replace("-1", "8")),
        ("flat = tf.reshape(x, [8, -1])\nreturn flat @ w[: flat.shape[1].value] * (flat.shape[1].value / 3)", ENDS),
    ],
    ids=["in the graph", "declared", "needed for a width"],
)
def test_a_baked_batch_is_padded_and_split(rig, tiny, body, toml):
    built = rig.on_device(tiny(body, toml=toml, x=X, y=X @ W))
    assert (built.findings.baked_batch, built.findings.rows_independent) == (8, True)
    assert built.build.signatures[0].inputs[0].shape == (-1, 3)
    many = np.tile(X, (4, 1))[:19]
    np.testing.assert_allclose(rig.answers(built, "litert", {"x": many})["y"], many @ W, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "batch"),
    [
        ("return (x - tf.reduce_mean(x, 0)) @ w", -1),
        ("return tf.reduce_mean(x @ w, 0, keepdims=True)", -1),
        ("return tf.squeeze(x @ w, 0)", 1),
        ("return x @ w + [[0.0], [1.0], [2.0], [3.0]]", 4),
        ("return x @ w / tf.maximum(tf.reduce_max(x), 1.0)", -1),
        ("return tf.argmax((x - tf.reduce_mean(x, 0)) @ w + [0.0, 99.0], 1)", -1),
    ],
    ids=["neighbours", "reduced", "axis dropped", "position", "only when loud", "behind an argmax"],
)
def test_rows_that_are_not_independent(rig, tiny, body, batch):
    built = rig.on_device(tiny(body), exports=())
    assert not built.findings.rows_independent
    assert built.build.signatures[0].inputs[0].shape[0] == batch


def test_a_detector_whose_sample_has_one_box_gives_any_number(rig, tiny):
    picture = np.zeros((1, 4, 3), np.float32)
    picture[0, 1, 1] = 1
    body = "return tf.boolean_mask(x[0], tf.reduce_max(x[0], 1) > 0) @ w"
    built = rig.on_device(tiny(body, toml=ENDS.replace("-1", "1, 4"), x=picture, y=W[1:2]), exports=())
    assert describe(built.build, 1).unbatched == {built.build.signatures[0].name: ("y",)}
    picture[0, 3, 2] = 1
    np.testing.assert_allclose(rig.answers(built, "tensorflow", {"x": picture})["y"], W[1:])


def test_a_size_that_multiplies_the_rows_is_not_accepted(rig, tiny):
    built = rig.on_device(tiny("return tf.reshape(x, [-1, 3]) @ w", toml=ENDS.replace("3]", "-1]"), x=X), exports=())
    assert built.build.signatures[0].inputs[0].shape == (-1, 3)
    assert "number of output rows" in built.build.warnings[0]


def test_a_random_graph_must_be_meant(rig, tiny):
    folder = tiny("return tf.nn.dropout(x, 0.5) @ w")
    assert "random = true" in rig.on_device(folder).refusal
    (folder / "model.toml").write_text("graph.random = true\n" + ENDS)
    packed = rig.pack(folder)
    assert not packed.findings.repeatable
    assert packed.contents.samples[0].outputs == ()
    assert rig.answers(packed, "tensorflow", {"x": X})["y"].shape == (5, 2)


@pytest.mark.parametrize(
    "result", ["tf.nn.softmax(tf.nn.dropout(x, 0.5) @ w + [0.0, 99.0])", "x * 0 + 0.5 > tf.random_uniform(tf.shape(x))"]
)
def test_chance_is_seen_behind_a_softmax_or_a_threshold(rig, tiny, result):
    assert "outputs are random" in rig.on_device(tiny(f"return {result}")).refusal


def test_outputs_must_be_finite_and_unsuitable_seeds_ask_for_samples(rig, tiny):
    message = rig.on_device(tiny("return tf.log(x - 5) @ w")).refusal
    assert "NaN or infinite" in message
    assert "samples under [acceptance]" in message


def test_scalars_go_in_and_come_out(rig, tiny):
    source = definition("return x @ w * gain, gain * 2").replace("(x)", "(x, gain)")
    toml = ENDS + '[inputs.gain]\ndtype = "float32"\nshape = []\n[outputs.twice]\n'
    built = rig.on_device(tiny(toml=toml, files={"model.py": source}))
    got = rig.answers(built, "litert", {"x": X, "gain": np.float32(3)})
    np.testing.assert_allclose(got["y"], X @ W * 3, rtol=1e-5)
    assert got["twice"].tolist() == 6


def test_a_size_that_the_network_halves_to_nothing_is_no_case_that_an_engine_must_answer(rig, tiny):
    pictures = np.random.default_rng(0).random((2, 4, 4, 3), np.float32)
    body = "return tf.nn.conv2d(x, tf.tile(w[None, None], [3, 3, 1, 1]), [1, 2, 2, 1], 'VALID')"
    built = rig.on_device(tiny(body, toml=ENDS.replace("-1", "-1, -1, -1"), x=pictures), exports=())
    labels = [case.label for case in built.build.cases if not case.stress]
    assert "TensorFlow with larger inputs" in labels
    assert "TensorFlow with smaller inputs" not in labels
