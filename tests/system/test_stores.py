"""The whole cycle on real servers."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import certifi
import numpy as np
import pytest

from agent.settings.access import Access
from agent.store import blobs, relay
from agent.store.locations import open_reader, open_writer
from agent.store.transfer import Downloader
from model_contracts.release import File
from tests.support.processes import Traffic, fieldmodel
from tests.support.releases import Team, ask_line
from tests.system import servers


@contextmanager
def s3(folder):
    with servers.seaweedfs(folder) as variables:
        yield "s3://models/fleet", "s3://models/fleet", variables


@contextmanager
def azure_key(folder):
    with servers.azurite(folder) as url:
        login = f"AccountName={servers.AZURE_ACCOUNT};AccountKey={servers.AZURE_KEY};BlobEndpoint={url};"
        yield "az://models/fleet", "az://models/fleet", {"AZURE_STORAGE_CONNECTION_STRING": login}


@contextmanager
def azure_sas(folder):
    with servers.azurite(folder) as url:
        yield f"{url}/models/fleet?{servers.sas('rwdlc')}", f"{url}/models/fleet?{servers.sas('r')}", {}


@pytest.mark.parametrize("server", [s3, azure_key, pytest.param(azure_sas, marks=pytest.mark.thorough)])
def test_the_whole_cycle_in_a_cloud_store(server, tmp_path, shelf, devices, monkeypatch):
    with server(tmp_path / "server") as (to_write, to_read, variables):
        login = tmp_path / "login"
        login.write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        team = Team(tmp_path / "team", to_write, Access(credentials=login))
        keys = ("--keys", team.keys, "--credentials", login)
        fieldmodel("store", "init", to_write, *keys)
        fieldmodel("publish", shelf.line_folder(), "--store", to_write, *keys, "--no-check")
        device = devices(store=to_read, root=team.root, env=variables, follow="line", verbose=True).start()
        device.wait_live("line", 1)

        with Traffic(lambda: ask_line(device.client), threads=1, pause=0.02) as traffic:
            fieldmodel("store", "rotate", to_write, *keys)
            team.publish(shelf.line(2))
            traffic.wait_answer_from(2)
            fieldmodel("store", "rollback", to_write, "line", *keys)
            traffic.wait_answer_from(1)

        large = np.random.default_rng(0).bytes(12_000_000)
        rivals = [shelf.line(slope).named("raced") for slope in range(5)]
        rivals[0] = rivals[0].changed(files=(File("large", rivals[0].add(large)),))
        with ThreadPoolExecutor(len(rivals)) as pool:
            published = list(pool.map(team.publish, rivals))
        listed = json.loads(fieldmodel("store", "list", to_read, *keys, "--json").stdout)["releases"]
        assert {r["release"] for r in listed if r["name"] == "raced"} == {each.id for each in published}
        assert sorted(each.manifest.version for each in published) == [1, 2, 3, 4, 5]

        # Under a cap, and from the middle.
        manifest = published[0].manifest
        stored = next(e.stored for e in manifest.encodings if e.of == manifest.contents.files[0].blob.sha256)
        capped = Team(team.folder, to_write, Access(credentials=login, rate_limit=2_000_000)).repository.store
        (tmp_path / stored.sha256).write_bytes(b"".join(capped.read(f"blobs/{stored.sha256}"))[:5_000_000])
        blobs.obtain(link := Downloader(capped), manifest, [manifest.contents.files[0].blob], tmp_path, tmp_path)
        assert link.received == stored.size - 5_000_000

        writer = team.repository.store
        for name in ("reports/0/status.json", "reports/gate/status.json", "reports/gate/other.json"):
            writer.put(name, b"{}")
        assert len(list(writer.list_each("reports", "status.json"))) == 2

        # The server takes the same signatures through the relay, as for a certificate that needs it.
        with monkeypatch.context() as patch:
            patch.setattr(relay, "names_host", lambda *_: True)
            relayed = open_writer(to_write, Access(credentials=login, ca_file=Path(certifi.where())))
            relayed.put("reports/a b+é/status.json", large)
            assert b"".join(relayed.read("reports/a b+é/status.json", 5)) == large[5:]
            assert len(list(relayed.list_each("reports", "status.json"))) == 3
            relayed.delete("reports/0/status.json")
            assert len(list(writer.list_each("reports", "status.json"))) == 2

        assert "raced 1" in fieldmodel("store", "prune", to_write, *keys, "--keep=1", "--grace=0").stdout
        assert "sound" in fieldmodel("store", "verify", to_read, *keys).stdout
    device.wait(lambda: device.status()["store"]["error"])
    seen = [device.log, json.dumps(device.status()), *(str(child.environ()) for child in device.children())]
    secrets = [servers.S3_KEYS["AWS_SECRET_ACCESS_KEY"], servers.AZURE_KEY, servers.sas("r").partition("sig=")[2][:12]]
    assert not [secret for secret in secrets for text in seen if secret in text]
    assert ask_line(device.client) == 1


def test_wrong_s3_credentials_are_explained_and_the_proxy_is_used(tmp_path):
    with servers.seaweedfs(tmp_path / "server") as variables, servers.tinyproxy(tmp_path / "proxy") as (proxy, log):
        init = ("store", "init", "s3://models/fleet", "--keys", tmp_path / "keys")
        refusal = fieldmodel(*init, env=variables | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, expect=1).stderr
        assert "Check the credentials" in refusal and "wrong-secret" not in refusal
        fieldmodel(*init, "--proxy", proxy, env=variables | {"no_proxy": ""})
        assert "timestamp.json" in log.read_text()


def test_the_whole_cycle_on_nginx_with_a_private_ca_through_a_proxy(team, shelf, nginx, devices, tmp_path):
    team.publish(shelf.line(1))
    with servers.tinyproxy(tmp_path / "proxy") as (proxy, log):
        device = devices(store=nginx.tls_url, root=team.root, env={"https_proxy": proxy, "no_proxy": ""}).start()
        device.wait_poll_error("give it as ca_file")
        device.stop()
        device.start(ca_file=nginx.ca).wait_live("line", 1)
        with Traffic(lambda: ask_line(device.client), threads=1, pause=0.02) as traffic:
            team.publish(shelf.line(2))
            traffic.wait_answer_from(2)
            for command, version in ((("pin", "line", "1"), 1), (("unpin", "line"), 2), (("rollback", "line"), 1)):
                device.run(*command)
                device.wait_live("line", version)
                traffic.wait_answer_from(version)
        assert "CONNECT 127.0.0.1" in log.read_text()
    # With the proxy gone, no request finds another way.
    device.wait_poll_error("at the proxy")
    assert "hunter2" not in device.log + json.dumps(device.status())


@pytest.mark.parametrize("marked", ["CA:TRUE", "CA:FALSE"])
def test_a_self_signed_certificate_is_trusted(tmp_path, marked):
    (tmp_path / "site/models").mkdir(parents=True)
    (tmp_path / "site/models/file").write_bytes(b"whole")
    nginx = servers.Nginx(tmp_path / "nginx", tmp_path / "site", self_signed=marked)
    login = tmp_path / "login"
    login.write_text(f"AWS_ENDPOINT_URL={nginx.tls_url}\nAWS_ACCESS_KEY_ID=a\nAWS_SECRET_ACCESS_KEY=unchecked\n")

    def read(url, **access):
        return b"".join(open_reader(url, Access(ca_file=nginx.ca, **access)).read("file"))

    with nginx.running:
        assert read(f"{nginx.tls_url}/models") == b"whole"
        assert read("s3://models", credentials=login) == b"whole"


def test_a_device_with_no_network_takes_a_stick(field, shelf, tmp_path):
    team, device = field(store=tmp_path / "unreachable")
    fieldmodel("store", "export", team.store, tmp_path / "old stick")
    team.publish(shelf.line(2))
    fieldmodel("store", "export", team.store, tmp_path / "stick")
    stranger = Team(tmp_path / "stranger").init()
    stranger.publish(shelf.line(9))
    device.start()
    assert "wrong signature" in device.run("update", "--from", stranger.store, expect=1).stderr
    assert "line: version 2" in device.run("update", "--from", tmp_path / "stick").stdout
    assert "older than" in device.run("update", "--from", tmp_path / "old stick", expect=1).stderr
    assert ask_line(device.client) == 2


def test_a_device_that_was_off_follows_several_rotations(field, shelf, tmp_path):
    team, device = field()
    (team.keys / "offline").rename(safe := tmp_path / "safe")
    rotate = ("store", "rotate", team.store, "--keys", team.keys)
    assert "--root-key" in fieldmodel(*rotate, expect=1).stderr
    (team.keys / "publish.key").unlink()
    fieldmodel(*rotate, "--root-key", safe / "root.key")
    fieldmodel(*rotate, "--replace", "root", "--root-key", safe / "root-spare.key")
    fieldmodel(*rotate, "--replace", "rollout")
    fieldmodel("store", "refresh", team.store, "--keys", team.keys, "--expires", "7")
    team.publish(shelf.line(2))
    device.start(root=team.keys / "history/1.root.json").wait_live("line", 2)
    assert (
        time.time()
        < time.mktime(time.strptime(device.status()["store"]["expires"][:10], "%Y-%m-%d"))
        < time.time() + 9e5
    )
