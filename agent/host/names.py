"""The names of files that this system can hold. New releases suit both systems, but older ones may suit only Linux."""

import sys

if sys.platform == "win32":
    from agent.host.windows import names as _system
else:
    from agent.host.linux import names as _system

# Why these relative paths, which have forward slashes, cannot all be files in one folder here. None if they can.
fault_in = _system.fault_in
# A name for a folder of our own that stands for a model. No two models get the same one.
folder_for = _system.folder_for
# What the host and the path of a file:// URL name.
path_of_url = _system.path_of_url
