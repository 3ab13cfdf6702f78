"""As much of S3 as a store uses, in memory: ranges, listing and conditional writes."""

import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

_MODIFIED = "<LastModified>2020-01-01T00:00:00Z</LastModified>"


class Bucket(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        # Small, so that an upload is acknowledged only as fast as it is read.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files = {}
        self.fails_with = None
        self.ignores = ()
        # Bytes a second that it takes of an upload. With 0, it takes none until it is closed.
        self.upload_rate = None
        self.closing = threading.Event()
        self.headers = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """An upload that was given up leaves a broken connection."""


def _etag(data):
    return f'"{hashlib.sha256(data).hexdigest()}"'


class _Handler(BaseHTTPRequestHandler):
    # As real buckets do, it keeps connections open. A client may take one up again just as the server closes it.
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def key(self):
        return urlsplit(self.path).path.removeprefix("/bucket").lstrip("/")

    def do_GET(self):
        self.server.headers.append(self.headers)
        data = self.server.files.get(self.key)
        if self.server.fails_with:
            self._reply(self.server.fails_with)
        elif "list-type" in self.path:
            self._list()
        elif data is None:
            self._reply(404)
        elif "Range" in self.headers:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            part = data[int(first) : int(last or len(data)) + 1]
            span = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
            self._reply(206, part, {"ETag": _etag(data), "Content-Range": span})
        else:
            self._reply(200, data, {"ETag": _etag(data)})

    def do_PUT(self):
        data = self._body()
        for condition in self.server.ignores:
            del self.headers[condition]
        old = self.server.files.get(self.key)
        is_taken = "If-None-Match" in self.headers and old is not None
        has_changed = self.headers["If-Match"] not in (None, _etag(old or b""))
        if self.server.fails_with or is_taken or has_changed:
            self._reply(self.server.fails_with or 412)
            return
        self.server.files[self.key] = data
        self._reply(200, headers={"ETag": _etag(data)})

    def _body(self):
        size = int(self.headers.get("Content-Length", 0))
        rate = self.server.upload_rate
        if rate is None:
            return self.rfile.read(size)
        data = b""
        while len(data) < size and not self.server.closing.wait(0.05):
            data += self.rfile.read(min(rate // 20, size - len(data)))
        return data

    def _list(self):
        prefix = dict(parse_qsl(urlsplit(self.path).query)).get("prefix", "")
        entries = "".join(
            f"<Contents><Key>{key}</Key><Size>{len(data)}</Size>{_MODIFIED}</Contents>"
            for key, data in sorted(self.server.files.items())
            if key.startswith(prefix)
        )
        self._reply(200, f"<ListBucketResult>{entries}</ListBucketResult>".encode())

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Last-Modified", "Wed, 01 Jan 2020 00:00:00 GMT")
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
