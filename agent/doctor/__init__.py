"""Looks a device over, and says how to mend what is wrong. It changes nothing, so it can run beside the daemon."""
