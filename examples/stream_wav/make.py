"""Writes this example's model and its sound. Both are committed, so run it only to change them. It needs `onnx`."""

import wave
from pathlib import Path

import numpy as np
import onnx

HERE = Path(__file__).parent
RATE = 8000

# How much louder each chunk is than the background. The background is the state: a running mean of the loudness.
MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
knocks (float[1, 400] sound, float[1, 1] background) => (float[1, 1] surprise, float[1, 1] next_background)
<float kept = {0.7}, float taken = {0.3}, float floor = {0.001}>
{
    size = Abs(sound)
    loudness = ReduceMean<axes = [1]>(size)
    level = Add(background, floor)
    surprise = Div(loudness, level)
    old = Mul(background, kept)
    new = Mul(loudness, taken)
    next_background = Add(old, new)
}
"""


def sound() -> np.ndarray:
    """A hum, with knocks at 0.5 s and 1.2 s."""
    time = np.arange(int(1.5 * RATE)) / RATE
    samples = 0.02 * np.sin(2 * np.pi * 100 * time)
    for start in (0.5, 1.2):
        since = np.maximum(time - start, 0)
        samples += 0.8 * np.sin(2 * np.pi * 300 * since) * np.exp(-60 * since)
    return samples


onnx.save(onnx.parser.parse_model(MODEL), HERE / "model/knocks.onnx")
with wave.open(str(HERE / "knocks.wav"), "wb") as file:
    file.setparams((1, 2, RATE, 0, "NONE", ""))
    file.writeframes((sound() * 32767).astype("<i2").tobytes())
