"""Recurrent networks and detectors are served by LiteRT, and not by TensorFlow."""

import numpy as np
import psutil

from tests.operators.running import run_apart


def test_recurrent_networks_give_tensorflows_answers_in_time_that_follows_their_length():
    code = "from tests.operators.networks import *; check_recurrent_networks(); print(growth_of_time())"
    # It is near 100 if the outputs are copied at every step.
    assert float(run_apart(code).split()[-1]) < 40


def test_a_detector_with_suppression_inside_is_served_in_under_200_mb(team, shelf, devices, tmp_path):
    folder = tmp_path / "finder"
    run_apart(f"from tests.operators.detector import write; write({str(folder)!r})")
    expected = dict(np.load(folder.with_suffix(".npz")))
    none, some, most = expected["num_detections"]
    assert 0 == none < some < most == 20

    team.publish(shelf.pack(folder, check=False))
    device = devices(team).start()
    assert device.wait_live("finder", 1)["engine"] == "litert"
    pictures = expected.pop("inputs")
    for rows in (slice(None), slice(0, 1), slice(1, 2)):
        outputs = device.client.predict("finder", pictures[rows]).outputs
        for name, array in expected.items():
            np.testing.assert_allclose(outputs[name], array[rows], atol=1e-4, err_msg=name)
    used = sum(each.memory_info().rss for each in [psutil.Process(device.process.pid), *device.children()])
    print(f"{used / 1e6:.0f} MB")
    assert used < 200e6
