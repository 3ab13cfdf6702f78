"""Accounts, and what they may do."""

import sys

if sys.platform == "win32":
    from agent.host.windows import users as _system
else:
    from agent.host.linux import users as _system

# Root, or on Windows an administrator whose rights are switched on.
is_root = _system.is_root
# Whether a path belongs to this user, who is not root. False if there is no such user or path.
owns = _system.owns
# Whether an option of test(1), such as -r, holds for this user and group. True unless we can tell that it does not.
may = _system.may
