"""What an examination looks at, and what it comes back with."""

from dataclasses import dataclass
from typing import Literal

from agent.settings.run import Settings


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "failed", "skipped"]
    text: str
    fix: str | None = None


@dataclass
class Patient:
    settings: Settings
    # Whether these are the settings of the installed service, which has its own user and sees less than we do.
    is_service: bool = False
    # When the store was last signed, by the publisher's clock.
    signed_at: float | None = None
    has_expired: bool = False


def of_error(error: object, otherwise: str) -> Finding:
    """Most of our errors end with their fix."""
    cause, stop, fix = str(error).partition(". ")
    return Finding("failed", cause + stop.strip(), fix or otherwise)
