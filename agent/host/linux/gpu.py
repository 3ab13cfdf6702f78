"""The NVIDIA driver's files on Linux."""

import os
from pathlib import Path

# A card; a Jetson, old and new; WSL.
_PRESENT = ("/dev/nvidiactl", "/dev/nvhost-ctrl-gpu", "/dev/nvgpu", "/dev/dxg")
_DEVICES = ("nvidia*", "nvhost-*", "nvgpu", "nvmap", "nvsciipc", "host1x-fence", "dri/renderD*", "dxg")
_READ = (
    "/proc/driver/nvidia", "/proc/driver/nvidia-uvm", "/proc/driver/nvidia-caps", "/proc/devices", "/proc/modules",
    "/proc/filesystems", "/sys/module", "/sys/bus", "/sys/class", "/sys/devices", "/sys/firmware/devicetree",
    "/etc/nv_tegra_release", "/etc/alternatives", "/opt/nvidia", "/opt/cuda",
)  # fmt: skip


def has_driver() -> bool:
    return any(Path(device).exists() for device in _PRESENT)


def readable() -> list[Path]:
    named = [*os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep), os.environ.get("CUDA_HOME", "")]
    return [Path(path) for path in (*_READ, *named) if path.startswith("/")]


def writable() -> list[Path]:
    # The driver names its threads through /proc, and gives up if it may not.
    return [*(path for pattern in _DEVICES for path in Path("/dev").glob(pattern)), Path("/proc/self/task")]


def is_hidden_from_service() -> bool:
    return not any(Path("/etc/systemd/system").glob("fieldmodel*/gpu.conf"))
