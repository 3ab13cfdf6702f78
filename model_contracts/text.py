"""Reads the text files that people write, however their editor saved them."""

import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from model_contracts.errors import ContractError

_QUOTED = r'"[^"\n]*"'


def decode_text(data: bytes, name: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ContractError(f"{name}, line {line}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(data: bytes, name: str, path_keys: Iterable[str]) -> dict[str, Any]:
    r"""Parse TOML. In the values of `path_keys` a backslash separates folders: "runs\new" holds no line break."""
    import tomllib

    paths = re.compile(rf"\b(?:{'|'.join(path_keys)})\s*=\s*(?:{_QUOTED}|'[^'\n]*'|\[[^\]]*\])")
    text = paths.sub(lambda found: _with_slashes(found[0]), decode_text(data, name))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ContractError(f"{name} is not valid TOML: {error}.{_odd_character_hint(text, str(error))}") from None


def _with_slashes(text: str) -> str:
    """Backslashes may be doubled or not. Two or more at the start of a path name a share on another machine."""
    return re.sub(r"\\+", "/", re.sub(r"""(?<=["'])\\{2,}(?=[^"'])""", "//", text))


def _odd_character_hint(text: str, error: str) -> str:
    """Text pasted from a page or a document has spaces and quotes that look like the plain ones."""
    if "\0" in text:
        return " Part of it is UTF-16, as PowerShell's >> writes. Delete those lines, and add them with Add-Content."
    at = re.search(r"at line (\d+), column (\d+)", error)
    if not at:
        return ""
    line = text.split("\n")[int(at[1]) - 1]
    column = int(at[2])
    found = line[column - 1 : column]
    if found.isascii():
        return ""
    return f" The character there is {unicodedata.name(found, repr(found))}; type a plain one."


def size(count: float) -> str:
    """A count of bytes, as people read it."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.3g} {unit}" if count < 999.5 * scale else f"{count / scale:.0f} {unit}"
    return f"{count:.0f} bytes"
