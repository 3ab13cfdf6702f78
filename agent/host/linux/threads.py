"""The event loops."""

import asyncio


def new_event_loop() -> asyncio.AbstractEventLoop:
    # Here, since most who import this module start no loop.
    import uvloop

    return uvloop.new_event_loop()


new_plain_loop = asyncio.new_event_loop
