"""Streams with silero-vad, on a slim device, and through probation, shadow trials and a withdrawal."""

import itertools
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from agent.client import StateLost
from agent.publisher import rollouts
from model_contracts.channel import DEFAULT_CHANNEL
from tests.support.processes import REPO, Traffic, environment, without
from tests.support.streams import send, sums

SILERO = REPO / ".tools/models/silero_vad/data/silero_vad.onnx"
SILERO_TOML = """
name = "vad"
[graph]
constants = { sr = 16000 }
[inputs.input]
shape = [-1, 512]
[state]
state = "stateN"
input = { context = 64 }
"""


def voice(rows, chunks):
    """Half a second of silence, and then a buzz with a voice's pitch, vowel and rhythm."""
    time = np.arange(chunks * 512) / 16000
    sounds = []
    for row in range(rows):
        phase = 2 * np.pi * np.cumsum(120 + 40 * row + 25 * np.sin(5 * time)) / 16000
        loudness = [sum(np.exp(-(((130 * n - peak) / 150) ** 2)) for peak in (700, 1200, 2600)) for n in range(25)]
        buzz = sum(level * np.sin(n * phase) for n, level in enumerate(loudness))
        sounds.append(0.1 * buzz * np.sin(9 * time) ** 2 * (time > 0.5))
    return np.split(np.float32(sounds), chunks, axis=1)


def own_answers(chunks):
    """As silero-vad's own wrapper calls ONNX Runtime."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(SILERO)
    state = np.zeros((2, len(chunks[0]), 128), "f")
    sound = np.zeros((len(chunks[0]), 64), "f")
    for chunk in chunks:
        sound = np.concatenate([sound[:, -64:], chunk], 1)
        speech, state = session.run(None, {"input": sound, "state": state, "sr": np.array(16000)})
        yield speech


def test_silero_vad_gives_its_own_answers_to_two_streams_at_once(devices, tmp_path):
    (folder := tmp_path / "vad").mkdir()
    shutil.copy(SILERO, folder)
    (folder / "model.toml").write_text(SILERO_TOML)
    device = devices(model=folder, env=without(tmp_path / "slim", "tensorflow")).start()
    device.wait_live("vad", 1)
    sounds = [voice(1, 100), voice(3, 100)]
    with device.client.stream("vad") as mono, device.client.stream("vad") as three:
        steps = [(mono.predict(one), three.predict(other)) for one, other in zip(*sounds, strict=True)]
    for sound, answers in zip(sounds, zip(*steps, strict=True), strict=True):
        wanted = np.stack(list(own_answers(sound)))
        assert wanted.min() < 0.1 < 0.5 < wanted.max()
        np.testing.assert_allclose([each.outputs["output"] for each in answers], wanted, atol=1e-5)


def test_a_stateful_keras_model_is_served_prebuilt_on_a_slim_device(team, devices, shelf, tmp_path):
    with shelf.once("stateful") as (folder, fresh):
        if fresh:
            code = "from tests.builder.stateful import *; keras_file(keras, 'model.keras')"
            subprocess.run(
                [sys.executable, "-c", code],
                cwd=folder,
                env=environment({"PYTHONPATH": str(REPO), "TF_USE_LEGACY_KERAS": "1"}),
                check=True,
            )
    team.publish(shelf.pack(folder / "keras-keras", prebuild=["litert"]).named("lstm"))
    device = devices(team, env=without(tmp_path / "slim", "tensorflow")).start()
    assert device.wait_live("lstm", 1)["engine"] == "litert"
    samples = np.load(folder / "keras-keras/samples.npz")
    with device.client.stream("lstm") as stream:
        np.testing.assert_allclose([stream.predict(x).outputs["y"] for x in samples["x"]], samples["y"], atol=1e-5)


def test_probation_blames_a_version_only_for_a_state_that_the_previous_one_can_bear(team, devices, tmp_path):
    team.publish(sums(tmp_path, limit=1000))
    device = devices(team, probation=0).start()
    device.wait_live("sums", 1)
    device.stop()
    team.publish(sums(tmp_path, limit=100))
    device.start(probation=600).wait_live("sums", 2)
    with device.client.stream("sums") as stream:
        send(stream, 90)
        # Both fail on this sum, though neither would on this chunk alone from the start.
        assert np.isnan(send(stream, 950)[1])
        assert device.model("sums")["state"] == "probation"
        stream.reset()
        send(stream, 90)
        with pytest.raises(StateLost, match="version 2 was rejected"):
            send(stream, 20)
        assert send(stream, 200) == (1, 200)


def test_a_trial_compares_like_with_like_on_an_old_stream_and_a_withdrawal_ends_streams(team, devices, tmp_path):
    trial = "[shadow]\nshare = 1\nmin_count = 20\noutputs.y = { max_distance = 0.05 }\n"
    team.publish(sums(tmp_path))
    device = devices(team, probation=0).start()
    device.wait_live("sums", 1)
    numbers = itertools.count(1)
    with device.client.stream("sums") as endless:
        send(endless, 100_000)
        with Traffic(lambda: send(endless, next(numbers))[0], threads=1) as traffic:
            team.publish(sums(tmp_path, gain=2, toml=trial))
            assert "agree" in device.wait_rejected("sums", 2)
            team.publish(sums(tmp_path, gain=1.01, toml=trial))
            assert device.wait_live("sums", 3)["shadow"]["outcome"] == "passed"
        last = next(numbers)
        assert (set(traffic.versions), send(endless, 0)) == ({1}, (1, 100_000 + last * (last - 1) / 2))

        endless.reset()
        assert send(endless, 1)[0] == 3
        rollouts.roll_back(team.repository, DEFAULT_CHANNEL, "sums", 1)
        device.wait(lambda: device.model("sums")["version"] == 1)
        with pytest.raises(StateLost, match="version 3 was withdrawn"):
            send(endless, 1)


def test_with_room_for_one_worker_an_update_waits_for_a_stream(team, devices, tmp_path):
    team.publish(sums(tmp_path))
    device = devices(team, probation=0, swap="stop-first").start()
    device.wait_live("sums", 1)
    with device.client.stream("sums") as stream:
        send(stream, 1)
        team.publish(sums(tmp_path, gain=10))
        device.wait(lambda: (device.model("sums")["update"] or {}).get("step") == "proving")
        assert (send(stream, 1), len(device.children("_worker"))) == ((1, 2), 1)
    device.wait_live("sums", 2)
