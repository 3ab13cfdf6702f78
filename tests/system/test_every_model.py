"""Each example model is published unedited, fetched over HTTP by a real daemon, and served with the right answers."""

import tomllib

import numpy as np
import pytest

from tests.support.processes import REPO, fieldmodel
from tests.support.releases import MODELS

PUBLIC = REPO.parent / "shared/public"


@pytest.fixture
def serve(team, web, devices):
    def publish_and_serve(folder):
        if not folder.exists():
            pytest.skip("Other people's models are not part of the project.")
        fieldmodel("publish", folder, "--store", team.store, "--keys", team.keys)
        device = devices(store=web.url, root=team.root).start()
        (name,) = device.wait(lambda: device.status()["models"])
        device.wait_live(name, 1)
        return device.client, name

    return publish_and_serve


@pytest.mark.parametrize(
    "folder", [*sorted(MODELS.iterdir()), PUBLIC / "emotion", PUBLIC / "upscale"], ids=lambda f: f.name
)
def test_a_model_gives_its_samples_answers(serve, folder):
    client, name = serve(folder)
    config, samples = tomllib.loads((folder / "model.toml").read_text()), np.load(folder / "samples.npz")
    # Where rows depend on their neighbours, only the whole batch has a known answer.
    for rows in [slice(None)] if name == "fusion" else [slice(None), slice(1)]:
        outputs = client.predict(name, {key: samples[key][rows] for key in config["inputs"]}).outputs
        assert list(outputs) == list(config["outputs"])
        for key, answer in outputs.items():
            np.testing.assert_allclose(answer, samples[key][rows], atol=1e-4 * max(1, np.abs(samples[key]).max()))


@pytest.mark.parametrize(("folder", "offset"), [("half_plus_two", 2), ("half_plus_three", 3)])
def test_a_bare_saved_model_gives_its_known_answers(serve, folder, offset):
    client, name = serve(PUBLIC / "tfserving" / folder)
    x = np.array([[1], [2], [5]], np.float32)
    assert name == folder
    np.testing.assert_allclose(client.predict(name, x).outputs["y"], x / 2 + offset)
