"""A device serves a depthwise network through the fusing delegate, on several threads, once that is proved."""

import shutil

import numpy as np
import pytest

from agent.engines import compiled, fused
from tests.support.blocks import Network, Runner
from tests.support.processes import with_hook

pytestmark = pytest.mark.skipif(not (shutil.which("cc") or compiled.libraries(fused.FOLDER)), reason="no C compiler")

# Plain LiteRT is slow, so that the choice does not depend on this machine's speed.
HOOK = """
import sys, time
if "_worker" in sys.argv + sys.orig_argv:
    from agent.engines import litert
    run = litert.LiteRtEngine.run
    def hooked(self, signature, inputs):
        until = time.process_time() + 0.02
        while not hasattr(self._runners[signature]._delegates, "keywords") and time.process_time() < until: pass
        return run(self, signature, inputs)
    litert.LiteRtEngine.run = hooked
"""


def test_a_ready_file_is_fused_unless_the_settings_say_otherwise(devices, tmp_path):
    network = Network(3)
    network.convolve(network.convolve(network.convolve(network.input, 96, activation=3), taps=3), 16)
    (folder := tmp_path / "mobile").mkdir()
    (folder / "mobile.tflite").write_bytes(network.file())
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook/sitecustomize.py").write_text(HOOK)
    pictures = network.sample(1, 48, 48)
    device = devices(model=folder, env=with_hook(tmp_path / "hook"), probation=0, threads=2)
    for setting, is_fused in (("auto", True), ("off", False)):
        device.start(winograd=setting)
        device.wait(lambda wanted=is_fused: device.wait_live("mobile", 1)["fused"] == wanted)
        assert device.model("mobile")["threads"] == 2
        (got,) = device.client.predict("mobile", pictures).outputs.values()
        np.testing.assert_allclose(got, Runner(network.file())(pictures), atol=1e-4)
        device.stop()
