"""The event loops. Only a proactor can carry pipes, and programs such as Jupyter make another kind the default."""

import asyncio
import sys

assert sys.platform == "win32"


def new_event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.ProactorEventLoop()


new_plain_loop = new_event_loop
