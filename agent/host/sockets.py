"""Listening, connections on the event loop, who is at their other end, and how much it has received.

Each system promises the following.

- `listen` takes a path for callers on this machine who have the right to it. It refuses one that a live daemon has, and
  takes over from a dead one.
- `serve` takes that or a listening TCP socket, and gives each caller a protocol. The `Server` has only
  `close`, which leaves its connections open.
- `attach_protocol` and `open_stream` hand a connection to a child over to the event loop.
- `is_operator` may be asked once something has been read from the caller. `OPERATORS` says who they are.
"""

import asyncio
import sys

from agent.host.transport import Connection

if sys.platform == "win32":
    from agent.host.windows import sockets as _system
else:
    from agent.host.linux import sockets as _system

Listener = _system.Listener
listen = _system.listen
remove = _system.remove
inherited = _system.inherited
inherited_at = _system.inherited_at
allow_descriptors = _system.allow_descriptors

Server = _system.Server
serve = _system.serve
attach_protocol = _system.attach_protocol
send_lane = _system.send_lane

is_operator = _system.is_operator
OPERATORS = _system.OPERATORS
SentMeter = _system.SentMeter


class _StreamProtocol(asyncio.StreamReaderProtocol):
    """Tells only the reader why the connection was lost.

    asyncio also keeps the error for `wait_closed`, and may log it with a traceback if nobody asks for it there.
    """

    def __init__(self, reader: asyncio.StreamReader) -> None:
        super().__init__(reader)
        self._tell_reader = reader.set_exception

    def connection_lost(self, exc: Exception | None) -> None:
        if exc:
            self._tell_reader(exc)
        super().connection_lost(None)


async def open_stream(channel: Connection, limit: int = 1 << 16) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    reader = asyncio.StreamReader(limit)
    protocol = _StreamProtocol(reader)
    transport = await attach_protocol(channel, protocol)
    return reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())
