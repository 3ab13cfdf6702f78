"""Our own arguments."""

import sys


def mend_arguments() -> None:
    """Make `sys.argv` what the user typed, where the system splits a command line otherwise."""
    if sys.platform == "win32":
        from agent.host.windows.command_line import mended

        sys.argv[1:] = mended(sys.argv[1:])
