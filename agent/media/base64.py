"""Base64 as clients write it: either alphabet, with line breaks, without padding, or as a data URI."""

import binascii
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_DATA_URI = re.compile(rb"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_LONGEST_PREFIX = 256


def decode(text: bytes) -> bytes | None:
    """None if it is not base64. `base64.b64decode` would skip what it does not know, and so corrupt the rest."""
    # The usual kind needs no copy.
    with suppress(binascii.Error):
        return binascii.a2b_base64(text, strict_mode=True)
    with suppress(binascii.Error):
        return b"".join(decode_pieces([text]))
    return None


def decode_pieces(text: Iterable[bytes]) -> Iterator[bytes]:
    """For a text that is too long to be copied. Raises `binascii.Error` if it is not base64."""
    pieces = iter(text)
    start = b""
    for piece in pieces:
        start = (start + piece).lstrip(b" \t\r\n")
        if len(start) > _LONGEST_PREFIX:
            break
    if prefix := _DATA_URI.match(start):
        start = start[prefix.end() :]
    digits = b""
    for piece in chain([start], pieces):
        digits += piece.translate(_TO_STANDARD, b" \t\r\n")
        whole = len(digits.rstrip(b"=")) // 4 * 4
        if digits.find(b"=", 0, whole) >= 0:
            raise binascii.Error("It has padding before its end.")
        yield binascii.a2b_base64(digits[:whole], strict_mode=True)
        # Up to three digits, and enough of any padding to refuse a digit that follows it.
        digits = digits[whole : whole + 4]
    digits = digits.rstrip(b"=")
    yield binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
