"""How bytes pass between processes on one machine: connections, shared memory, and waiting on them.

The client imports this, so it needs only the standard library. Each system promises the following.

A **descriptor** is a plain int that stands for a connection or a region: a file descriptor, or a Win32 handle. Whoever
is given one closes it, with `close`, or makes it the property of an object, with `adopt` or `MessageSocket`.

A **Connection** has a socket's `send`, `sendall`, `recv`, `makefile`, `setblocking`, `settimeout`, `set_inheritable`,
`fileno`, `detach` and `close`, and raises a socket's errors.

**To a child**, descriptors go by `send_with_descriptors`, once `set_peer` has named it. Each such call is read by one
`receive_with_descriptors`.

**A lane** starts as a `lane_pair`. The worker's end is passed like any descriptor. The caller's end is detached for use
in this process, or else given to a client: `offer_lane` adds to the reply that grants it, `sockets.send_lane` sends
that, and the client reads it with `receive_reply` and calls `claim_lane`. Each side then makes a `MessageSocket`.

**A region** is shared memory that cannot shrink. One from `MessageSocket.create_region` goes with that socket's next
message. One from `create_region` can go to a child, and on a lane only where `LANES_TAKE_BUFFERS`.

**Waiting** is by level: a `Poller`, or `watch` on any event loop, reports a connection for as long as it is ready. Call
`unregister` or `unwatch` before closing it. A connection is waited on by only one of the two in its life.
"""

import sys

if sys.platform == "win32":
    from agent.host.windows import transport as _system
else:
    from agent.host.linux import transport as _system

Connection = _system.Connection
connect = _system.connect
HOW_TO_GET_ACCESS = _system.HOW_TO_GET_ACCESS
# How long a daemon that has answered before may be away, as for a restart, before calls stop waiting for it.
RESTART_SECONDS = _system.RESTART_SECONDS
stream_pair = _system.stream_pair
message_pair = _system.message_pair
adopt = _system.adopt
close = _system.close
hang_up = _system.hang_up
wait_for_data = _system.wait_for_data

set_peer = _system.set_peer
send_with_descriptors = _system.send_with_descriptors
receive_with_descriptors = _system.receive_with_descriptors

MessageSocket = _system.MessageSocket
LANES_TAKE_BUFFERS = _system.LANES_TAKE_BUFFERS
lane_pair = _system.lane_pair
offer_lane = _system.offer_lane
receive_reply = _system.receive_reply
claim_lane = _system.claim_lane

create_region = _system.create_region
attach_region = _system.attach_region

Poller = _system.Poller
READABLE = _system.READABLE
WRITABLE = _system.WRITABLE
watch = _system.watch
unwatch = _system.unwatch
send_all = _system.send_all
