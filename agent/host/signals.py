"""Requests from outside to stop or to reload."""

import sys

if sys.platform == "win32":
    from agent.host.windows import signals as _system
else:
    from agent.host.linux import signals as _system

# Each has the event loop run a callback.
on_stop = _system.on_stop
on_reload = _system.on_reload
# From now on a request to stop raises an exception, so that clean-ups run.
raise_on_stop = _system.raise_on_stop
