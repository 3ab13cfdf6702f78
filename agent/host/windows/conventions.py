"""Windows' usual places and commands."""

import os
import sys
from pathlib import Path

assert sys.platform == "win32"

import winreg  # noqa: E402

_PIPES = "\\\\.\\pipe\\"
_DRIVE = os.environ.get("SYSTEMDRIVE", "C:")


def _program_data() -> str:
    """Not from the environment, in which the service and its installer may differ."""
    try:
        return os.path.expandvars(_setting(r"Windows NT\CurrentVersion\ProfileList", "ProgramData"))
    except OSError:
        # A confined child, which has no use for it.
        return rf"{_DRIVE}\ProgramData"


def _setting(key: str, name: str) -> str:
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"SOFTWARE\Microsoft\{key}") as opened:
        return str(winreg.QueryValueEx(opened, name)[0])


SERVICE_FOLDER = Path(_program_data(), "fieldmodel")
SERVICE_LOG = SERVICE_FOLDER / "logs/fieldmodel.log"

SERVICE_SOCKET = Path(f"{_PIPES}fieldmodel")
SERVICE_STATE = SERVICE_FOLDER / "state"
SERVICE_CONFIG = SERVICE_FOLDER / "fieldmodel.toml"
CLIENT_GROUP = "fieldmodel"
HIDDEN_FROM_SERVICE: tuple[str, ...] = (rf"{_DRIVE}\Users",)
LIBRARY_SUFFIX = ".dll"
UNICODE_LOCALE = "en-US"

START = "fieldmodel service start"
RESTART = "fieldmodel service restart"
RELOAD = "fieldmodel reload"
SET_CLOCK = "w32tm /resync"
JOIN_GROUP = f"net localgroup {CLIENT_GROUP} USER /add"
LOG = str(SERVICE_LOG)
AS_ADMINISTRATOR = 'in a terminal that was opened with "Run as administrator"'
SEEN_BY_SERVICE = rf"a folder such as {_DRIVE}\models"

# The code page would lose every other script, and differ from what the same command prints on Linux.
OUTPUT_ENCODING: str | None = "utf-8"


def default_state() -> Path:
    """Not the service's, even for an administrator: many people on Windows are one all day."""
    return user_state()


def own_socket() -> Path:
    return Path(f"{_PIPES}fieldmodel-{os.environ.get('USERNAME', 'user')}")


def has_socket(path: Path) -> bool:
    # To ask about the pipe itself would connect to it.
    try:
        return path.name.lower() in map(str.lower, os.listdir(_PIPES))  # noqa: PTH208
    except OSError:
        return False


def user_state() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or _local_data()) / "fieldmodel"


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or _local_data()).absolute() / "fieldmodel/cache"


def _local_data() -> Path:
    return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData/Local")


def machine_id() -> str:
    return _setting("Cryptography", "MachineGuid")


def to_close(path: Path) -> str:
    """In the service's folder, what a file inherits is right."""
    return f'icacls "{path}" /reset'


def to_let_service_read(path: Path) -> str:
    return rf'icacls "{path}" /grant "NT SERVICE\fieldmodel:{"(OI)(CI)" if path.is_dir() else ""}RX"'


def script(folder: Path, program: Path, daemon: str, commands: list[str]) -> tuple[str, list[str]]:
    """The daemon gets a window of its own, and ends when that is closed."""
    finding = [f'set "PATH={program.parent};%PATH%"'] if program.stem == "fieldmodel" else []
    # The first line has cmd.exe read the rest as UTF-8.
    return ".cmd", ["chcp 65001 >nul", *finding, f'cd /d "{folder}"', f"start {daemon}", *commands]
