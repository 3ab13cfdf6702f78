"""Where this system keeps things, and the commands that its operators use, for the hints in messages.

The settings and the client import this, so its sides need only the standard library.
"""

import sys

if sys.platform == "win32":
    from agent.host.windows import conventions as _system
else:
    from agent.host.linux import conventions as _system

SERVICE_SOCKET = _system.SERVICE_SOCKET
SERVICE_STATE = _system.SERVICE_STATE
SERVICE_CONFIG = _system.SERVICE_CONFIG
# Its members may call the service.
CLIENT_GROUP = _system.CLIENT_GROUP
# Folders that the service cannot look into.
HIDDEN_FROM_SERVICE = _system.HIDDEN_FROM_SERVICE

LIBRARY_SUFFIX = _system.LIBRARY_SUFFIX
# One that every machine has, and that knows the case of every letter.
UNICODE_LOCALE = _system.UNICODE_LOCALE

# Of a daemon that this user runs by hand.
default_state = _system.default_state
own_socket = _system.own_socket
# Whether something listens at a socket, or did. It makes no connection.
has_socket = _system.has_socket
user_state = _system.user_state
user_cache = _system.user_cache
# It stays the same until the system is installed again. Raises OSError if there is none.
machine_id = _system.machine_id

# Commands.
START = _system.START
RESTART = _system.RESTART
RELOAD = _system.RELOAD
JOIN_GROUP = _system.JOIN_GROUP
SET_CLOCK = _system.SET_CLOCK
# Each gives the command for a path.
to_close = _system.to_close
to_let_service_read = _system.to_let_service_read
# To follow "see", "try again" and "put it under".
LOG = _system.LOG
AS_ADMINISTRATOR = _system.AS_ADMINISTRATOR
SEEN_BY_SERVICE = _system.SEEN_BY_SERVICE

# Of what we print to a file or a pipe. None leaves it to the locale.
OUTPUT_ENCODING = _system.OUTPUT_ENCODING
# `script(folder, program, daemon, commands)` gives the suffix and the lines of a script for the system's shell. In
# `folder`, it starts the command `daemon` and runs the others beside it. `program` is the path that we were started by.
script = _system.script
