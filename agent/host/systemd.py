"""For agent.host.linux.sockets, until it imports its own side."""

from agent.host.linux.systemd import passed_descriptors as passed_descriptors
