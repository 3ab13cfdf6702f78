"""Tells our masks from a user's pictures, where both lie in one folder."""

from contextlib import suppress
from pathlib import Path

from agent.media.png import chunk_of

# Later versions must know these masks too, so this stays as it is.
MARK = chunk_of(b"tEXt", b"Software\0fieldmodel")
# Where a PNG file's header ends.
_AT = 33


def marked(png: bytes) -> bytes:
    return png[:_AT] + MARK + png[_AT:]


def is_mask(path: Path) -> bool:
    with suppress(OSError):
        if path.suffix == ".png" and path.is_file():
            with path.open("rb") as file:
                return file.read(_AT + len(MARK))[_AT:] == MARK
    return False
