"""The S3 backend against a small server of our own."""

import ssl
from contextlib import closing
from datetime import UTC, datetime

import pytest
import urllib3
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from agent.errors import StoreError
from agent.settings.access import Access
from agent.store import cloud, http, layout, least_rate, relay
from agent.store.backend import Conflict, Denied, Missing
from agent.store.locations import open_writer
from tests.support.bucket import Bucket


@pytest.fixture
def bucket(monkeypatch):
    server = Bucket()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter22")
    yield server
    server.close()


@pytest.mark.parametrize("rate_limit", [None, 1000])
def test_a_file_is_read_from_any_offset_and_listed(bucket, rate_limit):
    data = bytes(range(256)) * 400
    store = open_writer("s3://bucket/models", Access(rate_limit=rate_limit))
    store.put("blobs/a", data)
    assert [b"".join(store.read("blobs/a", offset)) for offset in (0, 7)] == [data, data[7:]]
    assert [(item.path, item.size) for item in store.list("blobs")] == [("blobs/a", len(data))]
    with pytest.raises(Missing):
        list(store.read("blobs/b"))


def test_of_two_writers_only_the_first_wins(bucket):
    store = open_writer("s3://bucket", Access())
    store.create("file", b"one")
    with pytest.raises(Conflict):
        store.create("file", b"two")
    store.swap("file", b"one", b"three")
    with pytest.raises(Conflict):
        store.swap("file", b"one", b"four")
    assert bucket.files == {"file": b"three"}


def test_a_write_whose_reply_was_lost_is_no_conflict(bucket):
    bucket.files["file"] = b"ours"
    open_writer("s3://bucket", Access()).create("file", b"ours")
    assert bucket.files == {"file": b"ours"}


@pytest.mark.parametrize(
    ("status", "error", "words"), [(403, Denied, "credentials"), (400, StoreError, "Cannot reach")]
)
def test_a_refusal_is_explained_without_the_secret(bucket, status, error, words):
    bucket.fails_with = status
    with pytest.raises(error, match=words) as failure:
        open_writer("s3://bucket", Access()).create("file", b"data")
    assert "hunter22" not in str(failure.value)


@pytest.mark.parametrize("ignored", ["If-Match", "If-None-Match"])
def test_a_server_that_ignores_a_condition_is_refused(bucket, ignored):
    bucket.ignores = [ignored]
    bucket.files["file"] = b"one"
    with pytest.raises(StoreError, match="ignores conditional writes"):
        open_writer("s3://bucket", Access()).swap("file", b"one", b"two")
    assert bucket.files == {"file": b"one"}


def test_an_upload_may_take_as_long_as_it_moves(bucket, monkeypatch):
    monkeypatch.setattr(http, "READ_SECONDS", 1)
    monkeypatch.setattr(least_rate, "WINDOW_SECONDS", 1.5)
    store = open_writer("s3://bucket", Access())
    bucket.upload_rate = 400_000
    store.put("slow", bytes(1_000_000))
    bucket.upload_rate = 0
    with pytest.raises(least_rate.TooSlow):
        store.put("stalled", bytes(1_000_000))
    assert bucket.files == {"slow": bytes(1_000_000)}


def test_caches_are_told_to_ask_again_only_for_what_changes(bucket):
    bucket.files = {layout.TIMESTAMP: b"now", "blobs/a": b"weights"}
    store = open_writer("s3://bucket", Access())
    assert {path: b"".join(store.read(path)) for path in bucket.files} == bucket.files
    assert [headers["Cache-Control"] for headers in bucket.headers] == ["no-cache", None]


def test_a_files_login_is_sent_without_the_environments_token(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "someone-elses")
    (tmp_path / "login").write_text("AWS_ACCESS_KEY_ID=device\nAWS_SECRET_ACCESS_KEY=made-up\n")
    bucket.files["file"] = b"data"
    for access in (Access(credentials=tmp_path / "login"), Access()):
        list(open_writer("s3://bucket", access).read("file"))
    from_file, from_environment = bucket.headers
    assert "Credential=device/" in from_file["Authorization"]
    assert (from_file["x-amz-security-token"], from_environment["x-amz-security-token"]) == (None, "someone-elses")


ODD_NAMES = ["/status.json", "../status.json", "a//status.json", "a/../x", "gone/a\tb", "m\tn/status.json", "z&#x1;/x"]


@pytest.mark.parametrize("odd", [*([name] for name in ODD_NAMES), ODD_NAMES], ids=[*map(repr, ODD_NAMES), "all"])
def test_a_name_that_cannot_be_parsed_hides_no_report(bucket, odd):
    sound = ["0/status.json", "_x/status.json", "a/status.json"]
    bucket.files = {f"field/reports/{name}": b"{}" for name in (*sound, "a/b/status.json", *odd)}
    listed = open_writer("s3://bucket/field", Access()).list_each("reports", "status.json")
    assert [(item.path, item.size) for item in listed] == [(f"reports/{name}", 2) for name in sound]


def self_signed(path, *, is_authority, names):
    """As `openssl req -x509` makes one. Returns a server's context."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    valid = datetime(2020, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *valid)
    builder = builder.add_extension(x509.BasicConstraints(is_authority, None), critical=True)
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    path.write_bytes(builder.sign(key, SHA256()).public_bytes(Encoding.PEM))
    path.with_suffix(".key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, path.with_suffix(".key"))
    return context


# Wine 8 refuses the call by which obstore adds a certificate to those that Windows trusts.
@pytest.mark.linux
@pytest.mark.parametrize("is_authority", [True, False])
@pytest.mark.parametrize("names", [[x509.DNSName("localhost")], []], ids=["named", "only a common name"])
def test_a_self_signed_certificate_is_trusted_and_no_other(bucket, tmp_path, monkeypatch, is_authority, names):
    self_signed(tmp_path / "other.pem", is_authority=is_authority, names=names)
    with closing(Bucket(self_signed(tmp_path / "own.pem", is_authority=is_authority, names=names))) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://localhost:{secure.server_port}")
        store = open_writer("s3://bucket", Access(ca_file=tmp_path / "own.pem"))
        store.create("a/file", b"one")
        store.swap("a/file", b"one", b"three")
        assert (b"".join(store.read("a/file", 2)), [item.size for item in store.list("a")]) == (b"ree", [5])
        assert {(each["Host"], each["Proxy-Authorization"]) for each in secure.headers} == {
            (f"localhost:{secure.server_port}", None)
        }
        with pytest.raises(StoreError, match=r"certificate was refused.*ca_file"):
            list(open_writer("s3://bucket", Access(ca_file=tmp_path / "other.pem")).read("a/file"))


def test_the_relay_serves_only_this_process_and_only_its_store(bucket):
    bucket.files["file"] = b"data"
    url = urllib3.util.parse_url(relay.relay_to(bucket.url, Access(), "the store").url)

    def status(login, host):
        proxy = urllib3.ProxyManager(url.url, proxy_headers=urllib3.make_headers(proxy_basic_auth=login))
        return proxy.request("GET", f"http://{host}:{bucket.server_port}/bucket/file").status

    asked = [(url.auth, "127.0.0.1"), ("relay:guess", "127.0.0.1"), (url.auth, "localhost")]
    assert [status(*each) for each in asked] == [200, 407, 407]


@pytest.mark.parametrize("store_is_proxied", [True, False])
def test_a_machine_asks_for_its_identity_without_the_proxy(bucket, monkeypatch, store_is_proxied):
    """`bucket` is the store and the proxy. A second one, called localhost, stands in for the identity service."""
    bucket.files["file"] = b"data"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, bucket.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "" if store_is_proxied else "127.0.0.1")
    with closing(Bucket()) as identity:
        real = cloud.login

        def login(*arguments):
            found = real(*arguments)
            found.config["metadata_endpoint"] = f"http://localhost:{identity.server_port}"
            return found

        monkeypatch.setattr(cloud, "login", login)
        monkeypatch.setattr(cloud, "_IDENTITY_SERVICES", "localhost")
        with pytest.raises(StoreError):
            list(open_writer("s3://bucket", Access(instance_identity=True)).read("file"))
        assert ("latest/api/token" in identity.files, list(bucket.files)) == (True, ["file"])
