"""Checks of the configuration, of what the service can reach, and of the running daemon."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from agent.client import Client
from agent.doctor.findings import CheckContext, Finding, Level, from_error
from agent.errors import FieldmodelError, PermissionDenied, UsageError
from agent.host import conventions, service, users
from agent.settings import paths, run
from agent.settings.paths import SERVICE_CONFIG, SERVICE_USER
from agent.settings.window import UpdateWindows
from agent.store.locations import folder_at

_TIMEOUT_SECONDS = 5


def configuration(flags: Mapping[str, Any], config: Path | None) -> tuple[CheckContext, list[Finding]]:
    file = run.config_file(config)
    if file is None and not {"store", "model"} & run.gather(flags).keys() and paths.has_service():
        file = SERVICE_CONFIG
    is_service = file == SERVICE_CONFIG
    if is_service:
        socket = os.environ.get("FIELDMODEL_SOCKET") or conventions.SERVICE_SOCKET
        unit_paths = {"state": paths.SYSTEM_STATE, "socket": socket}
        flags = {**flags, **{name: flags.get(name) or str(path) for name, path in unit_paths.items()}}
    try:
        settings = run.load(flags, file, may_idle=True)
        UpdateWindows(settings.window)
    except UsageError as error:
        fix = f"Run this {conventions.AS_ADMINISTRATOR}." if "Permission denied" in str(error) else "Correct that."
        if is_service and not os.path.lexists(SERVICE_CONFIG):
            fix = f"Write it again. {paths.SYSTEM_STATE}/last-good.toml is a copy, if it has ever been sound."
        # All else can still be looked at.
        given = {name: value for name, value in run.gather(flags, file, b"").items() if name in ("state", "socket")}
        return CheckContext(run.Settings(**given), is_service=is_service), [from_error(error, fix)]
    service_credentials = SERVICE_CONFIG.with_name("credentials")
    if is_service and not settings.credentials and os.access(service_credentials, os.R_OK):
        settings = replace(settings, credentials=service_credentials)
    context = CheckContext(settings, is_service=is_service)
    if not (settings.store or settings.model):
        if file is None:
            return context, [Finding("skipped", "None was given.", "Give the flags of `run`, or --config FILE.")]
        return context, [Finding("failed", f"{file} names no store.", "Set `store` and `root` in it.")]
    problems = list(_access_problems(settings)) if is_service else []
    return context, problems or [Finding("ok", f"{file} is sound." if file else "The settings are sound.")]


def _access_problems(settings: run.Settings) -> Iterator[Finding]:
    folders = []
    for place in filter(None, (settings.store, settings.reports)):
        # The check of the store reports a URL that is not valid.
        with suppress(UsageError):
            folders.append(folder_at(place))
    sockets = [address.path for address in (settings.http, settings.grpc) if address]
    passed = [SERVICE_CONFIG.with_name(name) for name in run.PASSED_BY_SYSTEMD]
    own = [path for path in (settings.credentials, settings.reports_credentials) if path not in passed]
    files = (SERVICE_CONFIG, settings.root, settings.model, settings.ca_file, *own)
    for path in passed:
        if path.exists() and service.is_public(path):
            yield Finding("warning", f"Every user may read {path}.", f"Run `{conventions.to_close(path)}`.")
    if paths.SYSTEM_STATE.is_symlink():
        fix = "Make it a folder again, and mount the other there."
        yield Finding("failed", f"{paths.SYSTEM_STATE} is a link, which systemd refuses.", fix)
    for path in filter(None, (*files, *folders, *sockets)):
        if hidden := paths.hidden_in(path):
            fix = f"Put it under {'/run/fieldmodel' if path in sockets else conventions.SEEN_BY_SERVICE}."
            yield Finding("failed", f"The service cannot see {path}, since it is in {hidden}.", fix)
        elif os.path.exists(path) and not _service_may("-r", path):  # noqa: PTH110
            closed = next((up for up in reversed(path.resolve().parents) if not _service_may("-x", up)), None)
            command = f"chmod a+x {shlex.quote(str(closed))}" if closed else conventions.to_let_service_read(path)
            fix = f"Run `{command}`."
            yield Finding("failed", f"The service's user may not read {path}.", fix)


def _service_may(test: str, path: Path) -> bool:
    return users.may(SERVICE_USER, conventions.CLIENT_GROUP, test, path)


def daemon(context: CheckContext) -> Iterator[Finding]:
    named = context.settings.socket not in (paths.own_socket(), conventions.SERVICE_SOCKET)
    # A call to its socket would have systemd start it.
    if context.is_service and not named and service.is_stopped():
        yield Finding("failed", "The service is stopped.", f"Run `{conventions.START}`.")
        return
    try:
        with Client(
            context.settings.socket if named or context.is_service else None, timeout=_TIMEOUT_SECONDS
        ) as client:
            status = client.status()
    except PermissionDenied as error:
        fix = f"Run `{conventions.JOIN_GROUP}`, and log in again."
        found = from_error(error, fix)
        yield replace(found, fix=fix) if context.is_service else found
        return
    except FieldmodelError as error:
        found = from_error(error, "See its log.")
        fix = f"Run `{conventions.RESTART}`, and see {conventions.LOG}."
        # Before a first run by hand, that is as it should be.
        yield replace(found, fix=fix) if context.is_service else replace(found, level="warning")
        return
    yield from status_findings(status, is_service=context.is_service)


def status_findings(status: dict[str, Any], *, is_service: bool) -> Iterator[Finding]:
    """What is amiss in a daemon's status."""
    live = [f"{name} version {model['version']}" for name, model in status["models"].items() if model["version"]]
    starting = "".join(f" {name} is starting." for name, m in status["models"].items() if m["state"] == "starting")
    yield Finding("ok", f"It answers, and serves {', '.join(live) or 'no model yet'}.{starting}")
    for name, model in status["models"].items():
        level: Level = "warning" if model["version"] else "failed"
        update = model["update"]
        if update and update["problem"]:
            fix = "Mend that; `fieldmodel update` then skips the wait."
            yield Finding(level, f"{name} version {update['version']} is held up. {update['problem']}", fix)
        for each in model["rejected"][-1:]:
            if each["version"] == model["offered"] or not model["version"]:
                fix = f"Publish a better one, or run `fieldmodel retry {name}` if the cause has passed."
                yield Finding(level, f"{name} version {each['version']} was rejected. {each['reason']}", fix)
    trouble = status["store"]["error"]
    if trouble and status["store"]["location"]:
        fix = (
            "If `store` and `trust` below are ok, restart the daemon, so that it reads its root file and credentials "
            "again. If it still fails, it lacks what this shell has, such as a proxy."
        )
        yield Finding("warning" if live else "failed", f"Its last poll failed. {trouble}", fix)
    for warning in status["warnings"]:
        is_shut_out = is_service and "cannot be sent" in warning and "Read-only" in warning
        fix = "Name that folder in `ReadWritePaths=`, with `systemctl edit fieldmodel`."
        yield Finding("warning", warning, fix if is_shut_out else None)
