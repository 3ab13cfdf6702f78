"""What concerns our own processes, and not a user's that imports us."""

import sys
import time


def own_command() -> list[str]:
    """How to run `fieldmodel` again."""
    return [sys.executable] if getattr(sys, "frozen", False) else [sys.executable, "-P", "-m", "agent"]


def use_fine_clock() -> None:
    """Call it before anything reads `time.monotonic` or imports it by name.

    Before Python 3.13 that clock moves in steps of 16 ms on Windows, which is many times a request's latency.
    """
    if sys.platform == "win32":
        time.monotonic = time.perf_counter
