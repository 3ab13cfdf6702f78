"""What an earlier release wrote still opens. The folders under tests/formats are never changed, only added to.

`python -m tests.formats.test_formats N` writes what folder N lacks with today's code. Its keys are for this test alone.
"""

import json
import math
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pytest

from agent.fleet.overview import summarise
from agent.fleet.snapshot import take_snapshot
from agent.ipc.frames import Decoder, Reply, Request
from agent.publisher import pruning, rollouts, roots
from agent.settings import run as settings
from agent.store.folder import FolderStore
from model_contracts import model_toml
from model_contracts.config import ModelConfig
from model_contracts.validation import keys_by_table
from tests.support.fleets import ODD, with_trial
from tests.support.processes import REPO, WINDOWS, Device, fieldmodel, without
from tests.support.releases import Shelf, Team, X, ask_line

FORMATS = REPO / "tests/formats"
PIXELS = np.arange(192, dtype=np.uint8).reshape(1, 8, 8, 3)
TILES = {
    "model.toml": """
name = "tiles"
inputs.images = { dtype = "float32", shape = [-1, 8, 8, 3], image = { range = [-1, 1] } }
outputs.logits.labels = "labels.txt"
hooks.postprocess = "hooks:doubled"
results = { classes.kind = "classes", twice = { dtype = "float32", shape = [-1, 24] } }
""",
    "model.py": """
import tensorflow as tf
def inference(images):
    return tf.reshape(images, [-1, 192]) @ tf.get_variable("weights", (192, 24))
""",
    "hooks.py": "def doubled(outputs, inputs, pictures): return {'twice': 2 * outputs['logits']}",
    "labels.txt": "\n".join("abcdefghijklmnopqrstuvwx"),
}
_SAVE_TILES = """
import sys, numpy, tensorflow as tf
for folder in sys.argv[1:]:
    weights = numpy.load(f"{folder}.npy")
    tf.raw_ops.SaveV2(prefix=f"{folder}/ckpt", tensor_names=["weights"], shape_and_slices=[""], tensors=[weights])
"""


def tile_weights(version):
    weights = (np.arange(192 * 24) * 7919 % 1009 / 1009).astype(np.float32).reshape(192, 24)
    weights[:, version] += 1
    return weights


def meaning_of_settings(path):
    given = {name: str(value) for name, value in settings.gather({}, path).items()}
    return {name: value.replace(str(path.parent), "HERE") for name, value in given.items()}


def in_full(value):
    """With every default written out, so that a change to one shows."""
    if isinstance(value, msgspec.Struct):
        return {name: in_full(getattr(value, name)) for name in value.__struct_fields__}
    return [in_full(item) for item in value] if isinstance(value, tuple) else value


def holds(now, then):
    if isinstance(then, dict) and isinstance(now, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list) and isinstance(now, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize(
    "written", sorted(state.parent for state in FORMATS.glob("*/state")), ids=lambda folder: folder.name
)
@pytest.mark.linux
def test_a_store_its_keys_and_a_devices_state_still_open(written, tmp_path, devices, shelf):
    team = Team(written / "team").copy_to(tmp_path / "team")
    assert "3 releases" in fieldmodel("store", "verify", team.store, "--root", team.root).stdout

    device = devices(team, root=team.keys / "history/1.root.json")
    shutil.copytree(written / "state", device.state)
    device.start()
    assert ask_line(device.client) == 2
    model = device.model("line")
    assert (model["state"], model["pinned"], [r["version"] for r in model["rejected"]]) == ("good", 2, [3])

    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(device.socket))
        connection.sendall((written / "files/request.bin").read_bytes())
        connection.shutdown(socket.SHUT_WR)
        answer = connection.makefile("rb").read()
    recorded = (written / "files/reply.bin").read_bytes()
    assert (answer[:4], answer[8:16], answer[-8:]) == (recorded[:4], recorded[8:16], recorded[-8:])
    assert holds(json.loads(answer[16:-8]), json.loads(recorded[16:-8]))
    assert [frame.header.version for frame in Decoder(Reply).feed(recorded)] == [2]

    # This one has to be built from the store.
    device.run("pin", "line", "1")
    assert ask_line(device.client) == 1
    roots.rotate(team.repository, ["publish"])
    assert team.publish(shelf.line(4)).manifest.version == 4
    device.wait(lambda: device.model("line")["offered"] == 4)


@pytest.mark.parametrize("written", sorted(FORMATS.glob("*/fleet")), ids=lambda folder: folder.parent.name)
def test_a_trial_a_report_and_a_capture_still_open(written, tmp_path, devices):
    shutil.copytree(written, copy := tmp_path / "fleet")
    (line,) = summarise(take_snapshot(FolderStore(copy / "field"), math.inf), {})["models"]
    assert (line["versions"][0]["requests"], line["shadow"][0]["outcomes"]) == (2, {"running": 1})

    team = Team(copy / "team")
    assert team.repository.read().entry("default", "line").candidate.since
    device = devices(team, state=copy / "state", reports=copy / "field", capture=True, device_id="kept").start()
    shadow = device.model("line")["shadow"]
    assert (shadow["outcome"], shadow["requests"], shadow["min_count"], shadow["agreement"]) == ("running", 2, 3, 0.5)
    (capture,) = device.wait(lambda: list(copy.glob("field/captures/kept/line/1/*.npz")))
    assert np.load(capture)["shadow/y"].tolist() == [[-1000, 1]]
    device.wait(lambda: device.client.predict("line", X).version == 2)


@pytest.mark.parametrize("written", sorted(FORMATS.glob("*/prebuilt")), ids=lambda folder: folder.parent.name)
def test_a_prebuilt_release_still_serves_without_tensorflow(written, tmp_path, devices):
    device = devices(Team(written), env=without(tmp_path / "slim", "tensorflow")).start()
    assert device.wait_live("line", 1)["engine"] == "litert"
    assert ask_line(device.client) == 1


@pytest.mark.parametrize("written", sorted(FORMATS.glob("*/tiles")), ids=lambda folder: folder.parent.name)
def test_hooks_a_delta_and_a_retirement_still_open(written, tmp_path, devices):
    shutil.copytree(written, copy := tmp_path / "tiles")
    team = Team(copy / "team")
    catalog = team.repository.read()
    assert (catalog.next_version("tiles"), catalog.entry("beta", "tiles").delete_after) == (4, 0)
    manifest = catalog.manifest("tiles", 2)
    (piece,) = manifest.prebuilt.exports[0].files[0].pieces
    # So that the update can only come by the delta.
    (whole,) = (e.stored for e in manifest.encodings if e.of == piece.blob.sha256 and not e.base)
    (team.store / "blobs" / whole.sha256).unlink()

    device = devices(team, state=copy / "state", env=without(tmp_path / "slim", "tensorflow")).start()
    for version, label in ((1, b"b"), (2, b"c")):
        device.wait_live("tiles", version)
        outputs = device.client.predict("tiles", 255 - PIXELS).outputs
        expected = 2 * ((255 - PIXELS).reshape(1, -1) / 127.5 - 1) @ tile_weights(version)
        np.testing.assert_allclose(outputs["twice"], expected, atol=1e-3)
        assert outputs["classes"][0, 0] == label
        device.client._call(Request("unpin", "tiles"), None)
    device.stop()
    device.start(channel="beta").wait(lambda: not device.status()["models"])


@pytest.mark.parametrize("written", sorted(FORMATS.glob("*/files")), ids=lambda folder: folder.parent.name)
def test_the_files_that_people_write_still_mean_the_same(written):
    meanings = json.loads((written / "meanings.json").read_text())
    # The kept settings have Linux's paths.
    if (of_settings := meanings.pop("fieldmodel.toml", None)) and not WINDOWS:
        assert meaning_of_settings(written / "fieldmodel.toml") == of_settings
    for folder, meaning in meanings.items():
        config = model_toml.parse_config((written / folder / "model.toml").read_bytes(), folder)
        assert holds(in_full(config), meaning["in full"]), folder
        assert msgspec.convert(meaning["in a manifest"], ModelConfig) == config


def test_every_key_is_in_a_kept_file():
    """A new key needs a new file in the folder of the release that brings it."""
    text = "".join(path.read_text() for path in FORMATS.glob("*/files/**/*.toml")).replace("-", "_")
    keys = {*settings.KINDS, *(key for _, keys in keys_by_table(model_toml.ModelToml) for key in keys)}
    assert keys - set(re.findall(r"(\w+)(?= =|[.\]])", text)) == set()


def write_meanings(folder):
    meanings = {path.name: meaning_of_settings(path) for path in folder.glob("fieldmodel.toml")}
    for path in sorted(folder.glob("*/model.toml")):
        config = model_toml.parse_config(path.read_bytes(), path.parent.name)
        meanings[path.parent.name] = {"in full": in_full(config), "in a manifest": msgspec.to_builtins(config)}
    (folder / "meanings.json").write_text(json.dumps(meanings, indent=1) + "\n")


def write_tiles(folder, scratch):
    shelf, team = Shelf(scratch / "shelf"), Team(folder / "team").init()
    models = [scratch / f"tiles-{version}" for version in (1, 2)]
    for version, model in enumerate(models, 1):
        model.mkdir()
        np.save(model, tile_weights(version))
        for name, text in TILES.items():
            (model / name).write_text(text)
    subprocess.run([sys.executable, "-c", _SAVE_TILES, *models], check=True, capture_output=True)
    first, second = (shelf.pack(model, prebuild=["litert"]) for model in models)
    team.publish(first)
    slim = without(scratch / "slim", "tensorflow")
    device = Device(scratch, slim, store=team.store, root=team.root, state=folder / "state", probation=0).start()
    try:
        device.wait_live("tiles", 1)
        device.run("pin", "tiles", "1")
    finally:
        device.stop()
    team.publish(second)
    team.publish(second, channel="beta")
    rollouts.retire(team.repository, "beta", "tiles", 0)
    pruning.prune(team.repository, 10, 0, {("tiles", 3)}, dry_run=False)
    for key in team.keys.rglob("*.key"):
        key.unlink()


def write_prebuilt(folder, scratch):
    shelf, team = Shelf(scratch / "shelf"), Team(folder).init()
    team.publish(shelf.pack(shelf.line_folder(), prebuild=["litert"]))
    for key in team.keys.rglob("*.key"):
        key.unlink()


def write_fleet(folder, scratch):
    shelf, team = Shelf(scratch / "shelf"), Team(folder / "team").init()
    team.publish(shelf.line(1))
    team.publish(with_trial(shelf.line(1, twist=ODD), share=1, min_count=3, min_agreement=0.5), percent=0)
    rollouts.set_share(team.repository, "default", "line", 100)
    settings = {"state": folder / "state", "reports": folder / "field", "capture": True, "device_id": "kept"}
    device = Device(scratch, store=team.store, root=team.root, probation=0, heartbeat=0.5, **settings).start()
    try:
        device.wait(lambda: "in shadow" in (device.model("line")["update"] or {}).get("step", ""))
        # In the way of uploads, so that the capture stays on the device.
        (blocker := folder / "field/captures").touch()
        for x in (1000, 1):
            device.client.predict("line", np.float32([[x, 1]]))
        device.wait(lambda: device.status()["reports"]["captured"] and device.model("line")["shadow"]["requests"] == 2)
        device.wait_polls(5)
    finally:
        device.stop()
    blocker.unlink()
    for unneeded in ("publish.key", "offline/root.key", "offline/root-spare.key"):
        (team.keys / unneeded).unlink()


def write(folder, scratch):
    shelf, team = Shelf(scratch / "shelf"), Team(folder / "team").init()
    shutil.copy(team.root, scratch)
    roots.rotate(team.repository, ["rollout"])
    team.publish(shelf.line(1))
    team.publish(shelf.line(2))
    team.publish(shelf.line(3, on_import="raise ValueError"), percent=100)
    device = Device(scratch, store=team.store, root=scratch / "root.json", state=folder / "state", probation=0).start()
    try:
        device.wait_live("line", 2)
        device.run("pin", "line", "2")
    finally:
        device.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        if not (FORMATS / sys.argv[1]).exists():
            write(FORMATS / sys.argv[1], Path(work))
        for name, write_part in (("fleet", write_fleet), ("prebuilt", write_prebuilt), ("tiles", write_tiles)):
            if not (part := FORMATS / sys.argv[1] / name).exists():
                write_part(part, Path(work))
        if not (FORMATS / sys.argv[1] / "files/meanings.json").exists():
            write_meanings(FORMATS / sys.argv[1] / "files")
