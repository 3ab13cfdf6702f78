"""The configuration, and the daemon that runs on it."""

import grp
import os
import pwd
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from agent.client import Client
from agent.doctor.findings import Finding, Patient, of_error
from agent.errors import FieldmodelError, PermissionDenied, UsageError
from agent.settings import paths, run
from agent.settings.window import Windows

SERVICE_CONFIG = Path("/etc/fieldmodel/fieldmodel.toml")
_SERVICE_USER, _CLIENT_GROUP = "fieldmodel", "fieldmodel-clients"
_HIDDEN_FROM_SERVICE = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
_PATIENCE = 5


def configuration(flags: Mapping[str, Any], config: Path | None) -> tuple[Patient, list[Finding]]:
    file = run.config_file(config)
    if file is None and not {"store", "model"} & run.gather(flags).keys() and os.path.lexists(SERVICE_CONFIG):
        file = SERVICE_CONFIG
    is_service = file == SERVICE_CONFIG
    if is_service:
        flags = {**flags, "state": flags.get("state") or str(paths.SYSTEM_STATE)}
    try:
        settings = run.load(flags, file, may_idle=True)
        Windows(settings.window)
    except UsageError as error:
        fix = "Run this with sudo." if "Permission denied" in str(error) else "Correct that."
        # All else can still be looked at.
        given = {name: value for name, value in run.gather(flags, file, b"").items() if name in ("state", "socket")}
        return Patient(run.Settings(**given), is_service=is_service), [of_error(error, fix)]
    if is_service and not settings.credentials and os.access(held := SERVICE_CONFIG.with_name("credentials"), os.R_OK):
        settings = replace(settings, credentials=held)
    patient = Patient(settings, is_service=is_service)
    if not (settings.store or settings.model):
        if file is None:
            return patient, [Finding("skipped", "None was given.", "Give the flags of `run`, or --config FILE.")]
        return patient, [Finding("failed", f"{file} names no store.", "Set `store` and `root` in it.")]
    out_of_reach = list(_out_of_reach(settings)) if is_service else []
    return patient, out_of_reach or [Finding("ok", f"{file} is sound." if file else "The settings are sound.")]


def _out_of_reach(settings: run.Settings) -> Iterator[Finding]:
    places = [place.removeprefix("file://") for place in (settings.store, settings.reports) if place]
    folders = [Path(place) for place in places if "://" not in place]
    sockets = [address.path for address in (settings.http, settings.grpc) if address]
    own = settings.credentials if settings.credentials != SERVICE_CONFIG.with_name("credentials") else None
    files = (SERVICE_CONFIG, settings.root, settings.model, settings.ca_file, own, settings.reports_credentials)
    for path in filter(None, (*files, *folders, *sockets)):
        if hidden := next((top for top in _HIDDEN_FROM_SERVICE if path.resolve().is_relative_to(top)), None):
            fix = "Put it in /run/fieldmodel." if path in sockets else "Move it, as to /etc/fieldmodel or /srv."
            yield Finding("failed", f"The service cannot see {path}, since it is in {hidden}.", fix)
        elif os.path.exists(path) and not _service_may_read(path):  # noqa: PTH110
            fix = f"Run `chgrp -R {_SERVICE_USER} {path} && chmod -R g+rX {path}`, and check the folders above it."
            yield Finding("failed", f"The service's user may not read {path}.", fix)


def _service_may_read(path: Path) -> bool:
    """Only root can try it. To others it seems so."""
    try:
        user, clients = pwd.getpwnam(_SERVICE_USER), grp.getgrnam(_CLIENT_GROUP).gr_gid
        groups = os.getgrouplist(_SERVICE_USER, user.pw_gid)
        return not subprocess.run(["test", "-r", path], user=user.pw_uid, group=clients, extra_groups=groups).returncode
    except (KeyError, OSError):
        return True


def daemon(patient: Patient) -> Iterator[Finding]:
    named = patient.settings.socket != paths.own_socket()
    try:
        with Client(patient.settings.socket if named else None, timeout=_PATIENCE) as client:
            report = client.status()
    except PermissionDenied as error:
        fix = f"Run `sudo usermod -aG {_CLIENT_GROUP} $USER`, and log in again."
        yield replace(found := of_error(error, fix), fix=fix if patient.is_service else found.fix)
        return
    except FieldmodelError as error:
        found = of_error(error, "See its log.")
        fix = "Run `systemctl restart fieldmodel`, and see `journalctl -u fieldmodel`."
        # Before a first run by hand, that is as it should be.
        yield replace(found, fix=fix) if patient.is_service else replace(found, level="warning")
        return
    live = [f"{name} version {model['version']}" for name, model in report["models"].items() if model["version"]]
    yield Finding("ok", f"It answers, and serves {', '.join(live) or 'no model yet'}.")
    for name, model in report["models"].items():
        level: Any = "warning" if model["version"] else "failed"
        if model["update"] and (problem := model["update"]["problem"]):
            fix = "Mend that; `fieldmodel update` then skips the wait."
            yield Finding(level, f"{name} version {model['update']['version']} is held up. {problem}", fix)
        for each in model["rejected"][-1:]:
            if each["version"] == model["offered"] or not model["version"]:
                fix = f"Publish a better one, or run `fieldmodel retry {name}` if the cause has passed."
                yield Finding(level, f"{name} version {each['version']} was rejected. {each['reason']}", fix)
    if trouble := report["store"]["location"] and report["store"]["error"]:
        fix = "If `store` below is ok, the service lacks what this shell has, such as a proxy or credentials."
        yield Finding("warning" if live else "failed", f"Its last poll failed. {trouble}", fix)
    yield from (Finding("warning", warning) for warning in report["warnings"])
