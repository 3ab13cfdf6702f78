"""Linux's usual places and commands."""

import os
import shlex
import sys
from pathlib import Path

assert sys.platform == "linux"

SERVICE_SOCKET = Path("/run/fieldmodel/fieldmodel.sock")
SERVICE_STATE = Path("/var/lib/fieldmodel")
SERVICE_CONFIG = Path("/etc/fieldmodel/fieldmodel.toml")
CLIENT_GROUP = "fieldmodel-clients"
HIDDEN_FROM_SERVICE: tuple[str, ...] = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
LIBRARY_SUFFIX = ".so"
UNICODE_LOCALE = "C.UTF-8"

START = "systemctl start fieldmodel"
RESTART = "systemctl restart fieldmodel"
RELOAD = "systemctl reload fieldmodel"
SET_CLOCK = "timedatectl set-ntp true"
JOIN_GROUP = f"sudo usermod -aG {CLIENT_GROUP} $USER"
LOG = "`journalctl -u fieldmodel`"
AS_ADMINISTRATOR = "with sudo"
SEEN_BY_SERVICE = "/mnt, /media or /srv"

OUTPUT_ENCODING: str | None = None


def default_state() -> Path:
    return SERVICE_STATE if os.geteuid() == 0 else user_state()


def own_socket() -> Path:
    if os.geteuid() == 0:
        return SERVICE_SOCKET
    return Path(os.environ.get("XDG_RUNTIME_DIR") or default_state()) / "fieldmodel.sock"


def has_socket(path: Path) -> bool:
    return path.exists()


def user_state() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "fieldmodel"


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "fieldmodel"


def machine_id() -> str:
    return Path("/etc/machine-id").read_text().strip()


def to_close(path: Path) -> str:
    return f"chmod 600 {shlex.quote(str(path))}"


def to_let_service_read(path: Path) -> str:
    quoted = shlex.quote(str(path))
    return f"chgrp -R fieldmodel {quoted} && chmod -R g+rX {quoted}"


def script(folder: Path, program: Path, daemon: str, commands: list[str]) -> tuple[str, list[str]]:
    finding = [f"export PATH={shlex.quote(str(program.parent))}:$PATH"] if program.name == "fieldmodel" else []
    return ".sh", [*finding, f"cd {shlex.quote(str(folder))}", f"{daemon} &", *commands, "kill $!"]
