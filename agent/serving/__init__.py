"""The data plane: leases a version, checks the inputs, queues, and asks a worker."""
