"""A request's first line and headers, as llhttp parses them, and the limits on those."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote

import httptools

from agent.errors import DeadlineExceeded, InvalidInput
from agent.frontends.http.connections import HttpConnection

MAX_HEAD = 1 << 16
MAX_LINE = 8190
MAX_HEADERS = 128
# Callers repeat themselves, so what was worked out from so many heads is kept.
REMEMBERED = 64
END = b"\r\n\r\n"
# With two of one of these, a proxy in front might believe the other.
_ONLY_ONCE = {"content-length", "content-type", "host", "transfer-encoding"}


@dataclass(frozen=True, eq=False, slots=True)
class Head:
    """Requests whose heads are the same bytes share one."""

    method: str
    # Percent-decoded.
    path: str
    query: str
    version: bytes
    # By name in lower case. Of two with one name, the first.
    headers: dict[str, str]
    # The body's. None if it comes in chunks.
    length: int | None
    encoding: str
    expects_continue: bool
    keep_alive: bool


class _Fields:
    """Takes the parser's callbacks."""

    def __init__(self) -> None:
        self.url = b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.heads = 0

    def on_url(self, part: bytes) -> None:
        self.url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        self.heads += 1


async def receive_head(connection: HttpConnection) -> int:
    """Wait until `held` starts with a whole head, and give its length. What is not HTTP is refused at once."""
    parser = httptools.HttpRequestParser(None)
    checked = 0
    while True:
        # Some clients send a line break after a body.
        connection.held = held = connection.held.lstrip(b"\r\n")
        end = held.find(END, max(checked - len(END), 0), MAX_HEAD)
        if end >= 0:
            return end + len(END)
        if not held:
            return 0
        _feed(parser, held[checked:MAX_HEAD])
        checked = len(held)
        if checked >= MAX_HEAD:
            raise InvalidInput(f"The request's headers take more than {MAX_HEAD} bytes. Send fewer.")
        try:
            await connection.arrival()
        except TimeoutError:
            raise DeadlineExceeded("The rest of the request's headers did not come.") from None


@lru_cache(REMEMBERED)
def parse_head(text: bytes) -> Head:
    """`text` ends with its first empty line."""
    if text.startswith(b"PRI * HTTP/2"):
        raise InvalidInput("This port speaks HTTP/1.1, and not HTTP/2. For gRPC, call the port of the grpc setting.")
    fields = _Fields()
    parser = httptools.HttpRequestParser(fields)
    # The parser forgets a request that has no body as soon as it has its last byte.
    _feed(parser, text[:-1])
    version = parser.get_http_version()
    ended_early = fields.heads > 0
    _feed(parser, text[-1:])
    if ended_early or not fields.heads or version not in ("1.0", "1.1"):
        raise InvalidInput("The request is neither HTTP/1.1 nor HTTP/1.0.")
    headers = _by_name(fields.headers)
    if version == "1.1" and "host" not in headers:
        raise InvalidInput("An HTTP/1.1 request must have a Host header.")
    path, query = _path_and_query(fields.url)
    length = _body_length(headers)
    options = {option.strip() for option in headers.get("connection", "").lower().split(",")}
    # HTTP/1.0 has no chunks, so a proxy in front may see the body's end elsewhere.
    may_stay = version == "1.1" or ("keep-alive" in options and length is not None)
    return Head(
        method=parser.get_method().decode(),
        path=path,
        query=query,
        version=version.encode(),
        headers=headers,
        length=length,
        encoding="identity" if length == 0 else headers.get("content-encoding", "identity").lower(),
        expects_continue=version == "1.1" and headers.get("expect", "").lower() == "100-continue",
        keep_alive=may_stay and "close" not in options,
    )


def _feed(parser: httptools.HttpRequestParser, data: bytes) -> None:
    try:
        # An offer to change protocols, such as curl's to HTTP/2, is declined by answering as usual.
        with suppress(httptools.HttpParserUpgrade):
            parser.feed_data(data)
    except httptools.HttpParserError as error:
        raise InvalidInput(f"The request is not valid HTTP: {error}. This port takes plain HTTP/1.1.") from None


def _by_name(given: list[tuple[bytes, bytes]]) -> dict[str, str]:
    if len(given) > MAX_HEADERS:
        raise InvalidInput(f"The request has more than {MAX_HEADERS} headers. Send fewer.")
    headers = {}
    for raw_name, value in given:
        name = raw_name.decode("latin-1").lower()
        if max(len(name), len(value)) > MAX_LINE:
            raise InvalidInput(f"The header {name[:40]!r} takes more than {MAX_LINE} bytes. Shorten it.")
        if name not in headers:
            headers[name] = value.rstrip(b" \t").decode(errors="replace")
        elif name == "connection":
            headers[name] += "," + value.decode(errors="replace")
        elif name in _ONLY_ONCE:
            raise InvalidInput(f"The header {name!r} is given twice.")
    return headers


def _path_and_query(target: bytes) -> tuple[str, str]:
    if len(target) > MAX_LINE:
        raise InvalidInput(f"The URL takes more than {MAX_LINE} bytes. Shorten it.")
    try:
        url = httptools.parse_url(target)
    except httptools.HttpParserError:
        raise InvalidInput("The request's URL is malformed.") from None
    return unquote((url.path or b"/").decode(errors="replace")), (url.query or b"").decode(errors="replace")


def _body_length(headers: dict[str, str]) -> int | None:
    coding = headers.get("transfer-encoding")
    if coding is None:
        # The parser has checked its digits, but allows more leading zeros than `int` does.
        return int(headers.get("content-length", "").lstrip("0") or 0)
    if coding.lower() != "chunked" or "content-length" in headers:
        raise InvalidInput("Transfer-Encoding can only be chunked, and cannot go with Content-Length.")
    return None
