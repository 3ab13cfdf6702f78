"""A proxy on loopback, in this process, that makes obstore's requests for it where obstore's own client cannot:

- Its TLS library refuses a server's certificate that is marked as an authority's, as `openssl req -x509` marks them,
  and one that has its host only as its common name. The relay verifies with OpenSSL, like every other store.
- It loses a whole listing to one name that it cannot parse. The relay leaves such names out.

obstore is given the store's address as http://, and the relay as its proxy. No signature covers the scheme, so requests
are passed on unchanged. The relay holds no login, wants a password that only this process knows, and reaches no server
but the store's.
"""

import hmac
import html
import re
import secrets
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

import urllib3

from agent.settings.access import Access
from agent.store import http

# They are about one connection, and not about the request or its reply.
_NOT_PASSED_ON = ("connection", "keep-alive", "proxy-authorization", "proxy-connection", "transfer-encoding")
# One file in a listing of S3 or GCS, or of Azure.
_LISTED = re.compile(rb"<(Contents|Blob)>.*?<(Key|Name)\b[^>]*>(?P<name>[^<]*)</\2>.*?</\1>", re.DOTALL)
_IS_LISTING = re.compile(r"(^|&)(list-type=2|comp=list)(&|$)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]|&#(x0*(1?[0-9a-f]|7f)|0*([12]?\d|3[01]|127));", re.IGNORECASE)
# The kernel may still be sending an upload's last megabytes. `CloudStore` gives up one that has stalled.
_UPLOAD_REPLY_SECONDS = 3600


def names_host(access: Access, host: str) -> bool:
    """Whether `ca_file` holds the server's own certificate, and not only that of an authority."""
    from cryptography import x509

    assert access.ca_file is not None
    names = set()
    for certificate in x509.load_pem_x509_certificates(access.ca_file.read_bytes()):
        names |= {each.value for each in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)}
        for extension in certificate.extensions:
            if isinstance(extension.value, x509.SubjectAlternativeName):
                names |= {each.value for each in extension.value}
    return not {host, f"*.{host.partition('.')[2]}"}.isdisjoint(str(name).lower() for name in names)


class Relay(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, endpoint: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = urlsplit(endpoint)
        password = secrets.token_hex(16)
        self.url = f"http://relay:{password}@127.0.0.1:{self.server_port}"
        self.login = urllib3.make_headers(proxy_basic_auth=f"relay:{password}")["proxy-authorization"]
        self.pool: urllib3.PoolManager
        threading.Thread(target=self.serve_forever, args=(None,), daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A reply has broken off. obstore sees its connection close, and says so."""


_relays: dict[tuple[str, Access], Relay] = {}


def relay_to(endpoint: str, access: Access, location: str) -> Relay:
    """A daemon opens its store again after each failed poll, so a relay is kept. Its `ca_file` is read anew."""
    pool = http.open_pool(endpoint, access, location)
    relay = _relays.get((endpoint, access)) or _relays.setdefault((endpoint, access), Relay(endpoint))
    relay.pool = pool
    return relay


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Relay

    def _pass_on(self) -> None:
        asked = urlsplit(self.path)
        endpoint = self.server.endpoint
        is_ours = hmac.compare_digest(self.headers.get("proxy-authorization", "").encode(), self.server.login.encode())
        if not is_ours or asked.hostname != endpoint.hostname:
            self.send_error(407)
            return
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        try:
            response = self.server.pool.urlopen(
                self.command,
                endpoint._replace(path=asked.path, query=asked.query).geturl(),
                body=body or None,
                headers={name: value for name, value in self.headers.items() if name.lower() not in _NOT_PASSED_ON},
                timeout=urllib3.Timeout(
                    connect=http.CONNECT_SECONDS, read=_UPLOAD_REPLY_SECONDS if body else http.READ_SECONDS
                ),
                redirect=False,
                retries=False,
                preload_content=False,
                decode_content=False,
            )
        except urllib3.exceptions.HTTPError as error:
            self._reply(502, {}, http.root_cause(error).encode())
            return
        try:
            headers = {name.lower(): value for name, value in response.headers.items()}
            if _IS_LISTING.search(asked.query):
                self._reply(response.status, headers, _LISTED.sub(_unless_invalid, response.read()))
            else:
                self._reply(response.status, headers, iter(lambda: response.read1(1 << 16), b""))
        finally:
            if not response.closed:
                response.close()
            response.release_conn()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _pass_on

    def _reply(self, status: int, headers: dict[str, str], body: bytes | Iterator[bytes]) -> None:
        if isinstance(body, bytes):
            headers["content-length"] = str(len(body))
            body = iter([body])
        self.send_response_only(status)
        for name, value in headers.items():
            if name not in _NOT_PASSED_ON:
                self.send_header(name, value)
        if "content-length" not in headers:
            self.send_header("connection", "close")
        self.end_headers()
        for chunk in body:
            if self.command != "HEAD":
                self.wfile.write(chunk)

    def log_message(self, *_: Any) -> None:
        """A URL may hold a secret."""


def _unless_invalid(entry: re.Match[bytes]) -> bytes:
    name = entry["name"].decode(errors="replace")
    has_odd_segment = not {"", ".", ".."}.isdisjoint(html.unescape(name).split("/"))
    return b"" if has_odd_segment or _CONTROL.search(name) else entry[0]
