"""What belongs to one operating system stays in agent/host, and no other file asks which system it is on."""

import ast
import re

import pytest

from tests.support.processes import REPO

MODULES = {
    "curses", "fcntl", "grp", "posix", "pty", "pwd", "resource", "select", "signal", "syslog", "termios", "tty",
    "uvloop", "_overlapped", "_winapi", "msvcrt", "nt", "winreg", "ctypes.wintypes",
}  # fmt: skip
SIDES = ("agent.host.linux", "agent.host.windows")
# Under whatever owner.
NAMES = {
    "AF_UNIX", "add_reader", "add_signal_handler", "add_writer", "create_unix_connection", "create_unix_server",
    "hardlink_to", "madvise", "open_unix_connection", "recv_fds", "recvmsg", "recvmsg_into", "send_fds", "sendmsg",
    "st_blocks", "st_gid", "st_uid", "start_unix_server", "symlink_to", "WinDLL", "windll", "winerror",
}  # fmt: skip
OWNED = re.compile(
    r"""sys\.(platform|getwindowsversion) | platform\.(system|uname|win32_ver|libc_ver)
    | os\.(name|uname|fork|kill(pg)?|nice|sysconf|[gs]ete?[ug]id|getloadavg|memfd_create|statvfs|f?chown|fchmod|mkfifo
        |(sym)?link|p(read|write)v?|(read|write)v|fdatasync|sendfile|[gs]et_blocking|wait(id)?|(posix|sched)_\w+
        |O_(?!(RDONLY|WRONLY|RDWR|APPEND|CREAT|EXCL|TRUNC)$)\w+)
    | mmap\.(MAP|PROT|MADV)_\w+ | socket\.(MSG_(DONTWAIT|NOSIGNAL)|SO_PEERCRED|SO_REUSEPORT|TCP_(CORK|QUICKACK))""",
    re.VERBOSE,
)
PLACES = re.compile(r"/(proc|sys|dev)(/\S*)?|\S*\.(so|dll)")
ALLOWED = {
    # Only after `has_other_threads`, which is never so on Windows.
    ("agent/cli/hidden.py", "os.execv"),
    # An example of a setting.
    ("agent/settings/template.py", "/dev/apex_*"),
}


def uses_of_the_system(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from filter(_is_foreign, (alias.name for alias in node.names))
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from filter(_is_foreign, (node.module, *(f"{node.module}.{alias.name}" for alias in node.names)))
        elif isinstance(node, ast.Attribute):
            name = f"{getattr(node.value, 'id', '')}.{node.attr}"
            if node.attr in NAMES or _is_foreign(name) or name == "os.execv":
                yield name
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and PLACES.fullmatch(node.value):
            yield node.value
        elif isinstance(node, ast.Call) and _leaves_out_the_encoding(node):
            yield f"{node.func.attr} without an encoding"


def _is_foreign(name):
    return name in MODULES or name.startswith(SIDES) or bool(OWNED.fullmatch(name))


def _leaves_out_the_encoding(call):
    """Windows would use its code page."""
    place = {"read_text": 0, "write_text": 1}.get(getattr(call.func, "attr", None))
    return place is not None and len(call.args) <= place and not any(each.arg == "encoding" for each in call.keywords)


@pytest.mark.parametrize(
    "source",
    [
        "import fcntl", "from signal import SIGKILL", "from os import fork", "from agent.host import windows",
        "os.open(path, os.O_NOFOLLOW)", "sys.platform == 'win32'", "os.name", "open('/dev/shm/x')",
        "self.loop.add_reader(1, print)", "path.read_text()", "path.write_text(text)", "glob('*.so')",
    ],
)  # fmt: skip
def test_each_kind_of_use_is_noticed(source):
    assert list(uses_of_the_system(source))


def test_no_other_package_calls_the_system_itself():
    found = {
        (path.relative_to(REPO).as_posix(), use)
        for package in ("agent", "model_contracts")
        for path in REPO.glob(f"{package}/**/*.py")
        if not path.is_relative_to(REPO / "agent/host")
        for use in uses_of_the_system(path.read_text("utf-8"))
    }
    assert found == ALLOWED
