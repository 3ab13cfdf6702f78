"""Ready files from the publisher to a device, with no TensorFlow on either."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from agent.host.sandbox import missing_confinement
from tests.support.processes import REPO, fieldmodel, without
from tests.support.ready_files import WEIGHTS, Tflite, classifier, dense_onnx, interpret, one_operator

RAW = np.random.default_rng(0).integers(-128, 128, (1, 16, 16, 3), np.int8)


@pytest.fixture
def slim(tmp_path):
    return without(tmp_path / "slim", "tensorflow", "onnx")


def publish(team, folder, slim, *options):
    done = fieldmodel("publish", folder, "--store", team.store, "--keys", team.keys, "--json", *options, env=slim)
    return json.loads(done.stdout)


def test_they_are_published_updated_by_deltas_and_served(team, devices, slim, tmp_path):
    device = devices(team, env=slim, probation=0, threads=1).start()
    tuned = WEIGHTS.copy()
    tuned[3] *= 1.1
    for version, weights in enumerate((WEIGHTS, tuned), 1):
        file = classifier("int8", weights).write(tmp_path / "small/net.tflite")
        dense_onnx(tmp_path / "dense/net.onnx", weights)
        told = [publish(team, tmp_path / "small", slim, "--prebuild"), publish(team, tmp_path / "dense", slim)]
        assert device.wait_live("small", version)["engine"] == "litert"
        assert device.wait_live("dense", version)["engine"] == "onnx"
        got = device.client.predict("small", RAW).outputs["scores"]
        np.testing.assert_allclose(got, interpret(file, RAW)[0] * 0.05, rtol=1e-6)
        rows = np.ones((3, 768), "f")
        np.testing.assert_allclose(device.client.predict("dense", rows).outputs["y"], rows @ weights.T, atol=1e-5)
    assert all(each["update_bytes"] < 0.5 * each["download_bytes"] for each in told), told


def test_a_lone_file_is_checked_served_and_predicted_with(devices, slim, tmp_path):
    file = classifier("int8").write(tmp_path / "small.tflite")
    assert "small builds and passes" in fieldmodel("check", file, "--threads", 1, env=slim).stdout
    np.save(tmp_path / "raw.npy", RAW)
    nowhere = slim | {"FIELDMODEL_SOCKET": str(tmp_path / "no daemon")}
    assert "scores" in fieldmodel("predict", file.name, "raw.npy", env=nowhere, cwd=tmp_path).stdout
    device = devices(model=file, env=slim, threads=1).start()
    device.wait_live("small", 1)
    assert device.client.predict("small", RAW).outputs["scores"].shape == (1, 10)


# It compiles one with cc, and tries device files.
@pytest.mark.linux
def test_a_delegate_serves_only_while_it_is_right_and_may_open_only_its_own_device(devices, slim, tmp_path):
    library = tmp_path / "lib/libaccelerator.so"
    library.parent.mkdir()
    source = Path(__file__).with_name("accelerator.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-I", REPO / "agent/engines/compiled", source, "-o", library], check=True)
    (chip := tmp_path / "accelerator0").write_text("2")
    # On the CPU it doubles its input slowly, through a large matrix.
    slow = Tflite()
    x, y = (slow.tensor(name, (1, 1024)) for name in "xy")
    slow.add("FULLY_CONNECTED", [x, slow.tensor("w", value=2 * np.eye(1024, dtype="f")), -1], [y])
    slow.ends([x], [y]).write(tmp_path / "double/net.tflite")
    for suffix, operator in (("edgetpu", "edgetpu-custom-op"), ("vela", "ethos-u")):
        one_operator(operator, size=1024).write(tmp_path / f"double/net_{suffix}.tflite")
    settings = {"delegate": library, "delegate_option": f"device={chip}", "delegate_device": tmp_path / "accelerator*"}
    device = devices(model=tmp_path / "double", env=slim, threads=1, probation=0)

    def serves(condition):
        model = device.wait(lambda: condition(found := device.model("double")) and not found["update"] and found)
        assert device.client.predict("double", np.ones((1, 1024), "f")).outputs["y"].min() == 2
        device.stop()
        return model

    def problem(model):
        return next((each["problem"] for each in model.get("engines", ()) if each["delegate"]), None)

    device.start(**settings)
    assert serves(lambda model: model["version"])["delegate"]

    # The accelerator goes wrong while the device is off.
    chip.write_text("3")
    device.start()
    assert not serves(lambda model: model["version"])["delegate"]
    assert "Going on without LiteRT's delegate" in device.log

    chip.write_text("2")
    (tmp_path / "double/net_edgetpu.tflite").rename(tmp_path / "aside.tflite")
    device.start()
    assert "takes none of this model's operators" in problem(serves(problem))

    if "Landlock" not in missing_confinement():
        device.start(delegate_device="/dev/apex_0")
        serves(lambda model: "no accelerator was found). Check that `delegate_device`" in (problem(model) or ""))
