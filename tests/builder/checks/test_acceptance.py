"""Answers are held to the samples, within a tolerance that suits them."""

import numpy as np
import pytest

from tests.builder.tiny import ENDS, W, X


def test_tolerance_is_enforced(rig, tiny):
    folder = tiny(x=X, y=X @ W + 0.01)
    assert "differs from the samples by 0.01" in rig.pack(folder, exports=()).refusal
    with (folder / "model.toml").open("a") as file:
        file.write("tolerance = 0.02\n")
    assert rig.on_device(folder, exports=()).build.acceptance.tolerance == 0.02


def test_accuracy_is_enforced_on_the_device(rig, tiny):
    folder = tiny(toml=ENDS + "[acceptance]\nmin_accuracy = 0.9\n", x=X, truth=np.array([1, 1, 1, 0, 0]))
    assert "60.0%, below acceptance.min_accuracy" in rig.on_device(folder).refusal


def test_the_default_tolerance_follows_a_small_output(rig, tiny):
    folder = tiny("return x @ w * 1e-5", x=X, y=X @ W * 1e-5)
    assert rig.on_device(folder, exports=()).findings.least_tolerances["y"] < 1e-8
    np.savez(folder / "samples.npz", x=X, y=X @ W * -1e-5)
    assert "differs from the samples" in rig.on_device(folder, exports=()).refusal


def test_what_is_left_when_large_values_cancel_may_be_rounded(rig, tiny):
    body = "return tf.reduce_sum(x[:, :, None] * (w + 0.1), 1) / 3 - (x / 3) @ (w + 0.1)"
    built = rig.on_device(tiny(body, x=X, y=0 * X @ W))
    np.testing.assert_allclose(rig.answers(built, "litert", {"x": X})["y"], 0, atol=1e-6)


def test_the_default_tolerance_allows_for_a_step_that_enlarges_rounding(rig, tiny):
    steep = rig.on_device(tiny("return tf.sin(x @ w * 300)", x=X), exports=())
    assert 1e-4 < steep.findings.least_tolerances["y"] <= 1e-2


def test_the_default_tolerance_is_no_wider_for_an_ordinary_model(rig, tiny):
    least = rig.on_device(tiny(x=X), exports=()).findings.least_tolerances
    assert least["y"] == pytest.approx(1e-4 * np.abs(X @ W).max())
