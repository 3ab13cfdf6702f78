"""Goes round the whole loop on real digits: train, publish, see drift, learn the truth, retrain, and roll the fix out.

    python examples/loop/loop.py FOLDER

docs/guide-loop.md follows it step by step. The digits are the UCI Optical Recognition of Handwritten Digits set, by
E. Alpaydin and C. Kaynak (CC BY 4.0).
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import keras
import numpy as np

from agent.client import Client, FieldmodelError
from agent.training import PublishCallback, PublishRefused, publish

DIGITS = Path(__file__).resolve().parents[2] / "tests/data/digits.npz"
FIELDMODEL = [sys.executable, "-m", "agent"]
PATIENCE = 300
DEVICE = """
store = "store"
root = "keys/root.json"
reports = "reports"
prefer_prebuilt = true
capture = true
capture_share = 1
# Keep the day's allowance of captures for after the alarm.
capture_below = 0
# These only shorten the waits, and spare a machine that stands in for three.
poll = 1
heartbeat = 2
probation = 0
threads = 1
"""
generator = np.random.default_rng(0)


def load_digits():
    """Pictures and their classes: for training, for testing, and for the cameras to see."""
    with np.load(DIGITS) as file:
        order = generator.permutation(len(file["truth"]))
        pixels = file["images"][order, ..., None].astype(np.float32) / 16
        truth = file["truth"][order].astype(int)
    return zip(np.split(pixels, [900, 1200]), np.split(truth, [900, 1200]), strict=True)


def joined(*sets):
    return tuple(np.concatenate(arrays) for arrays in zip(*sets, strict=True))


def network():
    layers = [
        keras.Input((8, 8, 1), name="images"),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax", name="scores"),
    ]
    model = keras.Sequential(layers, name="digits")
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def described(test):
    """What a model folder would say in model.toml."""
    pixels, truth = test
    return {"samples": pixels, "truth": truth, "labels": range(10), "image": {"range": [0, 1]}}


def train_and_publish(train, test, **options):
    pixels, truth = train
    callback = PublishCallback(**described(test), reference=pixels, prebuild=True, **options)
    network().fit(pixels, truth, epochs=15, validation_split=0.1, callbacks=[callback], verbose=0)
    if callback.error or not callback.result.published:
        sys.exit("The model was not published.")


def try_to_publish(model, test):
    try:
        publish(model, **described(test))
    except PublishRefused as refusal:
        print(f"Refused: {refusal}")
    else:
        sys.exit("It should have been refused.")


class Camera:
    """A device, and the program on it that reads digits."""

    def __init__(self, name, seen, stack):
        self.name = name
        self.is_inverted = False
        self._pixels, self._truth = seen
        self._unconfirmed = {}
        own = ["--device-id", name, "--state", name, "--socket", f"{name}.sock"]
        log = stack.enter_context(Path(f"{name}.log").open("w"))  # noqa: SIM115
        daemon = stack.enter_context(
            subprocess.Popen([*FIELDMODEL, "run", "--config", "device.toml", *own], stderr=log)
        )
        stack.callback(daemon.terminate)
        self._client = stack.enter_context(Client(f"{name}.sock"))

    def read(self):
        """A line of 16 digits."""
        chosen = generator.integers(len(self._truth), size=16)
        pixels = 1 - self._pixels[chosen] if self.is_inverted else self._pixels[chosen]
        result = self._client.predict("digits", (pixels * 255).round().astype(np.uint8))
        self._unconfirmed[result.id] = self._truth[chosen].tolist()

    def send_feedback(self):
        """In real life this comes minutes or days later, from whoever finds out."""
        for prediction, truth in self._unconfirmed.items():
            self._client.feedback(prediction, truth)
        self._unconfirmed.clear()

    def model(self):
        with suppress(FieldmodelError):
            return self._client.status()["models"].get("digits", {})
        return {}


def fieldmodel(command, *, show=True):
    done = subprocess.run([*FIELDMODEL, *command.split()], capture_output=True, text=True)
    if show:
        print(f"$ fieldmodel {command}\n{done.stdout}{done.stderr}")
    return done


def until(what, condition, meanwhile=lambda: time.sleep(0.1)):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting until {what}. The devices' logs are in {Path.cwd()}.")
        meanwhile()


def reported(cameras):
    """What each camera's latest report says of the model."""
    files = [Path(f"reports/reports/{camera.name}/status.json") for camera in cameras]
    return [json.loads(file.read_bytes())["models"].get("digits", {}) if file.exists() else {} for file in files]


def traffic(cameras, requests=10, *, with_feedback=False):
    for camera in cameras:
        for _ in range(requests):
            camera.read()
        if with_feedback:
            camera.send_feedback()
    time.sleep(0.3)


def drift_of(models):
    return [model.get("drift", {}).get("state") for model in models]


def exported_rows():
    done = fieldmodel("captures export digits field.npz --reports reports --labelled --json", show=False)
    return json.loads(done.stdout)["written"][0]["rows"] if done.returncode == 0 else 0


def main(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    sys.stdout.reconfigure(line_buffering=True)
    # Your own settings could point the example at a real store.
    for name in [name for name in os.environ if name.startswith("FIELDMODEL_")]:
        del os.environ[name]
    os.environ.update(FIELDMODEL_STORE="store", FIELDMODEL_KEYS="keys")
    keras.utils.set_random_seed(0)
    train, test, field = load_digits()

    print("== 1. Train, and publish the best epoch")
    fieldmodel("store init", show=False).check_returncode()
    train_and_publish(train, test, note="First model", run_id="run-1")

    with ExitStack() as stack:
        Path("device.toml").write_text(DEVICE)
        cameras = [Camera(f"camera-{number}", field, stack) for number in (1, 2, 3)]

        print("\n== 2. An untrained model and a worse one are stopped")
        model = network()
        try_to_publish(model, test)
        model.fit(train[0][:40], train[1][:40], epochs=15, verbose=0)
        try_to_publish(model, test)

        print("\n== 3. Three devices serve it")
        until("all serve", lambda: all(each.get("version") == 1 for each in reported(cameras)))
        fieldmodel("accept --all --reports reports").check_returncode()
        until("all have seen enough", lambda: drift_of(reported(cameras)) == ["ok"] * 3, lambda: traffic(cameras))

        print("== 4. Two cameras start to send negatives")
        for camera in cameras[:2]:
            camera.is_inverted = True
        alarm = ["drifted", "drifted", "ok"]
        until("two raise the alarm", lambda: drift_of(reported(cameras)) == alarm, lambda: traffic(cameras))
        print(f"The exit status was {fieldmodel('fleet --reports reports --check').returncode}.")

        print("\n== 5. Feedback tells how bad it is, and labels the captures")
        until("enough is captured", lambda: exported_rows() >= 600, lambda: traffic(cameras, 30, with_feedback=True))
        fieldmodel("status --socket camera-1.sock")
        fieldmodel("captures export digits field.npz --reports reports --labelled").check_returncode()

        print("== 6. Retrain with what the field has seen")
        with np.load("field.npz") as file:
            # A picture that was captured twice must not be both trained and tested on.
            distinct = generator.permutation(np.unique(file["images"], axis=0, return_index=True)[1])
            captured = file["images"][distinct], file["truth"][distinct]
        held_out = tuple(array[:100] for array in captured)
        more = tuple(array[100:] for array in captured)
        pixels, truth = joined(train, more)
        order = generator.permutation(len(truth))
        options = {"note": "Also reads negatives", "run_id": "run-2", "if_better": True, "percent": 100, "shadow": True}
        train_and_publish((pixels[order], truth[order]), joined(test, held_out), **options)
        fieldmodel("store diff digits 1 2")

        print("== 7. It passes its shadow trial by accuracy, and becomes stable")

        def all_run_it():
            return all(camera.model().get("version") == 2 for camera in cameras)

        until("the trials pass", all_run_it, lambda: traffic(cameras, with_feedback=True))
        fieldmodel("status --socket camera-1.sock")
        traffic(cameras, 110, with_feedback=True)
        fieldmodel("rollout digits --auto --reports reports --dwell 0 --watch 1").check_returncode()
        fieldmodel("fleet --reports reports")
        fieldmodel("store list")


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("Name a new folder for the store, the keys and the devices.")
    main(Path(sys.argv[1]))
