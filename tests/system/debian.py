"""A bare Debian with a real systemd as its first process, in namespaces of its own."""

import os
import secrets
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.processes import PATIENCE, REPO, wait_for

_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# /sys and /proc/sys are read-only, so that it can change nothing of this machine's. Its mounts are shared only among
# its own services, as credentials need.
_BOOT = f"""
mount --bind "$0" "$0"
cd "$0"
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs run
mount -t tmpfs -o mode=755 tmpfs dev
for node in null:3 zero:5 full:7 random:8 urandom:9; do mknod -m 666 dev/${{node%:*}} c 1 ${{node#*:}}; done
mkdir dev/shm dev/pts
mount -t tmpfs tmpfs dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ip link set lo up
pivot_root . mnt
umount --lazy /mnt
mount --make-rshared /
exec setpriv --bounding-set=-sys_time,-sys_module,-sys_rawio,-sys_boot,-syslog \
  env -i {_PATH} container=other /lib/systemd/systemd --unit=multi-user.target
"""


def _own_cgroup():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    top = next(fields[1] for fields in mounts if fields[2] == "cgroup2")
    return Path(top + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


class Debian:
    def __init__(self, root):
        self.root, self._process = root, None
        subprocess.run(["cp", "-aH", REPO / ".tools/debian-root", root], check=True)
        # Nothing starts but the journal, and what the test installs.
        for units in ("etc/systemd/system", "lib/systemd/system"):
            for link in (root / units).glob("*.target.wants/*"):
                if not link.name.startswith(("systemd-journald.", "systemd-journald-dev-log.")):
                    link.unlink()
        (root / "etc/dpkg/dpkg.cfg.d/quick").write_text("force-unsafe-io\n")

    def boot(self):
        self._cgroup = _own_cgroup() / f"fieldmodel-test-{secrets.token_hex(4)}"
        self._cgroup.mkdir()
        join = ["sh", "-ec", 'echo $$ > "$0/cgroup.procs"; exec setpriv --pdeathsig=KILL "$@"', self._cgroup]
        private = ["unshare", "--fork", "--kill-child", "--pid", "--mount", "--net", "--uts", "--ipc", "--cgroup"]
        self._process = subprocess.Popen(
            [*join, *private, "sh", "-ec", _BOOT, self.root], stdin=subprocess.DEVNULL, env={"PATH": _PATH[5:]}
        )

        def is_up():
            assert self._process.poll() is None, "It did not boot."
            if first := [child for child in psutil.Process(self._process.pid).children() if child.name() == "systemd"]:
                self.pid = first[0].pid
            return first and self.path("/run/systemd/private").exists()

        wait_for(is_up)
        assert self.run("systemctl is-system-running --wait", expect=None) == "running", self.journal()

    def cut_power(self):
        if self._process is None:
            return
        for child in psutil.Process(self._process.pid).children() if self._process.poll() is None else ():
            child.kill()
        self._process.wait()
        self._process = None

        def is_removed():
            for folder, _, _ in os.walk(self._cgroup, topdown=False):
                with suppress(OSError):
                    Path(folder).rmdir()
            return not self._cgroup.exists()

        wait_for(is_removed)

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root{inside}")

    def run(self, script, expect=0):
        command = ["nsenter", f"--target={self.pid}", "--all", "env", "-i", _PATH, "sh", "-ec", script]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=PATIENCE)
        assert expect in (None, done.returncode), f"{script}: {done.returncode}\n{done.stdout}\n{self.journal('-n60')}"
        return done.stdout.strip()

    def show(self, name):
        return self.run(f"systemctl show --value --property={name} fieldmodel.service")

    def journal(self, flags=""):
        return self.run(f"journalctl --no-pager --output=cat {flags}", expect=None)
