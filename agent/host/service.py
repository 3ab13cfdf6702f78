"""The service manager: systemd, or Windows' service control manager.

The first names are for the daemon. Each does nothing when it is run by hand. The rest are for `fieldmodel service`:
each returns what to tell the operator, or raises FieldmodelError.
"""

import sys

if sys.platform == "win32":
    from agent.host.windows import installer as _manager
    from agent.host.windows import service as _system
else:
    from agent.host.linux import systemd as _manager
    from agent.host.linux import systemd as _system

is_service = _system.is_service
# `host(main)` calls `main` as the service, with the arguments of `run` in sys.argv. systemd's unit gives those itself.
host = _system.host
# Where the log goes, given the formatter for lines that carry no time of their own, and the one for those that do.
log_handlers = _system.log_handlers
# The first three take a line that says how things stand.
report_ready = _system.report_ready
report_status = _system.report_status
report_stopping = _system.report_stopping
report_stopped = _system.report_stopped
# How long we may go without `report_alive` before we are ended and started again. None if nothing watches.
watchdog_seconds = _system.watchdog_seconds
report_alive = _system.report_alive

# True only if the service is known to be stopped.
is_stopped = _manager.is_stopped
# Whether every user may read this file of the service's.
is_public = _manager.is_public
# `install` takes the text of a new configuration file.
install = _manager.install
remove = _manager.remove
start = _manager.start
stop = _manager.stop
