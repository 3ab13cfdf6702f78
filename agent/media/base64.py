"""Base64 as clients write it: either alphabet, with line breaks, without padding, or as a data URI."""

import binascii
import re

_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_DATA_URI = re.compile(rb"\s*data:[^,]{0,200};base64,", re.IGNORECASE)


def decode(text: bytes) -> bytes | None:
    """None if it is not base64. `base64.b64decode` would skip what it does not know, and so corrupt the rest."""
    if prefix := _DATA_URI.match(text):
        text = text[prefix.end() :]
    digits = text.translate(_TO_STANDARD, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        return None
