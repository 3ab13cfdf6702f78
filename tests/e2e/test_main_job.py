"""Publish a checkpoint, and a running device switches to it."""

import json
import random
import re
import shutil

import imageio.v3 as iio
import numpy as np
import psutil
import pytest

from agent.client import Client
from tests.support.processes import NO_SUCH_FILE, Device, Traffic, fieldmodel, wait_for
from tests.support.releases import MODELS, Team
from tests.support.web import WebServer

SAMPLES = {1: dict(np.load(MODELS / "digits/samples.npz")), 2: dict(np.load(MODELS / "digits_tuned/samples.npz"))}
IMAGES = SAMPLES[1]["images"]


def ask_digits(client):
    start = random.randrange(len(IMAGES) - 3)
    rows = slice(start, start + random.randint(1, 3))
    answer = client.predict("digits", IMAGES[rows])
    np.testing.assert_allclose(answer.outputs["scores"], SAMPLES[answer.version]["scores"][rows], atol=1e-4)
    return answer.version


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Version 1 of digits, published by the command and served from a web server."""
    folder = tmp_path_factory.mktemp("site")
    team = Team(folder)
    fieldmodel("store", "init", team.store, "--keys", team.keys)
    fieldmodel("publish", MODELS / "digits", "--store", team.store, "--keys", team.keys)
    web = WebServer(team.store)
    device = Device(folder / "device", store=web.url, root=team.root).start()
    try:
        device.wait_live("digits", 1)
        yield team, web, device
    finally:
        device.kill()
        web.close()


def test_digits_is_served_on_litert_with_the_right_answers(site):
    _, web, device = site
    assert device.model("digits")["engine"] == "litert"
    assert web.sent <= 1_600_000
    for rows in (200, 1, 7, 0, 33):
        answer = device.client.predict("digits", IMAGES[:rows])
        assert answer.outputs["scores"].shape == (rows, 10)
        np.testing.assert_allclose(answer.outputs["scores"], SAMPLES[answer.version]["scores"][:rows], atol=1e-4)


def test_only_what_the_model_needs_is_published(site):
    contents = site[0].repository.read().manifest("digits", 1).contents
    assert {file.path for file in contents.files} == {"CONSTANTS.py", "blocks.py", "digits_model.py", "labels.txt"}
    assert len(contents.weights) == 8
    assert not [weight for weight in contents.weights if "Adam" in weight.name]


def test_predict_reads_pictures_and_arrays(site, tmp_path):
    device = site[2]
    best = int(SAMPLES[1]["scores"].max(1).argmax())
    label = (MODELS / "digits/labels.txt").read_text().split()[SAMPLES[1]["truth"][best]]
    pixels = (IMAGES[best] * 255).round().astype(np.uint8)
    iio.imwrite(tmp_path / "a.png", pixels)
    iio.imwrite(tmp_path / "large gray.jpg", pixels[..., 0].repeat(3, 0).repeat(3, 1))
    np.save(tmp_path / "one.npy", IMAGES[best].astype(np.float64))
    files = [tmp_path / name for name in ("a.png", "large gray.jpg", "one.npy")]

    for line, file in zip(device.run("predict", "digits", *files).stdout.splitlines(), files, strict=True):
        assert line.startswith(f"{file}: {label} ")
    report = json.loads(device.run("predict", "digits", *files, "--json").stdout)
    assert [result["top"]["scores"][0][0]["label"] for result in report["results"]] == [label] * 3
    device.run("predict", "digits", *files, "--output", tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy")[2], SAMPLES[report["version"]]["scores"][best], atol=1e-4)

    (tmp_path / "cut.png").write_bytes(files[0].read_bytes()[:60])
    done = device.run("predict", "digits", tmp_path / "cut.png", tmp_path / "absent.png", files[0], expect=1)
    assert "cut.png: It is damaged" in done.stderr
    assert re.search(f"absent.png: .*{NO_SUCH_FILE}", done.stderr)
    assert label in done.stdout


def test_a_renamed_output_is_refused_without_breaking(site, tmp_path):
    team = Team(tmp_path / "team")
    shutil.copytree(site[0].store, team.store)
    shutil.copytree(site[0].keys, team.keys)
    folder = shutil.copytree(MODELS / "digits", tmp_path / "renamed")
    toml = (folder / "model.toml").read_text().replace("outputs.scores", "outputs.odds")
    (folder / "model.toml").write_text(toml.partition("[acceptance]")[0])
    publish = ("publish", folder, "--store", team.store, "--keys", team.keys, "--no-check")
    before = team.repository.read().versions("digits")

    refusal = fieldmodel(*publish, expect=1).stderr
    assert "output 'scores' is gone" in refusal and "--breaking" in refusal
    assert team.repository.read().versions("digits") == before
    assert json.loads(fieldmodel(*publish, "--breaking", "--json").stdout)["version"] == len(before) + 1


def test_a_tuned_release_takes_over_under_traffic(site, shelf):
    team, web, device = site
    tuned, (old_worker,) = shelf.pack(MODELS / "digits_tuned"), device.children("_worker")
    with Client(device.socket) as client, Traffic(lambda: ask_digits(client), threads=4, pause=0.01) as traffic:
        traffic.wait_answer_from(1)
        web.sent = 0
        team.publish(tuned)
        device.wait(lambda: web.sent > 900_000 and "building" in device.model("digits")["update"]["step"])
        assert web.sent <= 1_000_000
        traffic.wait_answer_from(2)
    assert set(traffic.versions) == {1, 2}
    wait_for(lambda: not old_worker.is_running())
    assert device.model("digits")["state"] == "probation"


def test_a_dead_worker_is_replaced_and_no_request_is_lost(site):
    device = site[2]
    with Traffic(lambda: ask_digits(device.client)) as traffic:
        before = device.model("digits")
        traffic.wait_answer_from(before["version"])
        psutil.Process(before["worker_pid"]).kill()
        device.wait(lambda: device.model("digits")["worker_pid"] not in (None, before["worker_pid"]))
        traffic.wait_answer_from(before["version"])
    assert device.model("digits")["worker_restarts"] == 1


def test_restarted_with_the_store_gone_it_serves_without_tensorflow(site):
    _, web, device = site
    version, children = device.model("digits")["version"], device.children()
    web.close()
    device.kill()
    assert not [child for child in psutil.wait_procs(children, 10)[1] if child.status() != psutil.STATUS_ZOMBIE]
    device.start()
    assert ask_digits(device.client) == version
    device.wait_poll_error("Connection refused")
    processes = [psutil.Process(device.process.pid), *device.children()]
    libraries = [[part.path for part in process.memory_maps()] for process in processes]
    assert [any("ai_edge_litert" in path for path in paths) for paths in libraries] == [False, True]
    assert not [path for paths in libraries for path in paths if "/tensorflow/" in path]
    assert f"digits: version {version} on litert" in device.run("status").stdout
