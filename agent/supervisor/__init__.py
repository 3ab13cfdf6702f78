"""The daemon. It owns the sockets, the state folder and every decision, and imports no ML runtime."""
