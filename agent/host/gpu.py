"""What a worker needs in order to reach an NVIDIA GPU. Other children get none of it."""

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
_VARIABLES = ("CUDA_", "NVIDIA_", "XLA_", "ORT_TENSORRT_")


def is_present() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path(device).exists() for device in _PRESENT)


def readable() -> list[Path]:
    named = [*os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep), os.environ.get("CUDA_HOME", "")]
    return [Path(path) for path in (*_READ, *named) if path.startswith("/")]


def writable() -> list[Path]:
    # The driver names its threads through /proc, and gives up if it may not.
    return [*(path for pattern in _DEVICES for path in Path("/dev").glob(pattern)), Path("/proc/self/task")]


def environment() -> dict[str, str]:
    chosen = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    # The libraries would otherwise round float32 to ten bits wherever an engine forgets to forbid it.
    return chosen | {"NVIDIA_TF32_OVERRIDE": "0"}
