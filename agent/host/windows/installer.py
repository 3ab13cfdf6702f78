r"""Sets the service up, starts, stops and removes it.

A bundle is copied to Program Files first: where it was unpacked, its user could change it and the service could not
read it. So to install from a newer bundle is to upgrade. A package from pip is run where it is.
"""

import ctypes
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import suppress
from ctypes import byref
from ctypes.wintypes import LPCWSTR
from pathlib import Path

from agent.errors import FieldmodelError, PermissionDenied
from agent.host.program import own_command
from agent.host.windows import access, api, conventions, files, scm, service_folder, service_log, users
from agent.host.windows.conventions import CLIENT_GROUP, SERVICE_CONFIG, SERVICE_FOLDER, SERVICE_LOG, SERVICE_STATE

assert sys.platform == "win32"

import winreg  # noqa: E402

_PROGRAM = Path(os.environ.get("PROGRAMFILES", r"C:\Program Files"), "fieldmodel")
_DESCRIPTION = "Keeps models fresh, and serves them to local programs."
_CREDENTIALS = """\
# The store's credentials, if it needs any: one NAME=value a line, or else a Google service account's JSON as the
# whole file. Only administrators and the service can read this.
# Those for `reports` go in a file like this one, named reports_credentials.
"""
_ENVIRONMENT_KEY = r"SYSTEM\CurrentControlSet\Control\Session Manager\Environment"
_GROUP_EXISTS = (1379, 2223)
_AT_NEXT_BOOT = 0x4
_ALL_WINDOWS, _SETTING_CHANGED, _UNLESS_HUNG = 0xFFFF, 0x1A, 0x2


def is_stopped() -> bool:
    with suppress(OSError):
        return scm.state() in (None, scm.STOPPED)
    return False


def is_public(path: Path) -> bool:
    # Everyone, Authenticated Users, and Users.
    return any(map(access.read(path).allows, ("WD", "AU", "BU")))


def install(configuration: str) -> str:
    _require_elevation()
    before = scm.settled_state()
    if before is None:
        service_folder.prepare(SERVICE_FOLDER, [SERVICE_STATE, SERVICE_LOG.parent])
    _provide(SERVICE_CONFIG, configuration)
    _provide(SERVICE_CONFIG.with_name("credentials"), _CREDENTIALS)
    _add_group()
    service_log.add_event_source()

    bundle = Path(sys.executable).parent if getattr(sys, "frozen", False) else None
    is_new_program = bundle is not None and bundle.resolve() != _PROGRAM.resolve()
    if bundle and is_new_program:
        _replace_program(bundle)
    if bundle:
        _set_in_path(True)
    command = subprocess.list2cmdline([*([str(_PROGRAM / "fieldmodel.exe")] if bundle else _own_python()), "_service"])

    if before is None:
        _create(command)
        return (
            f"{start()} It will start at every boot.\nIts settings are in {SERVICE_CONFIG}, and its log is "
            f"{SERVICE_LOG}.\nTo let a user call it, run `{conventions.JOIN_GROUP}`, and have them sign in again."
        )
    scm.update(command, _DESCRIPTION)
    if not is_new_program:
        return "The service is installed already. Its settings and state are as they were."
    return f"Upgraded. {start() if before == scm.RUNNING else 'The service is stopped, as it was.'}"


def remove() -> str:
    _require_elevation()
    was_installed = scm.state() is not None
    if was_installed:
        stop()
        scm.delete()
    service_log.remove_event_source()
    _set_in_path(False)
    # Last, since it may hold the modules of this very process.
    _discard(_PROGRAM)
    return f"Removed. {SERVICE_FOLDER} is still there." if was_installed else "The service is not installed."


def start() -> str:
    if _installed_state() == scm.RUNNING:
        return "The service is running already."
    try:
        scm.start()
    except OSError as error:
        if error.winerror == scm.ERROR_DISABLED:
            raise FieldmodelError("The service is disabled. Run `sc.exe config fieldmodel start= auto`.") from None
        # The manager may have started it again after a failure, at the same moment.
        if scm.settled_state() != scm.RUNNING:
            raise FieldmodelError(f"The service did not start: {error.strerror}. See {SERVICE_LOG}.") from None
    if scm.settled_state() != scm.RUNNING:
        raise FieldmodelError(f"The service did not start. See {SERVICE_LOG}.")
    return "The service is running."


def stop() -> str:
    if _installed_state() == scm.STOPPED:
        return "The service is stopped already."
    # It may have ended by itself meanwhile.
    with suppress(OSError):
        scm.stop()
    if scm.settled_state() not in (scm.STOPPED, None):
        raise FieldmodelError(f"The service did not stop. See {SERVICE_LOG}.")
    return "The service is stopped."


def _require_elevation() -> None:
    if not users.is_root():
        raise PermissionDenied(f"This needs an administrator. Try again {conventions.AS_ADMINISTRATOR}.")


def _installed_state() -> int:
    _require_elevation()
    if (state := scm.settled_state()) is None:
        raise FieldmodelError("The service is not installed. Run `fieldmodel service install`.")
    return state


def _provide(path: Path, text: str) -> None:
    with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:
        file.write(text)


def _add_group() -> None:
    group = (LPCWSTR * 2)(CLIENT_GROUP, "May call the models that fieldmodel serves.")
    code = ctypes.WinDLL("netapi32").NetLocalGroupAdd(None, 1, byref(group), None)
    if code and code not in _GROUP_EXISTS:
        raise FieldmodelError(
            f"Cannot make the local group {CLIENT_GROUP}, as when a user or this computer has that name. "
            f"`net helpmsg {code}` gives the reason."
        )


def _own_python() -> list[str]:
    for folder in (sys.prefix, sys.base_prefix, __file__):
        if any(Path(folder).is_relative_to(hidden) for hidden in conventions.HIDDEN_FROM_SERVICE):
            raise FieldmodelError(
                f"The service could not read {folder}, which is one user's own. Install from fieldmodel's zip, or "
                "from a Python that is installed for all users."
            )
    return own_command()


def _create(command: str) -> None:
    try:
        scm.create(command, _DESCRIPTION)
    except OSError as error:
        if error.winerror != scm.ERROR_MARKED_FOR_DELETE:
            raise
        raise FieldmodelError("Windows is still removing the service. Close Services, and try again.") from None


def _replace_program(bundle: Path) -> None:
    """The copy is made and tried beside the old program, so that a full disk or a bad bundle leaves that running."""
    new, old = _PROGRAM.with_suffix(".new"), _PROGRAM.with_suffix(".old")
    _discard(new)
    _discard(old)
    was_running = scm.state() == scm.RUNNING
    try:
        # Only the contents, so that the copies have the rights that Program Files gives.
        shutil.copytree(bundle, new, copy_function=shutil.copyfile)
        if subprocess.run([new / "fieldmodel.exe", "--version"], capture_output=True, check=False).returncode:
            raise FieldmodelError(f"A copy of {bundle} does not run. Unpack the zip again.")
        files.sync_file_system(new)
        if was_running:
            stop()
        try:
            _swap_in(new, old)
        except PermissionError:
            if was_running:
                start()
            raise FieldmodelError(f"A program is using {_PROGRAM}. Close it, and install again.") from None
    finally:
        _discard(new)
    _discard(old)


def _swap_in(new: Path, old: Path) -> None:
    """A scanner reads a program that has just been copied and run, and its folder cannot be moved meanwhile."""
    with suppress(FileNotFoundError):
        files.patiently(lambda: _PROGRAM.rename(old))
    try:
        files.patiently(lambda: new.rename(_PROGRAM))
    except OSError:
        with suppress(FileNotFoundError):
            old.rename(_PROGRAM)
        raise


def _discard(folder: Path) -> None:
    """A running program's files cannot be deleted, but can be moved. Those go at the next boot."""
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        return
    # Not under their own names, which a new installation may have taken by then.
    leftovers = folder.with_name(f"fieldmodel.removed-{secrets.token_hex(4)}")
    leftovers.mkdir()
    for number, file in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        with suppress(OSError):
            file.rename(leftovers / str(number))
    for path in (*leftovers.iterdir(), leftovers):
        api.kernel32.MoveFileExW(str(path), None, _AT_NEXT_BOOT)
    shutil.rmtree(folder, ignore_errors=True)


def _set_in_path(wanted: bool) -> None:
    """Whether the system's PATH has the program's folder."""
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _ENVIRONMENT_KEY, 0, winreg.KEY_READ | winreg.KEY_SET_VALUE) as key:
        text, kind = winreg.QueryValueEx(key, "Path")
        folders = text.split(";")
        others = [folder for folder in folders if Path(folder) != _PROGRAM]
        if wanted == (others != folders):
            return
        winreg.SetValueEx(key, "Path", 0, kind, ";".join([*others, str(_PROGRAM)] if wanted else others))
    # Terminals that are opened from now on then have it.
    tell = ctypes.WinDLL("user32").SendMessageTimeoutW
    tell(ctypes.c_void_p(_ALL_WINDOWS), _SETTING_CHANGED, None, "Environment", _UNLESS_HUNG, 1000, None)
