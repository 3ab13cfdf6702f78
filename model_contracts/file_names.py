"""The names that a release or a store may give to files, so that Linux and Windows can both hold them."""

import re
from collections.abc import Iterable

# Also with a suffix: con.py opens the console.
_DEVICE_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE)
_FORBIDDEN = re.compile(r'[<>:"\\|?*\x00-\x1f]')


def unportable(paths: Iterable[str]) -> str | None:
    """Why Windows could not hold these files in one folder, or None if it could. They have forward slashes."""
    spellings: dict[tuple[str, ...], str] = {}
    for path in paths:
        parts = [part for part in path.split("/") if part not in ("", ".")]
        for depth, part in enumerate(parts, 1):
            written = "/".join(parts[:depth])
            if reason := _fault_of(part):
                return f"{written!r} {reason}"
            other = spellings.setdefault(tuple(map(_as_windows_compares, parts[:depth])), written)
            if other != written:
                return f"{other!r} and {written!r} differ only in case, so Windows takes them for one"
    return None


def unportable_beside(name: str, others: Iterable[str]) -> str | None:
    """The same for one new name. What is wrong among the `others` is not its fault."""
    twins = [other for other in others if _as_windows_compares(other) == _as_windows_compares(name)]
    return None if name in twins else unportable([*twins[:1], name])


def _fault_of(name: str) -> str | None:
    if found := _FORBIDDEN.search(name):
        return f"has {found[0]!r} in it, which Windows allows in no name"
    if name.endswith((".", " ")):
        return "ends in a dot or a space, which Windows drops"
    if _DEVICE_ON_WINDOWS.fullmatch(name):
        return "is the name of a device on Windows"
    return None


def _as_windows_compares(name: str) -> str:
    """Letter by letter, so that ß is not ss."""
    return "".join(letter.upper() if len(letter.upper()) == 1 else letter for letter in name)
