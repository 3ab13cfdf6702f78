"""Confinement on Linux, which a child applies to itself.

No other thread may exist when `enter` is called, since Landlock and seccomp bind only the calling thread and those that
it starts later. From then on, the child and its descendants:

- read only the system's libraries, our own code and `Sandbox.readable`, and write only in `Sandbox.writable` and
  `Sandbox.cache` (Landlock);
- open no connection, trace no process and change no file's attributes (seccomp). They talk through the descriptors that
  they were given. A GPU's worker may also bind a unix socket and use the driver's devices, and a delegate's
  may use those that the settings name;
- have no capability but root's way past file modes, and can gain none;
- cannot leave their process group, which the kernel kills when the parent dies, however it dies.

A mechanism that the kernel lacks is skipped. One that is there but fails to apply ends the child.
"""

import ctypes
import errno
import fcntl
import glob
import os
import resource
import select
import signal
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import agent
import model_contracts
from agent.host.linux import gpu
from agent.host.sandbox_spec import Gap, Sandbox

assert sys.platform == "linux"

PROCESS_TABLE: tuple[str, ...] = ("/proc",)

IF_CONFINING_FAILS = 'Allow the landlock, seccomp and capset system calls, or set `confinement = "off"`.'
IF_IT_READS = IF_IT_READS_SECRETS = IF_IT_WRITES = Gap(
    "Landlock does not work here, so a model's code can read all that the daemon can.",
    "Use Linux 5.13 or later, with landlock in the `lsm=` list of its command line.",
)
IF_IT_OPENS_SOCKETS = Gap(
    "seccomp does not work here, so a model's code can use the network.",
    "Use a 64-bit kernel that was built with CONFIG_SECCOMP_FILTER.",
)

_SYSTEM = (
    "/usr", "/lib", "/lib64", "/bin", "/nix/store", "/sys/devices/system", "/sys/fs/cgroup", "/sys/kernel/mm",
    "/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/sys/vm", "/dev/urandom", "/dev/random",
    "/etc/ld.so.cache", "/etc/localtime", "/etc/os-release", "/etc/passwd", "/etc/mime.types",
)  # fmt: skip
_ABOUT_DEVICES = ("/sys/bus", "/sys/class", "/sys/devices", "/run/udev/data")


go_to = os.chdir


def has_other_threads() -> bool:
    return len(os.listdir("/proc/self/task")) > 1  # noqa: PTH208


def enter(sandbox: Sandbox) -> None:
    _die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(sandbox.oom_score))
    # The parent puts a child in the idle class, since only it may take one out again.
    if sandbox.priority == "low":
        with suppress(OSError):
            os.nice(5)
    if sandbox.confined:
        readable = [*map(Path, (*_SYSTEM, *sandbox.readable)), *_python_installation()]
        writable = [Path(path) for path in (sandbox.writable, sandbox.cache, os.devnull) if path]
        if sandbox.gpu:
            readable = readable + gpu.readable()
            writable = writable + gpu.writable()
        if sandbox.devices:
            readable += map(Path, _ABOUT_DEVICES)
            writable += (Path(found) for pattern in sandbox.devices for found in glob.glob(pattern))  # noqa: PTH207
        confine(readable, writable, gpu=sandbox.gpu)


def _die_with_parent() -> None:
    """Standard input is a pipe from the parent. Have the kernel kill this whole process group when it closes."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        os._exit(1)


def _python_installation() -> list[Path]:
    packages = [Path(package.__path__[0]) for package in (agent, model_contracts)]
    prefixes = [Path(prefix) / "lib" for prefix in (sys.prefix, sys.base_prefix)]
    # An editable install puts a whole checkout on the path, and a checkout may hold keys.
    checkout = packages[0].parent if (packages[0].parent / "pyproject.toml").exists() else None
    return [*packages, *prefixes, Path(sys.executable), *(p for p in map(Path, sys.path) if p != checkout)]


_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long

_PR_GET_SECCOMP = 21
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446

_EXECUTE = 1
_WRITE_FILE = 2
_READ_FILE = 4
_READ_DIR = 8
_TRUNCATE = 1 << 14
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SCOPE_SIGNALS = 2
_AF_UNIX = 1
_SOCK_STREAM = 1
_SOCK_SEQPACKET = 5
_SOCK_TYPE_MASK = 0xF

# One BPF instruction: its code, the jumps if true and if false, and its operand.
_Step = tuple[int, int, int, int]
_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# System call numbers on (x86_64, aarch64).
_REFUSED = {
    "socket": (41, 198), "connect": (42, 203), "bind": (49, 200), "io_uring_setup": (425, 425),
    "ptrace": (101, 117), "process_vm_readv": (310, 270), "process_vm_writev": (311, 271), "pidfd_getfd": (438, 438),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    # Leaving the process group would be a way to outlive the supervisor.
    "setsid": (112, 157), "setpgid": (109, 154),
    # Landlock covers this one only from Linux 6.2.
    "truncate": (76, 45),
}  # fmt: skip
# The calls that open a file, each with the place of its flags among its arguments.
_OPENING = {"open": ((2, None), 1), "openat": ((257, 56), 2)}
_OPENAT2 = 437
_SOCKETPAIR = (53, 199)
# Landlock does not cover a file's attributes. These pretend to work, because copying a file ends with them.
_IGNORED = {
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16), "removexattrat": (466, 466),
}  # fmt: skip


def missing_confinement() -> list[str]:
    """The mechanisms that this kernel lacks."""
    return [name for name, present in (("Landlock", _landlock_abi() > 0), ("seccomp", _has_seccomp())) if not present]


def confine(readable: Iterable[Path], writable: Iterable[Path], *, gpu: bool = False) -> None:
    """Apply what the kernel has. Call this before any thread starts: it binds this thread and its descendants."""
    _drop_capabilities()
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    if (abi := _landlock_abi()) > 0:
        _apply_landlock(abi, readable, writable)
    if _has_seccomp():
        _apply_seccomp(gpu)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Could not confine the process: {os.strerror(ctypes.get_errno())}")
    return result


def _syscall(*arguments: int | bytes | None) -> int:
    return int(_libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _prctl(option: int, first: int = 0, second: int = 0) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))))


def _landlock_abi() -> int:
    return _syscall(_CREATE_RULESET, None, 0, 1)


def _has_seccomp() -> bool:
    return os.uname().machine in _AUDIT_ARCH and ctypes.sizeof(ctypes.c_void_p) == 8 and _prctl(_PR_GET_SECCOMP) >= 0


def _drop_capabilities() -> None:
    """Keep only root's way past file modes, which Landlock still bounds: a model folder may be another user's."""
    keep = 0b110 if os.geteuid() == 0 else 0
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    held = ctypes.create_string_buffer(24)
    _checked(_libc.capget(header, held))
    keep &= struct.unpack_from("I", held, 4)[0]
    _checked(_libc.capset(header, struct.pack("6I", keep, keep, 0, 0, 0, 0)))


def _apply_landlock(abi: int, readable: Iterable[Path], writable: Iterable[Path]) -> None:
    handled = (1 << {1: 13, 2: 14}.get(abi, 15)) - 1
    attributes = struct.pack("QQQ", handled, 0, _SCOPE_SIGNALS) if abi >= 6 else struct.pack("Q", handled)
    ruleset = _checked(_syscall(_CREATE_RULESET, attributes, len(attributes), 0))
    for paths, rights in ((readable, _READ), (writable, handled)):
        for path in paths:
            with suppress(FileNotFoundError, PermissionError, NotADirectoryError):
                descriptor = os.open(path, os.O_PATH)
                allowed = rights if path.is_dir() else rights & _FOR_FILES
                _checked(_syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0))
                # A rule is tied to an inode, and /proc makes new ones for entries that nobody holds open.
                if not path.is_relative_to("/proc"):
                    os.close(descriptor)
    _checked(_syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _apply_seccomp(gpu: bool) -> None:
    machine = os.uname().machine
    column = list(_AUDIT_ARCH).index(machine)
    load = 0x20
    if_equal = 0x15
    if_at_least = 0x35
    keep_bits = 0x54
    give = 0x06
    allow = 0x7FFF0000
    fail_with = 0x00050000
    refuse = (give, 0, 0, fail_with | errno.EPERM)
    # Other ABIs (i386, x32) number their calls differently, so they are refused whole.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, _AUDIT_ARCH[machine]), refuse]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]
    if gpu:
        # CUDA will not start unless it can bind a unix socket. It then looks for an MPS server, and can do without.
        socket, connect, bind = (_REFUSED[name][column] for name in ("socket", "connect", "bind"))
        program += [(if_equal, 0, 8, socket), (load, 0, 0, 16), (if_equal, 0, 5, _AF_UNIX)]
        # Not one for datagrams, which could send to any address without connecting.
        program += [(load, 0, 0, 24), (keep_bits, 0, 0, _SOCK_TYPE_MASK)]
        program += [(if_equal, 1, 0, _SOCK_STREAM), (if_equal, 0, 1, _SOCK_SEQPACKET), (give, 0, 0, allow), refuse]
        program += [(if_equal, 0, 1, bind), (give, 0, 0, allow)]
        program += [(if_equal, 0, 1, connect), (give, 0, 0, fail_with | errno.ENOENT)]

    def by_argument(number: int, place: int, bits: int, values: list[int], if_among: _Step, otherwise: _Step) -> None:
        """Decide a system call by whether these bits of one argument are among `values`."""
        steps = [(load, 0, 0, 16 + 8 * place), (keep_bits, 0, 0, bits)]
        for value in values:
            steps += [(if_equal, 0, 1, value), if_among]
        steps.append(otherwise)
        program.extend([(if_equal, 0, len(steps), number), *steps])

    permit = (give, 0, 0, allow)
    # Before Linux 6.2, Landlock lets a file be emptied by an open that does not ask to write.
    emptying = [os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | os.O_ACCMODE]
    for numbers, place in _OPENING.values():
        if (number := numbers[column]) is not None:
            by_argument(number, place, os.O_TRUNC | os.O_ACCMODE, emptying, refuse, permit)
    # Its flags lie in memory, which seccomp cannot read. Callers take it to be missing, and use openat.
    program += [(if_equal, 0, 1, _OPENAT2), (give, 0, 0, fail_with | errno.ENOSYS)]
    # One of a pair of datagram sockets can still send to any address.
    by_argument(_SOCKETPAIR[column], 1, _SOCK_TYPE_MASK, [_SOCK_STREAM, _SOCK_SEQPACKET], permit, refuse)
    for calls, verdict in ((_REFUSED, refuse), (_IGNORED, (give, 0, 0, fail_with))):
        for numbers in calls.values():
            if (number := numbers[column]) is not None:
                program += [(if_equal, 0, 1, number), verdict]
    program.append(permit)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    described = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _checked(_prctl(_PR_SET_SECCOMP, 2, ctypes.addressof(described)))
