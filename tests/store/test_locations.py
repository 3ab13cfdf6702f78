"""What a location names, and the settings with which it is reached. Nothing here connects to anything."""

import os

import pytest

from agent.errors import StoreError, UsageError
from agent.settings.access import Access
from agent.store import http
from agent.store.backend import Conflict
from agent.store.locations import open_writer


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("s3:/bucket", "two slashes"),
        ("s3:///models", "not a valid URL"),
        ("http://127.0.0.1:port", "not a valid URL"),
        ("ftp://127.0.0.1/models", "not a kind of store"),
        ("http://user:hunter2@127.0.0.1/models", r"^http://127\.0\.0\.1/models can only be read"),
    ],
)
def test_a_location_that_cannot_be_written_to_says_why(location, words):
    with pytest.raises(UsageError, match=words):
        open_writer(location, Access())


def test_a_folder_has_conditional_writes_and_explains_its_errors(tmp_path):
    store = open_writer((tmp_path / "a store").as_uri(), Access())
    store.create("file", b"one")
    with pytest.raises(Conflict):
        store.create("file", b"two")
    with pytest.raises(Conflict):
        store.swap("file", b"two", b"three")
    with pytest.raises(StoreError, match=r"Cannot write .*file.below"):
        store.put("file/below", b"")
    assert (tmp_path / "a store/file").read_bytes() == b"one"


def test_the_proxy_comes_from_the_settings_or_else_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    url = "https://store.example/models"
    assert http.proxy_for(url, Access()) is None
    monkeypatch.setenv("https_proxy", "site.example:3128")
    assert http.proxy_for(url, Access()) == "http://site.example:3128"
    monkeypatch.setenv("no_proxy", "store.example")
    assert http.proxy_for(url, Access()) is None
    assert http.proxy_for(url, Access(proxy="https://own.example")) == "https://own.example"
    with pytest.raises(UsageError, match="must be an http"):
        http.proxy_for(url, Access(proxy="socks5://own.example"))


def test_tls_faults_come_with_their_fix(tmp_path):
    assert "clock" in http.advice("certificate is not yet valid")
    assert "ca_file" in http.advice("invalid peer certificate: UnknownIssuer")
    assert http.advice("connection refused") == ""
    (tmp_path / "ca.der").write_bytes(b"\x30\x82")
    with pytest.raises(UsageError, match="must be PEM"):
        http.tls_context(Access(ca_file=tmp_path / "ca.der"))
