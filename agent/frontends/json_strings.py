"""JSON strings that are too long to be held more than once, such as a file in base64: read and printed in pieces."""

import binascii
import codecs
import json
import re
from collections.abc import Iterator

from agent.errors import InvalidInput
from agent.frontends import values

# As far as a string can be read by itself: to its end, or to an escape or a surrogate pair that is not all here.
_WHOLE = re.compile(
    rb"""(?: [^"\\]++
           | \\[^u]
           | \\u(?![dD][89abAB]).{4}
           | \\u.{4}\\u[dD][c-fC-F].{2}
           | \\u.{4}(?=[^\\]|\\[^u]|\\u.{4})
         )*+""",
    re.VERBOSE | re.DOTALL,
)
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class StringReader:
    """Reads one string, from after its opening quote."""

    def __init__(self) -> None:
        # Its value so far, in UTF-8.
        self.pieces: list[bytes] = []
        self.has_ended = False
        self._decoder = _Utf8Decoder()

    def feed(self, text: bytearray) -> int:
        """Returns how much of `text` it has used."""
        found = _WHOLE.match(text)
        assert found
        end = found.end()
        self.has_ended = text.startswith(b'"', end)
        try:
            escaped = self._decoder.decode(text[:end], self.has_ended)
            self.pieces.append(json.loads(f'"{escaped}"').encode(errors="replace"))
        except UnicodeDecodeError:
            raise InvalidInput(values.NOT_UTF8) from None
        except json.JSONDecodeError as error:
            raise InvalidInput(f"The body is not valid JSON: {error.msg.removesuffix(' at')} in a string.") from None
        return end + self.has_ended


def as_base64(data: memoryview, size: int) -> Iterator[bytes]:
    """In pieces of about `size`."""
    step = 3 * (size // 4 + 1)
    yield b'{"b64":"'
    for at in range(0, len(data), step):
        yield binascii.b2a_base64(data[at : at + step], newline=False)
    yield b'"}'


def as_text(name: str, data: memoryview, remedy: str, size: int) -> Iterator[bytes]:
    decoder = _Utf8Decoder()
    yield b'"'
    for at in range(0, len(data), size):
        try:
            text = decoder.decode(data[at : at + size], at + size >= len(data))
        except UnicodeDecodeError:
            raise values.not_text(name, remedy) from None
        yield values.dump(text)[1:-1]
    yield b'"'
