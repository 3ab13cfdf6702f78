"""Small updates, over links that drop, are capped or may be used only at night."""

import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import datetime

import numpy as np
import pytest

from model_contracts.release import File
from tests.support.processes import without
from tests.support.releases import MODELS, ask_line

BALLAST = 3_000_000
RETRAIN = """
import sys, numpy as np, tensorflow as tf
reader = tf.train.load_checkpoint(sys.argv[1])
values = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
for name in ("head/kernel", "head/bias"):
    values[name] += np.random.default_rng(0).normal(0, 0.02, values[name].shape).astype("f")
whole = [""] * len(values)
tf.raw_ops.SaveV2(prefix=sys.argv[1], tensor_names=[*values], shape_and_slices=whole, tensors=[*values.values()])
"""


def ballasted(package):
    blob = package.add(np.random.default_rng(0).bytes(BALLAST))
    return package.changed(files=(*package.contents.files, File("ballast.bin", blob)))


class FlakyLink:
    """Relays to a port, and cuts each connection after so many bytes."""

    def __init__(self, port, cut_after):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.carried = self.cuts = 0
        self.down_at = float("inf")
        threading.Thread(target=self._accept, args=(port, cut_after), daemon=True).start()

    def _accept(self, port, cut_after):
        # At the end of a test, the server stops before the device does.
        with suppress(ConnectionRefusedError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                threading.Thread(target=self._forward, args=(near, far), daemon=True).start()
                threading.Thread(target=self._back, args=(far, near, cut_after), daemon=True).start()

    def _forward(self, near, far):
        with suppress(OSError):
            while data := near.recv(65536):
                far.sendall(data)

    def _back(self, far, near, left):
        with suppress(OSError):
            while left and self.carried < self.down_at and (data := far.recv(min(left, 65536))):
                near.sendall(data)
                self.carried, left = self.carried + len(data), left - len(data)
            self.cuts += not left
            near.shutdown(socket.SHUT_RDWR)
        far.close()


def test_a_download_finishes_through_drops_and_a_kill(field, shelf, nginx):
    link = FlakyLink(nginx.port, cut_after=150_000)
    link.down_at = BALLAST / 2
    team, device = field(store=link.url, poll=2)
    size = team.publish(ballasted(shelf.line(2))).update_size
    device.start().wait_problem("line", "Cannot read")
    assert ask_line(device.client) == 1
    device.kill()
    link.down_at = float("inf")
    device.start().wait_live("line", 2)
    assert link.cuts >= 15
    print(f"{link.cuts} drops; {link.carried / size - 1:.1%} more than the release, headers and polls included")
    assert link.carried < size * 1.1


@pytest.mark.parametrize("slim", [False, True], ids=["full", "slim"])
def test_the_three_byte_budgets(team, shelf, nginx, devices, tmp_path, slim):
    with shelf.once("retrained") as (folder, fresh):
        if fresh:
            shutil.copytree(MODELS / "digits_tuned", folder, dirs_exist_ok=True)
            retrain = [sys.executable, "-c", RETRAIN, folder / "digits_1e-3_adam.model"]
            subprocess.run(retrain, check=True, capture_output=True)
            samples = np.load(MODELS / "digits_tuned/samples.npz")
            np.savez(folder / "samples.npz", images=samples["images"], truth=samples["truth"])
    models = (MODELS / "digits", MODELS / "digits_tuned", folder)
    digits, tuned, retrained = (shelf.pack(model, prebuild=["litert"]) for model in models)

    env = without(tmp_path / "slim", "tensorflow") if slim else None
    device = devices(store=nginx.url, root=team.root, poll=3600, env=env).start()
    device.wait(lambda: device.status()["store"]["last_good_poll"])
    for version, (package, budget) in enumerate([(digits, 1_600_000), (tuned, 1_000_000), (retrained, 30_000)], 1):
        team.publish(package)
        device.run("update", "--wait")
        assert device.model("digits")["version"] == version
        sent = nginx.take_bytes_sent()
        print(f"version {version}: {sent} bytes")
        assert sent <= budget


def test_the_rate_cap_holds(field, shelf, nginx):
    team, device = field(store=nginx.url, rate_limit="500k")
    device.start().wait_polls(1)
    started = time.monotonic()
    team.publish(ballasted(shelf.line(2)))
    device.wait(lambda: device.status()["store"]["bytes_downloaded"] > BALLAST)
    assert time.monotonic() - started >= (BALLAST - 65536) / 500_000


@pytest.mark.parametrize("opened_by", ["the clock", "an operator"])
def test_an_update_waits_for_its_window(field, shelf, nginx, clock, opened_by):
    team, device = field(store=nginx.url, window="* 2-4 * * *", env=clock.environment)
    clock.set(datetime.now().replace(hour=12))
    team.publish(ballasted(shelf.line(2)))
    device.start().wait(lambda: "waiting for the window" in str(device.model("line")["update"]))
    device.wait_polls(3)
    assert device.model("line")["update"]["step"].endswith("02:00")
    assert device.status()["store"]["bytes_downloaded"] < BALLAST / 10
    if opened_by == "the clock":
        clock.set(datetime.now().replace(hour=3))
    else:
        device.run("update")
    device.wait_live("line", 2)


def test_serving_and_polling_survive_clock_jumps(field, shelf, clock):
    team, device = field(env=clock.environment)
    clock.set(datetime(1970, 1, 2))
    device.start()
    assert ask_line(device.client) == 1
    device.wait(lambda: "clock reads 1970" in str(device.status()["warnings"]))

    clock.set(datetime(2100, 1, 1))
    device.wait_poll_error("Correct the clock")
    assert ask_line(device.client) == 1

    clock.set(datetime(2001, 1, 1))
    team.publish(shelf.line(2))
    assert device.wait_live("line", 2)["state"] == "probation"

    clock.set(datetime.now())
    device.wait_polls(3)
    assert (device.status()["store"]["error"], device.status()["warnings"]) == (None, [])
    assert device.model("line")["state"] == "probation"
