"""Libraries that come from the system, or lie in the bundle, and not from a Python package."""

import ctypes
import sys

from agent.errors import DeviceFault


def load_nghttp2() -> ctypes.PyDLL:
    """Its functions keep the interpreter's lock. None of them waits, and their callbacks would only take it again."""
    if sys.platform == "win32":
        name = "nghttp2.dll"
        fix = "Use the packaged fieldmodel.exe, or put a build of libnghttp2 beside python.exe."
    else:
        name = "libnghttp2.so.14"
        fix = "Install the package libnghttp2-14 (Debian, Ubuntu) or libnghttp2 (others)."
    try:
        return ctypes.PyDLL(name)
    except OSError:
        raise DeviceFault(f"gRPC needs the library {name}, which cannot be loaded. {fix}") from None
