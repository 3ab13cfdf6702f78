"""What belongs to one operating system stays in agent/host."""

import ast

from tests.support.processes import REPO

MODULES = {"fcntl", "grp", "pwd", "resource", "select", "signal", "uvloop"}
NAMES = {
    "AF_UNIX", "add_signal_handler", "create_unix_connection", "create_unix_server", "fork", "geteuid", "killpg",
    "memfd_create", "open_unix_connection", "posix_fadvise", "posix_fallocate", "recv_fds", "recvmsg",
    "sched_getaffinity", "send_fds", "sendmsg", "statvfs",
}  # fmt: skip
ALLOWED = set()


def uses_of_the_system(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from MODULES & {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from MODULES & {node.module}
        elif isinstance(node, ast.Attribute) and node.attr in NAMES:
            yield node.attr
        elif isinstance(node, ast.Constant) and str(node.value).startswith("/proc/self"):
            yield node.value


def test_no_other_package_calls_the_system_itself():
    assert set(uses_of_the_system("import fcntl, os\nos.fork()")) == {"fcntl", "fork"}
    files = [
        path.relative_to(REPO) for package in ("agent", "model_contracts") for path in REPO.glob(f"{package}/**/*.py")
    ]
    outside = [path for path in files if not path.is_relative_to("agent/host")]
    assert {(str(path), use) for path in outside for use in uses_of_the_system((REPO / path).read_text())} == ALLOWED
