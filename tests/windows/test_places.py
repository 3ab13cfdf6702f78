"""Each runtime builds and answers from a state folder whose path has spaces, is in other scripts, or is long."""

import shutil
import time

import numpy as np
import pytest

from tests.support.processes import REPO, Device, with_hook

pytestmark = pytest.mark.windows

# Wine's GetFinalPathNameByHandle has room for only 260 characters. There are no links here for it to follow.
_FOR_WINE = "import ntpath\nntpath.realpath = lambda path, strict=False: ntpath.abspath(path)\n"


@pytest.fixture
def serve(tmp_path):
    """Starts a daemon on a copy of a model folder, and returns it with the model's name once that is live."""
    place = tmp_path / "мои модели 模型"
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook/sitecustomize.py").write_text(_FOR_WINE)
    device = Device(tmp_path, with_hook(tmp_path / "hook"), poll=60)

    def start(folder, depth=3):
        device.state = place.joinpath(*["long " + "x" * 75] * depth, "state")
        device.start(model=shutil.copytree(REPO / folder, place / "model"), state=device.state)
        [name] = device.wait(lambda: device.status()["models"])
        # Under Wine, asking as often as `wait_live` does would take more of the processor than the build.
        while device.model(name)["update"]:
            time.sleep(2)
        device.wait_live(name, 1)
        return device, name

    yield start
    device.kill()


@pytest.mark.parametrize(
    ("folder", "engine"), [("examples/detector/shapes", "litert"), ("examples/stream_wav/model", "onnx")]
)
def test_a_ready_file_is_served_and_again_after_a_kill(serve, folder, engine):
    device, name = serve(folder)
    assert device.model(name)["engine"] == engine
    device.kill()
    device.start().wait_live(name, 1)
    assert len(list((device.state / "builds").iterdir())) == 1


@pytest.mark.timeout(1800)
def test_digits_is_built_from_its_checkpoint_and_module(serve):
    # A build goes into folders below the state, and Wine overruns its room for a working folder of 260 characters.
    device, name = serve("tests/models/digits", depth=0)
    assert device.model(name)["engine"] == "litert"
    samples = np.load(REPO / "tests/models/digits/samples.npz")
    answers = device.client.predict(name, {"images": samples["images"]})
    np.testing.assert_allclose(answers.outputs["scores"], samples["scores"], atol=1e-3)
