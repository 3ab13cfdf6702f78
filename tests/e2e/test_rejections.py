"""Bad releases are rejected, with their reasons, while answers go on."""

import json
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from agent.client import Unavailable
from tests.support.processes import CRASH, CRASH_NAME, Traffic, with_hook
from tests.support.releases import LINE_SOURCE, X, ask_line


def test_bad_releases_are_rejected_remembered_and_passed(field, shelf):
    team, device = field(build_stall=2)
    line = shelf.line(1)
    renamed = replace(line.contents.config, outputs=(replace(line.contents.config.outputs[0], name="z"),))
    bad = [
        (shelf.line(2, twist="y += tf.get_variable('offset', ())"), ["offset"]),
        (shelf.line(3, on_import="raise RuntimeError('no GPU here')"), ["no GPU here", "model.py", "3"]),
        (shelf.line(4, on_import="import time\nwhile True: time.sleep(0.1)"), ["hung while importing"]),
        (shelf.line(5, on_import=CRASH), ["crashed", CRASH_NAME]),
        # With no signature in its manifest, only the device can see what this one drops.
        (line.changed(config=renamed, signatures=()), ["output 'y' is gone", "--breaking"]),
    ]
    device.start()
    with Traffic(lambda: ask_line(device.client), threads=1, pause=0.02) as traffic:
        for version, (package, words) in enumerate(bad, 2):
            team.publish(package)
            reason = device.wait_rejected("line", version)
            assert all(word in reason for word in words), reason
        device.stop()
        device.start().wait_live("line", 1)
        device.wait_polls(3)
        assert [r["version"] for r in device.model("line")["rejected"]] == [2, 3, 4, 5, 6]
        assert device.model("line")["update"] is None
        assert device.log.count("Taking line") == len(bad)
        assert set(traffic.versions) == {1}
        printed = json.loads(device.run("status", "--json").stdout)["models"]["line"]
        assert printed["rejected"] == device.model("line")["rejected"]

        team.publish(shelf.line(7, on_import="while True: pass"))
        device.wait(lambda: "importing" in (device.model("line")["update"] or {"step": ""})["step"])
        # A stuck release does not hold up the next.
        team.publish(shelf.line(8))
        traffic.wait_answer_from(8)
    device.wait(lambda: len(list((device.state / "builds").iterdir())) == 2)


def test_an_agent_that_lacks_a_feature_says_so_and_keeps_serving(field, shelf):
    team, device = field()
    team.publish(shelf.line(2).changed(requires=("build", "telepathy")))
    device.start().wait_problem("line", "needs telepathy")
    assert ask_line(device.client) == 1
    assert device.model("line")["rejected"] == []


@pytest.mark.parametrize("broken", ["agent.worker.proof", "ai_edge_litert"])
def test_a_broken_installation_is_not_held_against_a_release(field, tmp_path, broken):
    (tmp_path / "hook").mkdir()
    (hook := tmp_path / "hook/sitecustomize.py").write_text(f"import sys; sys.modules[{broken!r}] = None")
    _, device = field(env=with_hook(hook.parent))
    device.start()
    if broken == "ai_edge_litert":
        assert "LiteRT does not work on this machine" in device.wait_live("line", 1)["engine_reason"]
    else:
        device.wait_problem("line", broken)
        hook.unlink()
        device.wait_live("line", 1)
    assert ask_line(device.client) == 1


def test_a_local_folder_is_served_and_reloaded(devices, shelf, team, tmp_path):
    folder = shutil.copytree(shelf.line_folder(), tmp_path / "v[1] of a model")
    device = devices(model=folder).start()
    with pytest.raises(Unavailable, match="yet"):
        ask_line(device.client)
    device.wait_live("line", 1)

    (folder / "model.toml").rename(folder / ".away")
    (folder / "model.toml").write_text("[grahp]")
    device.wait_poll_error("'graph'")
    assert ask_line(device.client) == 1

    # LiteRT has no such operation, so this also shows TensorFlow taking over.
    twist = "y = tf.strings.to_number(tf.as_string(2 * y))"
    (folder / "model.py").write_text(LINE_SOURCE.format(on_import="", twist=twist))
    (folder / ".away").replace(folder / "model.toml")
    model = device.wait_live("line", 2)
    assert model["engine"] == "tensorflow" and "LiteRT" in model["engine_reason"]
    np.testing.assert_allclose(device.client.predict("line", X).outputs["y"], 2 * X)

    # Nobody signed it, so a daemon that follows a store does not serve it.
    device.stop()
    assert device.start(model=None, store=team.store, root=team.root).status()["models"] == {}


def test_a_callers_input_is_in_no_reason_log_or_report(field, shelf, tmp_path):
    team, device = field(reports=tmp_path / "reports", engine="tensorflow", device_id="gate")
    # TensorFlow's error names the index, which only a large input puts out of range.
    lookup = "y += tf.gather([0.0], tf.cast(tf.where(tf.abs(x - 9e5) < 9e4, x, tf.zeros_like(x)), tf.int32))"
    team.publish(shelf.line(2, twist=lookup))
    device.start().wait_live("line", 2)
    assert ask_line(device.client, np.float32([[876543, 1]])) == 1
    assert "It raised InvalidArgumentError" in device.wait_rejected("line", 2)
    report = tmp_path / "reports/reports/gate/status.json"
    device.wait(lambda: report.exists() and "On probation" in report.read_text())
    assert "876543" not in f"{device.log}{device.status()}{report.read_text()}"
