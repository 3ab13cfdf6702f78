"""CSV, DataFrames and sound through real workers, with a daemon and without, and the example of a stream."""

import asyncio
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
import soundfile

from agent.client import AsyncClient, InvalidInput
from tests.support.processes import PATIENCE, REPO, fieldmodel

EXAMPLE = REPO / "examples/stream_wav"
DIFFERENCE = """
<ir_version: 8, opset_import: ["" : 17]>
difference (float[N, 2] x) => (float[N, 1] y) <float[2, 1] signs = {1, -1}> { y = MatMul(x, signs) }
"""


@pytest.fixture
def table_model(tmp_path):
    (folder := tmp_path / "difference").mkdir()
    onnx.save(onnx.parser.parse_model(DIFFERENCE), folder / "model.onnx")
    (folder / "model.toml").write_text('inputs.x.columns = ["high", "low"]\n')
    return folder


def printed(done, name):
    return [np.ravel(json.loads(line)["outputs"][name]).item() for line in done.stdout.splitlines()]


def test_a_table_is_matched_by_the_names_in_model_toml(table_model, devices, tmp_path):
    (table := tmp_path / "days.csv").write_text("Day;Low;High\r\nMon;1,5;4\r\nTue;-2;0,25\r\n", "utf-16")
    device = devices(model=table_model).start()
    device.wait_live("difference", 1)
    assert device.client.describe("difference")["signatures"][0]["inputs"][0]["columns"] == ["high", "low"]
    assert printed(device.run("predict", "difference", table, "--output", "-"), "y") == [2.5, 2.25]

    frame = pd.read_csv(table, sep=";", decimal=",", encoding="utf-16")

    async def ask():
        async with AsyncClient(device.socket) as client:
            return await client.predict("difference", frame)

    with device.client.lease("difference") as lease:
        for answer in (device.client.predict("difference", frame), lease.predict(frame), asyncio.run(ask())):
            assert answer.outputs["y"].tolist() == [[2.5], [2.25]]
    with pytest.raises(InvalidInput, match="needs a column named 'low'"):
        device.client.predict("difference", frame[["High"]])


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ('inputs.x.columns = ["a", "b", "c"]', "which 3 columns do not fill"),
        ('hooks.preprocess = "hooks:before"', "The hook hooks:before gave what the model cannot use"),
    ],
)
def test_check_names_the_mistake_and_no_engine(table_model, toml, words):
    (table_model / "model.toml").write_text(toml)
    (table_model / "hooks.py").write_text("def before(inputs): return {'x': inputs['x'][:, :1]}")
    said = " ".join(fieldmodel("check", table_model, expect=1).stderr.split())
    assert words in said
    assert "ONNX Runtime" not in said


def surprises():
    """What the example's model gives for each chunk of its sound."""
    background, found = 0.01, []
    for loudness in np.abs(soundfile.read(EXAMPLE / "knocks.wav")[0]).reshape(-1, 400).mean(1):
        found.append(loudness / (background + 0.001))
        background = 0.7 * background + 0.3 * loudness
    return found


def test_each_recording_goes_through_a_stream_of_its_own(devices, tmp_path):
    (sounds := tmp_path / "sounds").mkdir()
    for name in ("a.wav", "b.wav"):
        shutil.copy(EXAMPLE / "knocks.wav", sounds / name)
    device = devices(model=EXAMPLE / "model").start()
    local = fieldmodel("predict", EXAMPLE / "model", sounds, "--output", "-")
    device.wait_live("knocks", 1)
    for done in (local, device.run("predict", "knocks", sounds, "--output", "-")):
        assert printed(done, "surprise") == pytest.approx(2 * surprises(), rel=1e-4)

    command = [sys.executable, EXAMPLE / "client.py", device.socket, EXAMPLE / "knocks.wav"]
    heard = subprocess.run(command, capture_output=True, text=True, check=True, timeout=PATIENCE).stdout
    assert heard.splitlines() == ["knock at 0.50 s", "knock at 1.20 s"]
