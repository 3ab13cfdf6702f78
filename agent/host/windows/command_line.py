r"""Our arguments. Windows hands a program one line, which its C runtime splits.

That takes `\"` for a quote that is meant as text. But PowerShell completes a folder's name with a backslash, and passes
`'.\my model\'` as `".\my model\"`. The name would then end in a quote, and swallow the arguments after it.
"""

import ctypes
import re
import sys
from ctypes import byref, c_int, c_void_p
from ctypes.wintypes import LPCWSTR

from agent.host.windows import api

assert sys.platform == "win32"

_QUOTED_FOLDER = re.compile(r'(?<=[\s=])("[^"]*[^"\\]\\)"(?=\s|$)')

_own_line = api.declare(api.kernel32, "GetCommandLineW", LPCWSTR)


def mended(arguments: list[str]) -> list[str]:
    """`arguments` are the last of this process's."""
    line = _own_line()
    # Whoever meant the quote as text has closed the argument with another.
    if line.count('"') % 2 or not _QUOTED_FOLDER.search(line):
        return arguments
    first = len(_split(line)) - len(arguments)
    return _split(_QUOTED_FOLDER.sub(r'\1\\"', line))[first:]


def _split(line: str) -> list[str]:
    # Here, since shell32 is slow to load.
    split = api.declare(ctypes.WinDLL("shell32"), "CommandLineToArgvW", api.LocalMemory, LPCWSTR, c_void_p)
    count = c_int()
    words = split(line, byref(count))
    return list((LPCWSTR * count.value).from_address(words.value))
