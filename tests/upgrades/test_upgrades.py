"""Builds and exports of format 1 after an upgrade. tests/system/test_upgrades.py has the cases that build more."""

import json

import numpy as np
import pytest

from agent.install import old_exports, prebuilt
from agent.store import blobs
from model_contracts.build import FORMAT, read_build
from model_contracts.engines import EngineOptions
from model_contracts.release import decode_manifest
from tests.support.processes import Traffic, fieldmodel
from tests.support.releases import Team
from tests.support.upgrades import LARGE, formats, upgraded, wait_built_again
from tests.upgrades.write import WRITTEN, X


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("sound", None),
        ("tiny", None),
        ("softplus", "overflows above 89"),
        ("expm1", "loses small values"),
        ("power", "operator 78, which is not known"),
        ("wrong-sign", "differ from the samples"),
        ("window", "smaller than the window"),
        ("coupled", "over the rows"),
        ("classes", "seems to hold class numbers"),
        ("asserts", "assertions in model.py"),
        ("checks", "assertions in saved_model.pb"),
        ("old-keras", "from an old Keras"),
    ],
)
def test_an_old_export_is_judged_by_its_operators_and_its_releases_files(name, words, tmp_path):
    (folder,) = WRITTEN.glob(f"slim/builds/{name}-*")
    catalog = Team(WRITTEN / "team").repository.read()
    manifest = catalog.manifest(name, 1)
    (partial := tmp_path / "partial").mkdir()
    needed = [file.blob for file in old_exports.defining_files(manifest.contents)]
    blobs.obtain(catalog.downloader, manifest, needed, tmp_path, partial)

    doubts = old_exports.doubts_in_export(folder, read_build(folder))
    doubts += old_exports.doubts_in_files(manifest.contents, tmp_path)
    assert [words in doubt for doubt in doubts] == ([True] if words else [])


def test_the_listed_operators_have_the_numbers_of_litert():
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    assert [each.name for each in old_exports.Plain if getattr(BuiltinOperator, each.name) != each] == []


def test_an_old_build_is_read_with_its_labels_parsed_and_its_rows_in_doubt():
    (folder,) = WRITTEN.glob("slim/builds/sound-*")
    build = read_build(folder)
    assert build.labels == {"y": ["cat", "dog", "bird"]}
    assert [(each.rows_independent, each.probed_only) for each in build.findings.values()] == [(True, True)]


def test_a_device_that_prefers_exports_builds_rather_than_take_an_old_one():
    manifest = decode_manifest(next(WRITTEN.glob("slim/releases/*")).read_bytes())
    assert (manifest.prebuilt.format, prebuilt.exports_to_take(manifest, EngineOptions(), preferred=True)) == (1, [])


def test_a_slim_device_keeps_serving_and_says_what_to_publish_again(devices, tmp_path):
    follow = "sound,softplus,asserts"
    team, device = upgraded(devices, tmp_path, "slim", slim=True, follow=follow, reports=tmp_path / "field")
    team.store.rename(away := tmp_path / "away")
    device.start()
    assert device.wait(lambda: device.model("softplus")["doubt"]).startswith("Publish it again.")
    for name in ("sound", "asserts"):
        device.wait(lambda name=name: "wait for the store" in (device.model(name)["build_note"] or ""))
        assert device.model(name)["doubt"] is None

    away.rename(team.store)
    assert "assertions in model.py" in device.wait(lambda: device.model("asserts")["doubt"])
    device.wait(lambda: "nothing was found" in device.model("sound")["build_note"])
    np.testing.assert_allclose(device.client.predict("softplus", X).outputs["y"], np.log1p(np.exp(X)), 1e-5)

    def in_fleet():
        overview = json.loads(fieldmodel("fleet", "--reports", tmp_path / "field", "--json").stdout)
        return {model["name"] for model in overview["models"] if model["doubts"]}

    device.wait(lambda: "assertions" in "".join(path.read_text() for path in tmp_path.glob("field/*/*/status.json")))
    device.wait(lambda: in_fleet() == {"asserts", "softplus"})
    assert "| Publish it again." in fieldmodel("fleet", "--reports", tmp_path / "field").stdout
    for text in (device.run("status").stdout, device.run("doctor", "daemon").stdout, device.log):
        assert "softplus version 1: Publish it again." in " ".join(text.split())
        assert "sound version 1: Publish" not in " ".join(text.split())


def test_a_full_device_builds_again_with_no_store_while_the_old_build_answers(devices, tmp_path):
    team, device = upgraded(devices, tmp_path, "full", follow="softplus")
    team.store.rename(tmp_path / "away")
    device.start()

    def ask():
        np.testing.assert_allclose(device.client.predict("softplus", X).outputs["y"], np.log1p(np.exp(X)), 1e-5)

    with Traffic(ask, pause=0.05):
        assert not np.allclose(device.client.predict("softplus", LARGE).outputs["y"], LARGE)
        model = wait_built_again(device, "softplus")
    assert (model["version"], model["state"], model["engine"], model["doubt"]) == (1, "good", "litert", None)
    device.wait_live("softplus", 1)
    device.wait(lambda: len(list(device.state.glob("builds/softplus-*"))) == 1)
    assert formats(device, "softplus") == [FORMAT]
    np.testing.assert_allclose(device.client.predict("softplus", LARGE).outputs["y"], LARGE)
