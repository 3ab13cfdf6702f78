"""Listening, connections on the event loop, who is at their other end, and how much it has received.

Each system promises the following.

- `listen` takes a path for callers on this machine who have the right to it. It refuses one that a live daemon has, and
  takes over from a dead one.
- `serve` takes that or a listening TCP socket, and gives each caller a protocol. The `Server` has only
  `close`, which leaves its connections open.
- `attach_protocol` and `open_stream` hand a connection to a child over to the event loop.
- `is_operator` may be asked once something has been read from the caller. `OPERATORS` says who they are.
"""

import sys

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
open_stream = _system.open_stream
send_lane = _system.send_lane

is_operator = _system.is_operator
OPERATORS = _system.OPERATORS
SentMeter = _system.SentMeter
