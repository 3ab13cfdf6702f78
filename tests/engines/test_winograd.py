"""A device uses Winograd convolutions only once they are proved, and answers without them whenever they fail."""

import shutil

import numpy as np
import psutil
import pytest

from agent.engines import compiled, winograd
from tests.support.processes import fieldmodel, with_hook
from tests.support.releases import MODELS

pytestmark = pytest.mark.skipif(not (shutil.which("cc") or compiled.libraries(winograd.FOLDER)), reason="no C compiler")

# A slim device whose plain LiteRT is slow, so that the choice does not depend on this machine's speed.
HOOK = """
import os, sys, time
sys.modules["tensorflow"] = None
if "_worker" in sys.argv + sys.orig_argv:
    from agent.engines import litert, winograd
    run = litert.LiteRtEngine.run
    def hooked(self, signature, inputs):
        outputs = run(self, signature, inputs)
        if self._runners[signature]._delegates is winograd.delegates_for:
            {with_delegate}
        else:
            until = time.process_time() + 0.02
            while time.process_time() < until: pass
        return outputs
    litert.LiteRtEngine.run = hooked
    {on_start}
"""
FAULTS = {
    "wrong": ({"with_delegate": "outputs['mask'] += 0.01"}, "differs from"),
    "crashing": ({"with_delegate": "os.abort()"}, "crashed"),
    "killed": ({"with_delegate": "os.kill(os.getpid(), 9)"}, "killed"),
    "absent": ({"on_start": "winograd.compiled.libraries = lambda folder: []"}, "a C compiler"),
}


def hook(folder, with_delegate="pass", on_start=""):
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(HOOK.format(with_delegate=with_delegate, on_start=on_start))
    return with_hook(folder)


@pytest.fixture
def device(shelf, team, devices, tmp_path):
    team.publish(shelf.pack(MODELS / "tiles_keras", prebuild=["litert"]))
    return devices(team, env=hook(tmp_path / "hook"), probation=0)


def has_delegate(pid):
    return any("delegate-" in part.path for part in psutil.Process(pid).memory_maps())


def answers_by_winograd(device):
    model, samples = device.wait_live("tiles", 1), np.load(MODELS / "tiles_keras/samples.npz")
    np.testing.assert_allclose(
        device.client.predict("tiles", samples["tiles"]).outputs["mask"], samples["mask"], 0, 1e-4
    )
    assert model["engine"] == "litert"
    assert has_delegate(model["worker_pid"]) == model["winograd"]
    return model["winograd"]


def test_the_choice_lasts_and_follows_the_settings(device):
    assert answers_by_winograd(device.start())
    assert [trial["winograd"] for trial in device.model("tiles")["engines"]] == [False, True]

    device.stop()
    assert not answers_by_winograd(device.start(threads=2))
    with device.client.lease("tiles"):
        live = device.model("tiles")["worker_pid"]
        assert {has_delegate(worker.pid) for worker in device.children("_worker") if worker.pid != live} == {True}

    device.stop()
    device.start(threads=None, winograd="off")
    device.wait(lambda: {trial["winograd"] for trial in device.wait_live("tiles", 1)["engines"]} == {False})
    assert not answers_by_winograd(device)

    device.stop()
    device.start(winograd="auto").wait(lambda: device.wait_live("tiles", 1)["winograd"])
    assert answers_by_winograd(device)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_them_costs_only_speed(device, tmp_path, fault):
    spoiling, words = FAULTS[fault]
    assert answers_by_winograd(device.start())
    builds = list((device.state / "builds").iterdir())

    hook(tmp_path / "hook", **spoiling)
    first = device.model("tiles")["worker_pid"]
    psutil.Process(first).kill()
    device.wait(lambda: device.model("tiles")["worker_pid"] not in (first, None))
    assert not answers_by_winograd(device)
    device.stop()
    assert not answers_by_winograd(device.start())
    assert "Going on without Winograd" in device.log
    assert list((device.state / "builds").iterdir()) == builds
    device.stop()

    shutil.rmtree(device.state)
    assert not answers_by_winograd(device.start())
    (problem,) = [trial["problem"] for trial in device.model("tiles")["engines"] if trial["winograd"]]
    assert words in problem


def test_a_job_with_no_daemon_can_do_without_them(shelf, team, tmp_path):
    team.publish(shelf.pack(MODELS / "tiles_keras", prebuild=["litert"]))
    # Within the tolerance, and enough to tell by.
    env = hook(tmp_path / "hook", "outputs['mask'][:, 0, 0] -= 5e-5") | {"XDG_CACHE_HOME": str(tmp_path)}
    source, out = ("--store", team.store, "--root", team.root), tmp_path / "out.npy"
    for setting, shift in (("auto", 5e-5), ("off", 0), ("auto", 5e-5)):
        samples = MODELS / "tiles_keras/samples.npz"
        fieldmodel("predict", "tiles", samples, *source, "--output", out, env=env | {"FIELDMODEL_WINOGRAD": setting})
        np.testing.assert_allclose((np.load(samples)["mask"] - np.load(out))[:, 0, 0], shift, atol=1e-5)
