"""The event loops. Only a proactor can carry pipes, and programs such as Jupyter make another kind the default."""

import asyncio
import sys
from typing import Any

assert sys.platform == "win32"


class _Loop(asyncio.ProactorEventLoop):
    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """The proactor accepts in a task of its own, and logs a traceback when a caller resets its connection first."""
        error = context.get("exception")
        is_of_accepting = "accept_coro" in repr(context.get("future"))
        if not (is_of_accepting and isinstance(error, OSError)):
            super().call_exception_handler(context)


def new_event_loop() -> asyncio.AbstractEventLoop:
    return _Loop()


new_plain_loop = new_event_loop
