"""Checks of the machine: disk, memory, confinement and engines."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agent.doctor import probe
from agent.doctor.findings import CheckContext, Finding, Level
from agent.errors import DeviceFault
from agent.host import files, gpu, sandbox, usage
from agent.install import runtimes
from model_contracts.engines import AUTO, ENGINES, WINOGRAD

_MB = 10**6
_LEAST_DISK = 5 * _MB
_SPARE_DISK = 100 * _MB
_FOR_BUILDER = 600 * _MB
_FOR_WORKER = 100 * _MB
# What to import, where importing the package itself would load no native code.
_MODULES = {"ai_edge_litert": "ai_edge_litert.interpreter"}


def disk(context: CheckContext) -> Iterator[Finding]:
    state = context.settings.state
    there = next(path for path in (state, *state.parents) if os.path.exists(path))  # noqa: PTH110
    read_only = files.is_mounted_read_only(there)
    # The service has its own user, so what this one may do says nothing.
    may_write = context.is_service or os.access(there, os.W_OK | os.X_OK)
    if not there.is_dir() or read_only or not may_write:
        fix = "Check the disk for errors, and mount it for writing." if read_only else "Choose another `state`."
        yield Finding("failed", f"{state} cannot be written to.", fix)
        return
    free = shutil.disk_usage(there).free
    held = _size_of(state / "blobs")
    text = f"{free // _MB} MB are free for {state}."
    # A release on its way takes three times its weights, and the next is likely to be as large as the last.
    wanted = max(_SPARE_DISK, 3 * held)
    if free < wanted:
        yield Finding("failed" if free < _LEAST_DISK else "warning", text, f"Free {wanted // _MB} MB, for updates.")
    else:
        yield Finding("ok", text)
    if files.file_system_of(there) in ("tmpfs", "ramfs"):
        text = f"{state} is in memory, so after a power cut nothing answers until the store is reached."
        yield Finding("warning", text, "Put it on a disk.")


def _size_of(folder: Path) -> int:
    with suppress(OSError):
        return sum(path.stat().st_size for path in folder.iterdir())
    return 0


def memory(context: CheckContext) -> Iterator[Finding]:
    available = usage.available_memory()
    if available is None:
        yield Finding("warning", "/proc/meminfo cannot be read.", "Mount /proc, or no build is stopped in time.")
        return
    text = f"{available // _MB} MB are available"
    cap = context.settings.build_memory
    slim = "Use fieldmodel-slim, with releases that were published with --prebuild."
    needs = f"{_FOR_BUILDER // _MB} MB plus four times its weights"
    if available < _FOR_WORKER:
        fix = 'Free some, or set `swap = "stop-first"`.'
        yield Finding("failed", f"{text}, and a swap starts a second worker of some {_FOR_WORKER // _MB} MB.", fix)
    elif runtimes.can_build() and available < _FOR_BUILDER:
        yield Finding("warning", f"{text}, and a build needs {needs}.", f"Free some. {slim}")
    elif runtimes.can_build() and cap and cap < _FOR_BUILDER:
        yield Finding("warning", f"A build needs {needs}.", "Raise `build_memory`.")
    else:
        yield Finding("ok", f"{text}.")


def confinement(context: CheckContext) -> Iterator[Finding]:
    setting = context.settings.confinement
    if setting == "off":
        yield Finding("warning", "It is switched off.", 'Set `confinement = "auto"`.')
        return
    try:
        outcome = probe.attempt(None, confined=True)
    except DeviceFault as fault:
        yield Finding("failed", f"A confined process {fault}.", sandbox.IF_CONFINING_FAILS)
        return
    level: Level = "failed" if setting == "require" else "warning"
    tried = (
        (outcome.reads_secrets, sandbox.IF_IT_READS_SECRETS),
        (outcome.writes_outside, sandbox.IF_IT_WRITES),
        (outcome.reads_outside, sandbox.IF_IT_READS),
        (outcome.opens_sockets, sandbox.IF_IT_OPENS_SOCKETS),
    )
    gaps = dict.fromkeys(gap for got_through, gap in tried if got_through)
    for gap in gaps:
        yield Finding(level, gap.text, gap.fix)
    if not gaps:
        yield Finding("ok", "A confined process could neither read a file outside its folder nor open a socket.")


def engines(context: CheckContext) -> Iterator[Finding]:
    settings = context.settings
    usable = runtimes.engines_for(settings.engine_options)
    if not usable:
        absent = runtimes.absence("litert" if settings.engine == AUTO else settings.engine)
        yield Finding("failed", f"No engine can run. {absent}", "Install it, or change `engine`.")
    modules = [ENGINES[name].runtime for name in usable]
    if runtimes.can_build():
        modules.append("tensorflow")
    for runtime in dict.fromkeys(modules):
        try:
            outcome = probe.attempt(_MODULES.get(runtime, runtime), confined=settings.confined)
        except DeviceFault as fault:
            yield Finding("failed", f"A process that imported {runtime} {fault}.", _fix_for(str(fault)))
            continue
        names = ", ".join(name for name in usable if ENGINES[name].runtime == runtime) or "building"
        yield Finding("ok", f"{runtime} {outcome.version} loads, for {names}.")
    if not runtimes.can_build():
        level: Level = "failed" if settings.model else "ok"
        text = "There is no TensorFlow, so this device takes only releases that were published with --prebuild."
        yield Finding(level, text, "Install the full fieldmodel." if settings.model else None)
    if "litert" in usable and settings.engine_options.admits(WINOGRAD) and WINOGRAD not in usable:
        text = "Winograd convolutions were not compiled, so some picture models take up to twice as long."
        yield Finding("warning", text, "Install a C compiler, and then fieldmodel again.")
    if gpu.is_present() and settings.gpu != "off" and not any(ENGINES[name].gpu for name in usable):
        page = "install" if getattr(sys, "frozen", False) else "engines"
        yield Finding("warning", "There is a GPU, but no engine for it.", f"docs/{page}.md says what to install.")
    elif gpu.is_present() and context.is_service and gpu.is_hidden_from_service():
        yield Finding("warning", "The service cannot see the GPU.", "Install the gpu.conf that came with it.")


def _fix_for(ending: str) -> str:
    if "Illegal instruction" in ending:
        return "This CPU is too old for it. If it is TensorFlow, use fieldmodel-slim."
    return "Free some memory, or use fieldmodel-slim." if "memory" in ending else "Install fieldmodel again."
