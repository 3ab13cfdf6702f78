"""What LiteRT is given, what it is not, and how its export answers odd requests."""

import numpy as np
import pytest

from agent.errors import Refused, Unvouched
from tests.builder.rig import MODELS
from tests.builder.tiny import ENDS, W, X, make

# Too many weights to get a fallback unless it needs one.
LARGE = "tf.constant(np.full((2, 300_000), 1e-3, 'f'))"
NUMPY = "import numpy as np"


def in_worker(rig, built, code):
    """`ask(x)` gives the answer of a proved LiteRT worker's model, or what it raises."""
    start = f"""
        from pathlib import Path
        from agent.errors import {Refused.__name__}, {Unvouched.__name__}
        from agent.ipc.workers import WorkerSpec
        from agent.worker.main import load
        from model_contracts.tensors import Tensor
        model, _ = load(WorkerSpec("build", "litert", 1), lambda: None)
        def ask(x):
            try:
                return model.answer("serving_default", {{"x": Tensor.from_array(np.float32(x))}}).outputs["y"]
            except Exception as error:
                return error
        """
    assert built.litert_problem is None
    rig.python(built.out, start + code)


def test_softplus_is_proved_on_large_samples(rig, tiny):
    built = rig.on_device(tiny("return tf.nn.softplus(x @ w)", x=X * 500 + 100, y=(X * 500 + 100) @ W))
    np.testing.assert_allclose(rig.answers(built, "litert", {"x": X * 0 + 400})["y"], [[600, 900]] * 5)


def test_an_operator_with_no_row_is_named(rig, tiny):
    problem = rig.on_device(tiny("return tf.lgamma(x @ w)")).litert_problem
    assert problem == "LiteRT is not known to compute these as TensorFlow does: Lgamma."


def test_a_large_model_refuses_nan_and_is_not_blamed_for_what_it_asserts(rig, tiny):
    body = f"""
    with tf.control_dependencies([tf.assert_less(x, 100.0, message="too hot")]):
        return tf.reduce_max(x @ w @ {LARGE}, 1)
    """
    built = rig.on_device(tiny(body, top=NUMPY))
    assert not list((built.out / "build/litert").glob("fallback*"))
    code = """
        assert type(broken := ask([[1, np.nan, 1]])) is Unvouched and "'x' holds NaN" in str(broken)
        assert type(hot := ask([[1, 200, 1]])) is Refused and "too hot" in str(hot)
        """
    in_worker(rig, built, code)


def test_a_large_model_answers_finite_requests_that_pass_through_nan(rig, tiny):
    body = f"return tf.reduce_max(tf.where(x > 0, x * tf.log(x), tf.zeros_like(x)) @ w @ {LARGE}, 1)"
    built = rig.on_device(tiny(body, top=NUMPY))
    in_worker(rig, built, "np.testing.assert_allclose(ask([[0, 1, np.e]]), [2.25e-3 * np.e], rtol=1e-5)")


@pytest.mark.parametrize(
    ("body", "fallbacks"),
    [
        (f"return tf.reduce_max(tf.where(tf.is_nan(x), tf.zeros_like(x), x) @ w @ {LARGE}, 1)", 0),
        (f"y = tf.nn.relu(tf.reduce_min(x @ w @ {LARGE}, 1))\nreturn tf.where(tf.is_nan(y), tf.zeros_like(y), y)", 1),
    ],
    ids=["before", "after"],
)
def test_a_large_model_that_masks_nan_keeps_working(rig, tiny, body, fallbacks):
    built = rig.on_device(tiny(body, top=NUMPY))
    assert len(list((built.out / "build/litert").glob("fallback*"))) == fallbacks
    in_worker(rig, built, "np.testing.assert_allclose(ask([[np.nan, 0, 0], [0, 4, 0]]), [0, 5e-3], rtol=1e-5)")


@pytest.mark.parametrize(
    ("body", "problem", "expected"),
    [
        ("return tf.math.cumprod(x @ w, 1)", "Cumprod", np.cumprod(X @ W, 1)),
        ("return tf.strings.to_number(tf.as_string(x @ w, precision=7))", "StringToNumber", X @ W),
    ],
    ids=["unlisted", "flex"],
)
def test_what_litert_refuses_goes_to_tensorflow(rig, tiny, body, problem, expected):
    built = rig.on_device(tiny(body))
    assert problem in built.litert_problem
    assert not (built.out / "build" / "litert").exists()
    np.testing.assert_allclose(rig.answers(built, "tensorflow", {"x": X})["y"], expected, atol=1e-5)


@pytest.fixture(scope="module")
def any_width(rig, tiny_checkpoint, tmp_path_factory):
    """A declared width is checked before the engine. With this one free, a wrong width is the engine's to refuse."""
    folder = tmp_path_factory.mktemp("any width") / "model"
    return rig.on_device(make(tiny_checkpoint, folder, toml=ENDS.replace("3]", "-1]"), x=X))


@pytest.mark.parametrize("engine", ["litert", "tensorflow"])
def test_an_engine_survives_a_refused_shape_and_keeps_earlier_answers(rig, any_width, engine):
    rig.python(
        any_width.out,
        f"""
        from pathlib import Path
        import pytest
        from agent import engines, errors
        from model_contracts.build import read_build
        engine = engines.load({engine!r}, Path("build"), read_build(Path("build")), 1)
        # Read-only and unaligned, as a view into a message is.
        view = lambda x: np.frombuffer(b" " + np.float32(x).tobytes(), "f", offset=1).reshape(len(x), -1)
        run = lambda x: engine.run("serving_default", {{"x": view(x)}})["y"]
        first = run([[1, 0, 0]])
        with pytest.raises(errors.InvalidInput):
            run([[1, 2, 3, 4, 5]])
        assert run([[0, 1, 0]]).tolist() == [{W[1].tolist()}] and first.tolist() == [{W[0].tolist()}]
        """,
    )


@pytest.mark.parametrize("name", ["keras_lstm_free_batch", "old_variable_op"])
def test_an_old_model_with_a_loop_or_the_oldest_variables_runs_on_litert(rig, name):
    folder = MODELS / "legacy" / name
    rig.assert_serves(rig.on_device(folder), "litert", folder)
