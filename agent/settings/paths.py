"""Default places. The client imports this, so it needs only the standard library."""

import os
from pathlib import Path

from agent.host import conventions

SYSTEM_STATE = conventions.SERVICE_STATE
SERVICE_CONFIG = conventions.SERVICE_CONFIG
SERVICE_USER = "fieldmodel"
_HIDDEN_FROM_SERVICE = conventions.HIDDEN_FROM_SERVICE

default_state = conventions.default_state
user_state = conventions.user_state
own_socket = conventions.own_socket


def default_socket() -> Path:
    """Where a client calls: this user's daemon if there is one, and otherwise the system's."""
    own = own_socket()
    return own if conventions.has_socket(own) else conventions.SERVICE_SOCKET


def has_service() -> bool:
    """Whether a package is installed, even if its configuration has been lost."""
    return any(map(os.path.lexists, (SERVICE_CONFIG, SERVICE_CONFIG.with_name(".enabled"))))


def hidden_in(path: str | Path) -> str | None:
    """The folder that keeps the service from seeing this."""
    return next((top for top in _HIDDEN_FROM_SERVICE if Path(os.path.realpath(path)).is_relative_to(top)), None)


def how_to_start(socket: str) -> str:
    return conventions.START if socket == str(conventions.SERVICE_SOCKET) and has_service() else "fieldmodel run"
