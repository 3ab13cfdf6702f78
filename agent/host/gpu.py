"""What a worker needs in order to reach an NVIDIA GPU. Other children get none of it."""

import os
import sys

if sys.platform == "win32":
    from agent.host.windows import gpu as _system
else:
    from agent.host.linux import gpu as _system

_VARIABLES = ("CUDA_", "NVIDIA_", "XLA_", "ORT_TENSORRT_")

# Whether the service's own sandbox keeps it from the driver.
is_hidden_from_service = _system.is_hidden_from_service


def is_present() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and _system.has_driver()


def environment() -> dict[str, str]:
    chosen = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    # The libraries would otherwise round float32 to ten bits wherever an engine forgets to forbid it.
    return chosen | {"NVIDIA_TF32_OVERRIDE": "0"}
