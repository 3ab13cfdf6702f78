"""Windows keeps some names for devices, forbids some characters, and does not tell capitals from small letters."""

import hashlib
import re
from pathlib import Path
from urllib.parse import unquote

from model_contracts.file_names import unportable

fault_in = unportable


def folder_for(name: str) -> str:
    if name == name.lower() and not unportable([name]):
        return name
    # No model has @ in its name.
    return f"{hashlib.sha256(name.encode()).hexdigest()[:12]}@{name[:40].rstrip('.')}"


def path_of_url(host: str, path: str) -> Path:
    """From file:///C:/store, file://C:/store, or file://server/share/store."""
    whole = unquote(path if host.lower() in ("", "localhost") else f"//{host}{path}")
    return Path(re.sub(r"\A/+(?=[A-Za-z]:)", "", whole))
