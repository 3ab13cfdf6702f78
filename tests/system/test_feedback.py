"""Truth on a real device: from feedback to captures, an export, a replay, a shadow trial and a withdrawal."""

import json

import numpy as np

from tests.support.processes import fieldmodel, without
from tests.support.ready_files import WEIGHTS, classifier

LABELS = [f"class/{number}" for number in range(10)]
PICTURES = np.random.default_rng(0).integers(0, 256, (200, 16, 16, 3), np.uint8)
GOOD = WEIGHTS - WEIGHTS.mean(1, keepdims=True)
TRUTH = (PICTURES.reshape(200, -1) / 255 @ GOOD.T).argmax(1)
# It is as sure as the good one, and swaps six of the classes.
BROKEN = GOOD[[1, 0, 3, 2, 5, 4, 6, 7, 8, 9]]
TOML = """name = "pets"
[inputs.pixels]
image = true
[outputs.scores]
labels = "labels.txt"
[shadow]
share = 1
min_count = 10
"""


def test_the_evidence_comes_back(team, devices, tmp_path):
    slim = without(tmp_path / "slim", "tensorflow")
    field = tmp_path / "field"
    places = "--store", team.store, "--keys", team.keys

    def folder_of(weights, name):
        classifier(weights=50 * weights).write(tmp_path / name / "net.tflite")
        (tmp_path / name / "labels.txt").write_text("\n".join(LABELS))
        (tmp_path / name / "model.toml").write_text(TOML)
        return tmp_path / name

    def ask(first, last):
        return [device.client.predict("pets", PICTURES[at : at + 1]) for at in range(first, last)]

    def tell(results, first):
        return [device.client.feedback(each.id, LABELS[TRUTH[at]]) for at, each in enumerate(results, first)]

    def exported():
        done = fieldmodel("captures", "export", "pets", tmp_path / "s.npz", "--reports", field, "--json")
        return json.loads(done.stdout)["written"][0]

    fieldmodel("publish", folder_of(BROKEN, "broken"), *places, "--no-shadow", env=slim)
    device = devices(
        team, env=slim, probation=0, threads=1, reports=field, capture=True, capture_share=1, capture_below=0
    )
    device.start().wait_live("pets", 1)

    # Sure answers are captured when their truth comes, and one in twenty before it, which then follows a restart.
    results = ask(0, 40)
    right = sum(receipt["correct"] for receipt in tell(results[:15], 0))
    device.wait(lambda: len(list(field.rglob("*.npz"))) == 17 and not list(device.state.glob("captures/*@*")))
    device.kill()
    device.start()
    right += sum(receipt["correct"] for receipt in tell(results[15:], 15))
    assert right == (TRUTH[:40] > 5).sum()
    assert f"accuracy {right / 40:.1%} on 40 rows" in device.run("status").stdout
    device.wait(lambda: exported()["with_truth"] == 17)
    samples = np.load(tmp_path / "s.npz")
    places_in_field = [np.abs(PICTURES / 255 - row).sum((1, 2, 3)).argmin() for row in samples["pixels"]]
    assert sorted(places_in_field) == [*range(15), 19, 39]
    assert samples["truth"].tolist() == TRUTH[places_in_field].tolist()
    assert "class/" in device.run("predict", "pets", min(field.rglob("*.npz"))).stdout

    mended = folder_of(GOOD, "mended")
    (mended / "model.toml").write_text(f'{TOML}[acceptance]\nsamples = "s.npz"\nmin_accuracy = 0.99\n')
    (mended / "s.npz").write_bytes((tmp_path / "s.npz").read_bytes())
    replays = [
        json.loads(fieldmodel("check", mended, "--threads", 1, "--against", each, "--json", env=slim).stdout)["against"]
        for each in (field, tmp_path / "s.npz")
    ]
    old = round((samples["truth"] > 5).mean(), 4)
    assert replays[0] == replays[1]
    assert (replays[0]["truth"]["new"], round(replays[0]["truth"]["old"], 4), replays[0]["agreement"]) == (1, old, old)

    # The mend disagrees, and waits for truth that comes only after another restart.
    fieldmodel("publish", mended, *places, env=slim)
    device.wait(lambda: "in shadow" in (device.model("pets")["update"] or {}).get("step", ""))
    results = ask(40, 80)
    device.wait(lambda: (shadow := device.model("pets")["shadow"])["waiting"] and shadow["requests"] >= 39)
    device.stop()
    device.start()
    tell(results, 40)
    assert "By feedback, it was right on 100.0%" in device.wait_live("pets", 2)["shadow"]["note"]
    with device.client.lease("pets") as lease:
        leased = lease.predict(PICTURES[80:81])
    tell([leased, *ask(81, 140)], 80)

    # With no trial, a worse candidate goes live, and feedback withdraws it.
    fieldmodel(
        "publish", folder_of(BROKEN[::-1], "worse"), *places, "--no-shadow", "--percent", 100, "--allow-worse", env=slim
    )
    device.wait_live("pets", 3)
    tell(ask(140, 200), 140)
    fieldmodel("accept", "--all", *places, "--reports", field)
    device.wait(
        lambda: "on 60 rows, from 1 device" in fieldmodel("fleet", "--reports", field).stdout.split("version 2:")[0]
    )
    done = fieldmodel("rollout", "pets", "--auto", *places, "--reports", field, expect=1)
    assert "points less accurate than version 2" in done.stdout + done.stderr
    device.wait_live("pets", 2)
