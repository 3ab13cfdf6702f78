"""The models of the benchmarks, made on first use. `python -m benchmarks.models NAME` prints a model folder's path."""

import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.cache import CACHE, REPO, cached, fingerprint


@dataclass(frozen=True)
class Model:
    title: str
    # What callers ask for.
    served_as: str
    input: str
    output: str
    # Of one row of input.
    shape: tuple[int, ...]
    dtype: str = "float32"
    # A model folder in tests/models. Without one, the folder is made.
    given: str | None = None


MODELS = {
    "digits": Model("digits", "digits", "images", "scores", (32, 32, 3), given="digits"),
    "digits_tuned": Model("digits, tuned", "digits", "images", "scores", (32, 32, 3), given="digits_tuned"),
    "tiles": Model("tiles U-Net", "tiles", "tiles", "mask", (32, 32, 3), given="tiles_keras"),
    "mobilenet": Model("MobileNetV2", "mobilenet", "images", "scores", (224, 224, 3)),
    "resnet50": Model("ResNet-50", "resnet50", "images", "scores", (224, 224, 3)),
    "frame": Model("1080p frame", "frame", "frame", "pixels", (1080, 1920, 3), "uint8"),
}


def model_folder(name: str) -> Path:
    """Ready to publish or serve. Do not write to it."""
    return reference(name) / "folder"


def reference(name: str) -> Path:
    """The model in every form that a benchmark needs, made with none of fieldmodel's code.

    folder/        the model folder
    frozen.pb      the graph for TensorFlow, from `input:0` to `output:0`
    model.tflite   what the stock converter makes of that
    cases.npz      `inputs`, and TensorFlow's `answers`
    """
    model = MODELS[name]
    sources = [Path(__file__).with_name("networks.py"), *([REPO / "tests/models" / model.given] if model.given else [])]

    def make(folder: Path) -> None:
        print(f"Making {model.title}", file=sys.stderr)
        command = [sys.executable, "-m", "benchmarks.networks", name, str(folder)]
        done = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"Making {model.title} failed:\n{done.stderr[-3000:]}")

    return cached(CACHE / "models" / name, fingerprint(sources, repr(model), version("tensorflow")), make)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        print(model_folder(each))
