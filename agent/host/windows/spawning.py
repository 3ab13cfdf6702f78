"""Starts a child that is in its job, and has its token, from its first instruction.

`subprocess` can give a process neither, so this calls CreateProcess itself.
"""

import ctypes
import gc
import msvcrt
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_size_t, c_void_p, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR, WORD
from io import BufferedWriter
from typing import NoReturn

from agent.host.program import own_command as own_command
from agent.host.sandbox_spec import Sandbox
from agent.host.windows import api, exits, jobs, tokens, transport, usage
from agent.host.windows.sandbox import go_to, settle_in

assert sys.platform == "win32"


_INHERITED = (
    "PATH", "PATHEXT", "COMSPEC", "SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "PROGRAMFILES", "PROCESSOR_ARCHITECTURE",
    "NUMBER_OF_PROCESSORS", "USERNAME", "APPDATA", "TZ", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE",
)  # fmt: skip
_PRIORITIES = {"normal": 0, "low": subprocess.BELOW_NORMAL_PRIORITY_CLASS, "idle": subprocess.IDLE_PRIORITY_CLASS}
_UNICODE_ENVIRONMENT = 0x400
_EXTENDED_STARTUP = 0x80000
_NO_BUSY_CURSOR = 0x80
_HANDLE_LIST = 0x20002
_JOB_LIST = 0x2000D
_NO_ERROR_DIALOGS = 0x8003
_EVENT_MODIFY_STATE = 2

_create_process = api.declare(
    api.advapi32, "CreateProcessAsUserW", BOOL,
    HANDLE, LPCWSTR, LPWSTR, c_void_p, c_void_p, BOOL, DWORD, c_void_p, LPCWSTR, c_void_p, c_void_p,
)  # fmt: skip
_start_attributes = api.declare(
    api.kernel32, "InitializeProcThreadAttributeList", BOOL, c_void_p, DWORD, DWORD, c_void_p
)
_add_attribute = api.declare(
    api.kernel32, "UpdateProcThreadAttribute", BOOL, c_void_p, DWORD, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p
)
_end_attributes = api.declare(api.kernel32, "DeleteProcThreadAttributeList", None, c_void_p)
_set_error_mode = api.declare(api.kernel32, "SetErrorMode", DWORD, DWORD)
_exit_code = api.declare(api.kernel32, "GetExitCodeProcess", BOOL, HANDLE, c_void_p)


class _Startup(ctypes.Structure):
    """STARTUPINFOEXW."""

    _fields_ = (
        ("size", DWORD),
        ("_reserved", c_void_p),
        ("desktop", LPCWSTR),
        ("_title", c_void_p),
        ("_window", DWORD * 7),
        ("flags", DWORD),
        ("_show", WORD * 2),
        ("_descriptors", c_void_p),
        ("standard_handles", HANDLE * 3),
        ("attributes", c_void_p),
    )


class _Started(ctypes.Structure):
    """PROCESS_INFORMATION."""

    _fields_ = (("process", HANDLE), ("thread", HANDLE), ("pid", DWORD), ("_thread_id", DWORD))


class Process:
    def __init__(self, command: list[str], variables: dict[str, str], sandbox: Sandbox, channel: int) -> None:
        """It inherits `channel`, and its own standard handles and `exits` event. Nothing else."""
        with ExitStack() as theirs, ExitStack() as ours:
            self.port = ours.enter_context(api.Handle(api.create_port(api.INVALID_HANDLE, None, 0, 1)))
            # Past the machine's memory it could only make everything else thrash.
            memory = sandbox.memory or usage.total_memory()
            self.job = ours.enter_context(jobs.create(memory, self.port))
            self.running = ours.enter_context(api.Handle(api.create_event(None, True, False, None)))
            reader, writer = os.pipe()
            # Whoever reads it closes it, since closing a pipe waits for a read that is under way.
            self.output = os.fdopen(reader, "rb", buffering=0)
            nothing = os.open(os.devnull, os.O_RDONLY)
            for descriptor in (writer, nothing):
                theirs.callback(os.close, descriptor)
                os.set_inheritable(descriptor, True)
            stdin, stdout = msvcrt.get_osfhandle(nothing), msvcrt.get_osfhandle(writer)
            running = theirs.enter_context(_lend(self.running, _EVENT_MODIFY_STATE))
            startup = _Startup(sizeof(_Startup), standard_handles=(stdin, stdout, stdout))
            startup.flags = subprocess.STARTF_USESTDHANDLES | _NO_BUSY_CURSOR
            inherited = [channel, stdin, stdout, running]
            startup.attributes = theirs.enter_context(_attributes(inherited, self.job))
            identity = tokens.identity_for(sandbox) if sandbox.confined else None
            if identity:
                theirs.enter_context(identity.token)
                startup.desktop = tokens.desktop()
            variables = variables | {exits.EVENT_VARIABLE: str(running)}
            started = _create(identity, command, variables, _PRIORITIES[sandbox.priority], startup)
            api.close_handle(started.thread)
            self.handle = ours.enter_context(api.Handle(started.process))
            self.pid: int = started.pid
            self._held = ours.pop_all()

    def poll(self) -> int | None:
        if not api.is_signalled(self.handle):
            return None
        code = DWORD()
        _exit_code(self.handle, byref(code))
        return code.value

    def close(self) -> None:
        """That kills whatever is left in its job."""
        self._held.close()


Spawned = tuple[Process, transport.Connection]


@contextmanager
def _lend(handle: api.Handle, rights: int) -> Iterator[int]:
    """A copy with only these rights, which a child can inherit."""
    with api.Handle() as copy:
        api.duplicate_handle(api.CURRENT_PROCESS, handle, api.CURRENT_PROCESS, byref(copy), rights, True, 0)
        assert copy.value
        yield copy.value


@contextmanager
def _attributes(inherited: list[int], job: api.Handle) -> Iterator[int]:
    # Two attributes take 72 bytes.
    attributes = ctypes.create_string_buffer(256)
    _start_attributes(attributes, 2, 0, byref(c_size_t(len(attributes))))
    lists = {_HANDLE_LIST: (HANDLE * len(inherited))(*inherited), _JOB_LIST: (HANDLE * 1)(job.value)}
    try:
        for kind, handles in lists.items():
            _add_attribute(attributes, 0, kind, handles, sizeof(handles), None, None)
        yield ctypes.addressof(attributes)
    finally:
        _end_attributes(attributes)


def _create(
    identity: tokens.Identity | None, command: list[str], variables: dict[str, str], priority: int, startup: _Startup
) -> _Started:
    command, variables = _without_launcher(command, variables)
    line = ctypes.create_unicode_buffer(subprocess.list2cmdline(command))
    block = ctypes.create_unicode_buffer("".join(f"{name}={variables[name]}\0" for name in sorted(variables)) + "\0")
    flags = subprocess.DETACHED_PROCESS | _UNICODE_ENVIRONMENT | _EXTENDED_STARTUP | priority
    token, access_list = identity or (None, None)
    own = byref(api.SecurityAttributes(access_list))
    started = _Started()
    # The child inherits this. A missing library would otherwise be reported in a dialog that nobody sees.
    _set_error_mode(_NO_ERROR_DIALOGS)
    _create_process(
        token, command[0], line, own, own, True, flags, block, _neutral_folder(), byref(startup), byref(started)
    )
    return started


def _neutral_folder() -> str:
    """No process can start in a folder with a long path, so a child goes to its own afterwards."""
    return os.environ["SYSTEMROOT"]


def _without_launcher(command: list[str], variables: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """A virtual environment's python.exe only starts the real one, which is the process that we must know."""
    real = getattr(sys, "_base_executable", sys.executable)
    if command[0] != sys.executable or real == sys.executable or getattr(sys, "frozen", False):
        return command, variables
    return [real, *command[1:]], variables | {"__PYVENV_LAUNCHER__": sys.executable}


def inherited_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


def spawn(command: list[str], folder: str, variables: dict[str, str], sandbox: Sandbox) -> Spawned:
    channel, theirs = transport.stream_pair()
    with theirs, ExitStack() as unless_started:
        unless_started.enter_context(channel)
        theirs.set_inheritable(True)
        process = Process([*command, str(theirs.fileno())], variables, sandbox, theirs.fileno())
        unless_started.callback(process.close)
        transport.set_peer(channel, process.pid)
        unless_started.pop_all()
    return process, channel


def start_early_worker(command: list[str], variables: dict[str, str]) -> None:
    """There is none, since a child's token depends on its sandbox."""


def take_early_worker() -> Spawned | None:
    return None


def stop_early_worker() -> None:
    pass


class Fork:
    """A new process, in our job and with our token, which is sent `work` as a pickle."""

    def __init__(self, work: Callable[[BufferedWriter], None]) -> None:
        order = pickle.dumps((os.getcwd(), work))  # noqa: PTH109
        self._running = api.Handle(api.create_event(None, True, False, None))
        with _lend(self._running, _EVENT_MODIFY_STATE) as lent:
            variables = {**os.environ, exits.EVENT_VARIABLE: str(lent)}
            command, variables = _without_launcher([*own_command(), "_fork"], variables)
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=sys.__stderr__,
                cwd=_neutral_folder(),
                env=variables,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [lent]}),
                creationflags=subprocess.DETACHED_PROCESS,
            )
        assert self._process.stdin and self._process.stdout
        self.pid = self._process.pid
        self.output = self._process.stdout
        self._chunks: queue.SimpleQueue[bytes] | None = None
        # If it has died, `output` ends and `wait` says how.
        with suppress(OSError), self._process.stdin as pipe:
            pipe.write(order)

    def read(self, seconds: float) -> bytes | None:
        # Windows cannot wait on this kind of pipe for a limited time.
        if self._chunks is None:
            self._chunks = queue.SimpleQueue()
            threading.Thread(target=_pass_on, args=(os.dup(self.output.fileno()), self._chunks), daemon=True).start()
        with suppress(queue.Empty):
            return self._chunks.get(timeout=seconds)
        return None

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> str | None:
        self.output.close()
        code = self._process.wait()
        with self._running:
            if exits.was_killed(code, self._running) or exits.is_lack_of_memory(code):
                return None
        return exits.name_of_crash(code) or f"exit status {code}"


def _pass_on(descriptor: int, chunks: queue.SimpleQueue[bytes]) -> None:
    with os.fdopen(descriptor, "rb", buffering=0) as pipe:
        while chunk := pipe.read(2**20):
            chunks.put(chunk)
    chunks.put(b"")


def be_fork() -> NoReturn:
    """The other end of `Fork`."""
    settle_in()
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    del sys.argv[1:]
    # Unpickling imports what the work needs. That makes many objects which stay, and collections would only walk them.
    gc.disable()
    folder, work = pickle.loads(sys.stdin.buffer.read())
    gc.freeze()
    gc.enable()
    go_to(folder)
    with pipe:
        work(pipe)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
